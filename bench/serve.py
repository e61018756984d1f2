#!/usr/bin/env python3
"""The server's speed: six clients against `bench --batch 6`, and the second turn of a long chat against the first."""

import json
import random
import statistics
import string
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

from server_client import Server, argument_parser, serving

CLIENTS = 6
PROMPT_TOKENS = 16


def bench_rate(program: str, model: str, tokens: int) -> float:
    flags = ["--batch", CLIENTS, "--prompt-tokens", PROMPT_TOKENS, "--decode-tokens", tokens, "--json"]
    result = json.loads(subprocess.check_output([program, "bench", "--model", model, *map(str, flags)]))
    return float(result["decode_tokens_per_second"])


def clients_rate(server: Server, tokens: int, generator: random.Random) -> tuple[float, float]:
    """Tokens a second while all the clients decode, and the share of their tokens that are distinct."""

    def listen(seed: int) -> list[tuple[float, str]]:
        prompt = random.Random(seed).choices(range(256), k=PROMPT_TOKENS)
        # Sampling keeps the clients on different tokens, as `bench` is. With logprobs, each token has a chunk.
        body = {"prompt": prompt, "max_tokens": tokens + 4, "temperature": 2, "seed": seed, "logprobs": 0}
        chunks = server.answer("/v1/completions", body | {"stream": True, "ignore_eos": True})
        timed = [(time.monotonic(), chunk["choices"][0]["logprobs"]) for chunk in chunks]
        return [(moment, logprobs["tokens"][0]) for moment, logprobs in timed if logprobs]

    with ThreadPoolExecutor(CLIENTS) as pool:
        streams = list(pool.map(listen, generator.sample(range(1 << 30), CLIENTS)))
    start, end = max(stream[0][0] for stream in streams), min(stream[-1][0] for stream in streams)
    windows = [[moment for moment, _ in stream if start <= moment <= end] for stream in streams]
    written = [token for stream in streams for _, token in stream]
    return sum((len(times) - 1) / (times[-1] - times[0]) for times in windows), len(set(written)) / len(written)


def first_token(server: Server, messages: list[dict[str, str]]) -> tuple[float, int, int]:
    """Seconds to the first token, the prompt's tokens, and how many of them were cached."""
    start = time.monotonic()
    (response,) = server.answer("/v1/chat/completions", {"messages": messages, "max_tokens": 1})
    usage = response["usage"]
    return time.monotonic() - start, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]


def text_of(program: str, model: str, tokens: int, generator: random.Random) -> str:
    """Random words that make about this many tokens."""
    text = "".join(generator.choices(string.ascii_letters + string.digits + " " * 12, k=8 * tokens))
    ids = subprocess.check_output([program, "tokenize", "--model", model, "--file", "-"], input=text.encode())
    return text[: len(text) * tokens // len(json.loads(ids))]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--decode-tokens", type=int, default=48)
    parser.add_argument("--chat-tokens", type=int, default=4000)
    options = parser.parse_args()
    generator = random.Random(0)
    with serving(options.program, options.model) as server:
        ratios = []
        for _ in range(options.rounds):
            alone = bench_rate(options.program, options.model, options.decode_tokens)
            served, distinct = clients_rate(server, options.decode_tokens, generator)
            ratios.append(served / alone)
            print(f"bench {alone:.2f} tokens/s, {CLIENTS} clients {served:.2f} ({distinct:.0%} distinct)", flush=True)
        print(f"{CLIENTS} clients reach {statistics.median(ratios):.1%} of bench (median of {options.rounds})")

        turns = [("user", options.chat_tokens), ("assistant", 100), ("user", 30)]
        chat = [{"role": role, "content": text_of(options.program, options.model, n, generator)} for role, n in turns]
        first, second = first_token(server, chat[:1]), first_token(server, chat)
        for name, (seconds, tokens, cached) in (("first", first), ("second", second)):
            print(f"{name} turn: {seconds:.3f} s to the first token, {tokens} prompt tokens, {cached} cached")
        print(f"the second turn starts {first[0] / second[0]:.1f} times sooner")


if __name__ == "__main__":
    main()
