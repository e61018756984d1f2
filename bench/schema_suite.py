#!/usr/bin/env python3
"""Holds the server's grammars to the JSON Schema Test Suite, in both directions.

Each instance becomes one token of a small random model, and a request's logit_bias asks for that token and then for the
end. The grammar admits the instance if that is what the answer is. A valid one also counts if it is admitted with its
keys in another order, without keys that the schema never names, or with its numbers spelled otherwise.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from process import PROGRAM
from server_client import serving
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

MOST_SPELLINGS = 200
TINY = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}


class Grammars:
    """A server whose model has a token for each of some texts."""

    def __init__(self, connection: http.client.HTTPConnection, tokens: dict[str, int], end: int) -> None:
        self.connection, self.tokens, self.end = connection, tokens, end

    def ask(self, schema: Any, **fields: Any) -> tuple[int, Any]:
        body = {"messages": [{"role": "user", "content": "a"}], **fields}
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        self.connection.request("POST", "/v1/chat/completions", json.dumps(body))
        response = self.connection.getresponse()
        return response.status, json.load(response)

    def refusal(self, schema: Any) -> str | None:
        status, reply = self.ask(schema, max_tokens=0)
        return None if status == 200 else str(reply["error"]["message"])

    def admits(self, schema: Any, text: str) -> bool:
        status, reply = self.ask(schema, max_tokens=2, logit_bias={self.tokens[text]: 80, self.end: 100})
        choice = reply["choices"][0] if status == 200 else None
        return choice is not None and (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")


def write_model(program: Path, folder: Path, texts: Iterable[str]) -> tuple[dict[str, int], int]:
    bytewise = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    names = {text: bytewise.pre_tokenize_str(text)[0][0] for text in texts}
    vocabulary = {name: at for at, name in enumerate(dict.fromkeys([*sorted(bytewise.alphabet()), *names.values()]))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = bytewise, decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    end = len(vocabulary)
    config = folder.with_suffix(".json")
    config.write_text(json.dumps(TINY | {"num_attention_heads": 1, "vocab_size": max(512, end // 64 * 64 + 64)}))
    subprocess.run([program, "synth", config, "-o", folder], check=True, capture_output=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    return {text: vocabulary[name] for text, name in names.items()}, end


@contextlib.contextmanager
def serve_texts(program: Path, texts: Iterable[str]) -> Iterator[Grammars]:
    with tempfile.TemporaryDirectory() as work:
        tokens, end = write_model(program, Path(work, "model"), texts)
        with serving(str(program), f"{work}/model", "--threads", "1") as server, server.connect() as connection:
            yield Grammars(connection, tokens, end)


def spellings(value: Any, schema_text: str | None) -> Iterator[str]:
    """The usual one first. With a schema, keys that it never names may be left out."""
    if isinstance(value, list):
        for items in itertools.product(*(spellings(item, schema_text) for item in value)):
            yield f"[{', '.join(items)}]"
    elif isinstance(value, dict):
        extra = [key for key in value if schema_text is not None and json.dumps(key) not in schema_text]
        for count in range(len(extra) + 1):
            for dropped in itertools.combinations(extra, count):
                orders = itertools.permutations(key for key in value if key not in dropped)
                for keys in itertools.islice(orders, 24):
                    for items in itertools.product(*(spellings(value[key], schema_text) for key in keys)):
                        names = (json.dumps(key, ensure_ascii=False) for key in keys)
                        yield "{" + ", ".join(f"{name}: {item}" for name, item in zip(names, items, strict=True)) + "}"
    elif isinstance(value, int | float) and not isinstance(value, bool):
        whole = [str(int(value)), f"{int(value)}.0"] if value == int(value) else []
        yield from dict.fromkeys([json.dumps(value), f"{Decimal(repr(value)):f}", *whole])
    else:
        yield json.dumps(value, ensure_ascii=False)


def texts_of(test: dict[str, Any], schema: Any) -> list[str]:
    return list(
        itertools.islice(spellings(test["data"], json.dumps(schema) if test["valid"] else None), MOST_SPELLINGS)
    )


def judge(program: Path, groups: dict[str, Any]) -> tuple[Counter[str], dict[str, list[str] | str]]:
    """Counts, and for each group its faults or the reason that it was refused."""
    counts: Counter[str] = Counter()
    outcomes: dict[str, list[str] | str] = {}
    texts = [text for group in groups.values() for test in group["tests"] for text in texts_of(test, group["schema"])]
    with serve_texts(program, texts) as grammars:
        for name, group in groups.items():
            schema = group["schema"]
            refusal = grammars.refusal(schema)
            counts["schemas refused" if refusal else "schemas accepted"] += 1
            faults: list[str] = []
            outcomes[name] = refusal or faults
            for test in [] if refusal else group["tests"]:
                admitted = any(grammars.admits(schema, text) for text in texts_of(test, schema))
                counts[f"{'valid' if test['valid'] else 'invalid'} {'admitted' if admitted else 'refused'}"] += 1
                if admitted != test["valid"]:
                    faults.append(f"{'admits' if admitted else 'refuses'} {json.dumps(test['data'])[:70]}")
    return counts, outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the suite's files, such as its tests/draft2020-12")
    parser.add_argument("--program", type=Path, default=PROGRAM)
    parser.add_argument(
        "--against", type=Path, help="an older program: list what it enforced rightly and is now refused"
    )
    arguments = parser.parse_args()
    groups = {
        f"{path.name}: {group['description']}": group
        for path in sorted(arguments.folder.glob("*.json"))
        for group in json.loads(path.read_bytes())
    }
    counts, outcomes = judge(arguments.program, groups)
    for name, faults in outcomes.items():
        if isinstance(faults, list) and faults:
            print(f"{name}: {'; '.join(faults)}")
    print(dict(sorted(counts.items())))
    if arguments.against:
        counts, earlier = judge(arguments.against, groups)
        lost = [name for name, faults in earlier.items() if faults == [] and outcomes[name] != []]
        print(f"before: {dict(sorted(counts.items()))}\nright before, and not now: {lost}")


if __name__ == "__main__":
    main()
