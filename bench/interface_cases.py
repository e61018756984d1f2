"""What bench/interfaces.py times: each feature as users call it, beside the tool that it replaces."""

import contextlib
import importlib
import json
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from process import BENCH, PROGRAM, run
from server_client import Server, serving

CONTEXT = 512


@dataclass
class Case:
    name: str
    ours: Callable[[], object]
    peer: Callable[[], object]


def library(name: str) -> Any:
    return importlib.import_module(name)


def command(*words: object) -> Callable[[], object]:
    return partial(run, words, quiet=True)


@dataclass
class Inputs:
    small_model: Path
    large_model: Path
    text_file: Path
    work: Path
    threads: int
    llama_cpp: Path | None
    llama_programs: Path
    compressor_python: Path | None

    @cached_property
    def text(self) -> str:
        return self.text_file.read_text(encoding="utf-8")

    @property
    def models(self) -> dict[str, Path]:
        return {"small model": self.small_model, "large model": self.large_model}

    @cached_property
    def build(self) -> Path:
        """Of the small model, at 4.5 bits a weight."""
        run([PROGRAM, "quantize", self.small_model, "-o", self.work / "build", "--bits", 4], quiet=True)
        return self.work / "build"

    @cached_property
    def ggufs(self) -> tuple[Path, Path]:
        """The small model in 16 bits, and in Q4_0, which has 4.5 bits a weight too."""
        assert self.llama_cpp is not None
        exact, rounded = self.work / "f16.gguf", self.work / "q4_0.gguf"
        converter = self.llama_cpp / "convert_hf_to_gguf.py"
        run([sys.executable, converter, self.small_model, "--outtype", "f16", "--outfile", exact], quiet=True)
        run([self.llama_programs / "llama-quantize", "--pure", exact, rounded, "Q4_0"], quiet=True)
        return exact, rounded

    def writing(self, action: Callable[[], object]) -> Callable[[], object]:
        """For an action that writes WORK/out."""

        def write_and_remove() -> None:
            action()
            shutil.rmtree(self.work / "out")

        return write_and_remove


def tokenizing(inputs: Inputs) -> Iterator[Case]:
    file = inputs.small_model / "tokenizer.json"
    ours, peer = library("bitsmith").load(inputs.build)[1], library("tokenizers").Tokenizer.from_file(str(file))
    script = (
        "import sys, tokenizers; text = open(sys.argv[2], encoding='utf-8').read();"
        "print(tokenizers.Tokenizer.from_file(sys.argv[1]).encode(text).ids)"
    )
    for size, text in (("a line", inputs.text[:80]), ("the text", inputs.text)):
        ids = peer.encode(text).ids
        yield Case(f"Python, encode {size}; tokenizers", partial(ours.encode, text), partial(peer.encode, text))
        yield Case(f"Python, decode {size}; tokenizers", partial(ours.decode, ids), partial(peer.decode, ids))
        (path := inputs.work / "text.txt").write_text(text, encoding="utf-8")
        yield Case(
            f"`tokenize` {size}; a script with tokenizers",
            command(PROGRAM, "tokenize", "--model", inputs.small_model, "--file", path, "--threads", inputs.threads),
            command(sys.executable, "-c", script, file, path),
        )


def templates(inputs: Inputs) -> Iterator[Case]:
    ours = library("bitsmith").load(inputs.build)[1]
    peer = library("transformers").AutoTokenizer.from_pretrained(inputs.small_model)
    for count in (1, 201):
        chat = [
            {"role": ("user", "assistant")[turn % 2], "content": inputs.text[400 * turn : 400 * (turn + 1)]}
            for turn in range(count)
        ]
        sides = (partial(side.apply_chat_template, chat, tokenize=False) for side in (ours, peer))
        yield Case(f"Python, render a chat of {count}; Jinja2 in transformers", *sides)


def converting(inputs: Inputs) -> Iterator[Case]:
    out = inputs.work / "out"
    for size, model in inputs.models.items():
        flags = ["--hf-path", model, "--mlx-path", out, "-q"]
        yield Case(
            f"`convert -q`, {size}; mlx-lm's",
            inputs.writing(command(PROGRAM, "convert", *flags, "--threads", inputs.threads)),
            inputs.writing(command(sys.executable, "-m", "mlx_lm", "convert", *flags)),
        )
        ours = partial(library("bitsmith").quantize, model, out, bits=4, method="rtn", threads=inputs.threads)
        yield Case(
            f"Python, plain rounding, {size}; mlx-lm's `convert`, which is `mx.quantize`",
            inputs.writing(ours),
            inputs.writing(partial(library("mlx_lm").convert, str(model), str(out), quantize=True)),
        )


def merging(inputs: Inputs) -> Iterator[Case]:
    peft, load = library("peft"), library("transformers").AutoModelForCausalLM.from_pretrained
    adapter, out = inputs.work / "adapter", inputs.work / "out"

    def merge_with_peft(model: Path) -> None:
        peft.PeftModel.from_pretrained(load(model), adapter).merge_and_unload().save_pretrained(out)

    for size, model in inputs.models.items():
        config = peft.LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"], init_lora_weights=False)
        peft.get_peft_model(load(model), config).save_pretrained(adapter)
        ours = partial(library("bitsmith").quantize, model, out, bits=16, adapter=adapter, threads=inputs.threads)
        yield Case(
            f"Python, merge a LoRA, {size}; PEFT", inputs.writing(ours), inputs.writing(partial(merge_with_peft, model))
        )


def evaluating(inputs: Inputs) -> Iterator[Case]:
    (exact, rounded), logits = inputs.ggufs, inputs.work / "logits"

    def with_llama_perplexity(tokens: int) -> None:
        common = ["-c", CONTEXT, "--chunks", tokens // CONTEXT, "-t", inputs.threads, "--kl-divergence-base", logits]
        run([inputs.llama_programs / "llama-perplexity", "-m", exact, "-f", inputs.text_file, *common], quiet=True)
        run([inputs.llama_programs / "llama-perplexity", "-m", rounded, "--kl-divergence", *common], quiet=True)

    for tokens in (512, 4096):
        flags = ["--text", inputs.text_file, "--max-tokens", tokens, "--no-cache", "--threads", inputs.threads]
        yield Case(
            f"`eval`, {tokens:,} tokens; llama-perplexity's KL",
            command(PROGRAM, "eval", inputs.build, "--teacher", inputs.small_model, *flags),
            partial(with_llama_perplexity, tokens),
        )


@contextlib.contextmanager
def llama_server(inputs: Inputs) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = ["-m", inputs.ggufs[1], "--host", "127.0.0.1", "--port", port, "-t", inputs.threads, "-c", 8192, "-np", 1]
    words = [str(word) for word in (inputs.llama_programs / "llama-server", *flags)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            server = Server(process, port)
            while process.poll() is None:
                with contextlib.suppress(OSError, RuntimeError):
                    complete(server, "Ready?", 1)
                    break
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def complete(server: Server, prompt: str, tokens: int) -> None:
    # A new start keeps both servers from their prompt caches.
    body = {"prompt": f"{str(time.time_ns())[::-1]} {prompt}", "max_tokens": tokens, "temperature": 0}
    (answer,) = server.answer("/v1/completions", body)
    if answer["usage"]["completion_tokens"] != tokens:
        sys.exit(f"the answer ended early, so the times cannot be compared: {json.dumps(answer)}")


def generating(inputs: Inputs) -> Iterator[Case]:
    bitsmith = library("bitsmith")
    model, tokenizer = bitsmith.load(inputs.build, threads=inputs.threads)
    ids = tokenizer.encode(inputs.text)
    counting = "Let us count to a thousand: 1, 2, 3, 4, 5, 6, 7, 8, 9, 10,"
    with (
        serving(str(PROGRAM), str(inputs.build), "--threads", str(inputs.threads)) as ours,
        llama_server(inputs) as peer,
    ):
        for name, prompt, tokens in (
            ("write 200 tokens", counting, 200),
            ("read 4,000 tokens", tokenizer.decode(ids[:4000]) + counting, 1),
        ):
            theirs = partial(complete, peer, prompt, tokens)
            yield Case(f"Server, {name}; llama-server", partial(complete, ours, prompt, tokens), theirs)
            in_python = partial(bitsmith.generate, model, tokenizer, prompt, max_tokens=tokens)
            yield Case(f"Python, {name}; llama-server", in_python, theirs)


def calibrating(inputs: Inputs) -> Iterator[Case]:
    out, peer = inputs.work / "out", [inputs.compressor_python, BENCH / "llm_compressor_quantizer.py"]
    for tokens in (2048, 16384):
        flags = ["--calibration", inputs.text_file, "--calibration-tokens", tokens, "--threads", inputs.threads]
        yield Case(
            f"`quantize --calibration`, {tokens:,} tokens; llm-compressor's GPTQ",
            inputs.writing(command(PROGRAM, "quantize", inputs.small_model, "-o", out, "--bits", 4, *flags)),
            inputs.writing(command(*peer, inputs.small_model, out, "--text", inputs.text_file, "--tokens", tokens)),
        )
