"""Holds the ratio that the README states, on a real model. It calibrates and is scored on answers to other prompts."""

import re

from conftest import ROOT


def test_a_planned_and_calibrated_build_has_the_kl_that_the_readme_states(run, run_json, real_model, tmp_path, figure):
    readme = " ".join((ROOT / "README.md").read_text(encoding="utf-8").split())
    claim = float(re.search(r"SmolLM2-135M-Instruct to at most ([\d.]+) of", readme)[1])
    baseline, ours, recipe = tmp_path / "baseline", tmp_path / "ours", tmp_path / "recipe.json"
    size = run_json("quantize", real_model, "-o", baseline, "--recipe", "mixed-4bit-clip")["bytes"]
    run("plan", real_model, "--target-size", size, "--probes", 8, "--probe-tokens", 512, "-o", recipe)
    flags = ["--recipe", recipe, "--method", "calibrated", "--calibration-tokens", 2048]
    assert run_json("quantize", real_model, "-o", ours, *flags)["bytes"] <= size

    models = run_json("eval", baseline, ours, "--teacher", real_model, "--max-tokens", 1536)["models"]
    ratio = models[1]["kl"]["mean"] / models[0]["kl"]["mean"]
    assert figure("Real model, planned and calibrated KL over mixed-4bit-clip's", ratio) <= claim
