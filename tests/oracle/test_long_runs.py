"""Memory, a full disk, a kill, and outputs that exist already."""

import json
import re
import resource
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import ROOT
from references import mean_kl, mlx_logits, our_logits, random_ids

PROSE = Path(__file__).with_name("prose.txt")
CALIBRATED = ["--calibration", PROSE, "--calibration-tokens", 1024]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def peak_megabytes(log):
    number, unit = re.search(r"peak memory ([\d.]+) ?([MG])B", log).groups()
    return float(number) * (1000 if unit == "G" else 1)


@pytest.fixture(scope="module")
def synthetic(run, tmp_path_factory):
    """synthetic(layers, hidden, format) has the flagship's architecture, and is large enough to take a while."""

    def make(layers, hidden, layout="bf16"):
        folder = tmp_path_factory.mktemp("synthetic")
        config = json.loads((ROOT / "tests" / "data" / "configs" / "qwen3_5_moe.json").read_text())
        config.get("text_config", config).update(hidden_size=hidden, moe_intermediate_size=hidden // 2)
        (folder / "config.json").write_text(json.dumps(config))
        run("synth", folder / "config.json", "-o", folder / "model", "--format", layout, "--layers", layers)
        return folder / "model"

    return make


@pytest.fixture(scope="module")
def deep(synthetic):
    return synthetic(12, 256, "fp8")


def kill_half_way(program, source, output, flags):
    """Kills the run once it has saved some layers."""
    command = [str(word) for word in (program, "quantize", source, "-o", output, "--threads", 1, *flags)]
    state = Path(f"{output}.partial-bitsmith", "weights.saved")
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not (state.exists() and "layers.2." in state.read_text()):
            time.sleep(0.001)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert not output.exists()
    assert not list(output.parent.glob(f"{output.name}*/config.json"))


@pytest.mark.parametrize("flags", [[], CALIBRATED], ids=["search", "calibrated"])
def test_a_killed_run_resumes_to_the_same_bytes(program, run, deep, tmp_path, flags):
    run("quantize", deep, "-o", tmp_path / "unbroken", *flags)
    kill_half_way(program, deep, tmp_path / "out", flags)
    log = run("quantize", deep, "-o", tmp_path / "out", "--threads", 3, *flags).stderr
    assert ("Resuming after layer" if flags else "resuming") in log
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "unbroken"]


def test_work_saved_under_another_recipe_is_not_reused(program, run, deep, tmp_path):
    run("quantize", deep, "-o", tmp_path / "unbroken", "--method", "rtn")
    kill_half_way(program, deep, tmp_path / "out", [])
    assert "resuming" not in run("quantize", deep, "-o", tmp_path / "out", "--method", "rtn").stderr
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_memory_does_not_follow_the_number_of_layers(run, synthetic, tmp_path):
    peaks = []
    for layers in (2, 16):
        source = synthetic(layers, 1024)
        peaks.append(peak_megabytes(run("quantize", source, "-o", tmp_path / str(layers), "--method", "rtn").stderr))
    assert (source / "model.safetensors").stat().st_size > 300e6
    assert peaks[1] < peaks[0] + 30


@pytest.mark.parametrize(
    "flags",
    [CALIBRATED, ["--calibration", PROSE, "--method", "rtn", "--target-bpw", 5], [*CALIBRATED, "--target-bpw", 8.4]],
    ids=["calibrated", "planned", "both"],
)
def test_the_least_memory_is_named_before_the_work_and_is_enough(run, run_json, synthetic, tmp_path, flags):
    command = ["quantize", synthetic(1, 1024), "-o", tmp_path / "out", *flags, "--max-memory"]
    refusal = run(*command, "1MB", status=2).stderr
    assert len(refusal.splitlines()) == 1
    least = float(re.search(r"needs ([\d.]+) MB", refusal)[1])
    run(*command, f"{least - 1}MB", "--dry-run", status=2)
    assert run_json(*command, f"{least}MB", "--dry-run")["needs"]["memory_bytes"] <= least * 1e6
    assert peak_megabytes(run(*command, f"{least}MB").stderr) <= least


def test_plan_takes_max_memory(run, deep):
    assert "--max-memory" in run("plan", deep, "--target-bpw", 5, "--max-memory", "1MB", status=2).stderr


def test_the_stages_before_calibration_obey_max_memory(run, synthetic, tmp_path, monkeypatch):
    source, peaks = synthetic(8, 256), []
    flags = ["--calibration", *[PROSE] * 6, "--target-bpw", 5, "--probe-tokens", 2048]
    for name, limit in ("free", []), ("tight", ["--max-memory", "160MB"]):
        monkeypatch.setenv("BITSMITH_CACHE", str(tmp_path / f"{name}-cache"))
        peaks.append(
            peak_megabytes(run("quantize", source, "-o", tmp_path / name, *flags, *limit, "--threads", 2).stderr)
        )
    assert peaks[1] <= 160 < peaks[0]
    assert contents(tmp_path / "tight")["model.safetensors"] == contents(tmp_path / "free")["model.safetensors"]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe", "granitemoe", "gemma3"])
def test_mlx_lm_runs_a_calibrated_and_planned_build(run, tiny_model, tmp_path, family):
    run("quantize", tiny_model(family, "fp8"), "-o", tmp_path / "out", *CALIBRATED, "--target-bpw", 5)
    ids = random_ids(12)
    assert mean_kl(mlx_logits(tmp_path / "out", ids), our_logits(run, tmp_path / "out", ids)) < 1e-5


def test_a_write_that_finds_no_room_names_the_file(program, tiny_model, tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    command = [program, "quantize", tiny_model("qwen3_5_moe"), "-o", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit_file_size, check=False)
    assert result.returncode == 1
    assert re.search(r"model\.safetensors.*space", result.stderr), result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("command", ["quantize", "dequantize"])
def test_an_existing_output_and_the_source_are_left_alone(run, tiny_model, tmp_path, command):
    source, used = tmp_path / "source", tmp_path / "used"
    shutil.copytree(tiny_model("qwen3", "fp8"), source)
    (tmp_path / "link").symlink_to(source)
    used.mkdir()
    (used / "notes.txt").write_text("mine")
    before = contents(source)
    assert "--overwrite" in run(command, source, "-o", used, status=1).stderr
    for output in (source, tmp_path / "link"):
        assert "is the source" in run(command, source, "-o", output, "--overwrite", status=1).stderr
    assert (contents(source), contents(used)) == (before, {"notes.txt": b"mine"})
    run(command, source, "-o", used, "--overwrite")
    assert contents(used).keys() >= {"notes.txt", "config.json"}
