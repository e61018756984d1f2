"""Runs `bitsmith build`, and sets each phase's processor time, and the peak memory and disk, beside its estimate.

Give a source and the flags of `build`. With --alone, the same calibration is also run by itself, as the baseline.
With --kill, the run is killed once calibration has saved a layer, and started again; its figures cover both runs.
Processor time is divided by --threads, and is the time that the run takes on a machine of its own.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from process import PROGRAM, run


def disk_bytes(folder: Path, process: psutil.Process) -> int:
    """With the scratch files that are open and have no name."""
    paths = [Path(root, name) for root, _, names in os.walk(folder) for name in names]
    unnamed = list(Path(f"/proc/{process.pid}/fd").glob("*"))
    total = 0
    for path in paths + unnamed:
        try:
            status = path.stat() if path in unnamed else path.lstat()
        except OSError:
            continue
        total += 512 * status.st_blocks if path not in unnamed or status.st_nlink == 0 else 0
    return total


@dataclass
class Watch:
    """What one command cost, over all of its runs."""

    folder: Path
    seconds: dict[str, float] = field(default_factory=dict)
    memory: int = 0
    disk: int = 0

    def add(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0) + seconds

    def sample(self, process: psutil.Process, ended: threading.Event, kill: bool) -> None:
        while not ended.wait(0.5):
            self.disk = max(self.disk, disk_bytes(self.folder, process))
            if kill and any(self.folder.rglob("calibration.json")):
                process.kill()
                return

    def run(self, command: list[str], kill: bool = False) -> Any:
        environment = os.environ | {"BITSMITH_CACHE": str(self.folder / "cache"), "TMPDIR": str(self.folder)}
        with tempfile.TemporaryFile() as output:
            process = psutil.Popen(command, stdout=output, stderr=subprocess.PIPE, text=True, env=environment)
            ended = threading.Event()
            threading.Thread(target=self.sample, args=(process, ended, kill), daemon=True).start()
            phase, before = "start", 0.0
            for line in process.stderr:
                sys.stderr.write(f"{time.strftime('%T')} {line}")
                if not (found := re.match(r"\[(\d+)/\d+\] (\w+)", line)):
                    continue
                now = sum(process.cpu_times()[:2])
                self.add(phase, now - before)
                phase, before = found[1], now
            _, status, usage = os.wait4(process.pid, 0)
            ended.set()
            self.add(phase, usage.ru_utime + usage.ru_stime - before)
            self.memory = max(self.memory, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
            if status != 0:
                return None
            output.seek(0)
            return json.load(output)


def print_costs(watch: Watch, needs: dict[str, Any], threads: int) -> None:
    print("| Phase | Estimate (s) | Measured (s) |\n| --- | ---: | ---: |")
    for number, phase in enumerate(needs["phases"], 1):
        measured = watch.seconds[str(number)] / threads
        print(f"| {phase['name']} ({phase['detail']}) | {phase['seconds']:.0f} | {measured:.0f} |")
    print(f"| all | {needs['seconds']:.0f} | {sum(watch.seconds.values()) / threads:.0f} |")
    print(f"memory: {watch.memory / 1e9:.2f} GB, estimated {needs['memory_bytes'] / 1e9:.2f}")
    print(f"disk: {watch.disk / 1e9:.2f} GB, estimated {needs['disk_bytes'] / 1e9:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("source", help="a folder, or a hub name that is in the cache")
    parser.add_argument("--work", type=Path, required=True, help="a new folder for the builds and the cache")
    parser.add_argument("--calibration", nargs="+", default=[])
    parser.add_argument("--calibration-tokens", default="16384")
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--kill", action="store_true")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--program", default=str(PROGRAM))
    options, flags = parser.parse_known_args()
    options.work.mkdir(parents=True)
    shared = [options.source, "--calibration-tokens", options.calibration_tokens, "--threads", str(options.threads)]
    shared += ["--calibration", *options.calibration] if options.calibration else []

    watch = Watch(options.work)
    command = [options.program, "build", *shared, "-o", str(options.work / "build-{}"), *flags, "--json"]
    needs = json.loads(run([*command, "--dry-run"]).output)["needs"]
    if options.kill and watch.run(command, kill=True) is not None:
        sys.exit("the run ended before it was killed")
    result = watch.run(command) or sys.exit("the build failed")
    print_costs(watch, needs, options.threads)
    for build in result["builds"]:
        for model in build, build["plain"]:
            print(f"{model['path']}: {model['bytes'] / 1e6:.1f} MB, KL {model['kl']['mean']:.4f}", flush=True)
    if options.alone:
        alone = run([options.program, "quantize", *shared, "-o", options.work / "alone"]).cpu_seconds
        ratio = sum(watch.seconds.values()) / alone
        print(f"calibration alone: {alone / options.threads:.0f} s; build takes {ratio:.2f} times that")


if __name__ == "__main__":
    main()
