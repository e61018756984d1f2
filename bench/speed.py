#!/usr/bin/env python3
"""Runs bitsmith, ik_llama.cpp and a bandwidth probe in turns, and prints the medians of their ratios.

Both engines get the same threads, prefill the same number of tokens in one batch with logits for the last token only,
and decode from an empty context. Each model is read into the page cache before its turn, so two models that do not fit
in memory together can still be compared. peer_gguf.py makes the peer's file.
"""

import argparse
import os
import re
from pathlib import Path

from process import PROGRAM, run
from rounds import PROBE, Round, bandwidth, bench, print_ratios

STREAMS = 6


def read_into_cache(path: Path) -> None:
    block = bytearray(1 << 24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(block):
            pass


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.rounds = 0

    def decode_rate(self, tokens: int, *flags: object) -> float:
        options = self.options
        return float(
            bench(options.bitsmith, options.model, options.threads, 0, tokens, *flags)["decode_tokens_per_second"]
        )

    def peer(self, *flags: object) -> list[object]:
        options = self.options
        return [options.peer, "-m", options.gguf, "-t", options.threads, "-rtr", 1, "-r", 1, "-o", "json", *flags]

    def once(self) -> Round:
        """What varies too little, or takes too long, for every round."""
        options = self.options
        command = [options.bitsmith, "generate", "--model", options.model, "--threads", options.threads]
        ours = run([*command, "--prompt", "a", "--ignore-chat-template", "--max-tokens", 1], quiet=True)
        theirs = run(self.peer("-p", 0, "-n", 1, "-w", 0), quiet=True)
        memory = bench(options.bitsmith, options.model, options.threads, 0, 1)["peak_memory_bytes"]
        figures = {
            "Start to first token, s; the peer's": (ours.seconds, theirs.seconds),
            "Peak memory, GB; the peer's": (memory / 1e9, theirs.peak_bytes / 1e9),
        }
        if options.context:
            late = self.decode_rate(options.decode_tokens, "--context", options.context)
            figures[f"Decode after {options.context:,}; at the start"] = (late, self.decode_rate(options.decode_tokens))
        return figures

    def round(self) -> Round:
        options, tokens = self.options, self.options.decode_tokens
        prefill = bench(options.bitsmith, options.model, options.threads, options.prompt_tokens, 0)
        streams = self.decode_rate(tokens // 4, "--batch", STREAMS)
        verifying = self.decode_rate(tokens // 2, "--num-draft-tokens", 2)
        decode = self.decode_rate(tokens)
        limit = bandwidth(options.roofline, options.threads)
        read_into_cache(options.gguf)
        batch = ["-p", options.prompt_tokens, "-n", tokens, "-b", options.prompt_tokens, "-ub", options.peer_batch]
        peer_prefill, peer_decode = map(
            float, re.findall(r'"avg_ts": ([\d.]+)', run(self.peer(*batch), quiet=True).output)
        )
        self.rounds += 1
        return {
            "Decode, tokens/s; the peer's": (decode, peer_decode),
            "Decode, GB/s of weights; the bandwidth": (decode * prefill["decode_bytes_per_token"] / 1e9, limit),
            "Prefill, tokens/s; the peer's": (prefill["prefill_tokens_per_second"], peer_prefill),
            f"{STREAMS} streams, tokens/s; one stream's": (streams, decode),
            "A step that verifies two drafts, ms; a plain one": (1000 / verifying, 1000 / decode),
        } | (self.once() if self.rounds == 1 else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="an MLX folder")
    parser.add_argument("--gguf", type=Path, required=True, help="the peer's model, of the same shapes and bits")
    parser.add_argument("--peer", required=True, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--roofline", type=Path, default=PROBE, help="takes THREADS, prints 'bandwidth: N GB/s'")
    parser.add_argument("--bitsmith", type=Path, default=PROGRAM)
    parser.add_argument("--isa", help="bitsmith's kernels, such as avx2; give a peer built for the same")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--decode-tokens", type=int, default=128)
    parser.add_argument("--context", type=int, default=8192, help="to decode after, in the first round; 0 skips it")
    parser.add_argument("--peer-batch", type=int, default=2048, help="the peer's -ub")
    options = parser.parse_args()
    if options.isa:
        os.environ["BITSMITH_ISA"] = options.isa
    print_ratios(Comparison(options).round, options.rounds)


if __name__ == "__main__":
    main()
