"""Builds one model in several ways and scores every build on held-out text in one run of `bitsmith eval`.

Builds that are already in the work folder are kept, so delete it after changing the program.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from process import PROGRAM, run

MLX_LM_BUILDS = {"mlx-lm-4bit": [], "mlx-lm-mixed_4_6": ["--quant-predicate", "mixed_4_6"]}


class Builder:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.models: list[Path] = []

    def bitsmith(self, *arguments: object) -> Any:
        threads = ["--threads", self.options.threads] if self.options.threads else []
        return json.loads(run([self.options.program, *arguments, *threads, "--json"]).output)

    def is_missing(self, name: str) -> bool:
        self.models.append(self.options.work / name)
        return not self.models[-1].exists()

    def mlx_lm(self, name: str, flags: list[str]) -> None:
        if self.is_missing(name):
            paths = ["--hf-path", self.options.source, "--mlx-path", str(self.models[-1])]
            command = [sys.executable, "-m", "mlx_lm", "convert", *paths, "-q", *flags]
            subprocess.run(command, check=True, stdout=sys.stderr)

    def quantize(self, name: str, *flags: object) -> None:
        if self.is_missing(name):
            self.bitsmith("quantize", self.options.source, "-o", self.models[-1], *flags)

    def plan_like_the_last(self, name: str, method: str) -> None:
        """A plan with no more bytes than the last build."""
        size = self.bitsmith("report", self.models[-1])["bytes"]
        recipe = self.options.work / f"{name}.json"
        text = ["--calibration", *self.options.calibration]
        if not recipe.exists():
            flags = ["--target-size", size, "--method", method, "--probe-tokens", self.options.probe_tokens]
            self.bitsmith("plan", self.options.source, "-o", recipe, *flags, *text)
        self.quantize(name, "--recipe", recipe, *(text if method == "calibrated" else []))

    def four_and_eight(self) -> None:
        """Experts or MLP at 4 bits, and whatever else mixed-4bit quantizes at 8."""
        classes = ["shared_expert", "deltanet", "attention", "embeddings", "head"]
        rules = [{"match": name, "bits": 4} for name in ("routed_experts", "mlp")]
        rules += [{"match": name, "bits": 8} for name in classes]
        recipe = self.options.work / "4-and-8.json"
        recipe.write_text(json.dumps({"version": 1, "rules": rules}))
        self.quantize("4-and-8", "--recipe", recipe)


def print_table(result: Any) -> None:
    columns = [Path(file["path"]).name for file in result["files"]] if len(result["files"]) > 1 else []
    rows = [["Build", "Bytes", "KL", "Top-1", "Perplexity", *(f"KL, {name}" for name in columns)]]
    rows.append(["---"] + ["---:"] * (len(rows[0]) - 1))
    teacher = result["teacher"]
    rows.append(["teacher", f"{teacher['bytes']:,}", "", "", f"{teacher['perplexity']:.2f}", *[""] * len(columns)])
    for index, model in enumerate(result["models"]):
        kl = f"{model['kl']['mean']:.4f} ± {model['kl']['stderr']:.4f}"
        row = [Path(model["path"]).name, f"{model['bytes']:,}", kl, f"{model['top1_agreement']:.1%}"]
        by_file = [f"{file['models'][index]['kl']['mean']:.4f}" for file in result["files"][: len(columns)]]
        rows.append([*row, f"{model['perplexity']:.2f}", *by_file])
    print("\n".join(f"| {' | '.join(row)} |" for row in rows))

    kl_of = {model["path"]: model["kl"]["mean"] for model in result["models"]}
    print(f"\n{result['scored_tokens']:,} scored tokens")
    for pair in result["comparisons"]:
        model, baseline = Path(pair["model"]).name, Path(pair["baseline"]).name
        if model == f"plan-like-{baseline}":
            ratio = kl_of[pair["model"]] / kl_of[pair["baseline"]]
            print(f"{model} has {ratio:.3f} of the KL of {baseline} (p = {pair['p_value']:.2g})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a folder or a hub name")
    parser.add_argument("--calibration", nargs="+", required=True, help="text to plan and calibrate on")
    parser.add_argument("--text", nargs="+", required=True, help="held-out text")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the builds and result.json")
    parser.add_argument("--max-tokens", type=int, default=8192, help="of each held-out file")
    parser.add_argument("--probe-tokens", type=int, default=4096)
    parser.add_argument("--calibrated", action="store_true", help="add the calibrated method, which is slow")
    parser.add_argument("--without-mlx-lm", action="store_true", help="for a source that mlx-lm cannot convert")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)

    builder = Builder(options)
    if not options.without_mlx_lm:
        for name, flags in MLX_LM_BUILDS.items():
            builder.mlx_lm(name, flags)
        builder.plan_like_the_last("plan-like-mlx-lm-mixed_4_6", "search")
    builder.quantize("published", "--recipe", "mixed-4bit-clip")
    builder.quantize("search")
    builder.plan_like_the_last("plan-like-search", "search")
    builder.four_and_eight()
    builder.plan_like_the_last("plan-like-4-and-8", "search")
    if options.calibrated:
        builder.quantize("calibrated", "--calibration", *options.calibration)
        builder.plan_like_the_last("plan-like-calibrated", "calibrated")

    text = ["--text", *options.text, "--max-tokens", options.max_tokens]
    result = builder.bitsmith("eval", *builder.models, "--teacher", options.source, *text)
    (options.work / "result.json").write_text(json.dumps(result, indent=2))
    print_table(result)


if __name__ == "__main__":
    main()
