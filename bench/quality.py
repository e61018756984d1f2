"""Scores builds of one model on held-out text.

Every figure is also given over that of mixed-4bit-clip on the same tokens: for all the files together, and as the
geometric mean over the files. Builds that are already in the work folder are kept, so use another after changing the
program. Plain KL is too noisy to show a small change; --paired can, and needs the target bench_token_kl. Its
windows are short, so confirm any gain by plain KL, which reads longer ones.
"""

import argparse
import json
import math
import os
import random
import statistics
import sys
from pathlib import Path
from typing import Any

from kl_ratios import TokenKl, mean_ratio, paired_ratio
from process import PROGRAM, run


def write_shuffled(folders: list[Path], seed: int, output: Path) -> Path:
    """Calibration takes its pieces by their place in a file, so each order gives another sample."""
    records = [
        json.loads(path.read_bytes()) if path.suffix == ".json" else {"text": path.read_text(encoding="utf-8")}
        for folder in folders
        for path in sorted(folder.rglob("*"))
        if path.suffix in (".txt", ".json")
    ]
    random.Random(seed).shuffle(records)
    output.write_text("".join(json.dumps(record) + "\n" for record in records))
    return output


class Protocol:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.models: list[Path] = []
        self.calibrated: list[Path] = []

    def bitsmith(self, *arguments: object) -> Any:
        threads = ["--threads", self.options.threads] if self.options.threads else []
        return json.loads(run([self.options.program.resolve(), *arguments, *threads, "--json"]).output)

    def quantize(self, name: str, *flags: object) -> Path:
        self.models.append(self.options.work / name)
        if not self.models[-1].exists():
            self.bitsmith("quantize", self.options.source, "-o", self.models[-1], *flags)
        return self.models[-1]

    def calibrate(self, suffix: str, *recipe: object) -> None:
        for sample, files in self.samples().items():
            text = ["--calibration", *files] if files else ["--method", "calibrated"]
            text += ["--calibration-tokens", self.options.tokens]
            self.calibrated.append(self.quantize(f"calibrated{suffix}{sample}", *text, *recipe))
            if self.options.plan:
                size = self.bitsmith("report", self.models[-1])["bytes"]
                self.calibrated.append(self.quantize(f"planned{suffix}{sample}", *text, "--target-size", size))

    def samples(self) -> dict[str, list[Any]]:
        options = self.options
        return {
            f"-seed{seed}": [write_shuffled(options.calibration, seed, options.work / f"seed{seed}.jsonl")]
            for seed in range(1, options.seeds + 1)
        } or {"": options.calibration}

    def build(self) -> None:
        options = self.options
        self.quantize("mixed-4bit-clip", "--recipe", "mixed-4bit-clip")
        if not options.bits:
            self.calibrate("")
        for bits in options.bits:
            self.quantize(f"mlx-lm-{bits}bit", "--bits", bits, "--method", "rtn")
            self.calibrate(f"-{bits}bit", "--bits", bits)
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

    def pairs(self) -> dict[Path, Path]:
        """The baseline of each calibrated build."""
        if self.options.against:
            return {build: self.options.against / build.name for build in self.calibrated}
        return dict.fromkeys(self.calibrated[1:], self.calibrated[0])

    def judge(self, files: list[Path]) -> dict[Path, TokenKl]:
        options, pairs = self.options, self.pairs()
        builds = sorted({*pairs, *pairs.values()})
        program = options.program.resolve().with_name("bench_token_kl")
        command = [program, options.threads or os.cpu_count(), options.windows, options.source, *builds, "--", *files]
        return dict(zip(builds, json.loads(run(command).output), strict=True))


def print_rows(titles: list[str], rows: list[list[str]]) -> None:
    rule = ["---"] + ["---:"] * (len(titles) - 1)
    print("\n".join(f"| {' | '.join(row)} |" for row in [titles, rule, *rows]))


def kl_by_file(result: Any, model: int) -> list[float]:
    return [file["models"][model]["kl"]["mean"] for file in result["files"] or [result]]


def print_plain(results: dict[str, Any], work: Path) -> None:
    rows = []
    for index, model in enumerate(results["out-of-domain"]["models"]):
        path = Path(model["path"])
        rows.append([path.name if path.parent == work else str(path), f"{model['bytes'] / 1e6:.1f}"])
        for result in results.values():
            kl, baseline = result["models"][index]["kl"], result["models"][0]["kl"]
            rows[-1] += [f"{kl['mean']:.4f} ± {kl['stderr']:.4f}", f"{kl['mean'] / baseline['mean']:.2f}"]
            rows[-1].append(f"{mean_ratio(kl_by_file(result, index), kl_by_file(result, 0)):.3f}")
    titles = [f"{title}, {kind}" for kind in results for title in ("KL", "Ratio", "Ratio by file")]
    print_rows(["Build", "MB", *titles], rows)
    print("\nScored tokens: " + ", ".join(f"{result['scored_tokens']:,} {kind}" for kind, result in results.items()))


def print_paired(pairs: dict[Path, Path], kl: dict[Path, TokenKl]) -> None:
    rows = [[build.name, str(baseline)] for build, baseline in pairs.items()] + [["Geometric mean", ""]]
    for capped in (True, False):
        ratios = [paired_ratio(kl[build], kl[baseline], capped) for build, baseline in pairs.items()]
        cells = [f"{ratio:.3f} ± {error:.3f}" for ratio, error in ratios]
        cells.append(f"{statistics.geometric_mean(ratio for ratio, _ in ratios):.3f}")
        rows = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
    print("\nKL over the baseline's on out-of-domain text, with the source's experts:\n")
    print_rows(["Build", "Baseline", "Capped", "Uncapped"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a folder or a hub name")
    parser.add_argument("--calibration", type=Path, nargs="+", default=[], help="by default, the program's own")
    parser.add_argument(
        "--seeds", type=int, default=0, help="build from this many samples of --calibration's folders of .txt and .json"
    )
    parser.add_argument("--in-domain", type=Path, nargs="+", default=[], help="held-out text of the same kinds")
    parser.add_argument(
        "--out-of-domain", type=Path, nargs="+", required=True, help="kinds that calibration does not read"
    )
    parser.add_argument("--work", type=Path, required=True, help="a folder for the builds, the results and the charts")
    parser.add_argument("--tokens", type=int, default=16384, help="to calibrate on")
    parser.add_argument("--scored-tokens", type=int, default=16384, help="the least for each of the two kinds")
    parser.add_argument("--plan", action="store_true", help="add a planned build in the bytes of each calibrated one")
    parser.add_argument("--bits", type=int, nargs="+", default=[], help="build these widths, plain and calibrated")
    parser.add_argument("--also", type=Path, nargs="+", default=[], help="other tools' builds: folders or GGUF files")
    parser.add_argument("--paired", action="store_true", help="judge the calibrated builds against the first of them")
    parser.add_argument("--against", type=Path, help="judge them against their namesakes in this other work folder")
    parser.add_argument("--windows", type=int, default=16, help="of 64 tokens from each file, for those two")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--activations", default="float", help="as in eval; bf16 is faster on some processors")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    options = parser.parse_args()
    for path in options.in_domain + options.out_of_domain:
        if any(path.resolve().is_relative_to(seen.resolve()) or path.samefile(seen) for seen in options.calibration):
            parser.error(f"{path} is calibration text, and cannot be scored as held out")
    if options.seeds and not (options.calibration and all(path.is_dir() for path in options.calibration)):
        parser.error("--seeds needs folders as --calibration")
    if options.windows < 2:
        parser.error("--windows must be at least 2")
    if options.paired and not (options.against or options.plan or options.seeds > 1):
        parser.error("--paired needs builds to compare: add --seeds, --plan or --against")
    options.work.mkdir(parents=True, exist_ok=True)

    protocol = Protocol(options)
    protocol.build()
    kinds = {"in-domain": options.in_domain, "out-of-domain": options.out_of_domain}
    print_plain({kind: protocol.score(kind, files) for kind, files in kinds.items() if files}, options.work)
    if options.paired or options.against:
        print_paired(protocol.pairs(), protocol.judge(options.out_of_domain))


if __name__ == "__main__":
    main()
