"""Prefill, decode, several streams and drafts, against another build of bitsmith."""

import argparse
import os
from pathlib import Path

from rounds import Round, bench, print_ratios, round_parser


def measure(options: argparse.Namespace) -> Round:
    def rates(prompt: int, decode: int, *flags: object) -> list[tuple[float, float]]:
        """Of prefill and of decode."""
        ours, other = (
            bench(program, options.model, options.threads, prompt, decode, *flags)
            for program in (options.program, options.baseline)
        )
        return [(ours[key], other[key]) for key in ("prefill_tokens_per_second", "decode_tokens_per_second")]

    figures = {}
    for prompt in options.prompts:
        figures[f"Prefill of {prompt:,}, tokens/s"], figures[f"Decode after {prompt:,}, tokens/s"] = rates(prompt, 64)
    for streams in (6, 16):
        figures[f"{streams} streams, tokens/s"] = rates(0, 16, "--batch", streams)[1]
    return figures | {"Steps that verify two drafts, a second": rates(0, 32, "--num-draft-tokens", 2)[1]}


def main() -> None:
    parser = round_parser(__doc__)
    parser.add_argument("--baseline", type=Path, required=True, help="the other program")
    parser.add_argument("--prompts", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    print_ratios(lambda: measure(options), options.rounds)


if __name__ == "__main__":
    main()
