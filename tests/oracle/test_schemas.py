"""Random schemas against the jsonschema package, in both directions."""

import json
import random

import jsonschema
from schema_suite import serve_texts

KEYS = ["a", "b"]
STRINGS = ["", "a", "ab", "ba", "aab", "a\tb", '"', "é😀", "b\\", "2024-02-29", "2023-02-29", "https://a b"]
NUMBERS = [0, 1, -1, 3, 6, 10, -12, 2**63, 0.5, -0.25, 0.00000005, 9.99]
SCALARS = [None, True, *STRINGS, *NUMBERS]
PATTERNS = ["a", "^a", "b$", "^(a|b)+$", r"\S", r"^\w{2}$", "^https://", '["\\\\]', "^.{0,2}$", r"^(?!a)\D"]


def spelled(value):
    return json.dumps(value, ensure_ascii=False).replace("5e-08", "0.00000005")


def some(draw, **choices):
    return {key: draw.choice(values) for key, values in choices.items() if draw.random() < 0.4}


def random_schema(draw, depth):
    kind = draw.choice(["string", "number", "integer", "enum"] + ["array", "object", "anyOf", "allOf"] * (depth > 0))
    if kind in ("anyOf", "allOf"):
        return {kind: [random_schema(draw, 0) for _ in range(2)]}
    if kind == "enum":
        return {"enum": draw.sample([value for value in SCALARS if value != 0.00000005], 3)}
    if kind == "string":
        schema = some(draw, pattern=PATTERNS, minLength=[1, 2], maxLength=[0, 2, 3, 200])
        if draw.random() < 0.15:
            return schema | {"type": kind, "format": "date"}
    elif kind == "array":
        parts = [random_schema(draw, depth - 1) for _ in range(2)]
        schema = some(draw, items=[parts[0], False], prefixItems=[parts[1:]], minItems=[1, 2], maxItems=[0, 1, 2])
    elif kind == "object":
        schema = {"properties": {key: random_schema(draw, depth - 1) for key in KEYS}}
        schema["additionalProperties"] = draw.choice([False, True, {"type": "integer"}])
        schema |= some(draw, required=[["a"], ["b"], KEYS], minProperties=[1], maxProperties=[1, 2])
    else:
        schema = some(draw, minimum=NUMBERS, exclusiveMaximum=NUMBERS) or some(
            draw, exclusiveMinimum=NUMBERS, maximum=NUMBERS
        )
        schema |= some(draw, multipleOf=[3]) if kind == "integer" else {}
    return schema if draw.random() < 0.2 and kind != "integer" else schema | {"type": kind}


def test_a_grammar_admits_what_jsonschema_accepts_and_nothing_else(program):
    draw = random.Random(1)
    lists = [draw.choices(SCALARS, k=count % 4) for count in range(12)]
    objects = [{key: draw.choice(SCALARS + lists) for key in [*KEYS, "c"] if draw.random() < 0.5} for _ in range(24)]
    values = SCALARS + lists + objects
    verdicts, finished = [], 0
    with serve_texts(program, map(spelled, values)) as grammars:
        for seed in range(60):
            schema = random_schema(draw, seed % 3)
            if grammars.refusal(schema):
                continue
            validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker())
            for value in values:
                verdicts.append(validator.is_valid(value))
                assert grammars.admits(schema, spelled(value)) == verdicts[-1], (schema, value)
            # The model's own answers are mostly loose bytes.
            reply = grammars.ask(schema, temperature=1, seed=seed, max_tokens=300)[1]["choices"][0]
            if reply["finish_reason"] == "stop":
                validator.validate(json.loads(reply["message"]["content"]))
                finished += 1
    assert min(verdicts.count(True), verdicts.count(False)) > 300
    assert finished > 20
