#!/usr/bin/env python3
"""Runs two bitsmith programs through every job on a small model of each family, and lists where they differ.

It compares the flags in --help, the JSON that is printed, and every file that is written. Estimates of time, memory
and disk are left out, and so is the order of the flags in a card's command.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FIT = "--calibration fit.txt --calibration-tokens 256"
PROBES = "--probes 4 --probe-tokens 32"
SCORE = "--max-tokens 128 --context 32"
JOBS = [
    "quantize src -o fixed --set attention=6 --repo me/fixed",
    "quantize src -o clipped --recipe mixed-4bit-clip --dtype float16",
    f"quantize src -o fitted --bits 3 --group-size 32 {FIT}",
    f"quantize src -o searched --target-bpw 5 {PROBES}",
    f"quantize src -o planned --target-bpw 5 {FIT} {PROBES}",
    f"quantize src --target-bpw 5 {FIT} --dry-run",
    "convert --hf-path src --mlx-path converted -q --q-bits 6",
    "convert --hf-path converted --mlx-path restored -d",
    f"plan src -o plan.json --chart plan.svg --target-bpw 6 --method calibrated {FIT} {PROBES}",
    "plan src --target-bpw 6 --dry-run",
    f"build src -o given-{{}} --target-bpw 5 6 {FIT} {PROBES} --text held.txt {SCORE} --compare fixed",
    f"build src -o written --target-bpw 5 --calibration-tokens 256 {PROBES} {SCORE}",
    "build src --target-bpw 5 --dry-run",
    f"eval fixed fitted --teacher src --text held.txt {SCORE} --chart eval.svg --update-card --no-cache",
    f"eval fixed --teacher src {SCORE} --activations int8",
    "eval fixed --teacher src --dry-run",
    "report fixed --source src",
    "dequantize fixed -o dequantized",
]


def sorted_flags(command: str) -> str:
    return " --".join(sorted(command.split(" --")))


def comparable(value: Any) -> Any:
    if isinstance(value, list):
        return [comparable(item) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {key: comparable(item) for key, item in value.items()}
    if "needs" in kept:
        kept["needs"] = [sorted(kept["needs"]), [phase["name"] for phase in kept["needs"]["phases"]]]
    if "command" in kept:
        kept["command"] = sorted_flags(" ".join(kept["command"]))
    return kept


def contents(path: Path) -> Any:
    if path.name == "bitsmith.json":
        return comparable(json.loads(path.read_bytes()))
    if path.name == "README.md":
        return re.sub(r"(?m)^    bitsmith .*", lambda found: sorted_flags(found[0]), path.read_text())
    return path.read_bytes()


def outcomes(program: Path, source: Path, folder: Path) -> dict[str, Any]:
    """What each job printed, and then each file."""
    shutil.copytree(source, folder / "src")
    shutil.copy(ROOT / "tests/oracle/prose.txt", folder / "fit.txt")
    shutil.copy(ROOT / "LICENSE", folder / "held.txt")
    environment = os.environ | {"BITSMITH_CACHE": f"{folder}-cache"}
    results = {}
    for job in JOBS:
        words = [str(program), *job.split(), *([] if job.startswith("dequantize") else ["--json"])]
        done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, check=False)
        if done.returncode:
            print(f"{source.name}: {job} ends with {done.returncode} in {program}: {done.stderr.splitlines()[-1]}")
        results[job] = [done.returncode, comparable(json.loads(done.stdout or "null"))]
    return results | {str(path.relative_to(folder)): contents(path) for path in folder.rglob("*") if path.is_file()}


def differences(before: Any, after: Any, place: str) -> Iterator[str]:
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        for key in before | after:
            yield from differences(before.get(key), after.get(key), f"{place} > {key}")
    elif before != after:
        yield f"{place}: {before!r:.60} became {after!r:.60}"


def flags(program: Path, command: str) -> set[str]:
    text = subprocess.check_output([program, command, "--help"], text=True)
    names = re.findall(r"^ {2,12}(-\S+)", text, re.MULTILINE)
    return {name for joined in names for name in joined.split(",") if name}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    parser.add_argument("models", type=Path, nargs="*", help="folders or configs; by default, tests/data/configs")
    arguments = parser.parse_args()
    programs = arguments.before.resolve(), arguments.after.resolve()
    found = []
    for command in dict.fromkeys(job.split()[0] for job in JOBS):
        before, after = (flags(program, command) for program in programs)
        found += [f"{command} has lost {flag}" for flag in sorted(before - after)]
        if after - before:
            print(f"{command} has gained {' '.join(sorted(after - before))}")
    models, compared = arguments.models or sorted(ROOT.glob("tests/data/configs/*.json")), 0
    for model in models:
        with tempfile.TemporaryDirectory() as folder:
            source = model if model.is_dir() else Path(folder, model.stem)
            if source != model:
                subprocess.run([programs[0], "synth", model, "-o", source], check=True, capture_output=True)
            old, new = (outcomes(program, source, Path(folder, str(i))) for i, program in enumerate(programs))
        compared += len(old)
        found += differences(old, new, source.name)
    print(*found, f"{len(found)} differences in {compared} results and files of {len(models)} models", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
