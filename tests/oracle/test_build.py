"""`build` from end to end: its figures, its card, its refusals and its reruns."""

import json
import re
import shlex
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import ROOT
from huggingface_hub import ModelCard
from workspaces import CONFIG, tree, write

SMALL = ["--calibration-tokens", 256, "--probe-tokens", 32, "--probes", 4, "--max-tokens", 128, "--context", 32]
FILES = ["--calibration", "text.txt", "--text", "held out.txt"]
SOURCE_CARD = """﻿---\r
license: other\r
base_model: some/ancestor\r
tags: [chat, "a, b: c", 'mlx'] # three\r
datasets:\r
- some/data\r
extra_gated_prompt: |\r
  Agree first.\r
\r
  - Really: do.\r
extra_gated_fields:\r
  Name: text\r
extra_gated_heading: "Two\r
lines: here"\r
library_name: transformers\r
---\r
# The source\r
"""


@pytest.fixture(autouse=True)
def _held_out_text(own_workspace):
    shutil.copy(ROOT / "LICENSE", "held out.txt")


@pytest.mark.parametrize("family", ["granitemoe", "gemma3"])
def test_a_ladder_has_the_figures_of_eval_and_of_a_stored_plain_build(run, run_json, tiny_model, family):
    source = tiny_model(family)
    run("convert", "--hf-path", source, "--mlx-path", "rival", "-q", "--q-bits", 4, "--method", "rtn")
    rival = tree("rival")
    result = run("build", source, "-o", "out-{}", "--target-bpw", 7, 5, *FILES, *SMALL, "--compare", "rival", "--json")
    assert len(re.findall(r"Measuring \d+ tensors", result.stderr)) == 1
    built = json.loads(result.stdout)
    assert [build["path"] for build in built["builds"]] == ["out-7", "out-5"]
    assert [build["bits_per_weight"] for build in built["builds"]] == pytest.approx([7, 5], abs=0.05)
    scoring = ["--text", "held out.txt", "--max-tokens", 128, "--context", 32, "--no-cache"]
    scores = run_json("eval", "out-7", "out-5", "rival", "--teacher", source, *scoring, "--activations", "int16")[
        "models"
    ]
    assert [model["kl"] for model in built["builds"] + built["compared"]] == [model["kl"] for model in scores]
    assert tree("rival") == rival

    assert all(build["baseline"]["bytes"] >= build["bytes"] for build in built["builds"])
    plain = built["builds"][1]["plain"]
    bits = re.fullmatch(r"mlx-lm (\d)-bit", plain["path"])[1]
    run("convert", "--hf-path", source, "--mlx-path", "plain", "-q", "--q-bits", bits, "--method", "rtn")
    stored = run_json("eval", "plain", "--teacher", source, *scoring, "--activations", "int16")["models"][0]
    assert (plain["bytes"], plain["kl"]) == (stored["bytes"], stored["kl"])


def test_the_card_is_the_hubs_and_its_command_gives_the_same_bytes(run, monkeypatch):
    Path("src/README.md").write_bytes(SOURCE_CARD.encode())
    names = ["--repo", "me/mine-{}", "--base-model", "org/base"]
    output = run("build", "src", "-o", "my out", "--target-size", "50kB", *FILES, *SMALL, *names).stdout
    assert re.search(r"^hf upload me/mine-50kB 'my out' \.\n\nmy out: .* kB, KL .* times that of .*\n\Z", output, re.M)
    card, source = ModelCard.load("my out/README.md"), ModelCard(SOURCE_CARD[1:]).data.to_dict()
    ours = {"tags": ["mlx", "bitsmith", "chat", "a, b: c"], "base_model": "org/base", "library_name": "mlx"}
    assert card.data.to_dict() == source | ours | {
        "base_model_relation": "quantized",
        "pipeline_tag": "text-generation",
    }
    assert card.text.index("| **This model** |") < card.text.index("--model me/mine-50kB")
    assert (
        "This model"
        in ElementTree.parse(Path("my out", re.search(r"\]\((.*\.svg)\)", card.text)[1])).getroot().itertext()
    )

    monkeypatch.setenv("BITSMITH_CACHE", "other cache")
    command = shlex.split(re.search(r"^    bitsmith (build .*)", card.text, re.MULTILINE)[1])
    run(*command)
    assert tree("OUT") == tree("my out")
    run("quantize", "src", "-o", "OUT", "--overwrite", "--recipe", "my out/bitsmith.json", *FILES[:2], *SMALL[:2])
    assert tree("OUT")["model.safetensors"] == tree("my out")["model.safetensors"]
    assert not list(Path("OUT").glob("*.svg"))


@pytest.mark.parametrize(
    ("yaml", "tags"),
    [
        ("extra_gated_prompt: Type \"\" to agree\nheight: 5'' tall\nlicense_name: 'it''s'", []),
        ("tags: [a, b] # don't remove", ["a", "b"]),
        ("tags: &t\n- a\n- wrapped\n  tag # note\n-\n- >-\n  folded", ["a", "wrapped tag", "folded"]),
        ("languages: &l [en]\nlanguage: *l", []),
        ("tags: ['1', 'null']\nlanguage: ['no', en]\nextra_gated_geoblock: true\nlicense_name: !!str 2", ["1", "null"]),
        ('extra_gated_prompt: "a\\_b\\n---\\n\\e\\x7f é"\nextra_gated_fields: {"yes": {options: [a, "3", ~]}}', []),
    ],
)
def test_the_licence_and_gating_outlast_any_yaml_beside_them(run, yaml, tags):
    text = f"---\n{yaml}\nlicense: mit\n---\n"
    Path("src/README.md").write_text(text)
    run("quantize", "src", "-o", "out")
    ours, theirs = ModelCard.load("out/README.md").data.to_dict(), ModelCard(text).data.to_dict()
    assert ours["tags"] == ["mlx", "bitsmith", *tags]
    assert all(ours[key] == theirs[key] for key in theirs.keys() - {"tags", "height", "languages"})


def test_inputs_and_outputs_of_one_name_stay_apart(run):
    for folder, source in ("en", "text.txt"), ("de", ROOT / "README.md"), ("held", "held out.txt"):
        Path(folder).mkdir()
        shutil.copy(source, f"{folder}/a.txt")
    files = ["--calibration", "en/a.txt", "de/a.txt", "--text", "held/a.txt"]
    output = run("build", "src", "-o", "{}/model", "--target-bpw", 5, 6, *files, *SMALL).stdout
    assert "hf upload model-5 5/model .\nhf upload model-6 6/model .\n" in output
    card = Path("5/model/README.md").read_text()
    run(*shlex.split(re.search(r"^    bitsmith (build .*)", card, re.MULTILINE)[1]))
    assert tree("OUT")["model.safetensors"] == tree("5/model")["model.safetensors"]


def test_another_model_can_write_the_text(run, run_json, tiny_model):
    texts = []
    for name, writer in ("own", []), ("other", ["--writer", tiny_model("llama")]):
        built = run_json("build", "src", "-o", name, "--target-bpw", 5, *SMALL, *writer)
        record = json.loads(Path(name, "bitsmith.json").read_text())
        assert (record["calibration"]["tokens"], built["evaluation"]["windows"]) == (256, 4)
        texts.append(record["calibration"]["text_sha256"])
    assert texts[0] != texts[1]


def test_a_dry_run_gives_each_phase_and_writes_nothing(run, run_json):
    run("quantize", "src", "-o", "model")
    before = tree()
    for command, phases in (
        (["build", "src", "-o", "o{}", "--target-bpw", 4, 5], ["measure", "calibrate", "evaluate"]),
        (["build", "src", "--target-bpw", 4, "--writer", "model"], ["write", "measure", "calibrate", "evaluate"]),
        (["quantize", "src", "--target-bpw", 5, *FILES[:2]], ["read", "measure", "calibrate"]),
        (["plan", "src", "--target-bpw", 5, "-o", "recipe.json"], ["read", "measure"]),
        (["eval", "model", "--teacher", "src", "--text", "text.txt"], ["evaluate"]),
    ):
        needs = run_json(*command, "--dry-run")["needs"]
        assert [phase["name"] for phase in needs["phases"]] == phases
        assert needs["seconds"] == pytest.approx(sum(phase["seconds"] for phase in needs["phases"]))
        assert min(needs["seconds"], needs["memory_bytes"], needs["disk_bytes"]) > 0 == needs["download_bytes"]
    assert tree() == before


def test_a_dry_run_gives_the_time_of_each_effort(run, run_json):
    command = ["build", "src", "--target-bpw", 5, "--dry-run"]
    efforts = {"quick": "4,096", "standard": "32,768", "best": "131,072"}
    for effort, tokens in efforts.items():
        needs = run_json(*command, *([] if effort == "standard" else ["--effort", effort]))["needs"]
        assert needs["phases"][1]["detail"].endswith(f" {tokens} tokens")
        assert effort not in needs["other_efforts"]
        seconds = needs["other_efforts"] | {effort: needs["seconds"]}
        assert seconds["quick"] < seconds["standard"] < seconds["best"]
    assert re.search(r"with --effort quick, about .+\nwith --effort best, about ", run(*command).stdout)
    # The text is enough for the effort that was asked for.
    assert "wanted" not in run(*command, "--calibration", "builtin", "--effort", "quick").stderr
    assert run(*command, "--calibration", "text.txt").stderr.count("wanted") == 1
    assert "--effort needs" in run("quantize", "src", "-o", "out", "--effort", "best", status=2).stderr


def test_a_quick_build_is_that_of_its_numbers_and_its_card_names_it(run):
    run("build", "src", "-o", "quick", "--target-bpw", 5, "--effort", "quick")
    numbers = ["--calibration-tokens", 4096, "--probe-tokens", 512, "--probes", 16]
    run("build", "src", "-o", "same", "--target-bpw", 5, "--effort", "best", "--max-tokens", 512, *numbers)
    assert Path("quick/model.safetensors").read_bytes() == Path("same/model.safetensors").read_bytes()
    assert "--effort quick" in Path("quick/README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ([], "--target-size"),
        (["--target-bpw", 4, 5], "'out-{}'"),
        (["--target-bpw", "4,5"], "not a number"),
        (["--target-bpw", 1], "out of reach"),
        (["--target-bpw", 5, "--repo", "`x`"], "OWNER/NAME"),
        (["--target-bpw", 5, "--calibration", "text.txt", "--text", "copy.txt"], "also calibration text"),
        (["--target-bpw", 5, "--calibration", "text.txt", "--text", "copy.txt", "--dry-run"], "also calibration text"),
        (["--target-bpw", 5, "--text", "short.txt"], "fewer than one window"),
        (["--target-bpw", 5, "--calibration-tokens", 1], "too few"),
        (["--target-bpw", 5, "--calibration", "/dev/null"], "is a pipe"),
        (["--target-bpw", 5, "--compare", "."], "only compared"),
        (["--target-bpw", 5, "--compare", "other"], "vocabularies differ"),
    ],
)
def test_mistakes_are_refused_before_any_work(run, flags, named):
    write({"copy.txt": Path("text.txt").read_text(), "short.txt": "Hello"})
    write({"other.json": json.dumps(CONFIG | {"vocab_size": 384})})
    run("synth", "other.json", "-o", "other")
    before = tree()
    (line,) = run("build", "src", "-o", "out", *flags, status=(1, 2)).stderr.splitlines()
    assert named in line
    assert tree() == before


def test_the_least_memory_is_named_and_is_enough(run, run_json):
    write({"wide.json": json.dumps(CONFIG | {"hidden_size": 256, "intermediate_size": 512})})
    run("synth", "wide.json", "-o", "wide")
    command = ["build", "wide", "-o", "out", "--target-bpw", 5, *SMALL, "--writer", "wide", "--max-memory"]
    refusal = run(*command, "1MB", status=2).stderr
    assert "a smaller --writer" in refusal
    least = re.search(r"needs ([\d.]+ MB)", refusal)[1]
    result = run(*command, least, "--json")
    needs = json.loads(result.stdout)["needs"]
    peak = float(re.search(r"peak memory ([\d.]+) MB", result.stderr)[1])
    assert peak * 1e6 <= needs["memory_bytes"] <= float(least[:-2]) * 1e6


def test_sizes_that_do_not_fit_in_memory_together_go_in_turn_to_the_same_bytes(run, run_json):
    # Long rows and many tokens make each size's streams larger than what the other phases leave spare.
    Path("wide.json").write_text(json.dumps(CONFIG | {"hidden_size": 256, "num_hidden_layers": 1}))
    Path("text.txt").write_text(Path("text.txt").read_text() * 8)
    run("synth", "wide.json", "-o", "wide")
    command = ["build", "wide", "--target-bpw", 5, 6, "--calibration-tokens", 8192, *SMALL[2:], *FILES, "-o"]
    least = re.search(r"needs ([\d.]+ MB)", run(*command, "x-{}", "--max-memory", "1MB", status=2).stderr)[1]
    for name, flags, rounds in (("apart", ["--max-memory", least], 2), ("together", [], 1)):
        phases = run_json(*command, name + "-{}", *flags)["needs"]["phases"]
        assert [phase["name"] for phase in phases].count("calibrate") == rounds
    for bits in 5, 6:
        assert len({Path(f"{name}-{bits}/model.safetensors").read_bytes() for name in ("apart", "together")}) == 1
