"""Ratios from alternating rounds. Both sides of each are timed in the same round, since a machine's speed wanders."""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from process import PROGRAM, run

# For each measure: our figure, and the one that it is set against.
Round = dict[str, tuple[float, float]]
PROBE = PROGRAM.with_name("bench_bandwidth")


def bandwidth(probe: Path, threads: int) -> float:
    """In GB/s."""
    if not probe.exists():
        sys.exit(f"{probe} is not built; run: cmake --build build --target bench_bandwidth")
    return float(re.findall(r"bandwidth: ([\d.]+) GB/s", run([probe, threads]).output)[0])


def bench(program: Path, model: Path | str, threads: int, prompt: int, decode: int, *flags: object) -> Any:
    tokens = ["--prompt-tokens", prompt, "--decode-tokens", decode]
    return json.loads(run([program, "bench", "--json", "--model", model, "--threads", threads, *tokens, *flags]).output)


def round_parser(description: str | None) -> argparse.ArgumentParser:
    """With the arguments of every comparison in rounds."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    return parser


def print_ratios(measure: Callable[[], Round], count: int) -> None:
    rounds = []
    for number in range(count):
        rounds.append(measure())
        ratios = ", ".join(f"{ours / other:.2f}" for ours, other in rounds[-1].values())
        print(f"round {number + 1}: {ratios}", file=sys.stderr, flush=True)
    print("| Measure | Figure | Baseline | Ratio | Range |\n| --- | ---: | ---: | ---: | --- |")
    for name in rounds[0]:
        pairs = [each[name] for each in rounds if name in each]
        figures = " | ".join(f"{statistics.median(side):.4g}" for side in zip(*pairs, strict=True))
        spread = sorted(ours / other for ours, other in pairs)
        print(f"| {name} | {figures} | {statistics.median(spread):.2f} | {spread[0]:.2f} to {spread[-1]:.2f} |")
