"""Runs a program to its end, and reads what it cost."""

import os
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

BENCH = Path(__file__).resolve().parent
PROGRAM = BENCH.parent / "build" / "bitsmith"
FLAGSHIP = BENCH / "flagship.json"


@dataclass
class Finished:
    output: str
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def run(command: Iterable[object], environment: Mapping[str, str] | None = None, quiet: bool = False) -> Finished:
    words = [str(word) for word in command]
    errors = subprocess.DEVNULL if quiet else None
    start = time.perf_counter()
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=errors, env={**os.environ, **(environment or {})}) as p:
        assert p.stdout is not None
        output = p.stdout.read().decode(errors="replace")
        _, status, usage = os.wait4(p.pid, 0)
        p.returncode = os.waitstatus_to_exitcode(status)
    if p.returncode != 0:
        sys.exit(f"exit status {p.returncode} from: {' '.join(words)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Finished(output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak)
