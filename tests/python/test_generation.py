"""Prompt caches, batches, tools and schemas in the Python package, against mlx-lm, transformers and jsonschema."""

# ruff: noqa: F811
import copy
import enum
import json
import random
import re
from pathlib import Path
from typing import Any, Literal

import jsonschema
import pydantic
import pytest
from bitsmith import batch_generate, generate, load, make_logits_processors, make_sampler, stream_generate
from bitsmith.generate import generate_step
from bitsmith.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache, trim_prompt_cache
from conftest import program, real_model, run, tiny_model  # noqa: F401

SCHEMAS = json.loads((Path(__file__).parents[1] / "data" / "schemas.json").read_bytes())


@pytest.fixture(scope="module", params=["qwen3_5_moe", "llama", "gemma3"])
def loaded(request, tiny_model):
    return load(tiny_model(request.param), threads=1)


@pytest.fixture(scope="module")
def real(real_model):
    return load(real_model, threads=1)


def answer(loaded, prompt, **options):
    return [(r.token, r.logprobs[r.token]) for r in stream_generate(*loaded, prompt, 5, **options)]


def test_a_cached_chat_goes_on_as_the_whole_chat_would(loaded, tmp_path, monkeypatch):
    from bitsmith.models.cache import PromptCache

    reused, record = [], PromptCache._record
    monkeypatch.setattr(PromptCache, "_record", lambda *a: (reused.append(a[-1].usage.cached_tokens), record(*a)))
    first, second, cache = list(range(10, 160)), [7, 8, 9], make_prompt_cache(loaded[0])
    history = first + [token for token, _ in answer(loaded, first, prompt_cache=cache)]
    assert cache[0].offset == len(history)
    save_prompt_cache(tmp_path / "a chat", cache, {"topic": "é"})
    from_file, metadata = load_prompt_cache(tmp_path / "a chat.safetensors", return_metadata=True)
    assert metadata == {"topic": "é"}
    for each in (copy.deepcopy(cache), from_file, cache):
        assert answer(loaded, second, prompt_cache=each) == answer(loaded, history + second)
        assert reused[-1] == len(first)
    assert trim_prompt_cache(cache, cache[0].offset - 100) > 0
    assert answer(loaded, second, prompt_cache=cache) == answer(loaded, first[:100] + second)


def test_a_cache_from_elsewhere_never_gives_another_models_state(tiny_model, tmp_path):
    one, other = (load(tiny_model(family), threads=1) for family in ("llama", "qwen3_5_moe"))
    cache = make_prompt_cache(one[0])
    assert list(generate_step([5, 6, 7], one[0], max_tokens=0, prompt_cache=cache)) == []
    assert answer(other, [8], prompt_cache=cache) == answer(other, [5, 6, 7, 8])
    with pytest.raises(ValueError, match="not a prompt cache"):
        load_prompt_cache(next(one[0].path.glob("*.safetensors")))


def test_a_batch_gives_each_prompt_its_own_answer(loaded):
    prompts, limits = [[5, 6, 7], list(range(20, 60)), [9]], [5, 2, 4]
    wanted = {"return_prompt_caches": True, "return_token_ids": True, "return_logprobs": True}
    first = batch_generate(*loaded, prompts, max_tokens=limits, completion_batch_size=2, **wanted)
    for prompt, limit, text, tokens, logprobs in zip(
        prompts, limits, first.texts, first.token_ids, first.logprobs, strict=True
    ):
        assert list(zip(tokens, logprobs, strict=True)) == answer(loaded, prompt)[:limit]
        assert text == generate(*loaded, prompt, max_tokens=limit)
        assert tokens == [token for token, _ in generate_step(prompt, loaded[0], max_tokens=limit)]
    second = batch_generate(*loaded, [[11]] * 3, first.caches, max_tokens=3)
    wholes = [[*prompt, *tokens, 11] for prompt, tokens in zip(prompts, first.token_ids, strict=True)]
    assert second.texts == [generate(*loaded, whole, max_tokens=3) for whole in wholes]
    assert [cache[0].offset for cache in first.caches] == [len(whole) - 1 for whole in wholes]


def test_the_tokenizer_agrees_with_mlx_lms(real, real_model):
    from mlx_lm.utils import load_tokenizer

    ours, theirs, text = real[1], load_tokenizer(real_model), "Grüße, 世界!<|im_end|>"
    for name in (
        "vocab_size",
        "pad_token",
        "pad_token_id",
        "unk_token_id",
        "eos_token_id",
        "has_thinking",
        "think_start",
        "tool_call_start",
        "tool_parser",
        "has_tool_calling",
    ):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert ours.get_vocab() == theirs.get_vocab()
    assert set(ours.all_special_ids) >= set(theirs.all_special_ids)
    assert ours.tokenize(text) == theirs.tokenize(text)
    assert ours([text, "a"]) == dict(theirs._tokenizer([text, "a"]))
    ids = ours(text).input_ids
    assert ours.batch_decode([ids, ids[:1]], skip_special_tokens=True) == theirs.batch_decode(
        [ids, ids[:1]], skip_special_tokens=True
    )
    stream, segments = ours.detokenizer, []
    for token in ids:
        stream.add_token(token)
        segments.append(stream.last_segment)
    assert "".join(segments) == stream.text == text
    assert real[0].args.hidden_size == 576


class Unit(enum.Enum):
    C = "celsius"
    F = "fahrenheit"


def forecast(
    city: str,
    days: int | None,
    unit: Unit,
    at: tuple[float, float],
    extra: dict[str, list[int]],
    detail: Literal["low", 2] = "low",
    sky: str = "any",
    key: int | str = 0,
    rest: Any = None,
) -> list[str]:
    """The weather ahead.

    It may be wrong.

    Args:
        city (str): Its name,
            note: in English
        days: How many
        unit: Of temperature
        at: Where
        extra: More
        detail: How much
        sky: What to look for (choices: ["any", "clear"])
        key: Yours
        rest: Anything

    Returns:
        A line for each day
    """


def test_a_function_is_the_tool_that_transformers_makes_of_it(real):
    from transformers.utils import get_json_schema

    def render(tool, content=1.5):
        template = "{{ tools | tojson }} {{ messages[0].content }}"
        return real[1].apply_chat_template(
            [{"role": "tool", "content": content}], [tool], chat_template=template, tokenize=False
        )

    assert render(forecast) == render(get_json_schema(forecast), "1.5")
    with pytest.raises(ValueError, match="docstring"):
        render(lambda city: None)


def test_a_template_sees_its_variables_as_json_has_them(real):
    def render(value):
        chat = [{"role": "user", "content": ""}]
        return real[1].apply_chat_template(chat, chat_template="{{ value | tojson }}", tokenize=False, value=value)

    value = {
        "z": [None, True, 1, -0.5, (2, "é\0😀")],
        "keys": {1: 2, "ü": {}},
        "text": enum.Enum("E", {"A": "a"}, type=str).A,
    }
    assert render(value) == json.dumps(value, ensure_ascii=False)
    value["z"].append(value)
    with pytest.raises(ValueError, match="nested"):
        render(value)
    with pytest.raises(TypeError, match="cannot hold a set"):
        render([{1}])


@pytest.mark.parametrize(
    ("parser", "template", "call"),
    [
        ("json_tools", "<tool_call>", '{"name": "forecast", "arguments": {"city": "Oslo", "days": 2}}'),
        (
            "qwen3_coder",
            "<tool_call>\n<function=",
            "<function=forecast>\n<parameter=city>\nOslo\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>",
        ),
    ],
)
def test_the_tool_parser_reads_what_mlx_lms_does(real_model, parser, template, call):
    from transformers.utils import get_json_schema

    theirs, tools = pytest.importorskip(f"mlx_lm.tool_parsers.{parser}"), [get_json_schema(forecast)]
    ours = load(real_model, {"chat_template": template}, threads=1)[1]
    assert (ours.tool_call_start, ours.tool_call_end) == (theirs.tool_call_start, theirs.tool_call_end)
    assert ours.tool_parser(call, tools) == theirs.parse_tool_call(call, tools)
    assert ours.tool_parser(call)["name"] == "forecast"


def test_random_answers_keep_to_their_schemas(tiny_model):
    """Random weights try all that a grammar allows. The bias toward closing marks makes most answers end."""
    model, tokenizer = load(tiny_model("llama"), threads=1)
    closing = make_logits_processors({tokenizer.encode(mark, False)[-1]: 3 for mark in '"]},@.'})
    for subject, schema in SCHEMAS.items():
        ended = 0
        for seed in range(8):
            options = {"sampler": make_sampler(1.2, seed=seed), "logits_processors": closing, "logprobs": False}
            responses = list(stream_generate(model, tokenizer, subject, 500, json_schema=schema, **options))
            if responses[-1].finish_reason == "stop":
                ended += 1
                value = json.loads("".join(response.text for response in responses))
                jsonschema.validate(value, schema, format_checker=jsonschema.FormatChecker())
        assert ended > 0, subject


def test_random_patterns_give_only_strings_that_match(tiny_model):
    model, tokenizer = load(tiny_model("llama"), threads=1)
    draw = random.Random(1)

    def pattern(depth):
        if depth == 0 or draw.random() < 0.2:
            return draw.choice(["a", "b", "[a-c]", r"\d", "é", "😀", r"[^\w\s]", r"\."])
        one, other = pattern(depth - 1), pattern(depth - 1)
        repeat = draw.choice(["?", "*", "+", "{2}", "{0,2}", "{1,3}", "{2,}", "{0,}", "{1,}?"])
        return draw.choice([one + other, f"(?:{one}|{other})", f"({one}){repeat}", f"({one}{other}){repeat}"])

    closing = make_logits_processors({tokenizer.encode('"', False)[-1]: 2})
    ended = 0
    for seed in range(300):
        wanted = pattern(4)
        options = {"sampler": make_sampler(2, seed=seed), "logits_processors": closing}
        text = generate(model, tokenizer, "a", max_tokens=24, json_schema={"pattern": f"^{wanted}$"}, **options)
        if len(text) > 1 and text.endswith('"'):
            ended += 1
            assert re.fullmatch(wanted, json.loads(text)), wanted
    assert ended > 100


def test_a_real_model_fills_in_a_schema(real, real_model, run, tmp_path):
    class Capital(pydantic.BaseModel):
        city: str = pydantic.Field(max_length=20)

    question = "What is the capital of France? Answer in JSON."
    prompt = real[1].apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    text = generate(*real, prompt, json_schema=Capital)
    assert Capital.model_validate_json(text).city == "Paris"
    file = tmp_path / "a schema.json"
    file.write_text("\ufeff" + json.dumps(Capital.model_json_schema(), indent=1), newline="\r\n", encoding="utf-8")
    command = ("generate", "--model", real_model, "--prompt", question, "--json-schema")
    assert run(*command, file).stdout == text + "\n"
    assert "uniqueItems" in run(*command, '{"uniqueItems": true}', status=1).stderr


def test_lookup_copies_with_the_same_tokens_and_logprobs(real):
    prompt = "The keeper climbed the stairs, lit the lamp and wrote the weather in his book. " * 3 + "The keeper"
    plain, drafted = (list(stream_generate(*real, prompt, 16, **options)) for options in ({}, {"draft": "lookup"}))
    assert [(r.token, r.logprobs[r.token]) for r in drafted] == [(r.token, r.logprobs[r.token]) for r in plain]
    assert sum(r.from_draft for r in drafted) >= 8
    assert not any(r.from_draft for r in plain)


def test_a_cache_of_8_bits_is_half_as_large_close_and_never_mixed_with_another(real, tmp_path):
    prompt = (Path(__file__).parents[1] / "oracle" / "prose.txt").read_text()[:600]
    wide, narrow = make_prompt_cache(real[0]), make_prompt_cache(real[0])
    exact, rounded = answer(real, prompt, prompt_cache=wide), answer(real, prompt, prompt_cache=narrow, kv_bits=8)
    assert narrow[0].nbytes == pytest.approx(wide[0].nbytes / 2, rel=0.05)
    assert rounded != exact
    assert rounded[0] == (exact[0][0], pytest.approx(exact[0][1], abs=0.2))
    save_prompt_cache(tmp_path / "cache", narrow)
    for options in {"kv_bits": 8}, {}:
        loaded = load_prompt_cache(tmp_path / "cache.safetensors")
        history = [*real[1].encode(prompt), *(token for token, _ in rounded), 7]
        assert answer(real, [7], prompt_cache=loaded, **options) == answer(real, history, **options)
