#!/usr/bin/env python3
"""A bounded load on a server of our own on loopback: good requests mixed with disconnects and malformed bodies.

Give it a tiny model. Requests go to the chat, Responses and Messages APIs in turn. Some have a JSON schema, and some
are so long that few fit under the memory cap at once. Every answer must equal what a server without a cache or a cap
gives to that chat alone: its text, its token counts and, where the API has them, its log-probabilities to the bit.
"""

import collections
import json
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from server_client import Server, argument_parser, serving

CHAT, RESPONSES, MESSAGES = PATHS = "/v1/chat/completions", "/v1/responses", "/v1/messages"
MALFORMED = [b"", b"{", b"[]", b"\xff\xfe", b"[" * 5000, b'{"messages": 3}', b'{"messages": [{}]}', b'{"n": 2}']
KINDS = {
    "whole": 34,
    "streamed": 34,
    "too long": 2,
    "malformed": 15,
    "left at once": 5,
    "left mid-stream": 5,
    "left mid-body": 5,
}
SCHEMA = {"type": "object", "properties": {"size": {"type": "integer"}}, "required": ["size"]}
MEMORY_GROWTH_LIMIT = 1.05


class Answer(NamedTuple):
    text: str
    tokens: tuple[int, int]
    logprobs: list[float] | None


def good_body(path: str, index: int, text: str | None = None) -> dict[str, Any]:
    system = f"Rule {index % 4}. " * 8
    user = [{"role": "user", "content": text or f"Question {index}? " * (50 if index % 40 == 7 else 1 + index % 5)}]
    body: dict[str, Any] = {"temperature": index % 2, "seed": index, "max_tokens": 2 + index % 15}
    form = {"type": "json_schema", "schema": SCHEMA} if index % 3 == 0 else {"type": "text"}
    if path == MESSAGES:
        return body | {"system": system, "messages": user, "output_config": {"format": form}}
    if path == RESPONSES:
        return body | {
            "instructions": system,
            "input": user,
            "text": {"format": form},
            "include": ["message.output_text.logprobs"],
        }
    body |= {"response_format": {"type": form["type"], "json_schema": form}, "stream_options": {"include_usage": True}}
    return body | {"messages": [{"role": "system", "content": system}, *user], "logprobs": True}


def answer_of(server: Server, path: str, body: dict[str, Any]) -> Answer:
    chunks = list(server.answer(path, body))
    if path == MESSAGES:
        blocks = [block for chunk in chunks for block in chunk.get("content", [chunk.get("delta", {})])]
        usage = next(chunk["usage"] for chunk in chunks if "usage" in chunk)
        tokens = usage["input_tokens"] + usage["cache_read_input_tokens"], usage["output_tokens"]
        return Answer("".join(block.get("text", "") for block in blocks), tokens, None)
    if path == RESPONSES:
        response = chunks[-1].get("response", chunks[-1])
        parts = [part for item in response["output"] if item["type"] == "message" for part in item["content"]]
        tokens = response["usage"]["input_tokens"], response["usage"]["output_tokens"]
        logprobs = [entry["logprob"] for part in parts for entry in part["logprobs"]]
        return Answer("".join(part["text"] for part in parts), tokens, logprobs if parts else None)
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    return Answer(
        "".join(choice.get("delta", choice.get("message")).get("content") or "" for choice in choices),
        (chunks[-1]["usage"]["prompt_tokens"], chunks[-1]["usage"]["completion_tokens"]),
        [entry["logprob"] for choice in choices if choice["logprobs"] for entry in choice["logprobs"]["content"]],
    )


def send_one(server: Server, expected: list[Answer], number: int) -> str:
    """The kind of request that was sent, or "wrong". One that fails raises an error."""
    generator = random.Random(number)
    (kind,) = generator.choices(list(KINDS), list(KINDS.values()))
    index, path = generator.randrange(len(expected)), PATHS[number % len(PATHS)]
    if kind in ("whole", "streamed"):
        answer = answer_of(server, path, good_body(path, index) | {"stream": kind == "streamed"})
        right = answer[:2] == expected[index][:2] and answer.logprobs in (None, expected[index].logprobs)
        return kind if right else "wrong"
    endless = json.dumps(
        good_body(path, 1) | {"max_tokens": None, "ignore_eos": True, "stream": kind == "left mid-stream"}
    )
    with server.connect() as connection:
        if kind in ("malformed", "too long"):
            too_long = json.dumps(good_body(path, index, "Long. " * 100_000))
            connection.request("POST", path, too_long if kind == "too long" else generator.choice(MALFORMED))
            response = connection.getresponse()
            return kind if response.status == 400 and json.load(response)["error"]["message"] else "wrong"
        sent = endless[:50] if kind == "left mid-body" else endless
        connection.request("POST", path, sent, {"Content-Length": str(len(endless))})
        if kind == "left mid-stream":
            with connection.getresponse() as response:
                response.read(1500)
    return kind


def resident_megabytes(server: Server) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.process.pid)])) * 1024 / 1e6


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--memory-cap", type=int, default=400, help="MB of address space; macOS does not enforce it")
    options = parser.parse_args()
    with serving(options.program, options.model, "--threads", "1", "--prompt-cache-bytes", "0") as fresh:
        expected = [answer_of(fresh, CHAT, good_body(CHAT, index)) for index in range(200)]

    counts: collections.Counter[str] = collections.Counter()
    memory = []
    with serving(options.program, options.model, "--threads", "1", memory_cap=options.memory_cap * 10**6) as server:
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
    flat = memory[-1] <= MEMORY_GROWTH_LIMIT * max(memory[: len(memory) // 2])
    return 0 if counts["wrong"] == 0 and unfinished == 0 and flat else 1


if __name__ == "__main__":
    sys.exit(main())
