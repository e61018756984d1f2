"""One job on several ranks, over MLX's ring on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from workspaces import CALIBRATED, tree

ROOT = Path(__file__).resolve().parents[2]
BUILD = ["--target-bpw", 4.5, "--calibration-tokens", 4200, "--probe-tokens", 64, "--probes", 5, "--max-tokens", 384]
BUILD += ["--context", 64, "--no-cache", "--device", "cpu"]

pytestmark = pytest.mark.usefixtures("plugin", "own_workspace")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def started(program, commands, folders=None):
    """A process for each command, with the variables that mlx.launch would give it."""
    Path("hosts.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in free_ports(len(commands))]))
    ranks = []
    try:
        for rank, command in enumerate(commands):
            env = os.environ | {"MLX_RANK": str(rank), "MLX_HOSTFILE": str(Path("hosts.json").resolve())}
            words = [str(word) for word in (program, *command, "--threads", 1)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            ranks.append(subprocess.Popen(words, env=env, cwd=folders and folders[rank], **pipes))
            # A rank that finds its neighbour not yet listening waits for a second.
            time.sleep(0.05)
        yield ranks
    finally:
        for process in ranks:
            process.kill()
            process.communicate()


def finish(ranks, status=0):
    """The standard output and error of each."""
    results = [process.communicate(timeout=300) for process in ranks]
    assert [process.returncode for process in ranks] == [status] * len(ranks), results
    return results


def together(program, count, *command):
    with started(program, [command] * count) as ranks:
        first, *others = finish(ranks)
    assert others == [("", "")] * (count - 1)
    return first


def wait_for(path, process):
    while not Path(path).exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.001)


def rank_folders():
    return list(Path("cache").glob("bitsmith-rank-*"))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_any_number_of_ranks_write_the_same_bytes_also_after_one_is_killed(program, run, family):
    run("synth", ROOT / f"tests/data/configs/{family}.json", "-o", "model", "--layers", 4)
    command = ["build", "model", *BUILD, "-o"]
    run(*command, "1")
    for count in (2, 3):
        assert f"first of {count} ranks" in together(program, count, *command, count)[1]
        assert tree(str(count)) == tree("1")
    assert not rank_folders()

    # A rank dies while measuring and another while calibrating, and each time another number of ranks goes on.
    for count, victim, saved in [(2, 1, "measurements.saved"), (3, 0, "scratch.saved")]:
        with started(program, [[*command, "out"]] * count) as ranks:
            wait_for(f"out.partial-bitsmith/{saved}", ranks[0])
            ranks[victim].send_signal(signal.SIGKILL)
            for _, log in finish(ranks[:victim] + ranks[victim + 1 :], status=1):
                assert "another rank has stopped" in log.splitlines()[-1]
        assert not Path("out").exists()
    assert "Resuming after layer" in together(program, 2, *command, "out")[1]
    assert tree("out") == tree("1")
    assert not rank_folders()
    assert not list(Path().glob("*.partial-bitsmith"))


def test_a_job_begun_on_unlike_devices_names_both_and_resumes_on_one(program, run, monkeypatch):
    # These kernels have no bf16 products, so only the other rank makes measuring keep an exact teacher.
    monkeypatch.setenv("BITSMITH_ISA", "portable")
    run("synth", "tiny.json", "-o", "model", "--layers", 8)
    command = ["quantize", "model", "--target-bpw", 5, *CALIBRATED, "--probe-tokens", 128, "--no-cache", "-o"]

    def on_both(output):
        return started(program, [[*command, output, "--device", device] for device in ("cpu", "mlx-cpu")])

    def record(output):
        return json.loads(Path(output, "bitsmith.json").read_text())

    with on_both("whole") as ranks:
        finish(ranks)
    assert record("whole")["device"] == "MLX's CPU device (mlx-cpu+portable) and the CPU (portable)"
    assert "same weights" not in Path("whole/README.md").read_text()
    with on_both("out") as ranks:
        wait_for("out.partial-bitsmith/measurements.saved", ranks[0])
    assert "Resuming the measurements" in run(*command, "out", "--device", "cpu").stderr
    assert record("out")["plan"]["predicted_kl"] == pytest.approx(record("whole")["plan"]["predicted_kl"], rel=0.05)


def test_mlx_launch_runs_a_job_on_mlxs_device(program, run):
    command = [*map(str, ["quantize", "src", *CALIBRATED, "--device", "mlx-cpu", "--threads", 1, "--json", "-o"])]
    expected = run(*command, "alone").stdout
    for count in ("1", "2"):
        launch = [Path(sys.executable).with_name("mlx.launch"), "--backend", "ring", "-n", count]
        launch += ["-p", str(free_ports(1)[0]), "--", program, *command, count]
        assert subprocess.run(launch, input="", capture_output=True, text=True, timeout=300).stdout == expected
        assert tree(count) == tree("alone")


def test_other_jobs_give_what_one_rank_gives(program, run):
    run("quantize", "src", "-o", "plain", "--bits", 3)
    together(program, 2, "quantize", "src", "-o", "shared", "--bits", 3)
    assert tree("shared") == tree("plain")
    scored = ["eval", "plain", "--teacher", "src", "--text", "text.txt", "--context", 64, "--max-tokens", 128, "--json"]
    planned = ["plan", "src", "--target-bpw", 5, "--probe-tokens", 32, "--writer", "plain", "--json"]
    for command in (scored, planned):
        expected = run(*command, "--no-cache").stdout
        assert together(program, 3, *command)[0] == expected
        assert "Using the saved" in together(program, 2, *command)[1]
        assert "Using the saved" in run(*command).stderr


@pytest.mark.parametrize("what", ["source", "calibration text", "command line"])
def test_a_rank_with_another_job_stops_all(program, run, what):
    shutil.copytree("src", "other/src")
    shutil.copy("text.txt", "other")
    command = ["quantize", "src", "-o", "out", *CALIBRATED]
    if what == "source":
        run("synth", "tiny.json", "-o", "other/src", "--layers", 2, "--seed", 1, "--overwrite")
    if what == "calibration text":
        Path("other/text.txt").write_text(Path("text.txt").read_text().upper())
    second = [*command, "--bits", 3] if what == "command line" else command
    with started(program, [command, second], [".", "other"]) as ranks:
        for _, log in finish(ranks, status=1):
            assert f"rank 1 has another {what} than rank 0" in log.splitlines()[-1]
    assert not Path("out").exists()
    assert sorted(path.name for path in Path("other").iterdir()) == ["src", "text.txt"]


def test_a_rank_of_another_version_stops_all(program, run, plugin, monkeypatch):
    version = run("--version").stdout.split()[1].encode()
    data = program.read_bytes()
    assert version + b"\0" in data
    if sys.platform == "darwin":
        pytest.skip("macOS does not run a program whose bytes were changed")
    other = Path("other-bitsmith").resolve()
    other.write_bytes(data.replace(version + b"\0", b"9" + version[1:] + b"\0"))
    other.chmod(0o755)
    monkeypatch.setenv("BITSMITH_PLUGIN", str(plugin))
    command = ["quantize", "src", "-o", "out"]
    with started("env", [[program, *command], [other, *command]]) as ranks:
        for _, log in finish(ranks, status=1):
            assert "rank 1 has another version of bitsmith than rank 0" in log


def test_ranks_without_the_plugin_do_not_each_run_the_job(program, monkeypatch):
    monkeypatch.setenv("BITSMITH_PLUGIN", "none")
    with started(program, [["quantize", "src", "-o", "out"]] * 2) as ranks:
        for _, log in finish(ranks, status=2):
            assert "plug-in is not installed" in log
