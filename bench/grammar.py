"""Constrained answers from a real model: whether they are valid, and what they cost.

`valid` samples answers for each schema of tests/data/schemas.json and checks them with the jsonschema package.
`rate` widens the model's vocabulary to the flagship's, and compares constrained decoding with free decoding in CPU time
on one thread. `limits` times schemas at the size limits with that vocabulary.
Run it with PYTHONPATH=build/python, in the tests' environment.
"""

import argparse
import json
import platform
import random
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema  # type: ignore[import-untyped,unused-ignore]
from bitsmith import Model, Tokenizer, batch_generate, load, make_sampler, quantize, stream_generate
from process import BENCH, FLAGSHIP

SCHEMAS: dict[str, Any] = json.loads((BENCH.parent / "tests" / "data" / "schemas.json").read_bytes())


def prompt_for(tokenizer: Tokenizer, subject: str) -> list[int]:
    chat = [{"role": "user", "content": f"Describe {subject} in JSON."}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True))


def check_validity(folder: Path, answers: int, max_tokens: int) -> None:
    model, tokenizer = load(folder, threads=1)
    valid = cut = invalid = 0
    for subject, schema in SCHEMAS.items():
        prompts = [prompt_for(tokenizer, subject)] * answers
        options = {"sampler": make_sampler(1.2), "json_schema": schema}
        result = batch_generate(model, tokenizer, prompts, max_tokens=max_tokens, return_token_ids=True, **options)
        for text, tokens in zip(result.texts, result.token_ids or [], strict=True):
            if len(tokens) == max_tokens:
                cut += 1
                continue
            try:
                jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
                valid += 1
            except (ValueError, jsonschema.ValidationError) as error:
                invalid += 1
                print(f"invalid, {subject}: {text!r}: {error}")
    print(f"{valid} valid, {invalid} invalid, {cut} cut at {max_tokens} tokens")


def new_token_names(names: list[str]) -> Iterator[str]:
    """Large vocabularies are mostly longer words and other scripts, so these are joined tokens and Chinese words."""
    printable = [byte for byte in range(256) if 32 < byte < 127 or (byte > 160 and byte != 173)]
    spelling = {byte: chr(byte) for byte in printable}
    spelling |= {byte: chr(256 + i) for i, byte in enumerate(sorted(set(range(256)) - set(printable)))}
    draw = random.Random(0)
    short = [name for name in names if len(name) <= 5]
    while True:
        yield draw.choice(short) + draw.choice(short).lstrip("Ġ")
        word = "".join(chr(draw.randrange(0x4E00, 0x6000)) for _ in range(draw.randint(1, 3)))
        yield "".join(spelling[byte] for byte in word.encode())


def widen_vocabulary(source: Path, folder: Path) -> None:
    """The new tokens share the row of a token that is never written, so the answers stay the model's own."""
    import torch
    from safetensors.torch import load_file, save_file

    flagship = json.loads(FLAGSHIP.read_bytes())
    size = flagship.get("text_config", flagship)["vocab_size"]
    shutil.copytree(source, folder)
    words = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = words["model"]["vocab"]
    names = new_token_names(list(vocab))
    while len(vocab) < size:
        vocab.setdefault(next(names), len(vocab))
    (folder / "tokenizer.json").write_text(json.dumps(words))
    (folder / "config.json").write_text(
        json.dumps(json.loads((source / "config.json").read_bytes()) | {"vocab_size": size})
    )
    weights = load_file(source / "model.safetensors")
    rows = weights["model.embed_tokens.weight"]
    weights["model.embed_tokens.weight"] = torch.cat([rows, rows[vocab["<reponame>"]].expand(size - len(rows), -1)])
    save_file(weights, folder / "model.safetensors")


def timed_answer(model: Model, tokenizer: Tokenizer, subject: str, **options: Any) -> tuple[int, float, float]:
    """The tokens after the first, their seconds, and the seconds up to the first."""
    start = time.process_time()
    stream = stream_generate(model, tokenizer, prompt_for(tokenizer, subject), logprobs=False, **options)
    times = [time.process_time() for _ in stream]
    return len(times) - 1, times[-1] - times[0], times[0] - start


def compare_rates(model: Model, tokenizer: Tokenizer, max_tokens: int) -> None:
    first = timed_answer(model, tokenizer, "it", max_tokens=1, json_schema={"type": "null"})[2]
    print(f"The first constrained request, which sorts the vocabulary: {first:.2f} s")
    rounds: dict[str, list[tuple[int, float, float]]] = {"free": [], "first use": [], "later use": []}
    for subject, schema in SCHEMAS.items():
        for seed, (name, runs) in enumerate(rounds.items()):
            options = {"sampler": make_sampler(0.7, seed=seed), "json_schema": None if name == "free" else schema}
            runs.append(timed_answer(model, tokenizer, subject, max_tokens=max_tokens, **options))
    rates = {name: sum(run[0] for run in runs) / sum(run[1] for run in runs) for name, runs in rounds.items()}
    for name, runs in rounds.items():
        start = sum(run[2] for run in runs) / len(runs)
        extra = 1000 / rates[name] - 1000 / rates["free"]
        print(
            f"{name:>9}: {rates[name]:.1f} tokens/s, {rates[name] / rates['free']:.0%} of free, {extra:+.2f} ms each;"
            f" {start:.2f} s to the first token"
        )


def time_limits(model: Model, tokenizer: Tokenizer) -> None:
    def record(count: int, make: Any, required: bool = True) -> dict[str, Any]:
        properties = {f"field_{i}": make(i) for i in range(count)}
        return {"type": "object", "properties": properties, "required": list(properties) if required else []}

    largest = {
        "4,750 optional properties": record(19, lambda i: record(250, lambda j: {"const": 250 * i + j}, False), False),
        "9,000 listed values": {"enum": [f"v{i}" for i in range(9000)]},
        "long values that start alike": {"enum": [f"{i:03}" * 81 + end for i in range(160) for end in "ab"]},
        "long names and others": record(0, None)
        | {"properties": {f"{i:250}": {} for i in range(250)}, "additionalProperties": True},
        "250 bounded numbers": record(
            250, lambda i: {"type": "number", "minimum": -1234567.125 * i, "maximum": 7654321.5 * (i + 1)}
        ),
        "250 bounded strings": record(250, lambda i: {"type": "string", "minLength": i, "maxLength": 100 * i + 1}),
        "9 long patterns": record(9, lambda i: {"type": "string", "pattern": f"^(\\w{{1,{40 + i}}}-){{1,39}}$"}),
        "19 divisors": record(19, lambda i: {"type": "integer", "multipleOf": 1024 - i}),
        "a choice of 128 patterns": {"anyOf": [{"type": "string", "pattern": f".*x{i}"} for i in range(128)]},
    }
    for name, schema in largest.items():
        start = time.process_time()
        try:
            outcome = (
                f"{timed_answer(model, tokenizer, 'it', max_tokens=16, json_schema=schema)[2]:.2f} s to the first token"
            )
        except ValueError as error:
            outcome = f"refused: {str(error)[:60]}"
        print(f"{name}: {outcome}; {time.process_time() - start:.2f} s in all", flush=True)


def processor() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["valid", "rate", "limits"])
    parser.add_argument("--answers", type=int, default=10, help="for each schema")
    parser.add_argument("--max-tokens", type=int, default=200)
    parser.add_argument("--work", type=Path, help="a folder that keeps the models between runs")
    arguments = parser.parse_args()
    print(processor())
    with tempfile.TemporaryDirectory() as temporary:
        work = arguments.work or Path(temporary)
        source = load("HuggingFaceTB/SmolLM2-135M-Instruct")[0].path
        if "valid" in arguments.parts:
            if not (work / "narrow").exists():
                quantize(source, work / "narrow", bits=8, method="rtn", threads=1)
            check_validity(work / "narrow", arguments.answers, arguments.max_tokens)
        if arguments.parts != ["valid"] and not (work / "wide").exists():
            widen_vocabulary(source, Path(temporary) / "source")
            quantize(Path(temporary) / "source", work / "wide", bits=8, method="rtn", threads=1)
        if "rate" in arguments.parts:
            compare_rates(*load(work / "wide", threads=1), arguments.max_tokens)
        if "limits" in arguments.parts:
            time_limits(*load(work / "wide", threads=1))


if __name__ == "__main__":
    main()
