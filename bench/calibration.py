"""Scores calibrated builds against the published method, mixed-4bit-clip, on each held-out file.

Builds that are already in the work folder are kept, so delete it after changing the program.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from process import PROGRAM
from quality import Builder


def build_all(builder: Builder) -> None:
    options = builder.options
    text = ["--calibration", *options.calibration] if options.calibration else ["--method", "calibrated"]
    builder.quantize("published", "--recipe", "mixed-4bit-clip")
    size = builder.bitsmith("report", builder.models[0])["bytes"]
    builder.quantize("search")
    for tokens in options.tokens:
        builder.quantize(f"calibrated-{tokens}", *text, "--calibration-tokens", tokens)
    most = [*text, "--calibration-tokens", max(options.tokens)]
    if options.plan:
        builder.quantize("calibrated-target-size", *most, "--target-size", size)
    for bits in options.bits:
        builder.quantize(f"rtn-{bits}bit", "--bits", bits, "--method", "rtn")
        builder.quantize(f"calibrated-{bits}bit", "--bits", bits, *most)


def print_ratios(result: Any) -> None:
    rows = [["Build", "Bytes", "KL", "Ratio", *(Path(file["path"]).name for file in result["files"])]]
    rows.append(["---"] + ["---:"] * (len(rows[0]) - 1))
    for index, model in enumerate(result["models"]):
        kl = f"{model['kl']['mean']:.4f} ± {model['kl']['stderr']:.4f}"
        parts = [part["models"] for part in (result, *result["files"])]
        ratios = [f"{models[index]['kl']['mean'] / models[0]['kl']['mean']:.2f}" for models in parts]
        rows.append([Path(model["path"]).name, f"{model['bytes']:,}", kl, *ratios])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    print(f"\n{result['scored_tokens']:,} scored tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a folder or a hub name")
    parser.add_argument("--calibration", nargs="+", help="text to calibrate on; by default the model writes it")
    parser.add_argument("--text", nargs="+", required=True, help="held-out text")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the builds and result.json")
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768], help="a build for each")
    parser.add_argument("--plan", action="store_true", help="add a build with --target-size at the same bytes")
    parser.add_argument("--bits", type=int, nargs="+", default=[], help="add builds of one width")
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="other models to score")
    parser.add_argument("--max-tokens", type=int, default=8192, help="of each held-out file")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--chart", type=Path, help="an SVG file for KL against size")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    builder = Builder(options)
    build_all(builder)
    flags = ["--text", *options.text, "--max-tokens", options.max_tokens, "--context", options.context]
    flags += ["--chart", options.chart] if options.chart else []
    result = builder.bitsmith("eval", *builder.models, *options.also, "--teacher", options.source, *flags)
    (options.work / "result.json").write_text(json.dumps(result, indent=2))
    print_ratios(result)


if __name__ == "__main__":
    main()
