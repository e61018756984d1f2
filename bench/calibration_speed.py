"""Times calibration on synthetic FP8 layers of the flagship's shapes, and reads its peak memory.

The defaults need about 16 GB of disk. A layer's time runs from one saved state to the next, so the first layer's
includes reading the text and quantizing the embedding. With --baseline, another build of bitsmith does the same in
turns, and processor times are compared.
"""

import argparse
import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from process import FLAGSHIP, PROGRAM, run
from rounds import Round, print_ratios


def finished_layers(folder: Path) -> int:
    try:
        return max(int(json.loads(path.read_text())["finished_layers"]) for path in folder.rglob("calibration.json"))
    except (OSError, ValueError):
        return 0


def time_layers(command: list[object], folder: Path) -> None:
    finished, last = 0, time.monotonic()
    with ThreadPoolExecutor() as pool:
        job = pool.submit(run, command)
        while not job.done():
            time.sleep(1)
            if (layers := finished_layers(folder)) > finished:
                print(f"layer {layers}: {(time.monotonic() - last) / 60:.1f} minutes", flush=True)
                finished, last = layers, time.monotonic()
    cost = job.result()
    print(f"in all: {cost.seconds / 60:.1f} minutes, {cost.cpu_seconds:.0f} CPU seconds")
    print(f"peak memory: {cost.peak_bytes / 1e9:.2f} GB")


def compare(options: argparse.Namespace, arguments: list[object]) -> Round:
    kernels = {"BITSMITH_ISA": options.baseline_isa} if options.baseline_isa else None
    baseline = run([options.baseline, *arguments, "--overwrite"], kernels, quiet=True).cpu_seconds
    ours = run([options.program, *arguments, "--overwrite"], quiet=True).cpu_seconds
    return {"Tokens a processor second; the baseline's": (options.tokens / ours, options.tokens / baseline)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True, help="where to make a temporary folder")
    parser.add_argument("--config", type=Path, default=FLAGSHIP)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--tokens", type=int, default=262144)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--baseline-isa", help="its kernels; avx512-vnni keeps all products in float")
    parser.add_argument("--rounds", type=int, default=9, help="with --baseline")
    options, quantize_flags = parser.parse_known_args()
    options.work.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(dir=options.work) as name:
        folder = Path(name)
        synth = ["synth", options.config, "-o", folder / "source", "--format", "fp8", "--layers", options.layers]
        run([options.program, *synth])
        # The synthetic tokenizer merges a few pairs of bytes, so this is more than enough.
        (folder / "text.txt").write_bytes(bytes(random.Random(0).choices(range(32, 127), k=2 * options.tokens)))
        quantize = ["quantize", folder / "source", "-o", folder / "out", "--calibration", folder / "text.txt"]
        quantize += ["--calibration-tokens", options.tokens, *quantize_flags]
        if options.baseline:
            print_ratios(lambda: compare(options, quantize), options.rounds)
        else:
            time_layers([options.program, *quantize], folder)


if __name__ == "__main__":
    main()
