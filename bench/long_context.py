"""Decode against the memory bandwidth, keys and values included, and prefill, at a short and a long context."""

import argparse
import os

from rounds import PROBE, Round, bandwidth, bench, print_ratios, round_parser


def measure(options: argparse.Namespace) -> Round:
    figures, prefill = {}, []
    for context in options.contexts:
        result = bench(options.program, options.model, options.threads, context, options.decode_tokens)
        total = result["decode"]["total"]
        rate = total["bytes"] / total["seconds"] / 1e9
        figures[f"Decode at {context:,}, GB/s; the bandwidth"] = (rate, bandwidth(PROBE, options.threads))
        prefill.append(result["prefill_tokens_per_second"])
    short, long = options.contexts
    return figures | {f"Prefill of {long:,}, tokens/s; of {short:,}": (prefill[1], prefill[0])}


def main() -> None:
    parser = round_parser(__doc__)
    parser.add_argument("--contexts", type=int, nargs=2, default=[512, 4096])
    parser.add_argument("--decode-tokens", type=int, default=64)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    print_ratios(lambda: measure(options), options.rounds)


if __name__ == "__main__":
    main()
