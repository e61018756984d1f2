"""The commands share their steps and options, so the same flags mean the same in each."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import transformers
from conftest import ROOT
from workspaces import fill_workspace, tree, write

TARGET = ["--target-bpw", 5, "--probes", 4, "--probe-tokens", 32]
SCORING = ["--text", "held.txt", "--max-tokens", 128, "--context", 32]


@pytest.fixture(autouse=True)
def _workspace(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_workspace(run)
    shutil.copy(ROOT / "LICENSE", "held.txt")


@pytest.mark.parametrize(
    ("family", "full", "flags"),
    [
        ("qwen3_5_moe", True, ["--calibration", "text.txt"]),
        ("llama", False, ["--calibration", "text.txt", "--dtype", "float16"]),
        ("granitemoe", False, []),
    ],
    ids=["files", "float16", "no files"],
)
def test_plan_and_recipe_give_the_bytes_of_quantize_and_of_build(run, tiny_model, family, full, flags):
    source, flags = tiny_model(family, full=full), [*flags, "--calibration-tokens", 256, "--no-cache"]
    method = [] if "--calibration" in flags else ["--method", "calibrated"]
    run("plan", source, "-o", "recipe.json", *TARGET, *flags, *method)
    run("quantize", source, "-o", "by recipe", "--recipe", "recipe.json", *flags)
    run("quantize", source, "-o", "by target", *TARGET, *flags, *method)
    run("build", source, "-o", "built", "--text-only", *TARGET, *flags, *SCORING)
    assert len({Path(name, "model.safetensors").read_bytes() for name in ("by recipe", "by target", "built")}) == 1


def test_a_plan_makes_room_for_the_tower(run_json, tiny_model):
    source = tiny_model("qwen3_5_moe", full=True)
    size = run_json("quantize", source, "--keep-vision", "--dry-run")["bytes"]
    run_json("plan", source, "-o", "recipe.json", "--target-size", size, "--keep-vision", *TARGET[2:])
    assert (
        0.98 * size
        < run_json("quantize", source, "--recipe", "recipe.json", "--keep-vision", "--dry-run")["bytes"]
        <= size
    )


@pytest.mark.parametrize("command", ["plan", "quantize", "build"])
def test_ranges_and_prices_are_the_same_in_each_command(run, run_json, command):
    words = [command, "src", *TARGET[:2], "--calibration", "text.txt", "--dry-run"]
    for tokens in -5, 99999999999:
        assert "from 1 to 16,777,216" in run(*words, "--calibration-tokens", tokens, status=2).stderr
    assert "--adapter is empty" in run(*words, "--adapter", "", status=2).stderr
    details = {phase["name"]: phase["detail"] for phase in run_json(*words)["needs"]["phases"]}
    assert details["measure"].endswith(" of 899 tokens"), "half of what the file holds"
    assert command == "plan" or details["calibrate"].endswith("1,799 tokens")


def test_build_scores_tasks_as_eval_does_and_shows_them_on_the_card(run_json):
    items = [{"query": f"Item {i} is", "choices": ["red", "a green one", "blue"], "gold": i % 3} for i in range(12)]
    Path("quiz").mkdir()
    write({"quiz/colours.jsonl": "\n".join(map(json.dumps, items))})
    tasks = ["--tasks", Path("quiz/colours.jsonl").absolute(), "--max-items", 9]
    built = run_json("build", "src", "-o", "out", *TARGET, "--calibration-tokens", 256, *SCORING[2:], *tasks)
    assert built["builds"][0]["kl"]["mean"] > 0
    (ours,), (alone,) = built["evaluation"]["tasks"], run_json("eval", "out", "--teacher", "src", *tasks)["tasks"]
    assert (ours["items"], ours["models"][0]) == (9, alone["models"][0])
    card = Path("out/README.md").read_text()
    assert "--tasks colours.jsonl --max-items 9" in card
    assert "quiz" not in card + Path("out/bitsmith.json").read_text()


@pytest.mark.parametrize("overlaps", [False, True])
def test_the_card_says_whether_calibration_read_the_scored_text(run, overlaps):
    if overlaps:
        write({"held.txt": Path("text.txt").read_text()[:-200]})
    log = run("build", "src", "-o", "out", *TARGET, "--calibration", "text.txt", *SCORING).stderr
    card = Path("out/README.md").read_text()
    assert ("which calibration did not read" in card) != overlaps
    assert ("% of which calibration read too" in card) == ("is also calibration text" in log) == overlaps


@pytest.mark.parametrize("adapter", [False, True], ids=["alone", "over an adapter"])
def test_a_chat_template_acts_as_if_the_source_had_it(run, run_json, tiny_model, adapter):
    template = "{% for m in messages %}<<{{ m.role }}: {{ m.content }}>>{% endfor %}"
    turns = [
        [{"role": "user", "content": f"Count from {i}."}, {"role": "assistant", "content": "No."}] for i in range(60)
    ]
    write({"mended/t.jinja": template, "chats.jsonl": "\n".join(json.dumps({"messages": chat}) for chat in turns)})
    source, flags = tiny_model("llama"), ["--calibration", "chats.jsonl", "--calibration-tokens", 256]
    shutil.copytree(source, "edited")
    write({"edited/chat_template.jinja": template})
    if adapter:
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False)).save_pretrained("lora")
        flags += ["--adapter", "lora"]
    given = ["--chat-template", "mended/t.jinja"]
    run("build", source, "-o", "out", *TARGET, *flags, *SCORING, *given)
    run("quantize", "edited", "-o", "expected", *TARGET, *flags)
    assert Path("out/model.safetensors").read_bytes() == Path("expected/model.safetensors").read_bytes()
    tokenizer = transformers.AutoTokenizer.from_pretrained("out")
    assert tokenizer.apply_chat_template(turns[0], tokenize=False) == "<<user: Count from 0.>><<assistant: No.>>"
    assert "--chat-template t.jinja" in Path("out/README.md").read_text()

    scoring = ["eval", "out", "--text", "chats.jsonl", *SCORING[2:], *flags[4:], "--teacher"]
    assert run_json(*scoring, source, *given)["models"] == run_json(*scoring, "edited")["models"]


@pytest.mark.parametrize("text", ["{% for %}", "", '{"chat_template": 1}'])
def test_a_file_that_is_no_chat_template_is_refused(run, text):
    write({"t.jinja": text})
    (line,) = run("quantize", "src", "-o", "out", "--chat-template", "t.jinja", status=1).stderr.splitlines()
    assert "t.jinja" in line
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize("flags", [["-q", "--q-bits", 3], ["--dtype", "float32"]])
def test_the_card_of_convert_has_a_command_that_gives_its_bytes(run, tiny_model, flags):
    shutil.copytree(tiny_model("granitemoe"), "granite")
    run("convert", "--hf-path", "granite", *flags)
    run(*json.loads(Path("mlx_model/bitsmith.json").read_text())["command"][1:])
    assert tree("OUT") == tree("mlx_model")
