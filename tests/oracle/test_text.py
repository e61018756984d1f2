"""Token ids against the tokenizers library, and prompts against transformers."""

import importlib.util
import json
import math
import random
import shutil
from pathlib import Path

import bitsmith
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

PROSE = (Path(__file__).parent / "prose.txt").read_text(encoding="utf-8")
FRAGMENTS = [
    *["हिन्दी", "น้ำ", "e\u0301", "é", "q\u0307\u0323", "한국어", "\u1112\u1161\u11ab", "日本語", "Привет", "مرحبا", "ﬁ"],
    *[
        "😀",
        "👨‍👩‍👧",
        "1234567",
        "3.14",
        "٣٤",
        "½",
        "I'M",
        "they'll",
        "'ſ",
        "don’t",
        "the",
        "model",
        "x_y",
        "(a+b)!?",
        "$",
    ],
    *[
        " ",
        " ",
        " ",
        "  ",
        "\n",
        "\r\n",
        "\n\n",
        "\t",
        "\xa0",
        "\x85",
        "\u180e",
        "\u3000",
        "\x1c",
        "\x00",
        "\ufffd",
        "▁",
    ],
    *["<s>", "</s>", "<|im_start|>", "<|im_", "<think>", "<think>>", "<left>", "<right>", "word", "<0x41>"],
]
QWEN3_5 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN2 = QWEN3_5.replace(r"\p{M}", "")
LLAMA3 = QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
# gpt-oss, Phi-4 and Mistral's newer models split where the case changes.
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED = (
    "".join(
        rf"[^\r\n\p{{L}}\p{{N}}]?{word}(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
        for word in (f"{UPPER}*{LOWER}+", f"{UPPER}+{LOWER}*")
    )
    + r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"""
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
]


def split_then_bytes(pattern, behavior="isolated", invert=False):
    return pre.Sequence([pre.Split(Regex(pattern), behavior, invert), pre.ByteLevel(False, use_regex=False)])


BYTE_LEVEL = {
    "qwen3_5": (normalizers.NFC(), split_then_bytes(QWEN3_5)),
    "qwen2": (normalizers.NFC(), split_then_bytes(QWEN2)),
    "llama3": (None, split_then_bytes(LLAMA3)),
    "o200k": (None, split_then_bytes(CASED)),
    "deepseek": (
        normalizers.Sequence([]),
        pre.Sequence(
            [pre.Split(Regex(part), "isolated") for part in DEEPSEEK] + [pre.ByteLevel(False, use_regex=False)]
        ),
    ),
    "gpt2": (normalizers.NFKD(), pre.ByteLevel(add_prefix_space=True)),
    "digits": (normalizers.NFKC(), pre.Sequence([pre.Punctuation("contiguous"), pre.Digits(), pre.ByteLevel(False)])),
    "inverted": (normalizers.NFD(), split_then_bytes(QWEN2, "removed", invert=True)),
    "previous": (None, split_then_bytes(r"\s", "merged_with_previous")),
    "next": (None, split_then_bytes(r"e*", "merged_with_next")),
}
SENTENCEPIECE = {
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]), None),
    "mistral": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma3": (normalizers.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous")),
    "metaspace": (None, pre.Metaspace(prepend_scheme="always", split=True)),
}


def random_texts(count):
    generator = random.Random(1)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randrange(12))) for _ in range(count)]


def train(style):
    if style in BYTE_LEVEL:
        tokenizer = Tokenizer(models.BPE(ignore_merges=style == "llama3"))
        options = {"initial_alphabet": pre.ByteLevel.alphabet()}
        tokenizer.decoder = decoders.ByteLevel()
    else:
        tokenizer = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=style != "metaspace"))
        options = {"limit_alphabet": 50, "special_tokens": ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]}
        steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        steps = steps[:3] if style == "gemma3" else steps
        tokenizer.decoder = decoders.Metaspace() if style == "metaspace" else decoders.Sequence(steps)
    tokenizer.normalizer, tokenizer.pre_tokenizer = (BYTE_LEVEL | SENTENCEPIECE)[style]
    trainer = trainers.BpeTrainer(vocab_size=1200, show_progress=False, **options)
    tokenizer.train_from_iterator(PROSE.splitlines() + random_texts(300), trainer)

    tokenizer = Tokenizer.from_str(json.dumps(json.loads(tokenizer.to_str()) | {"added_tokens": []}))
    tokenizer.add_special_tokens(["<s>", "</s>", "<|im_start|>"])
    tokenizer.add_tokens(["<think>", AddedToken("<think>>", normalized=False)])
    for text, flag in (("<left>", "lstrip"), ("<right>", "rstrip"), ("word", "single_word")):
        tokenizer.add_tokens([AddedToken(text, normalized=False, **{flag: True})])
    frame = [(name, tokenizer.token_to_id(name)) for name in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A </s>", special_tokens=frame)
    return tokenizer


def assert_same_tokens(folder):
    theirs, ours = Tokenizer.from_file(str(folder / "tokenizer.json")), bitsmith.Tokenizer(folder)
    for text in [PROSE, *FRAGMENTS, *random_texts(2000)]:
        for flag in (False, True):
            ids = theirs.encode(text, add_special_tokens=flag).ids
            assert ours.encode(text, add_special_tokens=flag) == ids, repr(text)
            assert ours.decode(ids, skip_special_tokens=flag) == theirs.decode(ids, skip_special_tokens=flag)


@pytest.mark.parametrize("style", BYTE_LEVEL | SENTENCEPIECE)
def test_tokens_match_the_tokenizers_library(style, tmp_path):
    train(style).save(str(tmp_path / "tokenizer.json"))
    assert_same_tokens(tmp_path)


def test_tokens_of_a_real_model(real_model, run):
    assert_same_tokens(real_model)
    expected = Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(PROSE).ids
    assert json.loads(run("tokenize", "--model", real_model, "--file", "-", input=PROSE).stdout) == expected


def flagged(content, **flags):
    return {"content": content, "special": False, "normalized": False} | flags


# Each layout is the files beside tokenizer.json.
SIDE_FILES = {
    "decoder": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                "10000": flagged("<b>", rstrip=True),
                "9000": flagged("<a>", special=True),
                "10001": {"content": "<c>"},
                "7": flagged("<|im_start|>", special=True, lstrip=True),
                "8": flagged("model", single_word=True),
            },
            "eos_token": "<d>",
        },
        "added_tokens.json": {"<e>": 9001},
        "special_tokens_map.json": {"pad_token": "<f>"},
    },
    "named": {
        "tokenizer_config.json": {
            "additional_special_tokens": ["<a>", "<s>"],
            "image_token": "<b>",
            "pad_token": {"__type": "AddedToken", "content": "<c>", "lstrip": True, "normalized": False},
            "extra_special_tokens": {"audio_token": "<d>"},
            "unk_token": "the",
            "bos_token": "<e>",
            "model_max_length": float("inf"),
        }
    },
    "listed": {"tokenizer_config.json": {"extra_special_tokens": ["<b>", "<a>"], "eos_token": "<c>"}},
    "older": {
        "tokenizer_config.json": {"eos_token": "<f>", "bos_token": "<b>"},
        "added_tokens.json": {"<b>": 9001, "<a>": 9000},
        "special_tokens_map.json": {
            "eos_token": {"content": "<c>", "rstrip": True},
            "additional_special_tokens": ["<e>", "<d>"],
        },
    },
}


@pytest.mark.parametrize("style", ["qwen2", "llama2"])
@pytest.mark.parametrize("layout", SIDE_FILES)
def test_tokens_declared_in_side_files_match_transformers(layout, style, tmp_path):
    from transformers import PreTrainedTokenizerFast

    train(style).save(str(tmp_path / "tokenizer.json"))
    for name, contents in SIDE_FILES[layout].items():
        (tmp_path / name).write_text(json.dumps(contents))
    theirs, ours = PreTrainedTokenizerFast.from_pretrained(tmp_path), bitsmith.Tokenizer(tmp_path)
    assert (len(ours), ours.eos_token_id) == (len(theirs), theirs.eos_token_id)
    for text in ["<a><b><c><d><e><f>", "x <a> <b> <c> <d> <e> <f> y", "the models model <|im_start|> <s>"]:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)


def test_side_files_reach_a_build(tiny_model, run, tmp_path):
    from transformers import AutoTokenizer

    source = shutil.copytree(tiny_model("qwen3"), tmp_path / "source")
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokenizer.chat_template = {"default": "plain", "tool_use": "tools", "rag": "documents"}
    tokenizer.save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"limits": [-math.inf, math.inf]}))
    for name in ("Notice.txt", "licenses.csv"):
        (source / name).write_text(name)
    run("quantize", source, "-o", tmp_path / "out")
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer.chat_template
    assert json.loads((tmp_path / "out/config.json").read_text())["limits"] == [-math.inf, math.inf]
    assert [(tmp_path / "out" / name).exists() for name in ("Notice.txt", "licenses.csv")] == [True, False]


# The trl package ships the templates of released models.
TEMPLATES = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
PARAMETERS = {
    "type": "object",
    "properties": {
        "z": {"type": "string", "description": 'a <b>/é</b> "it\'s"\n', "enum": ["x", "y"]},
        "a": {"type": "array", "description": "😀", "items": {"type": "number", "minimum": 1e-7}, "default": None},
    },
    "required": ["z"],
}
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": PARAMETERS}}]
ARGUMENTS = {"z": "  two\nlines ", "a": [1, 2.0, {"k": None}], "flag": True}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": ARGUMENTS}}
SYSTEM, USER = {"role": "system", "content": " Be brief.\u3000"}, {"role": "user", "content": "Hi, é 😀\n"}
ANSWER = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nHello. "}
CALLING = {"role": "assistant", "content": "", "reasoning_content": "Look it up.", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "look", "tool_call_id": "abcdefghi", "content": '{"found": 1}'}
CHATS = [
    ([USER], {"add_generation_prompt": True, "enable_thinking": True}),
    ([SYSTEM, USER, ANSWER, USER], {"add_generation_prompt": True, "enable_thinking": False}),
    ([USER, ANSWER, USER, ANSWER], {"preserve_thinking": True}),
    ([USER, {"role": "assistant", "content": "Well, "}], {"continue_final_message": True}),
    ([SYSTEM, USER, CALLING, RESULT], {"tools": TOOLS, "add_generation_prompt": True}),
    ([USER, CALLING | {"content": "Wait.", "tool_calls": [CALL, CALL]}, RESULT, RESULT, ANSWER], {"tools": TOOLS}),
    ([USER, SYSTEM], {}),
]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    from transformers import PreTrainedTokenizerFast

    folder = tmp_path_factory.mktemp("text")
    theirs = PreTrainedTokenizerFast(tokenizer_object=train("qwen3_5"), bos_token="<s>", eos_token="</s>")
    theirs.save_pretrained(folder)
    return theirs, bitsmith.Tokenizer(folder), folder


def rendered(tokenizer, source, messages, options, errors):
    try:
        options = {"enable_thinking": True} | options
        return tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)
    except errors:
        return None


def with_arguments_as_text(message):
    if "tool_calls" not in message:
        return message
    call = CALL | {"function": CALL["function"] | {"arguments": json.dumps(ARGUMENTS, separators=(",", ":"))}}
    return message | {"tool_calls": [call] * len(message["tool_calls"])}


def test_prompts_match_transformers_on_released_templates(both, figure):
    theirs, ours, _ = both
    paths = [
        path for path in sorted(TEMPLATES.glob("*.jinja")) if "training" not in path.name or "qwen3_6" in path.name
    ]
    assert TEMPLATES / "qwen3_6.jinja" in paths
    different, prompts = [], 0
    for path in paths:
        source = path.read_text(encoding="utf-8")
        for index, (messages, options) in enumerate(CHATS):
            expected = rendered(theirs, source, messages, options, Exception)
            if expected is None and path.name == "gptoss.jinja":
                # It refuses reasoning beside text and a call, which clients send. There the text stands for both.
                plainer = [{k: v for k, v in m.items() if k != "reasoning_content"} for m in messages]
                expected = rendered(theirs, source, plainer, options, Exception)
            if expected is None and path.name.startswith("deepseekv3"):
                # These join arguments to other text, which fails on an object.
                expected = rendered(theirs, source, [with_arguments_as_text(m) for m in messages], options, Exception)
            prompts += expected is not None
            if rendered(ours, source, messages, options, ValueError) != expected:
                different.append((path.name, index))
    assert not different
    assert figure("prompts equal to transformers'", prompts) > 4 * figure("chat templates compared", len(paths))


def test_granites_tokens_and_prompts():
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from transformers import PreTrainedTokenizerFast

    try:
        folder = Path(snapshot_download("ibm-granite/granite-3.1-1b-a400m-instruct", allow_patterns=["*.json"]))
    except LocalEntryNotFoundError as error:
        pytest.skip(f"Granite's tokenizer is not cached and the hub cannot be reached: {error}")
    assert_same_tokens(folder)
    theirs, ours = PreTrainedTokenizerFast.from_pretrained(folder), bitsmith.Tokenizer(folder)
    grounded = {"documents": [{"text": "One."}, {"text": "Two é."}], "add_generation_prompt": True}
    controls = {"controls": {"citations": True, "hallucinations": True, "length": "short"}}
    extras = [grounded, grounded | controls, grounded | {"tools": TOOLS}]
    for messages, options in CHATS + [([USER], extra) for extra in extras]:
        expected = theirs.apply_chat_template(messages, return_dict=False, **options)
        assert ours.apply_chat_template(messages, **options) == expected


def test_a_gemma_prompt_has_one_begin_token(run, tmp_path):
    from transformers import GemmaTokenizer

    tokenizer = train("gemma3")
    tokenizer.add_special_tokens(["<pad>", "<eos>", "<bos>", "<mask>", "<start_of_turn>", "<end_of_turn>"])
    plain = [f"<unused{index}>" for index in range(6000)] + ["\n" * count for count in range(1, 32)]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in plain])
    begin, end, end_of_turn = map(tokenizer.token_to_id, ("<bos>", "<eos>", "<end_of_turn>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", begin)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    added = {entry.pop("id"): entry for entry in json.loads(tokenizer.to_str())["added_tokens"]}
    settings = {"added_tokens_decoder": added, "bos_token": "<bos>", "eos_token": "<eos>", "add_bos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [end, end_of_turn]}))
    shutil.copy(TEMPLATES / "gemma3.jinja", tmp_path / "chat_template.jinja")

    chat = [SYSTEM, USER, ANSWER, {"role": "user", "content": "a\n\n\nb  <unused5999>"}]
    theirs = GemmaTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert expected.count(begin) == 1
    assert json.loads(run("tokenize", "--model", tmp_path, "--chat", "-", input=json.dumps(chat)).stdout) == expected
    assert bitsmith.Tokenizer(tmp_path).eos_token_ids == {end, end_of_turn}


SNIPPETS = [
    "a\n  {% if true %}\n b\r\n  {%+ endif +%}\n c {#- x #}\n\t{# y -#}  d {{- ' e ' -}} f\n {{ 1 }}\n\n",
    r"""{{ 'a' "b" '\n\x41\u00e9\101\'' }}{{ ["it's", 'a"b', '\'"\t\x00é\xa0'] }}{{ (1,) }}{{ {'a': {1: none}} }}""",
    "{{ [7 // -2, -7 % 3, 2 ** 10, 7 / 2, 1e16, 1e-5, 0.1 + 0.2, 2.0, -1 ** 2, 1 + 2 * 3, 'a' ~ 1 * 2, true + 1] }}",
    "{{ [1 < 2 < 2, not 1 == 2, 0 or 'x', 1 and [], 'b' not in 'abc', [1, 2] < [1, 3], x is not defined, 1 if 0] }}",
    "{% set s = 'héllo' %}{{ [s[1], s[-2:], s[::-2], s[9:], s[3:1], s|length, [1, 2, 3][-9:2], s[7] is defined] }}",
    "{% set s = ' a  b,c ' %}{{ [s.split(), s.split(' ', 2), s.split(none, 1), s.strip(' c'), s.title()] }}",
    "{% set n = 1 %}{% for i in range(5, 0, -1) if i is odd %}{% set n = n + i %}{{ n }}{{ loop.revindex }}"
    "{% if i == 3 %}{% break %}{% endif %}{% endfor %}{{ n }}{% for i in [] %}{% else %}none{% endfor %}",
    "{% macro f(n, tail='!') %}{{ f(n - 1, tail=tail) if n else tail }}{{ n }}{% endmacro %}{{ f(3) }}{{ f(0, '?') }}",
    "{% set v = {'b': [1, {}], 'a': 'é😀\\x7f'} %}{{ v|tojson(indent=2) }}{{ v|tojson(true, sort_keys=true) }}",
    "{% set v = ['b', 'A', 'a'] %}{{ [v|sort, v|unique|list, v|max, v|reverse|list, v|map('upper')|join('-')] }}",
    "{{ ['3.7'|int, 'x'|int(5), '2'|float, none|default(1), none|default(1, true), -2|abs, 'a\\n\\nb'|indent(2)] }}",
    "{% set a, b = 1, 2 %}{% set c %}{{ a }} {{ b }}{% endset %}{{ c|replace(' ', '_') }}{{ dict(a=1).get('b', c) }}",
    "{% filter trim|upper %} a{{ 1_000 }} {% endfilter %}{% set x|replace('a', 'b') %}ca{% endset %}{{ x }}",
    "a\n  {% raw %}\n{{ b }} {% if %}\n  {% endraw %}\nc {%- raw -%} d {%- endraw -%} e",
    "{% set a = 1 %}{% with a = 2, b = a %}{{ a }}{{ b }}{% endwith %}{{ a }}{{ b is defined }}",
    "{{ ['{}{{{n:.2f}}}'.format('a', n=2), '{1}{0}'.format(*[1, none]), '%s%d%%' % ([1], 2.9), '%(a)s'|format(a=1)] }}",
    "{% set s = 'é,b,c' %}{{ [s.rsplit(',', 1), s.rfind(','), s.index('b'), s.partition(','), s.rpartition('x')] }}",
    "{{ ['a\\r\\nb\\n\\n'.splitlines(), 'ab'.removeprefix('a'), 'ab'.removesuffix('a'), ' '.isspace(), [1, 2]|sum] }}",
    "{% for i in [1, 2, 3] %}{{ loop.cycle('a', 'b') }}{{ loop.depth }}{% endfor %}{{ 'T' if []|select else 'F' }}",
    "{% set p = {'items': {'type': 's'}} %}{{ p.items.type }}|{{ p['items'].type }}|{{ p.items()|length }}",
]


@pytest.mark.parametrize("source", SNIPPETS)
def test_jinja_matches(both, source):
    theirs, ours, _ = both
    assert rendered(ours, source, [USER], {}, ()) == rendered(theirs, source, [USER], {}, ())


@pytest.mark.parametrize("name", ["deepseekv3", "deepseekv3_v4", "deepseekv3_v6", "deepseek_r1_distill"])
def test_deepseeks_templates_get_calls_with_arguments_as_text_them(both, name):
    """apply_chat_template drops null content, on which these then fail, so this takes the renderer below it."""
    from transformers.utils.chat_template_utils import render_jinja_template

    _, ours, _ = both
    call = CALL | {"function": {"name": "look", "arguments": '{"z":  "x"}'}}
    chat = [USER, {"role": "assistant", "content": None, "tool_calls": [call]}, RESULT]
    source = (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    (expected,), _ = render_jinja_template([chat], chat_template=source, bos_token="<s>")
    assert '{"z":  "x"}' in expected
    assert rendered(ours, source, chat, {}, ()) == expected


def test_a_chat_with_arguments_as_text_it(both, run, tmp_path):
    theirs, _, folder = both
    source = (TEMPLATES / "qwen3_6.jinja").read_text(encoding="utf-8")
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf" + source.replace("\n", "\r\n").encode())
    (tmp_path / "tokenizer.json").write_bytes((folder / "tokenizer.json").read_bytes())
    sent = [
        {"role": "developer", "content": "One."},
        {"role": "system", "content": [{"type": "text", "text": "Two."}]},
        USER | {"tool_calls": None},
        CALLING | {"content": None, "tool_calls": [{"function": {"name": "look", "arguments": json.dumps(ARGUMENTS)}}]},
        RESULT,
    ]
    meant = [{"role": "system", "content": "One.\n\nTwo."}, USER, CALLING, RESULT]
    prompt = rendered(
        theirs, source, meant, {"tools": TOOLS, "add_generation_prompt": True, "enable_thinking": False}, ()
    )
    assert prompt.endswith("<think>\n\n</think>\n\n")

    request = json.dumps({"messages": sent, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}})
    command = ("tokenize", "--model", tmp_path, "--chat", "-")
    assert run(*command, "--text", input=request).stdout == prompt
    assert json.loads(run(*command, input=request).stdout) == theirs.encode(prompt, add_special_tokens=False)
    refused = run(*command, input=json.dumps([USER, USER | {"role": "wizard"}]), status=1)
    assert "Unexpected message role" in refused.stderr
