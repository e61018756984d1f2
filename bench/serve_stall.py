#!/usr/bin/env python3
"""The longest gap between the tokens of one stream: alone, and while another client's slow schema compiles and runs."""

import itertools
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from server_client import Server, argument_parser, serving

CHAT = "/v1/chat/completions"
MESSAGES = [{"role": "user", "content": "Write a long story."}]
LEAST_TOKENS = 200


def strings(*patterns: str) -> dict[str, Any]:
    return {"anyOf": [{"type": "string", "pattern": pattern} for pattern in patterns]}


SLOW = {
    "nested counts": strings("^(.{0,30}){0,16}$"),
    "at most 200 words": strings(r"^(\w+\s?){1,200}$"),
    "no small deterministic automaton": strings("^.*[a-m].{40}$"),
    "a choice of 128 open patterns": strings(*(f"x{i}" for i in range(128))),
}


def constrained(server: Server, schema: dict[str, Any]) -> str:
    time.sleep(0.2)  # so that the other stream has begun
    start = time.perf_counter()
    body = {"messages": MESSAGES, "max_tokens": 24}
    try:
        (reply,) = server.answer(CHAT, body | {"response_format": {"type": "json_object", "schema": schema}})
        outcome = f"{reply['usage']['completion_tokens']} tokens"
    except RuntimeError as error:
        outcome = str(error)[:90]
    return f"{outcome} in {time.perf_counter() - start:.1f} s"


def longest_gap(server: Server, other: "Future[str] | None") -> float:
    times = []
    body = {"messages": MESSAGES, "stream": True, "ignore_eos": True, "logprobs": True}
    for _ in server.answer(CHAT, body):
        times.append(time.perf_counter())
        if len(times) > LEAST_TOKENS and (other is None or other.done()):
            break
    # The first chunk comes before the prompt is read.
    return max(later - earlier for earlier, later in itertools.pairwise(times[1:]))


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    with serving(arguments.program, arguments.model) as server, ThreadPoolExecutor(1) as pool:
        print(f"alone: {1000 * longest_gap(server, None):.0f} ms")
        for name, schema in SLOW.items():
            other = pool.submit(constrained, server, schema)
            print(f"beside {name}: {1000 * longest_gap(server, other):.0f} ms; it got {other.result()}", flush=True)


if __name__ == "__main__":
    main()
