#!/usr/bin/env python3
"""A bounded load on a server of our own on loopback: good requests mixed with disconnects and malformed bodies.

Give it a tiny model. Every answer must equal, to the last bit of its log-probabilities, what a server without a cache
gives to that request alone.
"""

import collections
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from server_client import Server, argument_parser, serving

PATH = "/v1/chat/completions"
MALFORMED = [b"", b"{", b"[]", b"\xff\xfe", b"[" * 5000, b'{"messages": 3}', b'{"messages": [{}]}', b'{"n": 2}']
KINDS = {"whole": 35, "streamed": 35, "malformed": 15, "left at once": 5, "left mid-stream": 5, "left mid-body": 5}
MEMORY_GROWTH_LIMIT = 1.05


def good_body(index: int) -> dict[str, Any]:
    messages = [{"role": "system", "content": f"Rule {index % 4}. " * 8}]
    messages.append({"role": "user", "content": f"Question {index}? " * (1 + index % 5)})
    sampling = {"temperature": index % 2, "seed": index}
    return {"messages": messages, "max_tokens": 2 + index % 15, "logprobs": True} | sampling


def answer_of(server: Server, body: dict[str, Any]) -> tuple[str, list[Any]]:
    choices = [chunk["choices"][0] for chunk in server.answer(PATH, body)]
    text = "".join(choice.get("delta", choice.get("message")).get("content") or "" for choice in choices)
    return text, [entry for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]]


def send_one(server: Server, expected: list[Any], number: int) -> str:
    """The kind of request that was sent, or "wrong"."""
    generator = random.Random(number)
    (kind,) = generator.choices(list(KINDS), list(KINDS.values()))
    index = generator.randrange(len(expected))
    if kind in ("whole", "streamed"):
        answer = answer_of(server, good_body(index) | {"stream": kind == "streamed"})
        return kind if answer == expected[index] else "wrong"
    endless = json.dumps(
        good_body(index) | {"max_tokens": None, "ignore_eos": True, "stream": kind == "left mid-stream"}
    )
    with server.connect() as connection:
        if kind == "malformed":
            connection.request("POST", PATH, generator.choice(MALFORMED))
            response = connection.getresponse()
            return kind if response.status == 400 and json.load(response)["error"]["message"] else "wrong"
        sent = endless[:50] if kind == "left mid-body" else endless
        connection.request("POST", PATH, sent, {"Content-Length": str(len(endless))})
        if kind == "left mid-stream":
            with connection.getresponse() as response:
                response.read(600)
    return kind


def resident_megabytes(server: Server) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])) * 1024 / 1e6


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    options = parser.parse_args()
    with serving(options.program, options.model, "--threads", "1", "--prompt-cache-bytes", "0") as fresh:
        expected = [answer_of(fresh, good_body(index)) for index in range(200)]

    counts: collections.Counter[str] = collections.Counter()
    memory = []
    with serving(options.program, options.model, "--threads", "1", "--prompt-cache-bytes", "16MB") as server:
        with ThreadPoolExecutor(options.clients) as pool:
            for kind in pool.map(lambda number: send_one(server, expected, number), range(options.requests)):
                counts[kind] += 1
                if counts.total() % max(1, options.requests // 10) == 0:
                    memory.append(resident_megabytes(server))
        time.sleep(1)
        metrics = server.metrics()
    unfinished = metrics["requests_running"] + metrics["requests_waiting"]
    print(", ".join(f"{counts[kind]} {kind}" for kind in [*KINDS, "wrong"]))
    print(f"{metrics['requests_cancelled_total']:.0f} cancelled by the server, {unfinished:.0f} left unfinished")
    print("resident MB after each tenth:", " ".join(f"{megabytes:.1f}" for megabytes in memory))
    flat = memory[-1] <= MEMORY_GROWTH_LIMIT * memory[len(memory) // 3]
    return 0 if counts["wrong"] == 0 and unfinished == 0 and flat else 1


if __name__ == "__main__":
    sys.exit(main())
