"""Decode with drafts against plain decode, on a real model that edits code and that writes free prose."""

import argparse
import re
import subprocess
import sys

from rounds import Round, print_ratios, round_parser

CODE = """def read_scores(path):
    scores = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, 1):
            if not line.strip() or line.startswith("#"):
                continue
            name, _, value = line.partition("=")
            if not value:
                raise ValueError(f"line {number} has no value")
            scores[name.strip()] = float(value)
    return scores


def summarize(scores):
    ordered = sorted(scores.values())
    middle = ordered[len(ordered) // 2]
    best = max(scores, key=scores.get)
    return {"count": len(ordered), "median": middle, "best": best}
"""
PROMPTS = {
    "Editing code": f"Rename the variable `scores` to `results` in this code, and give the whole code.\n\n{CODE}",
    "Free prose": "Write a story about a lighthouse keeper who finds a map.",
}


def generate(options: argparse.Namespace, prompt: str, draft: str) -> tuple[str, float]:
    command = [options.program, "generate", "--model", options.model, "--prompt", "-", "--draft", draft]
    command += ["--max-tokens", str(options.tokens), *(["--threads", options.threads] if options.threads else [])]
    result = subprocess.run(command, input=prompt, capture_output=True, text=True, check=True)
    return result.stdout, float(re.findall(r"Generation: \d+ tokens, ([\d.]+)", result.stderr)[0])


def measure(options: argparse.Namespace) -> Round:
    figures = {}
    for name, prompt in PROMPTS.items():
        (text, rate), (plain_text, plain_rate) = (generate(options, prompt, kind) for kind in (options.draft, "none"))
        if text != plain_text:
            sys.exit(f"{name}: drafts changed the text")
        figures[f"{name}, tokens/s; without drafts"] = (rate, plain_rate)
    return figures


def main() -> None:
    parser = round_parser(__doc__)
    parser.add_argument("--draft", choices=["lookup", "mtp"], default="lookup")
    parser.add_argument("--tokens", type=int, default=200)
    parser.add_argument("--threads")
    options = parser.parse_args()
    print_ratios(lambda: measure(options), options.rounds)


if __name__ == "__main__":
    main()
