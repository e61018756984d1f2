"""BITSMITH_BLAS, with OpenBLAS in the place of Accelerate."""

import ctypes.util
import sys
from pathlib import Path

import pytest

PROSE = Path(__file__).with_name("prose.txt")
ACCELERATE = "/System/Library/Frameworks/Accelerate.framework/Accelerate"


@pytest.fixture(scope="module")
def with_blas():
    library = ACCELERATE if sys.platform == "darwin" else ctypes.util.find_library("openblas")
    assert library, "OpenBLAS is not installed; run scripts/test"
    # The portable kernels have no bf16 products, which would go first.
    return {"BITSMITH_BLAS": library, "BITSMITH_ISA": "portable"}


def test_eval_agrees_with_our_own_kernels_but_for_the_last_bits(run, run_json, tiny_model, with_blas, tmp_path):
    source = tiny_model("qwen3_5_moe")
    run("quantize", source, "-o", tmp_path / "out")
    command = ["eval", tmp_path / "out", "--teacher", source, "--text", PROSE, "--context", 128, "--max-tokens", 256]
    ours, theirs = (
        run_json(*command, "--no-cache", env=env)["models"][0]["kl"]["mean"]
        for env in (with_blas | {"BITSMITH_BLAS": "none"}, with_blas)
    )
    assert theirs == pytest.approx(ours, rel=1e-4)
    assert theirs != ours


def test_calibrated_bytes_do_not_depend_on_the_threads(run_json, tiny_model, with_blas, tmp_path):
    command = ["quantize", tiny_model("qwen3_5_moe"), "--calibration", PROSE, "--calibration-tokens", 512, "-o"]
    reports = [run_json(*command, tmp_path / str(count), "--threads", count, env=with_blas) for count in (1, 3)]
    assert (tmp_path / "1/model.safetensors").read_bytes() == (tmp_path / "3/model.safetensors").read_bytes()
    own = run_json(*command, tmp_path / "own", env=with_blas | {"BITSMITH_BLAS": "none"})
    for name, figures in own["classes"].items():
        assert reports[0]["classes"][name]["relative_rms"] == pytest.approx(figures["relative_rms"], rel=0.1), name


def test_a_library_that_is_missing_is_named(run, tiny_model):
    result = run("generate", "--model", tiny_model("llama"), env={"BITSMITH_BLAS": "no-such.so"}, status=2)
    assert "BITSMITH_BLAS" in result.stderr
    assert "no-such.so" in result.stderr
