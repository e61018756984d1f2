"""A kill at any moment changes no input, loses no model, and leaves nothing behind once the command has run again.

BITSMITH_KILLS is the number of kills at random moments for each kind of output.
"""

import itertools
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
from conftest import ROOT
from workspaces import CALIBRATED, fill_workspace, start, tree, write

KILLS = int(os.environ.get("BITSMITH_KILLS", "5"))
USER_FILES = {"notes.txt": b"mine", "my-lora.safetensors": b"mine too"}


@pytest.fixture(autouse=True)
def _workspace(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fill_workspace(run, layers=1)
    write({"src/additional_chat_templates/tool_use.jinja": "{{ messages }}"})


def model_files(folder):
    """Without the work folder."""
    return {name: data for name, data in tree(folder).items() if isinstance(data, bytes) and ".partial-" not in name}


class Build:
    """A command that writes builds/out: a new folder, or one with an earlier model and some files of the user's."""

    def __init__(self, run, command, overwrite):
        self.run, self.overwrite = run, overwrite
        self.command = [*command, "-o", "builds/out", *["--overwrite"] * overwrite]
        Path("before").mkdir()
        if overwrite:
            run("quantize", "src", "-o", "before/out", "--bits", 8)
            for name, data in USER_FILES.items():
                Path("before/out", name).write_bytes(data)
        self.old = model_files("before/out")
        self.inputs = self.read_inputs()
        self.reset()
        began = time.monotonic()
        run(*self.command, "--threads", 1)
        self.seconds = time.monotonic() - began
        self.new, self.expected = model_files("builds/out"), tree("builds")

    def read_inputs(self):
        return {name: data for name, data in tree().items() if not name.startswith("builds")}

    def reset(self):
        shutil.rmtree("builds", ignore_errors=True)
        shutil.copytree("before", "builds")

    def check_after_kill(self):
        """Returns whether the new model was whole but not yet in place."""
        found, anywhere = model_files("builds/out"), set(tree("builds").values())
        if "config.json" in found:
            assert found in (self.old, self.new), "a mixture would load"
        if found != self.new:
            assert set(self.old.values()) <= anywhere, "the old model is lost"
        if found != self.old:
            assert set(self.new.values()) <= anywhere, "the new model is lost"
        finishing = any(Path("builds").rglob("publish.saved")) and found != self.new
        # Once the model is in place, the output may be occupied like that of any finished run.
        statuses = (0, 1) if found == self.new and not self.overwrite else (0,)
        weights = [path.stat().st_mtime_ns for path in Path("builds").rglob("model.safetensors")]
        self.run(*self.command, "--threads", 1, status=statuses)
        if finishing:
            assert Path("builds/out/model.safetensors").stat().st_mtime_ns in weights, "it was computed again"
        assert tree("builds") == self.expected
        assert self.read_inputs() == self.inputs
        return finishing


def kill_at_each_change(program, faults, command, prepare):
    """Yields after each kill, until the command gets through."""
    for change in itertools.count(1):
        prepare()
        with start(program, *command, env=faults | {"KILL_AT_CHANGE": str(change)}) as process:
            log = process.stderr.read()
        if process.returncode == 0:
            return
        assert process.returncode == -signal.SIGKILL, log
        yield


@pytest.mark.parametrize(
    ("command", "overwrite"),
    [
        (["quantize", "src", *CALIBRATED], False),
        (["quantize", "src", *CALIBRATED], True),
        (["dequantize", "src"], True),
        (["synth", "tiny.json"], False),
    ],
    ids=["quantize", "quantize --overwrite", "dequantize --overwrite", "synth"],
)
def test_a_kill_at_every_rename_and_removal(program, run, faults, figure, command, overwrite):
    build = Build(run, command, overwrite)
    finishing = [build.check_after_kill() for _ in kill_at_each_change(program, faults, build.command, build.reset)]
    # A new folder arrives in one rename.
    assert sum(finishing) >= (len(build.new) - len(USER_FILES) if overwrite else 1)
    figure("kills at the renames and removals of one command", len(finishing))


def test_a_ladder_killed_at_every_rename_and_removal_ends_the_same(program, run, faults, figure):
    shutil.copy(ROOT / "LICENSE", "held.txt")
    command = ["build", "src", "-o", "builds/out-{}", "--target-bpw", 5, 6, *CALIBRATED, "--text", "held.txt"]
    command += ["--probes", 2, "--probe-tokens", 32, "--max-tokens", 64, "--context", 32, "--no-cache"]
    printed, expected, kills = run(*command).stdout, tree("builds"), 0
    for _ in kill_at_each_change(program, faults, command, lambda: shutil.rmtree("builds")):
        for config in Path("builds").glob("out-?/config.json"):
            assert tree(config.parent).items() == {
                (name.partition("/")[2], data) for name, data in expected.items() if f"{config.parent.name}/" in name
            }
        rerun = run(*command, "--threads", 1, status=(0, 1) if Path("builds/out-6").exists() else 0)
        assert rerun.stdout == ("" if rerun.returncode else printed)
        assert tree("builds") == expected
        kills += 1
    assert figure("kills at the renames and removals of a ladder", kills) > 50


@pytest.mark.parametrize("overwrite", [False, True], ids=["new", "--overwrite"])
def test_kills_at_random_moments(program, run, overwrite):
    build = Build(run, ["quantize", "src", *CALIBRATED], overwrite)
    chance, landed = random.Random(overwrite), 0
    while landed < KILLS:
        build.reset()
        with start(program, *build.command) as process:
            time.sleep(chance.uniform(0, build.seconds))
            process.send_signal(chance.choice([signal.SIGKILL, signal.SIGTERM]))
            log = process.stderr.read()
        assert process.returncode <= 0, log
        if process.returncode < 0:
            build.check_after_kill()
            landed += 1


def test_a_killed_write_of_one_file_leaves_the_old_one_and_nothing_after_a_rerun(program, run, faults):
    write({"ids.json": "[1, 2]", "logits": "old"})
    command = ["logits", "--model", "src", "--ids", "ids.json", "-o", "logits", "--overwrite"]
    names, kills = tree().keys(), 0
    for _ in kill_at_each_change(program, faults, command, lambda: write({"logits": "old"})):
        assert Path("logits").read_text() == "old"
        run(*command)
        assert tree().keys() == names
        kills += 1
    assert kills > 0


@pytest.fixture
def half_moved(program, run, faults):
    """A run that was killed with the old model set aside and a part of the new one moved in."""
    build = Build(run, ["quantize", "src"], overwrite=True)
    staged = Path("builds/out/.partial-bitsmith/weights")
    for _ in kill_at_each_change(program, faults, build.command, build.reset):
        if Path("builds/out/.partial-bitsmith/publish.saved").exists() and not (staged / "tokenizer.json").exists():
            break
    return build, staged


@pytest.mark.parametrize("lost", [None, "model.safetensors", "config.json", "."])
def test_a_move_that_was_cut_short_is_undone_whatever_is_lost(run, half_moved, lost):
    build, staged = half_moved
    if lost:
        shutil.rmtree(staged) if lost == "." else (staged / lost).unlink()
    assert "--overwrite" in run("quantize", "src", "-o", "builds/out", "--bits", 3, status=1).stderr
    assert model_files("builds/out") == build.old
    run(*build.command)
    assert tree("builds") == build.expected


@pytest.mark.parametrize("name", ["config.json", "README.md", "tokenizer.json"])
def test_the_earlier_model_waits_while_a_file_is_in_its_way(run, half_moved, name):
    build, _ = half_moved
    write({f"builds/out/{name}": "mine"})
    assert f"{name} is in the way" in run(*build.command, status=1).stderr
    assert {b"mine", *build.old.values()} <= set(tree("builds").values())
    Path("builds/out", name).unlink()
    run(*build.command)
    assert tree("builds") == build.expected
