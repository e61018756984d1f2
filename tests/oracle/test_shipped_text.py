"""The text that comes with bitsmith: its files, and what the commands make of it by default."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
from conftest import ROOT
from tokenizers import Tokenizer
from workspaces import fill_workspace, write

TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
KINDS = ["agents", "chats", "code", "data", "languages", "law", "literature", "maths", "science", "web"]
SMALL = ["--calibration-tokens", 512, "--probes", 4, "--probe-tokens", 32]


@pytest.fixture(autouse=True)
def _workspace(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_workspace(run)


def pieces(use):
    """What people and the model say in each, without the tools."""
    for path in sorted(ROOT.glob(f"texts/{use}/*/*")):
        text = path.read_text(encoding="utf-8")
        if path.suffix == ".json":
            messages = json.loads(text)["messages"]
            text = "\n".join(message.get("reasoning_content", "") + message["content"] for message in messages)
        yield text


def test_the_texts_have_their_sizes_and_share_no_passage(real_model):
    tokenizer = Tokenizer.from_file(str(real_model / "tokenizer.json"))
    calibration, evaluation = (tokenizer.encode_batch(list(pieces(use))) for use in ("calibration", "evaluation"))
    assert sum(map(len, calibration)) > 400_000
    assert sum(map(len, evaluation)) > 60_000

    def runs(texts):
        return {tuple(text.ids[first : first + 32]) for text in texts for first in range(len(text) - 31)}

    assert len(runs(evaluation) & runs(calibration)) < 0.001 * len(runs(evaluation))


def test_every_released_template_takes_all_of_it_without_a_warning(run):
    config = json.loads(Path("src/tokenizer_config.json").read_text())
    write({"src/tokenizer_config.json": json.dumps(config | {"bos_token": "<|endoftext|>"})})
    for path in TEMPLATES.glob("*.jinja"):
        if "training" in path.name:
            continue
        shutil.copy(path, "src/chat_template.jinja")
        result = run("eval", "src", "--teacher", "src", "--dry-run")
        assert result.stderr == "", path.name
        assert int(re.search(r"on ([\d,]+) tokens", result.stdout)[1].replace(",", "")) > 180_000, path.name
    write({"src/chat_template.jinja": "{% if %}"})
    assert "chat_template.jinja" in run("build", "src", "--target-bpw", 5, "--dry-run", status=1).stderr


def test_eval_scores_all_of_it_and_build_the_sample_that_eval_repeats(run_json):
    built = run_json("build", "src", "-o", "out", "--target-bpw", 5, *SMALL)
    sample = run_json("eval", "out", "--teacher", "src", "--max-tokens", 8192)
    assert [phase["name"] for phase in built["needs"]["phases"]] == ["measure", "calibrate", "evaluate"]
    assert (built["evaluation"]["token_sha256"], built["evaluation"]["windows"]) == (sample["token_sha256"], 16)
    assert built["builds"][0]["kl"]["mean"] == pytest.approx(sample["models"][0]["kl"]["mean"], rel=1e-3)
    repeated = run_json("eval", "out", "--teacher", "src", "--max-tokens", 8192, "--activations", "int16")
    assert built["builds"][0]["kl"] == repeated["models"][0]["kl"]
    whole = run_json("eval", "out", "--teacher", "src")
    assert whole["windows"] * 512 > 60_000
    for result in built["evaluation"], whole:
        assert [kind["path"] for kind in result["files"]] == KINDS
        assert result["protocol"]["builtin_text_version"] == 1
    card = Path("out/README.md").read_text()
    assert all(f"\n| {kind} | " in card for kind in KINDS)
    assert "evaluation text, version 1, which calibration did not read" in card


def test_builtin_is_the_default_and_may_be_added_to(run):
    def record(name, *flags):
        run("quantize", "src", "-o", name, *SMALL[:2], *flags)
        return json.loads(Path(name, "bitsmith.json").read_text())

    write({"builtin": "A file of that name is ./builtin. " * 40})
    default, named = record("a", "--method", "calibrated"), record("b", "--calibration", "builtin")
    both, file = record("c", "--calibration", "builtin", "text.txt"), record("d", "--calibration", "./builtin")
    hashes = [each["calibration"]["text_sha256"] for each in (default, named, both, file)]
    assert hashes[0] == hashes[1]
    assert len(set(hashes)) == 3
    assert [each.get("calibration_builtin", False) for each in (default, both, file)] == [True, True, False]
    assert [entry["name"] for entry in both["calibration_files"]] == ["text.txt"]
    assert record("e", *file["command"][5:-2])["calibration"] == file["calibration"]


def test_the_bold_ratio_is_to_uniform_rounding_of_at_least_the_size(run, run_json, tiny_model):
    source = shutil.copytree(tiny_model("granitemoe"), "granite")
    write({"granite/generation_config.json": '{"do_sample": true, "temperature": 0.6, "top_p": 0.95, "top_k": "`x`"}'})
    write({"granite/README.md": "---\ntags: [onnx, transformers.js, chat, gguf]\n---\n"})
    command = [
        "build",
        source,
        "-o",
        "out-{}",
        "--repo",
        "me/g-{}",
        "--target-bpw",
        7,
        4.8,
        *SMALL,
        "--max-tokens",
        640,
    ]
    printed = run(*command).stdout
    records = {bits: json.loads(Path(f"out-{bits}/bitsmith.json").read_text()) for bits in (7, 4.8)}
    card, figures = Path("out-4.8/README.md").read_text(), {m["path"]: m for m in records[4.8]["evaluation"]["models"]}

    run("quantize", source, "-o", "uniform", "--bits", 5, "--method", "rtn")
    (uniform,) = run_json("eval", "uniform", "--teacher", source, "--max-tokens", 640)["models"]
    assert (
        run_json("quantize", source, "--bits", 4, "--dry-run")["bytes"]
        < figures["This model"]["bytes"]
        <= uniform["bytes"]
    )
    ratio = figures["This model"]["kl"]["mean"] / uniform["kl"]["mean"]
    assert f"**{ratio:.2f}** times that of uniform 5-bit" in card
    assert f"{ratio:.2f} times that of uniform 5-bit" in printed.splitlines()[-1]

    rows = re.findall(r"^\| (.*?) \| ([\d.]+) kB \| [\d.]+ \| [\d.]+% \| (.*?) \|$", card, re.MULTILINE)
    sizes = sorted(model["bytes"] / 1000 for model in figures.values())
    assert [float(size) for _, size, _ in rows] == pytest.approx(sizes, abs=0.1)
    assert {name: mac for name, _, mac in rows if mac} == {
        "**This model**": "8 GB",
        "[me/g-7](https://huggingface.co/me/g-7)": "8 GB",
    }
    assert '--prompt "Hello" --temp 0.6 --top-p 0.95\n' in card
    assert "tags:\n- mlx\n- bitsmith\n- chat\n" in card
    assert "onnx" not in card


@pytest.mark.parametrize(("tokens", "thin"), [(4, True), (8192, False)])
def test_the_card_tells_of_a_thin_calibration(run, tiny_model, tokens, thin):
    run("quantize", tiny_model("granitemoe"), "-o", "out", "--method", "calibrated", "--calibration-tokens", tokens)
    assert ("The calibration was thin" in Path("out/README.md").read_text()) == thin


def test_update_card_replaces_the_evaluation_of_a_build(run, run_json):
    run("build", "src", "-o", "out", "--target-bpw", 5, *SMALL, "--max-tokens", 640)
    before, chart = Path("out/README.md").read_text(), Path("out/bitsmith-kl.svg").read_text()
    scores = run_json("eval", "out", "--teacher", "src", "--text", "text.txt", "--context", 64, "--update-card")
    (model,) = scores["models"]
    card = Path("out/README.md").read_text()
    assert [card.count(part) for part in ("## Evaluation", "| Build |", "** times that of mlx-lm 5-bit")] == [1, 1, 1]
    assert f"| {model['kl']['mean']:.4f} |" in card
    assert "evaluation text, version" not in card
    assert card.endswith(before[before.index("## Use") :])
    assert Path("out/bitsmith-kl.svg").read_text() != chart
    assert json.loads(Path("out/bitsmith.json").read_text())["evaluation"]["token_sha256"] == scores["token_sha256"]


def test_update_card_keeps_the_links_the_kl_and_a_warning_that_still_holds(run):
    write(
        {"part.txt": Path("text.txt").read_text()[:-200], "t.jsonl": '{"query": "A", "choices": ["b", "c"], "gold": 0}'}
    )
    scoring = ["--text", "part.txt", "--max-tokens", 256, "--context", 64]
    run(
        "build",
        "src",
        "-o",
        "o{}",
        "--repo",
        "me/o{}",
        "--target-bpw",
        5,
        6,
        "--calibration",
        "text.txt",
        *SMALL[2:],
        *scoring,
    )

    def updated(*flags):
        run("eval", "o5", "o6", *flags, "--update-card")
        return Path("o5/README.md").read_text()

    assert "of which calibration read too" in updated("--teacher", "src", *scoring)
    assert "100% of which calibration read too" in updated("--teacher", "src", "--text", "text.txt")
    card = updated("--teacher", "src", "--tasks", "t.jsonl")
    assert all(part in card for part in ("(https://huggingface.co/me/o6)", "t.jsonl: 1 items", "** times that of"))
    assert "read too" not in card
    run("quantize", "src", "-o", "eight", "--bits", 8)
    assert "unquantized model" not in updated("--teacher", "eight", *scoring)
