#!/usr/bin/env python3
"""Run bitsmith, ik_llama.cpp and a bandwidth probe in turns, and print medians and ratios.

Both engines get the same threads, prefill the same number of tokens in one batch with logits for the last
token only, and decode from an empty context. Each model is read into the page cache before its turn, so two
models that do not fit in memory together can still be compared.
"""

import argparse
import json
import os
import re
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import process

Figures = dict[str, float]
STREAMS = 6


def run(command: Iterable[object], isa: str | None = None) -> process.Finished:
    return process.run(command, {"BITSMITH_ISA": isa} if isa else None, quiet=True)


def drop_from_cache(paths: Iterable[Path]) -> None:
    if sys.platform == "linux":
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_into_cache(path: Path) -> None:
    block = bytearray(1 << 24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(block):
            pass


def measure_bandwidth(options: argparse.Namespace) -> Figures:
    found = re.search(r"bandwidth: ([\d.]+) GB/s", run([options.roofline, options.threads]).output)
    if found is None:
        sys.exit(f"{options.roofline} printed no line like 'bandwidth: 40.0 GB/s'")
    return {"bandwidth": float(found[1]) * 1e9}


def measure_bitsmith(options: argparse.Namespace, context: int) -> Figures:
    common = ["--model", options.model, "--threads", options.threads]

    def bench(prompt: int, decode: int, *flags: object) -> Figures:
        tokens = ["--prompt-tokens", prompt, "--decode-tokens", decode]
        result: Figures = json.loads(
            run([options.bitsmith, "bench", "--json", *common, *tokens, *flags], options.isa).output
        )
        return result

    first_token = [options.bitsmith, "generate", *common, "--prompt", "a", "--ignore-chat-template", "--max-tokens", 1]
    short = bench(0, options.decode_tokens)  # this also reads the model into the page cache
    figures = {
        "decode": short["decode_tokens_per_second"],
        "memory": short["peak_memory_bytes"],
        "token bytes": short["decode_bytes_per_token"],
        "streams": bench(0, options.decode_tokens // 2, "--batch", STREAMS)["decode_tokens_per_second"],
        "first token": run(first_token, options.isa).seconds,
    }
    long = bench(options.prompt_tokens, options.decode_tokens if context else 0, "--context", context)
    figures["prefill"] = long["prefill_tokens_per_second"]
    if context:
        # Minutes have passed, so the short context is timed again.
        figures["late decode"] = long["decode_tokens_per_second"]
        figures["early decode"] = bench(0, options.decode_tokens)["decode_tokens_per_second"]
    return figures


def measure_peer(options: argparse.Namespace) -> Figures:
    common = [options.peer, "-m", options.gguf, "-t", options.threads, "-rtr", 1, "-r", 1, "-o", "json"]
    first = run([*common, "-p", 0, "-n", 1, "-w", 0])
    prompt = options.prompt_tokens
    output = run([*common, "-p", prompt, "-n", options.decode_tokens, "-b", prompt, "-ub", options.peer_batch]).output
    prefill, decode = (float(rate) for rate in re.findall(r'"avg_ts": ([\d.]+)', output))
    return {
        "peer prefill": prefill,
        "peer decode": decode,
        "peer first token": first.seconds,
        "peer memory": first.peak_bytes,
    }


def print_table(median: Figures, options: argparse.Namespace) -> None:
    def row(name: str, ours: float, other_name: str, other: float) -> None:
        print(f"| {name} | {ours:.2f} | {other_name} | {other:.2f} | {ours / other:.2f} |")

    print("| Measure | bitsmith | Against | Its figure | Ratio |\n| --- | ---: | --- | ---: | ---: |")
    row("Decode, tokens/s", median["decode"], "peer", median["peer decode"])
    row(
        "Decode, GB/s of weights",
        median["decode"] * median["token bytes"] / 1e9,
        "bandwidth",
        median["bandwidth"] / 1e9,
    )
    row(f"Prefill of {options.prompt_tokens:,}, tokens/s", median["prefill"], "peer", median["peer prefill"])
    row(f"{STREAMS} streams, tokens/s", median["streams"], "one stream", median["decode"])
    if options.context:
        row(
            f"Decode after {options.context:,}, tokens/s", median["late decode"], "at the start", median["early decode"]
        )
    row("Peak memory, GB", median["memory"] / 1e9, "peer", median["peer memory"] / 1e9)
    row("Start to first token, s", median["first token"], "peer", median["peer first token"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True, help="an MLX folder")
    parser.add_argument("--gguf", type=Path, required=True, help="the peer's model, of the same shapes and bits")
    parser.add_argument("--peer", required=True, help="ik_llama.cpp's llama-bench")
    parser.add_argument("--roofline", required=True, help="takes THREADS, prints 'bandwidth: N GB/s'")
    parser.add_argument("--bitsmith", default=process.PROGRAM)
    parser.add_argument("--isa", help="bitsmith's kernels, such as avx2; give a peer built for the same")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=2048)
    parser.add_argument("--decode-tokens", type=int, default=128)
    parser.add_argument("--context", type=int, default=8192, help="to decode after, in the first round; 0 skips it")
    parser.add_argument("--peer-batch", type=int, default=2048, help="the peer's -ub")
    options = parser.parse_args()

    shards = sorted(options.model.glob("*.safetensors"))
    samples: dict[str, list[float]] = defaultdict(list)
    for number in range(options.rounds):
        figures = measure_bandwidth(options)
        drop_from_cache([options.gguf, *shards])
        figures |= measure_bitsmith(options, options.context if number == 0 else 0)
        drop_from_cache(shards)
        read_into_cache(options.gguf)
        figures |= measure_peer(options)
        print(
            f"round {number + 1}:", ", ".join(f"{name} {value:.4g}" for name, value in figures.items()), file=sys.stderr
        )
        for name, value in figures.items():
            samples[name].append(value)
    print_table({name: statistics.median(values) for name, values in samples.items()}, options)


if __name__ == "__main__":
    main()
