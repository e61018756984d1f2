"""Quantizes a synthetic FP8 flagship with `search`, and compares its rate with mx.quantize's rounding in memory.

40 layers need 57 GB of disk. The source is deleted afterwards, and the model stays in WORK/model.
"""

import argparse
import importlib
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from process import FLAGSHIP, PROGRAM, run


def mlx_weights_per_second() -> float:
    mx: Any = importlib.import_module("mlx.core")
    weights = mx.random.normal((16384, 2048)).astype(mx.bfloat16)
    mx.eval(weights)
    rates = []
    for _ in range(9):
        start = time.perf_counter()
        mx.eval(mx.quantize(weights, 64, 4, stream=mx.cpu))
        rates.append(weights.size / (time.perf_counter() - start))
    return float(statistics.median(rates))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--layers", type=int, default=40)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(dir=options.work) as folder:
        source = Path(folder, "source")
        run([options.program, "synth", FLAGSHIP, "-o", source, "--format", "fp8", "--layers", options.layers])
        ours = run([options.program, "quantize", source, "-o", options.work / "model", "--json"])
    theirs = mlx_weights_per_second()
    report = json.loads(ours.output)
    rate = sum(entry["parameters"] for entry in report["classes"].values()) / ours.seconds
    print(f"{report['bytes']:,} bytes in {report['tensors']:,} tensors")
    print(f"{ours.seconds:.0f} s ({ours.cpu_seconds:.0f} s of CPU), peak memory {ours.peak_bytes / 1e6:.0f} MB")
    print(f"{rate / 1e6:.0f} M weights/s against mx.quantize's {theirs / 1e6:.0f}: {rate / theirs:.2f} times")


if __name__ == "__main__":
    main()
