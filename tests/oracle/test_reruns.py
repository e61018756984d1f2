"""What a rerun reuses of the work folder: all that is whole and that its flags do not touch, and nothing else."""

import json
import os
import re
import shutil
import signal
from pathlib import Path

import pytest
from conftest import ROOT
from workspaces import CALIBRATED, go_on, start, tree, write

PROBES = ["--probes", 4, "--probe-tokens", 32]
SCORING = ["--text", "held.txt", "--max-tokens", 4096, "--context", 32]
BUILD = ["build", "src", "-o", "out-{}", *CALIBRATED, *PROBES, *SCORING, "--no-cache", "--target-bpw"]
WORK = Path("out-{}.partial-bitsmith")


@pytest.fixture(autouse=True)
def _held_out_text(own_workspace):
    shutil.copy(ROOT / "LICENSE", "held.txt")


def kill_at_line(program, pattern, *command):
    with start(program, *command) as process:
        assert any(re.search(pattern, line) for line in process.stderr)
        process.kill()
    assert process.returncode < 0, "the kill came too late"


def kill_once_saved(program, faults, record, *command):
    """Kills the command at the first rename or removal after that record is there."""
    for change in range(1, 100):
        with start(program, *command, env=faults | {"KILL_AT_CHANGE": str(change)}) as process:
            process.stderr.read()
        assert process.returncode < 0
        if list(Path().glob(record)):
            return


def computed(log):
    return re.findall(r"^(Measuring|Calibrating) (?:\d+ tensors )?on", log, re.MULTILINE)


def fresh(run, *command):
    """The first output of an unbroken run."""
    run(*["fresh" if word == "out-{}" else word for word in command])
    return tree("fresh")


def damage(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        byte = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte[0] ^ 1]))


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ([5, "--repo", "me/name", "--max-memory", "1GB"], []),
        ([6, 5], ["Calibrating"]),
        ([5, "--set", "attention=8"], ["Calibrating"]),
        ([5, "--dtype", "float16"], ["Measuring", "Calibrating"]),
    ],
    ids=["card", "another size", "bits", "type"],
)
def test_other_flags_redo_only_the_steps_that_they_touch_and_lose_none(program, run, flags, steps):
    kill_at_line(program, r"\] evaluate", *BUILD, 5)
    assert computed(run(*BUILD, *flags).stderr) == steps
    if flags[0] == 5:
        assert tree("out-5") == fresh(run, *BUILD, *flags)
    assert WORK.exists() == ("--set" in flags or "--dtype" in flags)
    if WORK.exists():
        assert computed(run(*BUILD, 5, "--overwrite").stderr) == []
        assert not WORK.exists()


@pytest.mark.parametrize("name", ["weights/model.safetensors", "weights.saved", "measurements.saved"])
def test_damaged_work_is_computed_again(program, run, name):
    kill_at_line(program, r"\] evaluate", *BUILD, 5)
    damage(WORK / name)
    assert "is damaged" in run(*BUILD, 5).stderr
    assert tree("out-5") == fresh(run, *BUILD, 5)
    assert not WORK.exists()


def test_a_rerun_has_the_sources_new_licence_and_not_one_that_is_gone(program, run):
    write({"src/NOTICE": "Old."})
    kill_at_line(program, r"\] evaluate", *BUILD, 5)
    write({"src/LICENSE": "Terms."})
    Path("src/NOTICE").unlink()
    assert computed(run(*BUILD, 5).stderr) == []
    assert tree("out-5") == fresh(run, *BUILD, 5)
    assert Path("out-5/LICENSE").read_text() == "Terms."


def test_a_copy_of_the_source_or_the_text_costs_no_work(program, run):
    kill_at_line(program, r"\] evaluate", *BUILD, 5)
    Path("src").rename("first")
    shutil.copytree("first", "src", copy_function=shutil.copyfile)
    Path("text.txt").rename("moved.txt")
    assert computed(run(*["moved.txt" if word == "text.txt" else word for word in BUILD], 5).stderr) == []


@pytest.mark.parametrize("damaged", [False, True])
def test_a_disk_that_fills_between_two_sizes_costs_nothing(run, faults, damaged):
    assert "No space left" in run(*BUILD, 5, 6, env=faults | {"FULL_AT": "out-6"}, status=1).stderr
    if damaged:
        damage(WORK / "weights-2/model.safetensors")
    write({"src/LICENSE": "Terms."})
    result = run(*BUILD, 5, 6, "--json")
    assert Path("out-5/LICENSE").exists()
    assert computed(result.stderr) == ["Calibrating"] * damaged
    assert [build["path"] for build in json.loads(result.stdout)["builds"]] == ["out-5", "out-6"]
    assert tree("out-6")["model.safetensors"] == fresh(run, *BUILD, 6)["model.safetensors"]
    assert not WORK.exists()


def test_a_rerun_leaves_a_model_that_has_taken_a_delivered_ones_place(run, faults):
    run(*BUILD, 5, 6, env=faults | {"FULL_AT": "out-6"}, status=1)
    run("quantize", "src", "-o", "out-5", "--overwrite")
    newer = tree("out-5")
    assert "out-5 exists" in run(*BUILD, 5, 6, status=1).stderr
    assert tree("out-5") == newer
    assert computed(run(*BUILD, 6).stderr) == []


def test_a_rerun_takes_no_file_of_the_users_for_one_that_it_moved(run, faults):
    run(*BUILD, 5, 6, env=faults | {"FULL_AT": "out-6"}, status=1)
    write({"out-6/README.md": "Mine."})
    assert "out-6 exists" in run(*BUILD, 5, 6, status=1).stderr
    assert tree("out-6") == {"README.md": b"Mine."}


def test_a_ladder_keeps_other_commands_from_its_outputs(program, run):
    with start(program, *BUILD, 5, 6) as process:
        assert any("] measure" in line for line in process.stderr)
        process.send_signal(signal.SIGSTOP)
        refusal = run("quantize", "src", "-o", "out-6", status=(0, 1)).stderr
        assert go_on(process)[0] == 0
    assert "another run is writing out-6" in refusal
    assert not list(Path().glob("*.partial-bitsmith"))


def test_a_size_may_lie_on_another_disk(run, faults):
    run(*BUILD, 5, env=faults | {"OTHER_DISK": "out-5"})
    assert tree("out-5") == fresh(run, *BUILD, 5)


@pytest.mark.parametrize("output", [["-o", "recipe.json"], []], ids=["to a file", "printed"])
def test_unfinished_probes_lie_in_the_work_folder(program, run, faults, output):
    run("synth", "tiny.json", "-o", "src", "--layers", 6, "--overwrite")
    command = ["plan", "src", "--target-bpw", 5, *CALIBRATED, *PROBES, "--json"]
    kill_once_saved(program, faults, "**/*.partial-bitsmith/measurements.saved", *command, *output)
    assert all(entry.stat().st_size < 200 for entry in Path("cache").glob("*.bitsmith-cache"))
    result = run(*command, *output)
    assert "Resuming the measurements after layer" in result.stderr
    assert result.stdout == run(*command, "--no-cache").stdout
    assert not list(Path().rglob("*.partial-bitsmith"))


def test_cached_measurements_serve_only_the_same_text_and_method(run_json):
    def cached(*flags):
        return run_json("plan", "src", *PROBES, *flags)["measurements_cached"]

    assert not cached("--target-bpw", 5, *CALIBRATED)
    assert cached("--target-bpw", 6, "--set", "attention=8", *CALIBRATED)
    assert not cached("--target-bpw", 5, *CALIBRATED[:2], "--method", "search")
    assert not cached("--target-bpw", 5, *CALIBRATED, "--dtype", "float16")
    write({"text.txt": Path("text.txt").read_text().swapcase()})
    assert not cached("--target-bpw", 5, *CALIBRATED)
