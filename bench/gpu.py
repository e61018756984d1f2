"""The parts of scripts/check-gpu that run the program. They need no network, and print Markdown.

calibration: a small synthetic mixture is calibrated on the device and on the CPU, and both are scored on other text.
benchmark: `build` and `eval` on synthetic layers of the flagship's shapes. It needs 15 GB of disk and 16 GB of memory.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from process import FLAGSHIP, PROGRAM, Finished, run

SMALL = {
    "vocab_size": 1024,
    "hidden_size": 512,
    "num_attention_heads": 4,
    "head_dim": 128,
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 16,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
DEPTH = 40
EVALUATED_TOKENS = 131_072
TEXTS = sorted((PROGRAM.parents[1] / "texts/calibration").glob("*/*.txt"))


def synthesize(options: argparse.Namespace, changes: dict[str, int], layers: int, work: Path) -> Path:
    config = json.loads(FLAGSHIP.read_text())
    config["text_config"] |= changes
    (work / "config.json").write_text(json.dumps(config))
    run([options.program, "synth", work / "config.json", "-o", work / "source", "--format", "fp8", "--layers", layers])
    return work / "source"


def check_calibration(options: argparse.Namespace, work: Path) -> bool:
    source = synthesize(options, SMALL, 2, work)
    devices = [options.device, "cpu"]
    for device in devices:
        flags = ["--method", "calibrated", "--calibration-tokens", options.tokens or 8192, "--device", device]
        run([options.program, "quantize", source, "-o", work / device, "--no-cache", *flags])

    def scores(device: str) -> Any:
        command = [options.program, "eval", *(work / name for name in devices), "--teacher", source, "--json"]
        flags = ["--max-tokens", options.tokens or 8192, "--context", 128, "--no-cache", "--device", device]
        return [model["kl"] for model in json.loads(run([*command, *flags]).output)["models"]]

    (theirs, ours), (rescored, _) = scores("cpu"), scores(options.device)
    print(f"Device: {json.loads((work / options.device / 'bitsmith.json').read_text())['device']}\n")
    print("| Calibrated on | Scored on | Held-out KL | Its standard error |\n| --- | --- | ---: | ---: |")
    for made, scored, kl in (("CPU", "CPU", ours), ("device", "CPU", theirs), ("device", "device", rescored)):
        print(f"| {made} | {scored} | {kl['mean']:.6f} | {kl['stderr']:.6f} |")
    as_good = abs(theirs["mean"] - ours["mean"]) <= ours["stderr"]
    return bool(as_good and abs(rescored["mean"] / theirs["mean"] - 1) < 0.01)


def run_benchmark(options: argparse.Namespace, work: Path) -> bool:
    # The vocabulary is cut as the depth is, so that a layer carries its share of the head.
    vocabulary = json.loads(FLAGSHIP.read_text())["text_config"]["vocab_size"] * options.layers // DEPTH
    source = synthesize(options, {"vocab_size": vocabulary}, options.layers, work)

    def timed(device: str, *arguments: object) -> Finished:
        flags = ["--device", device, "--max-memory", "16GB", "--no-cache"]
        return run([options.program, *arguments, *flags], {"BITSMITH_DEVICE_MEMORY": "12GB"})

    fewer = ["--calibration-tokens", options.tokens, "--effort", "quick"] if options.tokens else []
    theirs, ours = (
        timed(device, "build", source, "-o", work / name, "--target-bpw", 4.6, *fewer)
        for name, device in (("device", options.device), ("cpu", "cpu"))
    )
    (work / "text.txt").write_bytes(b"\n".join(path.read_bytes() for path in TEXTS))
    tokens = options.tokens or EVALUATED_TOKENS
    text = ["--text", work / "text.txt", "--max-tokens", tokens]
    minutes = timed(options.device, "eval", work / "cpu", "--teacher", source, *text).seconds / 60
    print(f"| On {options.layers} synthetic layers, within 12 GB on the device | Figure |\n| --- | ---: |")
    print(f"| `build`, seconds a layer | {theirs.seconds / options.layers:.1f} |")
    print(f"| Its speed over the CPU's alone | {ours.seconds / theirs.seconds:.2f} |")
    print(f"| Its peak memory under --max-memory 16GB, GB | {theirs.peak_bytes / 1e9:.1f} |")
    print(f"| `eval` of {tokens:,} tokens, minutes for {DEPTH} layers | {minutes * DEPTH / options.layers:.1f} |")
    return theirs.peak_bytes <= 16e9


PARTS = {"calibration": check_calibration, "benchmark": run_benchmark}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--device", default="gpu")
    parser.add_argument("--layers", type=int, default=4, help="of the benchmark")
    parser.add_argument("--tokens", type=int, help="fewer, to try the script itself")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        sys.exit(0 if PARTS[options.part](options, Path(work)) else 1)


if __name__ == "__main__":
    main()
