"""Scores builds of one model on in-domain and out-of-domain text.

Every figure is also given over that of mixed-4bit-clip on the same tokens. Builds that are already in the work folder
are kept, so delete it after changing the program.
"""

import argparse
import json
import math
import sys
from pathlib import Path
from typing import Any

from process import PROGRAM, run


class Protocol:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.models: list[Path] = []

    def bitsmith(self, *arguments: object) -> Any:
        threads = ["--threads", self.options.threads] if self.options.threads else []
        return json.loads(run([self.options.program.resolve(), *arguments, *threads, "--json"]).output)

    def quantize(self, name: str, *flags: object) -> None:
        self.models.append(self.options.work / name)
        if not self.models[-1].exists():
            self.bitsmith("quantize", self.options.source, "-o", self.models[-1], *flags)

    def calibrate(self, suffix: str, text: list[Any], *recipe: object) -> None:
        self.quantize(f"calibrated{suffix}", *text, *recipe)
        if self.options.plan:
            self.quantize(f"planned{suffix}", *text, "--target-size", self.bitsmith("report", self.models[-1])["bytes"])

    def build(self) -> None:
        options = self.options
        text = ["--calibration", *options.calibration] if options.calibration else ["--method", "calibrated"]
        text += ["--calibration-tokens", options.tokens]
        self.quantize("mixed-4bit-clip", "--recipe", "mixed-4bit-clip")
        if not options.bits:
            self.calibrate("", text)
        for bits in options.bits:
            self.quantize(f"mlx-lm-{bits}bit", "--bits", bits, "--method", "rtn")
            self.calibrate(f"-{bits}bit", text, "--bits", bits)
        self.models += options.also

    def score(self, kind: str, files: list[Path]) -> Any:
        """Each file gets the same number of windows, so that none outweighs the others."""
        options = self.options
        windows = math.ceil(options.scored_tokens / len(files) / (options.context // 2 - 1))
        flags = ["--text", *files, "--max-tokens", windows * options.context, "--context", options.context]
        flags += ["--chart", options.work / f"{kind}.svg", "--overwrite", "--activations", options.activations]
        result = self.bitsmith("eval", *self.models, "--teacher", options.source, *flags)
        (options.work / f"{kind}.json").write_text(json.dumps(result, indent=2))
        if result["scored_tokens"] < options.scored_tokens:
            sys.exit(f"--{kind} gives only {result['scored_tokens']} scored tokens; use longer files")
        return result


def print_table(results: dict[str, Any]) -> None:
    rows = [["Build", "MB", *(f"{title}, {kind}" for kind in results for title in ("KL", "Ratio"))]]
    rows.append(["---"] + ["---:"] * (len(rows[0]) - 1))
    for index, model in enumerate(results["in-domain"]["models"]):
        rows.append([Path(model["path"]).name, f"{model['bytes'] / 1e6:.1f}"])
        for result in results.values():
            kl, baseline = result["models"][index]["kl"], result["models"][0]["kl"]
            rows[-1] += [f"{kl['mean']:.4f} ± {kl['stderr']:.4f}", f"{kl['mean'] / baseline['mean']:.2f}"]
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))
    print("\nScored tokens: " + ", ".join(f"{result['scored_tokens']:,} {kind}" for kind, result in results.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a folder or a hub name")
    parser.add_argument("--calibration", type=Path, nargs="+", default=[], help="by default the model writes its text")
    parser.add_argument("--in-domain", type=Path, nargs="+", required=True, help="held-out text of the same kinds")
    parser.add_argument(
        "--out-of-domain", type=Path, nargs="+", required=True, help="kinds that calibration does not read"
    )
    parser.add_argument("--work", type=Path, required=True, help="a folder for the builds, the results and the charts")
    parser.add_argument("--tokens", type=int, default=16384, help="to calibrate on")
    parser.add_argument("--scored-tokens", type=int, default=16384, help="the least for each of the two kinds")
    parser.add_argument("--plan", action="store_true", help="add a planned build in the bytes of each calibrated one")
    parser.add_argument("--bits", type=int, nargs="+", default=[], help="build these widths, plain and calibrated")
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="other tools' builds: folders or GGUF files")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--activations", default="float", help="as in eval; bf16 is faster on some processors")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    options = parser.parse_args()
    for path in options.in_domain + options.out_of_domain:
        if any(path.samefile(seen) for seen in options.calibration):
            parser.error(f"{path} is calibration text, and cannot be scored as held out")
    options.work.mkdir(parents=True, exist_ok=True)

    protocol = Protocol(options)
    protocol.build()
    print_table(
        {
            "in-domain": protocol.score("in-domain", options.in_domain),
            "out-of-domain": protocol.score("out-of-domain", options.out_of_domain),
        }
    )


if __name__ == "__main__":
    main()
