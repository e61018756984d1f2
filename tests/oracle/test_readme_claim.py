"""Holds the ratio that the README states, on a real model. It calibrates and is scored on the two shipped texts."""

import re

from conftest import ROOT


def test_build_has_the_kl_that_the_readme_states(run_json, real_model, tmp_path, figure):
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    claim = float(re.search(r"SmolLM2-135M-Instruct to at most ([\d.]+) of", readme)[1])
    baseline = tmp_path / "baseline"
    size = run_json("quantize", real_model, "-o", baseline, "--recipe", "mixed-4bit-clip")["bytes"]
    flags = ["--calibration-tokens", 2048, "--probes", 8, "--probe-tokens", 512, "--max-tokens", 2560, "--context", 256]
    built = run_json("build", real_model, "-o", tmp_path / "ours", "--target-size", size, *flags, "--compare", baseline)
    (ours,), (theirs,) = built["builds"], built["compared"]
    assert ours["bytes"] <= size
    ratio = ours["kl"]["mean"] / theirs["kl"]["mean"]
    assert figure("Real model, build's KL over mixed-4bit-clip's", ratio) <= claim
