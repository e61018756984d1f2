"""Starts `bitsmith serve` on loopback and talks to it, with the standard library alone."""

import argparse
import contextlib
import http.client
import json
import re
import resource
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from process import PROGRAM


@dataclass
class Server:
    process: "subprocess.Popen[str]"
    port: int

    def connect(self) -> "contextlib.closing[http.client.HTTPConnection]":
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=3600))

    def answer(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        """Each chunk of a stream as it arrives, or the one body of a plain response."""
        with self.connect() as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            with connection.getresponse() as response:
                if response.status != 200:
                    raise RuntimeError(f"{response.status}: {response.read().decode()}")
                if body.get("stream"):
                    yield from (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
                else:
                    yield json.load(response)

    def metrics(self) -> dict[str, float]:
        with self.connect() as connection:
            connection.request("GET", "/metrics")
            lines = connection.getresponse().read().decode().splitlines()
        return {line.split()[0].removeprefix("bitsmith_"): float(line.split()[1]) for line in lines if line[0] != "#"}


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--program", default=str(PROGRAM))
    return parser


@contextlib.contextmanager
def serving(program: str, model: str, *flags: str, memory_cap: int | None = None) -> Iterator[Server]:
    """`memory_cap` limits the address space, as `ulimit -v` does. The log shows only the server's own errors."""

    def cap_memory() -> None:
        if memory_cap:
            resource.setrlimit(resource.RLIMIT_AS, (memory_cap, memory_cap))

    command = [program, "serve", "--model", model, "--port", "0", "--log-level", "error", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=cap_memory) as process:
        assert process.stderr is not None
        try:
            for line in process.stderr:
                if address := re.search(r"http://127\.0\.0\.1:(\d+)", line):
                    yield Server(process, int(address[1]))
                    break
                print(line, end="")
        finally:
            process.terminate()
        print(process.stderr.read(), end="")
        if process.wait() != 0:
            raise RuntimeError(f"the server exited with {process.returncode}")
