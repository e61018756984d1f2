"""What bitsmith 0.1 stored still opens whole, and today's JSON keeps every field that it had.

tests/data/version-1 was written by that release, with the commands below. Its build-card.md is from a later
`build`, before cards had marks around their evaluation. Never write it again with a later one.
"""

import json
import shutil
from pathlib import Path

import pytest
from conftest import ROOT
from workspaces import tree, write


@pytest.fixture(autouse=True)
def _samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests" / "data" / "version-1", tmp_path / "samples"))


def stored(name):
    return json.loads(Path(name).read_text())


def leaves(value, path=""):
    if not isinstance(value, dict | list):
        return {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: leaf for key, item in items for name, leaf in leaves(item, f"{path}/{key}").items()}


def assert_same_values(new, old):
    found = leaves(new)
    for name, value in leaves(old).items():
        assert found[name] == (pytest.approx(value, rel=1e-3) if isinstance(value, float) else value), name


def test_the_model_gives_the_same_report_and_scores(run_json):
    assert_same_values(run_json("report", "model", "--source", "source"), stored("report.json"))
    scores = run_json("eval", "model", "--teacher", "source", "--text", "text.txt", "--context", 16, "--max-tokens", 64)
    assert_same_values(scores, stored("eval.json"))


def test_the_recipe_gives_the_same_bits_and_the_same_record(run):
    calibrated = ["--method", "calibrated", "--calibration", "text.txt", "--calibration-tokens", 128]
    run("quantize", "source", "-o", "again", "--recipe", "recipe.json", *calibrated)
    assert stored("again/config.json")["quantization"] == stored("model/config.json")["quantization"]
    new, old = stored("again/bitsmith.json"), stored("model/bitsmith.json")
    assert leaves(new).keys() >= leaves(old).keys()
    assert new["recipe"] == old["recipe"]


def test_a_plan_keeps_its_fields(run_json):
    plan = run_json("plan", "source", "--target-bpw", 6, "--probe-tokens", 32, "--calibration", "text.txt")
    assert leaves(plan).keys() >= leaves(stored("plan.json")).keys()


def test_the_model_is_overwritten_whole(run):
    run("dequantize", "source", "-o", "expected")
    write({f"{folder}/{name}": "mine" for folder in ("model", "expected") for name in ("lora.safetensors", "NOTICE")})
    run("dequantize", "source", "-o", "model", "--overwrite")
    assert tree("model") == tree("expected")


def test_a_new_evaluation_takes_the_place_of_a_stored_cards_own(run):
    old = Path("build-card.md").read_text()
    write({"model/README.md": old + "\n## My notes\n\nMine.\n"})
    run("eval", "model", "--teacher", "source", "--max-tokens", 320, "--context", 32, "--update-card")
    card = Path("model/README.md").read_text()
    assert [card.count(part) for part in ("| Build |", "KL against size", "Teacher: ", "## Proof")] == [1, 1, 1, 0]
    assert card.startswith(old[: old.index("| Build |")])
    assert old[old.index("## Use") : old.index("## Proof")] in card
    assert card.endswith("## My notes\n\nMine.\n")
    assert (
        leaves(stored("model/bitsmith.json")).items()
        >= leaves(stored(ROOT / "tests/data/version-1/model/bitsmith.json")).items()
    )
