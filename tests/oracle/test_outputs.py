"""No command changes an input or a file of the user's, and saved work is found, locked and dropped only with a word."""

import json
import os
import resource
import shutil
import subprocess
from pathlib import Path

import pytest
from workspaces import CALIBRATED, CONFIG, fault_environment, fill_workspace, go_on, paused_calibration, tree, write

COMMIT = "0123456789abcdef0123456789abcdef01234567"
REPOSITORY = Path("hub/models--org--name")
SNAPSHOT = REPOSITORY / "snapshots" / COMMIT
PLAN = ["plan", "src", "--target-bpw", 5, "--probe-tokens", 32, "--calibration", "text.txt"]
EVAL = ["eval", "build", "--teacher", "src", "--text", "text.txt", "--context", 16, "--max-tokens", 32]
LOGITS = ["logits", "--model", "src", "--ids", "ids.json"]
FOLDER_COMMANDS = [["quantize", "src"], ["dequantize", "src"], ["synth", "src/config.json"]]


@pytest.fixture(autouse=True)
def _workspace(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_workspace(run)
    write({"ids.json": "[1, 2]"})


@pytest.fixture
def deep_source(run):
    shutil.rmtree("src")
    fill_workspace(run, layers=24)


@pytest.fixture
def refused(run):
    """refused(*command) checks that it fails at once with one line and changes nothing, and returns the line."""

    def check(*command):
        before = tree()
        error = run(*command, status=(1, 2)).stderr
        assert error.count("\n") == 1, error
        assert tree() == before
        return error

    return check


def make_snapshot():
    """A copy of src as the hub's cache lays it out."""
    shutil.copytree("src", REPOSITORY / "blobs")
    SNAPSHOT.mkdir(parents=True)
    for name in os.listdir("src"):
        (SNAPSHOT / name).symlink_to(f"../../blobs/{name}")


@pytest.mark.parametrize("command", FOLDER_COMMANDS, ids=lambda command: command[0])
def test_the_source_is_refused_by_any_path(refused, command):
    write({"deep/er/file": ""})
    Path("link").symlink_to("src")
    Path("down").symlink_to("deep/er")
    for path in "src/", "missing/../src", "missing/../link/.", "missing/../down/../../src", Path("src").absolute():
        for flags in [], ["--overwrite"]:
            assert "is the source" in refused(*command, "-o", path, *flags)
    assert "is the source" in refused(*command, "-o", "src/additional_chat_templates")


def test_convert_resolves_its_output(run, refused):
    convert = ["convert", "--hf-path", "src", "-q", "--mlx-path"]
    assert "is the source" in refused(*convert, "missing/../src")
    run(*convert, "missing/../out")
    assert "another --mlx-path" in refused(*convert, "missing/../out")
    assert Path("out/config.json").exists()
    assert not Path("missing").exists()


@pytest.mark.parametrize("link", [os.link, os.symlink])
def test_a_folder_that_shares_the_files_of_the_source_is_refused(refused, link):
    Path("real").mkdir()
    for path in list(Path("src").iterdir()):
        link(path.rename(Path("real", path.name).absolute()), path)
    assert "which this command reads" in refused("quantize", "src", "-o", "real", "--overwrite")


def test_a_model_may_be_written_inside_or_above_its_inputs(run):
    before = tree()
    run("quantize", "src", "-o", "src/4bit", *CALIBRATED)
    for _ in range(2):
        run("quantize", "src", "-o", ".", "--overwrite", *CALIBRATED)
    assert tree().items() >= before.items()
    assert Path("model.safetensors").read_bytes() == Path("src/4bit/model.safetensors").read_bytes()


def test_no_input_goes_with_the_earlier_model_or_the_work_folder(run, refused):
    run("quantize", "src", "-o", "out")
    quantize = ["quantize", "src", "-o", "out", "--overwrite"]
    assert "out/README.md" in refused(*quantize, "--calibration", "out/README.md")
    shutil.copytree("src", "out.partial-bitsmith")
    assert "work folder" in refused("quantize", "out.partial-bitsmith", "-o", "out", "--overwrite")


@pytest.mark.parametrize(
    ("command", "other_input"),
    [
        ([*PLAN, "--overwrite", "-o"], "text.txt"),
        ([*PLAN, "--overwrite", "--chart"], "text.txt"),
        ([*EVAL, "--overwrite", "--chart"], "build/README.md"),
        ([*EVAL, "--overwrite", "--tasks", "ids.json", "--chart"], "ids.json"),
        ([*LOGITS, "-o"], "ids.json"),
    ],
    ids=["plan -o", "plan --chart", "eval model", "eval tasks", "logits"],
)
def test_no_output_file_is_an_input(run, refused, command, other_input):
    run("quantize", "src", "-o", "build")
    os.link("src/model.safetensors", "hard")
    os.symlink(other_input, "soft")
    for path in other_input, "hard", "soft", "missing/../src/config.json", "src/added_tokens.json":
        assert "which this command reads" in refused(*command, path)


def test_logits_replace_only_logits_unasked(run, refused):
    write({"thesis.txt": "Years of work.", "empty": ""})
    assert "--overwrite" in refused(*LOGITS, "-o", "thesis.txt")
    for flags in ["empty"], ["empty"], ["thesis.txt", "--overwrite"]:
        run(*LOGITS, "-o", *flags)
    assert Path("thesis.txt").read_bytes() == Path("empty").read_bytes()


def test_a_replaced_model_is_no_stray_file_of_the_new_one(run):
    run("quantize", "src", "-o", "out")
    assert not json.loads(run("quantize", "src", "-o", "out", "--bits", 3, "--overwrite", "--json").stdout)["problems"]


def test_a_card_stays_if_the_new_model_has_none(run):
    run("dequantize", "src", "-o", "out")
    write({"out/README.md": "---\ntitle: my notes\n---\n"})
    run("dequantize", "src", "-o", "out", "--overwrite")
    assert "my notes" in Path("out/README.md").read_text()


def test_a_card_that_is_an_input_is_not_updated(run, refused):
    run("quantize", "src", "-o", "build")
    assert "which this command reads" in refused(*EVAL, "--text", "build/README.md", "--update-card")


def test_results_may_lie_beside_a_model_without_costing_its_cached_ones(run):
    run(*PLAN, "-o", "src/recipe.json")
    assert "saved measurements" in run(*PLAN, "-o", "src/recipe.json", "--overwrite").stderr
    write({"src/additional_chat_templates/tool_use.jinja": "{{ messages }}"})
    assert "saved measurements" not in run(*PLAN).stderr


def test_nothing_is_written_into_a_hub_cache(refused):
    make_snapshot()
    for folder in SNAPSHOT, SNAPSHOT / "4bit", REPOSITORY / "blobs":
        assert "Hugging Face cache" in refused("quantize", "src", "-o", folder, "--overwrite")
    assert "Hugging Face cache" in refused(*LOGITS, "-o", SNAPSHOT / "model.safetensors")
    write({SNAPSHOT / "bitsmith.json": "{}"})
    assert "Hugging Face cache" in refused("eval", SNAPSHOT, *EVAL[2:], "--update-card")


def test_every_command_that_reads_a_hub_name_takes_its_revision(run):
    make_snapshot()
    run("quantize", "src", "-o", "build")
    offline = {"HF_HUB_CACHE": str(REPOSITORY.parent.absolute()), "HF_HUB_OFFLINE": "1"}
    for command in (
        [PLAN[0], "org/name", *PLAN[2:]],
        [*EVAL[:3], "org/name", *EVAL[4:]],
        ["convert", "--hf-path", "org/name"],
        ["dequantize", "org/name", "-o", "whole"],
        ["report", "org/name"],
    ):
        run(*command, "--revision", "no-such-tag", env=offline, status=1)
        run(*command, "--revision", COMMIT, env=offline)


def test_the_card_names_a_base_model_only_if_the_hub_has_it(run):
    make_snapshot()
    shutil.copytree("src", "models/mine")
    run("quantize", "models/mine", "-o", "local")
    run("quantize", SNAPSHOT, "-o", "cached")
    assert "base_model" not in Path("local/README.md").read_text()
    assert 'base_model: "org/name"\n' in Path("cached/README.md").read_text()
    assert f"quantize org/name -o OUT --revision {COMMIT}" in Path("cached/README.md").read_text()


@pytest.mark.parametrize("command", FOLDER_COMMANDS, ids=lambda command: command[0])
def test_overwrite_replaces_nothing_in_a_folder_without_a_model(run, refused, command):
    for name in "config.json", "tokenizer.json", "model.safetensors":
        write({f"out/{name}": "{}"})
        assert f"out/{name} is no part of an earlier model" in refused(*command, "-o", "out", "--overwrite")
        Path("out", name).unlink()
    write({"out/LICENSE": "mine", "out/vocab.json": "mine", "out/my-lora.safetensors": "mine"})
    before = tree("out")
    run(*command, "-o", "out", "--overwrite")
    assert tree("out").items() > before.items()


def test_a_clash_with_a_copied_file_is_found_before_planning(refused):
    write({"src/LICENSE": "theirs", "out/LICENSE": "mine"})
    for flags in [], ["--dry-run"]:
        assert "out/LICENSE" in refused("quantize", "src", "-o", "out", "--overwrite", "--target-bpw", 5, *flags)


@pytest.mark.parametrize("listed", [True, False], ids=["with its list of files", "without"])
def test_overwrite_takes_away_the_earlier_model_and_nothing_else(run, listed):
    shutil.copytree("src", "first")
    write({"first/special_tokens_map.json": "{}", "first/additional_chat_templates/rag.jinja": "{{ messages }}"})
    run("quantize", "first", "-o", "out", "--bits", 8)
    if not listed:
        Path("out/bitsmith.json").unlink()
        Path("out/model.safetensors").rename("out/model-00001-of-00001.safetensors")
    mine = {"my-lora.safetensors": "1", "licenses.csv": "2", "LICENSE": "3", "adapters/config.json": "4"}
    run("quantize", "src", "-o", "expected")
    for folder in "out", "expected":
        write({f"{folder}/{name}": text for name, text in mine.items()})
    run("quantize", "src", "-o", "out", "--overwrite")
    assert tree("out") == tree("expected")


def test_a_list_of_files_leads_nowhere_outside_its_folder(run):
    run("quantize", "src", "-o", "out")
    write({"other/model.safetensors": "mine"})
    Path("out/bitsmith.json").unlink()
    names = ["model.safetensors", "../other/model.safetensors", str(Path("other/model.safetensors").absolute())]
    write({"out/model.safetensors.index.json": json.dumps({"weight_map": dict(enumerate(names))})})
    run("quantize", "src", "-o", "out", "--overwrite")
    assert Path("other/model.safetensors").read_text() == "mine"


def test_an_unwritable_output_is_found_before_the_work(run, refused):
    run("quantize", "src", "-o", "build")
    locked = Path("locked")
    locked.mkdir(mode=0o500)
    if os.access(locked, os.W_OK):
        locked = Path("/proc")  # not even root can add a file there
    for command in [*PLAN, "-o"], [*EVAL, "--chart"], [*LOGITS, "-o"], ["quantize", "src", "--target-bpw", 5, "-o"]:
        assert str(locked) in refused(*command, locked / "result")


def test_the_disk_for_work_files_is_checked_before_a_long_text_is_read(run, refused):
    tokens, hidden = 2**24, 16_384
    if shutil.disk_usage(".").free > 4 * 4 * tokens * hidden:
        pytest.skip("this disk has room for the largest calibration that the test can ask for")
    write({"wide.json": json.dumps(CONFIG | {"hidden_size": hidden, "num_hidden_layers": 1})})
    run("synth", "wide.json", "-o", "wide")
    write({"text.txt": Path("text.txt").read_text() * 1000})
    os.truncate("text.txt", 10**8)
    flags = ["--calibration", "text.txt", "--calibration-tokens", tokens, "--max-memory", "100GB"]
    assert "of space left" in refused("quantize", "wide", "-o", "out", *flags)


def test_a_cache_that_cannot_be_written_is_a_warning(run):
    assert "BITSMITH_CACHE" in run(*PLAN, env={"BITSMITH_CACHE": "text.txt/cache"}).stderr


def test_a_limit_on_file_size_is_an_error_not_a_signal(program):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))

    command = [program, "quantize", "src", "-o", "out"]
    result = subprocess.run(command, capture_output=True, text=True, preexec_fn=limit, check=False)
    assert result.returncode == 1
    assert "ulimit -f" in result.stderr


@pytest.mark.usefixtures("deep_source")
class TestDuringARun:
    @pytest.mark.parametrize("change", ["rewritten", "cut short", "template"])
    def test_a_source_that_changes_is_an_error(self, program, run, change):
        run("synth", "tiny.json", "-o", "other", "--layers", 24, "--seed", 1)
        name = "src/chat_template.jinja" if change == "template" else "src/model.safetensors"
        with paused_calibration(program) as process, Path(name).open("r+b") as file:
            if change == "cut short":
                file.truncate(1000)
            else:
                file.write(Path("other/model.safetensors").read_bytes())
                file.flush()
            status, log = go_on(process)
        assert status == 1
        assert log.splitlines()[-1].startswith(f"error: {name} ")
        assert "during the run" in log
        assert not Path("out").exists()

    @pytest.mark.parametrize("flock", [True, False], ids=["flock", "record locks"])
    def test_the_lock_and_the_saved_work_outlast_mkdir(self, program, run, tmp_path, flock):
        env = {} if flock else fault_environment(tmp_path) | {"NO_LOCKS": "flock"}
        with paused_calibration(program, env=env):
            Path("out").mkdir()
            assert "another run is writing" in run("quantize", "src", "-o", "out", env=env, status=1).stderr
        assert "Resuming after layer" in run("quantize", "src", "-o", "out", *CALIBRATED, env=env).stderr
        assert not list(Path().rglob("*.partial-bitsmith"))

    def test_a_model_that_appears_is_not_replaced_and_the_new_one_waits(self, program, run):
        with paused_calibration(program) as process:
            shutil.copytree("src", "out")
            status, log = go_on(process)
        assert (status, tree("out")) == (1, tree("src")), log
        log = run("quantize", "src", "-o", "out", *CALIBRATED, "--overwrite").stderr
        assert "resuming with the finished model" in log
        assert "Calibrating" not in log

    def test_saved_work_outlasts_a_mistake_and_other_commands_until_overwrite(self, program, run):
        with paused_calibration(program):
            pass
        shutil.copytree("out.partial-bitsmith", "copy.partial-bitsmith")
        saved = tree("out.partial-bitsmith")
        run("quantize", "src", "-o", "out", "--set", "no_such_module=4", status=(1, 2))
        assert "keeps the work saved by another command" in run("quantize", "src", "-o", "out").stderr
        assert tree("out.partial-bitsmith") == saved
        assert "Resuming after layer" in run("quantize", "src", "-o", "out", *CALIBRATED, "--overwrite").stderr
        assert "warning: dropping the work saved in" in run("dequantize", "src", "-o", "copy", "--overwrite").stderr
        assert not list(Path().rglob("*.partial-bitsmith"))


def test_a_disk_without_locks_is_a_warning(run, tmp_path):
    log = run("quantize", "src", "-o", "out", env=fault_environment(tmp_path) | {"NO_LOCKS": "all"}).stderr
    assert log.count("no file locks") == 1
    assert Path("out/config.json").exists()
