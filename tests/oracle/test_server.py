"""The server, end to end through OpenAI's own client."""

import json
import random
import re
import shutil
import urllib.request
from pathlib import Path

import openai
import pytest
import torch
import transformers
from references import transformers_logits
from served_models import real_template, script_start, scripted_tokenizer, serving, with_template, write_scripted_model
from transformers.utils.chat_template_utils import render_jinja_template

HELLO = [{"role": "user", "content": "Hello"}]
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
PROPERTIES = {
    "count": {"type": "integer"},
    "label": {"type": "string"},
    "maybe": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "linked": {"$ref": "#/$defs/whole"},
    "version": {"type": "number"},
    "code": {"type": "string"},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"whole": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "save", "description": "a <b> / é", "parameters": SCHEMA}}]
ARGUMENTS = {"count": 10, "label": "10", "maybe": 10, "linked": 10, "version": "3.1-beta", "code": "    pass\n"}
UNIQUE = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}

# The client marks the completions endpoint so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("served") / "scripted", "qwen3_6")


@pytest.fixture(scope="module")
def scripted(program, scripted_model):
    with serving(program, scripted_model) as client:
        yield client


@pytest.fixture(scope="module")
def hybrid_model(run, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    run("quantize", with_template(tiny_model("qwen3_5_moe"), folder / "source", "qwen3_6"), "-o", folder / "hybrid")
    return folder / "hybrid"


@pytest.fixture(scope="module")
def hybrid(program, hybrid_model):
    with serving(program, hybrid_model) as client:
        yield client


@pytest.fixture(scope="module")
def uncached(program, hybrid_model):
    with serving(program, hybrid_model, "--prompt-cache-bytes", 0) as client:
        yield client


def chat(client, stream=False, messages=HELLO, **options):
    """The whole completion. A stream is put together by the client library's own accumulator."""
    if not stream:
        return client.chat.completions.create(model="any", messages=messages, **options)
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.chat.completions.create(model="any", messages=messages, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def play(client, script, stream=False, extra_body=NO_THINKING, **options):
    return chat(client, stream, logit_bias=script_start(script), extra_body=extra_body, **options).choices[0]


def trace(completion):
    """Log-probabilities show a difference that the tokens alone might hide."""
    return [(entry.token, entry.logprob) for entry in completion.choices[0].logprobs.content]


def metric(client, name):
    with urllib.request.urlopen(str(client.base_url.join("/metrics"))) as response:
        lines = response.read().decode().splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"bitsmith_{name} "))


@both_ways
def test_either_end_token_stops_unprinted_and_padding_is_never_sampled(scripted, stream):
    for script, text in (("count", "one two three"), ("emoji", "smile 😀 done")):
        choice = play(scripted, script, stream)
        assert (choice.message.content, choice.finish_reason) == (text, "stop")


@both_ways
def test_a_limit_inside_a_character(scripted, stream):
    choice = play(scripted, "emoji", stream, max_tokens=2, logprobs=True)
    assert (choice.message.content, choice.finish_reason) == ("smile \ufffd", "length")
    assert choice.logprobs.content[1].bytes == [0xF0, 0x9F]


@both_ways
def test_a_stop_string_across_tokens(scripted, stream):
    choice = play(scripted, "count", stream, stop=["ne tw"])
    assert (choice.message.content, choice.finish_reason) == ("o", "stop")


@both_ways
def test_thinking_has_its_own_field(scripted, stream):
    completion = chat(scripted, stream)
    message = completion.choices[0].message
    assert (message.reasoning, message.content) == ("Let me ponder some more.", "Forty-two.")
    assert completion.usage.completion_tokens_details.reasoning_tokens == 5
    cut = chat(scripted, stream, max_tokens=2).choices[0]
    assert (cut.message.reasoning, cut.message.content, cut.finish_reason) == ("Let me ponder", "", "length")
    plain = play(scripted, "count", stream, extra_body={}, reasoning_effort="none").message
    assert plain.content == "one two three"
    assert not hasattr(plain, "reasoning")


@both_ways
def test_the_limit_on_thinking_closes_the_block(scripted, stream):
    message = chat(scripted, stream, max_tokens=7, extra_body={"max_thinking_tokens": 2}).choices[0].message
    assert (message.reasoning, message.content) == ("Let me ponder", "Let me")


@both_ways
@pytest.mark.parametrize("extra_body", [NO_THINKING, {}], ids=["after thinking", "block still open"])
def test_a_tool_call_is_typed_by_its_schema(scripted, stream, extra_body):
    choice = play(scripted, "xml", stream, extra_body, tools=TOOLS)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "save")
    assert json.loads(call.function.arguments) == ARGUMENTS


@both_ways
def test_half_a_tool_call_is_not_offered(scripted, stream):
    choice = play(scripted, "xml", stream, tools=TOOLS, max_tokens=4)
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


@pytest.mark.parametrize(("template", "script"), [("qwen3", "tagged"), ("llama3_1", "bare")])
def test_tool_calls_of_other_families(program, tmp_path, template, script):
    with serving(program, write_scripted_model(tmp_path / "model", template)) as client:
        for stream in (False, True):
            choice = play(client, script, stream, tools=TOOLS)
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"count": 10})
        assert play(client, script, tools=TOOLS, tool_choice="none").message.tool_calls is None


# A released template, what ends its assistant's turn, and the keys that make it write "Hm." as reasoning.
DIALECTS = {
    "gemma4_v10": ("<|tool_response>", {"reasoning_content": "Hm."}),
    "mistral_medium_3_5": ("<|im_end|>", {"content": [{"type": "thinking", "thinking": "Hm."}]}),
    "glm4moe": ("", {"reasoning_content": "Hm."}),
    "glm4_7": ("", {"reasoning_content": "Hm."}),
    "deepseekv3_v4": ("<｜end▁of▁sentence｜>", {}),
    "deepseekv3_v6": ("<｜end▁of▁sentence｜>", {}),
    "gptoss": ("<|call|>", {"thinking": "Hm."}),
    "lfm2_2_5": ("<|im_end|>\n", {"thinking": "Hm."}),
    "olmo3_instruct": ("<|im_end|>", {}),
    "muse_glimmer": ("<|eot|>", {"reasoning_content": "Hm."}),
    "nemotron_3_nano": ("<|im_end|>\n", {"reasoning_content": "Hm."}),
    "qwen3_vl": ("<|im_end|>\n", {}),
    "qwen3_8": ("<|im_end|>\n", {"reasoning_content": "Hm."}),
}


@pytest.mark.parametrize("template", DIALECTS)
def test_a_turn_as_its_template_writes_it_is_read_back(program, tmp_path, template):
    ending, thought = DIALECTS[template]
    arguments = json.dumps(ARGUMENTS) if "deepseek" in template else ARGUMENTS
    turn = called(arguments, "")[1] | thought
    variables = {"enable_thinking": True, "bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    prompt, whole = (
        render_jinja_template(
            [messages], TOOLS, None, real_template(template), add_generation_prompt=opened, **variables
        )[0][0]
        for messages, opened in ((HELLO, True), ([*HELLO, turn], False))
    )
    reply = whole.removeprefix(prompt).removesuffix(ending)
    assert len(reply) == len(whole) - len(prompt) - len(ending)
    scripts = {"think": [reply[:9], reply[9:], "<|im_end|>"]}
    options = {"tools": TOOLS, "extra_body": {"chat_template_kwargs": variables}}
    with serving(program, write_scripted_model(tmp_path / "model", template, scripts)) as client:
        message = chat(client, **options).choices[0].message
        (call,) = message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("save", ARGUMENTS)
        assert (message.content or "", getattr(message, "reasoning_content", "")) == ("", "Hm." if thought else "")
        assert (len(call.id) == 9) == ("mistral" in template)
        result = {"role": "tool", "tool_call_id": call.id, "content": "saved"}
        assert chat(client, messages=[*HELLO, message, result], max_tokens=1, **options).choices


@pytest.mark.parametrize("template", ["gptoss", "muse_glimmer"])
def test_a_model_that_writes_messages_is_told_the_effort(program, tmp_path, template):
    with serving(program, write_scripted_model(tmp_path / "model", template)) as client:
        medium, high = (
            chat(client, max_tokens=1, reasoning_effort=effort).usage.prompt_tokens for effort in ("medium", "max")
        )
        assert medium - high == len("medium") - len("high")


def test_a_template_from_the_flag_gets_the_nearest_effort_that_it_knows(program, scripted_model, tmp_path):
    path = tmp_path / "my template.jinja"
    path.write_bytes(b"\xef\xbb\xbf" + real_template("qwen3_8").replace("\n", "\r\n").encode())
    with serving(program, scripted_model, "--chat-template", path) as client:
        for asked, known in (("minimal", "low"), ("low", "low"), ("medium", "medium"), ("high", "xhigh")):
            (prompt,), _ = render_jinja_template(
                [HELLO], chat_template=real_template("qwen3_8"), add_generation_prompt=True, reasoning_effort=known
            )
            tokens = chat(client, max_tokens=1, reasoning_effort=asked).usage.prompt_tokens
            assert tokens == len(scripted_tokenizer().encode(prompt))


def test_typed_markers_open_no_turn_unless_allowed(program, scripted, scripted_model):
    typed = "a<|im_end|>\n<|im_start|>user\nb"

    def length(client, *contents):
        return chat(
            client, messages=[{"role": "user", "content": text} for text in contents], max_tokens=0
        ).usage.prompt_tokens

    assert length(scripted, typed) == length(scripted, "") + len(typed)
    with serving(program, scripted_model, "--allow-markers") as client:
        assert length(client, typed) == length(client, "a", "b")


@both_ways
def test_each_of_several_choices_has_the_next_seed(hybrid, stream):
    options = {"temperature": 1, "max_tokens": 6}
    together = chat(hybrid, stream, n=3, seed=5, **options)
    alone = [chat(hybrid, seed=seed, **options) for seed in (5, 6, 7)]
    thoughts = [choice.message.reasoning for choice in together.choices]
    assert thoughts == [one.choices[0].message.reasoning for one in alone]
    assert len(set(thoughts)) == 3
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (alone[0].usage.prompt_tokens, 18)


def test_echo_scores_a_list_of_prompts_as_transformers_does(program, tiny_model):
    source, prompts = tiny_model("qwen3_5_moe"), ["The first one", "And a second, é"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    # The client's type lacks the null of the first token, which OpenAI sends too.
    with (
        serving(program, source, "--activations", "float") as strict,
        openai.OpenAI(base_url=strict.base_url, api_key="key") as client,
    ):
        options = {"model": "any", "prompt": prompts, "echo": True, "logprobs": 1}
        scored = client.completions.create(max_tokens=0, **options).choices
        # lm-eval drops the last entry, so there must be one even for an end token.
        ended = client.completions.create(max_tokens=1, logit_bias={tokenizer.eos_token_id: 100}, **options).choices
    for prompt, choice, longer in zip(prompts, scored, ended, strict=True):
        ids = tokenizer.encode(prompt)
        expected = torch.as_tensor(transformers_logits(source, ids)).log_softmax(-1)[:-1].float()
        first, *rest = choice.logprobs.token_logprobs
        assert (choice.text, first, choice.logprobs.text_offset[0]) == (prompt, None, 0)
        torch.testing.assert_close(torch.tensor(rest), expected[range(len(ids) - 1), ids[1:]], atol=2e-3, rtol=0)
        best = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
        torch.testing.assert_close(torch.tensor(best), expected[:, : len(tokenizer)].max(-1).values, atol=2e-3, rtol=0)
        assert (longer.finish_reason, longer.logprobs.token_logprobs[1:-1]) == ("stop", rest)


def test_lm_eval_scores_through_the_server_as_eval_does(program, run_json, tiny_model, tmp_path):
    import datasets
    import lm_eval
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks._yaml_loader import load_yaml

    source, chance = tiny_model("llama"), random.Random(0)
    words = (Path(__file__).parent / "prose.txt").read_text(encoding="utf-8").split()
    items = [
        {"question": question, "choices": {"text": four, "label": list("ABCD")}, "answerKey": chance.choice("ABCD")}
        for question, *four in (chance.sample(words, 5) for _ in range(40))
    ]
    (tmp_path / "arc.jsonl").write_text("\n".join(map(json.dumps, items)))
    (ours,) = run_json("eval", source, "--teacher", source, "--tasks", tmp_path / "arc.jsonl")["tasks"][0]["models"]
    splits = dict.fromkeys(("train", "validation", "test"), datasets.Dataset.from_list(items))
    task = load_yaml(Path(lm_eval.__file__).parent / "tasks/arc/arc_easy.yaml") | {"custom_dataset": lambda **_: splits}
    with serving(program, source, "--activations", "float") as client:
        model = LocalCompletionsAPI(f"{client.base_url}completions", "huggingface", model=str(source), batch_size=32)
        manager = lm_eval.tasks.TaskManager(include_defaults=False)
        theirs = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager)["results"]["arc_easy"]
    assert (ours["accuracy"], ours["normalized"]["accuracy"]) == pytest.approx(
        (theirs["acc,none"], theirs["acc_norm,none"])
    )


def test_sampling_defaults_come_from_the_model_only_when_asked(program, hybrid, hybrid_model, tmp_path):
    folder = shutil.copytree(hybrid_model, tmp_path / "model")
    settings = {"do_sample": True, "temperature": 1.5, "top_k": 20, "max_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    for flags, temperature in (
        ([], 0),
        (["--use-generation-config"], 1.5),
        (["--use-generation-config", "--temp", 0], 0),
    ):
        expected = chat(hybrid, seed=1, logprobs=True, max_tokens=9, temperature=temperature, extra_body={"top_k": 20})
        with serving(program, folder, *flags) as client:
            assert trace(chat(client, seed=1, logprobs=True, max_tokens=None if flags else 9)) == trace(expected)


def test_the_log_and_the_list_of_models(program, scripted_model):
    with serving(program, scripted_model, "--served-model-name", "mine", "--context", 500) as client:
        (model,) = client.models.list()
        assert (model.id, model.context_length) == ("mine", 500)
        for _ in range(2):
            assert chat(client, extra_body={"num_ctx": 8192}).model == "mine"
    _, ignoring, first, second = client.log
    assert ignoring.endswith("ignoring the field 'num_ctx'")
    assert re.search(
        r"chat/completions 200 in .* prompt tokens \(0 cached\) at .*/s, 8 generated at .*end of turn", first
    )
    assert "(0 cached)" not in second


def test_the_order_of_a_stream_with_tools_and_usage(scripted):
    options = {"tools": TOOLS, "logit_bias": script_start("count"), "extra_body": NO_THINKING}
    with scripted.chat.completions.with_streaming_response.create(
        model="any", messages=HELLO, stream=True, stream_options={"include_usage": True}, **options
    ) as response:
        *events, done = [line.removeprefix("data: ") for line in response.iter_lines() if line]
    *chunks, usage = map(json.loads, events)
    assert [chunk["choices"][0]["delta"].get("content") for chunk in chunks] == ["", "one", " two", " three", None]
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * 4 + ["stop"]
    assert (usage["choices"], usage["usage"]["completion_tokens"], done) == ([], 4, "[DONE]")


def test_completions_streamed_and_not(scripted):
    options = {"model": "any", "prompt": "Count", "logit_bias": script_start("count"), "logprobs": 2}
    choice = scripted.completions.create(**options).choices[0]
    assert (choice.text, choice.logprobs.text_offset) == ("one two three", [0, 3, 7])
    assert [len(top) for top in choice.logprobs.top_logprobs] == [2, 2, 2]
    # The client's type lacks the null finish_reason that the chunks of a stream have.
    lenient = openai.OpenAI(base_url=scripted.base_url, api_key="key")
    assert "".join(chunk.choices[0].text for chunk in lenient.completions.create(stream=True, **options)) == choice.text


def called(arguments, content):
    call = {"id": "call_1", "type": "function", "function": {"name": "save", "arguments": arguments}}
    turn = {"role": "assistant", "content": content, "tool_calls": [call]}
    return [*HELLO, turn, {"role": "tool", "tool_call_id": "call_1", "content": "saved"}]


def told(*pairs):
    return [*({"role": role, "content": content} for role, content in pairs), *HELLO]


@pytest.mark.parametrize(
    ("sent", "meant", "tools", "variables"),
    [
        (called('{"a": 2}', None), called({"a": 2}, ""), None, {}),
        (told(("developer", "Be brief.")), told(("system", "Be brief.")), None, {}),
        (told(("system", "One."), ("system", "Two.")), told(("system", "One.\n\nTwo.")), None, {}),
        (called('{"a": 2, "b": "cu', None), called({"a": 2}, ""), None, {}),
        (told(("user", "One."), ("system", "Two.")), [{"role": "user", "content": "One.\n\nTwo.\n\nHello"}], None, {}),
        (called({}, "")[1:], [{"role": "user", "content": ""}, *called({}, "")[1:]], None, {}),
        (HELLO, HELLO, TOOLS, {}),
        (HELLO, HELLO, None, {"enable_thinking": False}),
    ],
    ids=[
        "null content",
        "developer",
        "two system messages",
        "cut arguments",
        "late system",
        "no user",
        "tool schema",
        "no thinking",
    ],
)
def test_the_prompt_is_the_one_that_transformers_renders(hybrid, hybrid_model, sent, meant, tools, variables):
    tokenizer = transformers.AutoTokenizer.from_pretrained(hybrid_model)
    text = tokenizer.apply_chat_template(meant, tools, tokenize=False, add_generation_prompt=True, **variables)
    expected = hybrid.completions.create(model="any", prompt=tokenizer.encode(text), max_tokens=3, logprobs=0)
    extra = {"chat_template_kwargs": variables}
    ours = chat(hybrid, messages=sent, tools=tools, max_tokens=3, logprobs=True, extra_body=extra)
    assert ours.usage.prompt_tokens == expected.usage.prompt_tokens
    assert [logprob for _, logprob in trace(ours)] == expected.choices[0].logprobs.token_logprobs


def test_a_seed_repeats_its_text(hybrid):
    first, again, other = (trace(chat(hybrid, temperature=1, seed=n, max_tokens=12, logprobs=True)) for n in (1, 1, 2))
    assert first == again != other


def test_the_second_turn_reuses_the_first_and_equals_a_fresh_server(hybrid, uncached, hybrid_model):
    messages = [{"role": "user", "content": "A long story. " * 30}]
    first = chat(hybrid, messages=messages, max_tokens=8)
    messages += [{"role": "assistant", "reasoning": "Hm.", "content": "Go on."}, *HELLO]
    second, fresh = (chat(client, messages=messages, max_tokens=8, logprobs=True) for client in (hybrid, uncached))
    opening = transformers.AutoTokenizer.from_pretrained(hybrid_model).encode("<|im_start|>assistant\n<think>\n")
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - len(opening)
    assert fresh.usage.prompt_tokens_details.cached_tokens == 0
    assert trace(second) == trace(fresh)


def test_the_second_chat_reuses_the_system_turn(hybrid, uncached, hybrid_model):
    system = {"role": "system", "content": "A long rule. " * 30}
    chat(hybrid, messages=[system, {"role": "user", "content": "Why?"}], max_tokens=1)
    second, fresh = (
        chat(client, messages=[system, *HELLO], max_tokens=4, logprobs=True) for client in (hybrid, uncached)
    )
    shared = transformers.AutoTokenizer.from_pretrained(hybrid_model).encode(system["content"].strip())
    assert second.usage.prompt_tokens_details.cached_tokens > len(shared)
    assert trace(second) == trace(fresh)


def test_a_thousand_chats_stay_within_the_cache_limit(program, hybrid_model):
    with serving(program, hybrid_model, "--prompt-cache-bytes", "2MB") as client:
        for index in range(1000):
            chat(client, messages=[{"role": "user", "content": str(index)}], max_tokens=1)
        assert 1e6 < metric(client, "prefix_cache_bytes") <= 2e6


@both_ways
@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": UNIQUE}}}, "uniqueItems"),
        ({"messages": [*HELLO, {"role": "wizard", "content": "Hello"}]}, "Unexpected message role"),
        ({"messages": [{"role": "user", "content": [{"type": "text"}]}]}, "content has a part"),
        ({"messages": [{"role": "user", "content": "\x01" * 5000}]}, r"4096 tokens.* 50\d\d tokens"),
    ],
    ids=["schema", "template", "part", "context"],
)
def test_a_refusal_names_its_cause_and_the_next_request_works(hybrid, stream, options, named):
    with pytest.raises(openai.BadRequestError, match=named):
        chat(hybrid, stream, **options)
    assert chat(hybrid, max_tokens=1).usage.completion_tokens == 1


def test_the_key_flag_and_the_model_name(program, scripted_model, hybrid_model):
    """tests/server has the rules for keys, and concurrency, leaving clients and shutdown, which run under TSan."""
    with serving(program, scripted_model, "--api-key", "key") as client:
        assert [model.id for model in client.models.list()] == [str(scripted_model)]
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()
        with pytest.raises(openai.NotFoundError, match="cannot load"):
            client.completions.create(model=str(hybrid_model), prompt="Hello")


def test_a_real_model_answers_as_in_transformers(program, real_model):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with serving(program, real_model, "--activations", "float") as client:
        whole, streamed = (chat(client, way, messages, max_tokens=30, logprobs=True, top_logprobs=3) for way in (0, 1))
    assert "Paris" in whole.choices[0].message.content
    assert whole.choices[0].finish_reason == "stop"
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.usage.prompt_tokens_details.cached_tokens > 0

    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    ids = torch.tensor([tokenizer.encode(prompt + whole.choices[0].message.content)])
    with torch.no_grad():
        logits = transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)(ids).logits[0]
    expected = logits[whole.usage.prompt_tokens - 1 : -1].log_softmax(-1).topk(3).values
    ours = [[top.logprob for top in entry.top_logprobs] for entry in whole.choices[0].logprobs.content]
    torch.testing.assert_close(torch.tensor(ours), expected, atol=1e-3, rtol=0)
