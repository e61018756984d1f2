"""--device, with MLX's CPU device in the place of a GPU."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from safetensors.numpy import load_file
from workspaces import CALIBRATED, tree

PROSE = Path(__file__).with_name("prose.txt")
SCORED = ["--max-tokens", 2048, "--context", 128, "--no-cache"]
without_gpu = pytest.mark.skipif(mx.is_available(mx.gpu), reason="this machine has a GPU")


def compile_library(folder, code):
    if sys.platform != "linux" or not shutil.which("c++"):
        pytest.skip("this needs LD_PRELOAD and a compiler")
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / "lib.so"], input=code.encode(), check=True)
    return str(folder / "lib.so")


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_a_build_through_the_plugin_is_as_close_as_one_without(run_json, plugin, tiny_model, tmp_path, figure, family):
    source = tiny_model(family)
    flags = ["--target-bpw", 4.5, "--probe-tokens", 128, "--probes", 4]
    flags += ["--no-cache", "--max-tokens", 256, "--overwrite"]
    gaps = []
    # Any change in the last bits redraws a tiny build, and moves its KL by half a standard error. So this takes three.
    for tokens in (1024, 768, 512):
        command = ["build", source, *flags, "--calibration-tokens", tokens, "-o"]
        assert "mlx-cpu" in run_json(*command, tmp_path / "mlx", "--device", "mlx-cpu")["needs"]["device"]
        assert "MLX's CPU device" in (tmp_path / "mlx/README.md").read_text()
        run_json(*command, tmp_path / "cpu", "--device", "cpu")
        assert "the CPU" in json.loads((tmp_path / "cpu/bitsmith.json").read_text())["device"]
        assert (tmp_path / "mlx/model.safetensors").read_bytes() != (tmp_path / "cpu/model.safetensors").read_bytes()
        scores = run_json("eval", tmp_path / "mlx", tmp_path / "cpu", "--teacher", source, *SCORED, "--device", "cpu")
        theirs, ours = (model["kl"] for model in scores["models"])
        gaps.append((theirs["mean"] - ours["mean"]) / ours["stderr"])
    assert figure("KL through the plug-in, standard errors off", abs(np.mean(gaps))) < 1


@pytest.mark.parametrize(
    ("family", "dtype"), [("qwen3_5_moe", "fp8"), ("gpt_oss", "bfloat16"), ("deepseek_v3", "bfloat16")]
)
def test_eval_gives_the_same_figures(run, run_json, plugin, tiny_model, tmp_path, family, dtype):
    source = tiny_model(family, dtype)
    run("quantize", source, "-o", tmp_path / "out")
    command = ["eval", tmp_path / "out", "--teacher", source, "--text", PROSE, "--context", 128, "--max-tokens", 256]
    ours, theirs = (run_json(*command, "--device", name)["models"][0]["kl"]["mean"] for name in ("cpu", "MLX-CPU"))
    assert theirs == pytest.approx(ours, rel=1e-3)
    # So the cache has not served one device's pass to the other.
    assert theirs != ours


def test_a_prompt_on_the_device_leads_into_decoding_on_the_cpu(run, plugin, tiny_model, tmp_path):
    source = tiny_model("gemma3")
    (tmp_path / "ids.json").write_text(json.dumps([7 * i % 250 for i in range(150)]))
    for name in ("cpu", "mlx-cpu"):
        run("logits", "--model", source, "--ids", tmp_path / "ids.json", "-o", tmp_path / name, "--device", name)
    ours, theirs = (load_file(tmp_path / name)["logits"] for name in ("cpu", "mlx-cpu"))
    assert 0 < np.abs(theirs - ours).max() < 1e-4 * np.abs(ours).max()
    command = ["generate", "--model", source, "--prompt", PROSE.read_text()[:400], "--max-tokens", 4, "--temp", 0]
    flags = ["--prefill-step-size", 50, "--device"]
    assert run(*command, *flags, "mlx-cpu").stdout == run(*command, *flags, "cpu").stdout


@without_gpu
def test_auto_says_that_it_took_the_cpu_and_gives_its_bytes(run, plugin, own_workspace):
    command = ["quantize", "src", *CALIBRATED, "-o"]
    assert "libmlx finds no GPU" in run(*command, "auto").stderr
    without = run(*command, "none", env={"BITSMITH_PLUGIN": "none"}).stderr
    assert "runs on the CPU" in without
    assert "pip install" in without
    run(*command, "cpu", "--device", "cpu")
    assert tree("auto") == tree("none") == tree("cpu")


@without_gpu
@pytest.mark.parametrize("name", ["gpu", "metal", "cuda", "tpu"])
def test_a_device_that_is_not_there_is_an_error(run, plugin, own_workspace, name):
    (line,) = run("quantize", "src", "-o", "out", "--device", name, status=2).stderr.splitlines()
    assert f"--device {name}" in line


def test_a_plugin_that_does_not_suit_is_named_and_auto_goes_on(run, plugin, own_workspace, tmp_path):
    other_mlx = compile_library(tmp_path, 'namespace mlx::core { const char* version() { return "0.33.0"; } }')
    (tmp_path / "old").mkdir()
    old = compile_library(tmp_path / "old", 'extern "C" int* bitsmith_plugin() { static int api = 0; return &api; }')
    for env, cause in [
        ({"LD_PRELOAD": other_mlx}, f"needs mlx {mx.__version__}, and 0.33.0 is installed"),
        ({"BITSMITH_PLUGIN": old}, "another version of bitsmith"),
        ({"BITSMITH_PLUGIN": "text.txt"}, "does not load"),
        ({"BITSMITH_PLUGIN": "none"}, "not installed"),
    ]:
        command = ["quantize", "src", *CALIBRATED, "--dry-run"]
        assert cause in run(*command, "--device", "mlx-cpu", env=env, status=2).stderr
        assert cause in run(*command, env=env).stdout


def test_running_out_of_device_memory_is_an_error_and_the_run_resumes(run, plugin, own_workspace):
    command = ["quantize", "src", "--target-bpw", 5, "--calibration", "builtin", "--calibration-tokens", 4096]
    command += ["--probes", 2, "--probe-tokens", 32, "--no-cache", "--device", "mlx-cpu", "-o"]
    run(*command, "whole")
    # The limits rise until one is enough, so some run fails in each phase that needs more than those before it.
    failures = []
    for limit in (600_000 * 3**step // 2**step for step in range(16)):
        result = run(*command, "out", env={"BITSMITH_DEVICE_MEMORY": str(limit)}, status=(0, 1))
        if result.returncode == 0:
            break
        failures.append(result.stderr)
        assert "out of memory; raise BITSMITH_DEVICE_MEMORY" in result.stderr.splitlines()[-1]
    assert failures
    assert "the work so far is kept" in failures[-1]
    assert "saved" in result.stderr or "esuming" in result.stderr
    assert tree("out") == tree("whole")


def test_work_saved_on_one_device_is_not_taken_for_anothers(run, plugin, own_workspace):
    command = ["plan", "src", "--target-bpw", 5, "--probes", 2, "--probe-tokens", 32, "--device"]
    run(*command, "cpu")
    assert "Using the saved" not in run(*command, "mlx-cpu").stderr
    assert "Using the saved" in run(*command, "mlx-cpu").stderr


def test_the_python_package_finds_the_plugins_and_leaves_mlx_as_it_was(program, plugin, own_workspace):
    script = """
import bitsmith, mlx.core as mx
before = mx.default_device(), mx.default_stream(mx.cpu)
mx.set_cache_limit(12345)
bitsmith.quantize("src", "out", calibration="text.txt", calibration_tokens=128, device="mlx-cpu")
assert (mx.default_device(), mx.default_stream(mx.cpu)) == before and mx.ones(3).sum().item() == 3
assert mx.set_cache_limit(0) == 12345
"""
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(program.parent / "python")}, check=True
    )
    assert "mlx-cpu" in json.loads(Path("out/bitsmith.json").read_text())["device"]
