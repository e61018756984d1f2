"""The Responses and Messages APIs, and constrained output in all three, through the makers' own clients."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Literal

import anthropic
import jsonschema
import openai
import pydantic
import pytest
from served_models import script_start, serving, with_template, write_scripted_model
from tokenizers import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
SAVE = {
    "name": "save",
    "description": "Saves.",
    "parameters": {"type": "object", "properties": {"count": {"type": "integer"}}},
}
# Every answer to this is short, whatever a random model would like to write.
SMALL = {
    "type": "object",
    "properties": {
        "unit": {"enum": ["c", "f g"], "type": "string"},
        "day": {"type": "integer", "minimum": 1, "maximum": 7},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["unit", "day", "flags"],
    "additionalProperties": False,
}
PICK = {"name": "pick", "description": "Picks.", "parameters": SMALL, "strict": True}

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def claude(client):
    return anthropic.Anthropic(
        base_url=str(client.base_url.join("/")), api_key="key", max_retries=0, _strict_response_validation=True
    )


@dataclass
class Turn:
    """An answer in any protocol, with the messages that put it and its calls' results into a history."""

    thinking: str
    text: str
    calls: list
    cut: bool
    tokens: tuple[int, int]
    history: list = field(compare=False)


def ask_chat(client, messages, stream, system=None, tools=(), choice=None, schema=None, **extra):
    options = {"model": "any", "messages": [{"role": "system", "content": system}] * bool(system) + messages}
    options["tools"] = [{"type": "function", "function": tool} for tool in tools]
    if choice:
        options["tool_choice"] = "required" if choice is True else {"type": "function", "function": {"name": choice}}
    if schema:
        options["response_format"] = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}, extra_body=extra
        ):
            state.handle_chunk(chunk)
        answer = state.current_completion_snapshot
    else:
        answer = client.chat.completions.create(**options, extra_body=extra)
    message = answer.choices[0].message
    calls = message.tool_calls or []
    return Turn(
        getattr(message, "reasoning", ""),
        message.content or "",
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
        answer.choices[0].finish_reason == "length",
        (answer.usage.prompt_tokens, answer.usage.completion_tokens),
        [message.model_dump(), *({"role": "tool", "tool_call_id": call.id, "content": "done"} for call in calls)],
    )


def ask_responses(client, messages, stream, system=None, tools=(), choice=None, schema=None, **extra):
    options = {"model": "any", "instructions": system, "input": messages, "extra_body": extra}
    options["tools"] = [{"type": "function", "strict": False} | tool for tool in tools]
    if choice:
        options["tool_choice"] = "required" if choice is True else {"type": "function", "name": choice}
    if schema:
        options["text"] = {"format": {"type": "json_schema", "name": "x", "schema": schema}}
    if stream:
        with client.responses.stream(**options) as running:
            events = list(running)
        answer = events[-1].response
        # Codex takes its items from these events, and other clients their text from the deltas.
        done = [event.item.id for event in events if event.type == "response.output_item.done"]
        assert done == [item.id for item in answer.output]
        assert (
            "".join(event.delta for event in events if event.type == "response.output_text.delta") == answer.output_text
        )
    else:
        answer = client.responses.create(**options)
    calls = [item for item in answer.output if item.type == "function_call"]
    return Turn(
        "".join(item.content[0].text for item in answer.output if item.type == "reasoning"),
        answer.output_text,
        [(call.name, json.loads(call.arguments)) for call in calls],
        answer.status == "incomplete",
        (answer.usage.input_tokens, answer.usage.output_tokens),
        [
            *answer.output,
            *({"type": "function_call_output", "call_id": call.call_id, "output": "done"} for call in calls),
        ],
    )


def ask_messages(client, messages, stream, system=None, tools=(), choice=None, schema=None, **extra):
    options = {"model": "any", "messages": messages} | ({"system": system} if system else {})
    options["tools"] = [
        {key.replace("parameters", "input_schema"): value for key, value in tool.items()} for tool in tools
    ]
    if choice:
        options["tool_choice"] = {"type": "any"} if choice is True else {"type": "tool", "name": choice}
    if schema:
        options["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    with claude(client) as other:
        counted = other.messages.count_tokens(**options, extra_body=extra).input_tokens
        if stream:
            with other.messages.stream(max_tokens=1000, **options, extra_body=extra) as running:
                answer = running.get_final_message()
        else:
            answer = other.messages.create(max_tokens=1000, **options, extra_body=extra)
    assert counted == answer.usage.input_tokens + answer.usage.cache_read_input_tokens
    calls = [block for block in answer.content if block.type == "tool_use"]
    assert (answer.stop_reason == "tool_use") == bool(calls)
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "done"} for call in calls]
    return Turn(
        "".join(block.thinking for block in answer.content if block.type == "thinking"),
        "".join(block.text for block in answer.content if block.type == "text"),
        [(call.name, call.input) for call in calls],
        answer.stop_reason == "max_tokens",
        (counted, answer.usage.output_tokens),
        [{"role": "assistant", "content": answer.content}] + [{"role": "user", "content": results}] * bool(results),
    )


PROTOCOLS = [ask_chat, ask_responses, ask_messages]
each_protocol = pytest.mark.parametrize("ask", PROTOCOLS)


@pytest.fixture(scope="module")
def scripted(program, tmp_path_factory):
    with serving(
        program, write_scripted_model(tmp_path_factory.mktemp("served") / "model", "qwen3_6"), "--api-key", "key"
    ) as client:
        yield client


@pytest.fixture(scope="module")
def hybrid(program, tiny_model, tmp_path_factory):
    model = with_template(tiny_model("qwen3_5_moe"), tmp_path_factory.mktemp("served") / "model", "qwen3_6")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.save(str(model / "tokenizer.json"))
    with serving(program, model) as client:
        yield client


@both_ways
@each_protocol
def test_thinking_text_and_calls(scripted, ask, stream):
    turn = ask(scripted, HELLO, stream)
    assert (turn.thinking, turn.text, turn.cut) == ("Let me ponder some more.", "Forty-two.", False)
    turn = ask(scripted, HELLO, stream, max_tokens=2)
    assert (turn.thinking, turn.text, turn.cut) == ("Let me ponder", "", True)
    turn = ask(scripted, HELLO, stream, tools=[SAVE], logit_bias=script_start("tagged"), thinking={"type": "disabled"})
    assert (turn.thinking, turn.calls) == ("", [("save", {"count": 10})])


@both_ways
def test_the_three_protocols_give_the_same_tokens_through_a_tool_loop(hybrid, stream):
    def loop(ask):
        options = {"system": "Be brief.", "tools": [SAVE, PICK], "temperature": 1, "seed": 3, "max_thinking_tokens": 5}
        first = ask(hybrid, HELLO, stream, choice="pick", **options)
        second = ask(hybrid, HELLO + first.history, stream, max_tokens=20, **options)
        return (
            first,
            second,
            ask(
                hybrid, HELLO + first.history + second.history + HELLO, stream, schema=SMALL, **options | {"tools": []}
            ),
        )

    chat, responses, messages = map(loop, PROTOCOLS)
    assert chat == responses == messages
    assert all(turn.thinking for turn in chat)
    ((name, arguments),) = chat[0].calls
    assert name == "pick"
    jsonschema.validate(arguments, SMALL)
    jsonschema.validate(json.loads(chat[2].text), SMALL)


def test_constrained_and_free_requests_at_once_get_what_they_get_alone(hybrid):
    def send(index):
        rules = [{"schema": SMALL}, {"tools": [PICK], "choice": "pick"}, {"max_tokens": 30}][index // 3]
        return PROTOCOLS[index % 3](hybrid, HELLO, index % 2, temperature=1, seed=index, max_thinking_tokens=3, **rules)

    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(send, range(9))) == [send(index) for index in range(9)]


@pytest.mark.parametrize(
    "template",
    ["qwen3_6", "qwen3", "llama3_1", "glm4moe", "glm4_7", "gemma4_v10", "mistral_medium_3_5", "deepseekv3_v4",
     "deepseekv3_v6", "gptoss", "lfm2_2_5", "olmo3_instruct", "muse_glimmer"],
)  # fmt: skip
def test_a_demanded_call_fits_its_schema_in_each_familys_form(program, tmp_path, template):
    # This model would rather end its turn at once, and close any thinking.
    close = {"mistral_medium_3_5": "[/THINK]", "gemma4_v10": "<channel|>"}.get(template, "</think>")
    folder = write_scripted_model(tmp_path / "model", template, {"think": ["Hm.", close, "<|im_end|>"]})
    with serving(program, folder) as client:
        for seed, ask in enumerate(PROTOCOLS):
            options = {
                "temperature": 1,
                "seed": seed,
                "reasoning_effort": "none",
                "parallel_tool_calls": False,
                "max_tokens": 500,
            }
            turn = ask(
                client, HELLO, seed % 2, tools=[PICK, PICK | {"name": "other"}], choice=seed == 0 or "pick", **options
            )
            ((name, arguments),) = turn.calls
            assert name == "pick" or seed == 0
            jsonschema.validate(arguments, SMALL)


def test_the_clients_parse_into_their_own_types(scripted):
    class Weather(pydantic.BaseModel):
        sky: Literal["clear", "grey"]
        windy: bool

    options = {"model": "any", "extra_body": {"temperature": 1, "seed": 1, "max_thinking_tokens": 3}}
    chat = scripted.chat.completions.parse(messages=HELLO, response_format=Weather, **options).choices[0].message.parsed
    assert isinstance(chat, Weather)
    assert scripted.responses.parse(input="Hello", text_format=Weather, **options).output_parsed == chat
    with claude(scripted) as client:
        assert isinstance(
            client.messages.parse(messages=HELLO, max_tokens=200, output_format=Weather, **options).parsed_output,
            Weather,
        )


@pytest.mark.parametrize("kind", ["custom", "namespace"])
def test_codexs_kinds_of_tool_go_there_and_back(program, tmp_path, kind):
    name = "patch" if kind == "custom" else "files__patch"
    call = f"<tool_call>\n<function={name}>\n<parameter=input>\n+ a\n</parameter>\n</function>\n</tool_call>"
    tool = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
    }
    if kind == "namespace":
        tool = {
            "type": "namespace",
            "name": "files",
            "description": "Files.",
            "tools": [{"type": "function", "name": "patch"}],
        }
    options = {
        "model": "any",
        "tools": [tool, {"type": "web_search"}],
        "store": False,
        "include": ["reasoning.encrypted_content"],
    }
    with serving(
        program, write_scripted_model(tmp_path / "model", "qwen3_6", {"think": ["Hm.", "</think>", call, "<|im_end|>"]})
    ) as client:
        *_, done, last = client.responses.create(input=HELLO, stream=True, **options)
        item = done.item
        if kind == "custom":
            assert (item.type, item.name, item.input) == ("custom_tool_call", "patch", "+ a")
        else:
            assert (item.namespace, item.name, json.loads(item.arguments)) == ("files", "patch", {"input": "+ a"})
        result = {"type": f"{item.type}_output", "call_id": item.call_id, "output": ""}
        longer = client.responses.input_tokens.count(input=[*HELLO, item, result], model="any", tools=options["tools"])
        # The history has the call as the model wrote it, in a token for each byte.
        frame = "\n#\n\n#\n#user\n<tool_response>\n\n</tool_response>#\n#assistant\n#\n"
        assert longer.input_tokens - last.response.usage.input_tokens == len(call) + len(frame)
    assert any(line.endswith("ignoring tools of type 'web_search'") for line in client.log)


def test_claude_codes_changing_first_line_does_not_spoil_the_cache(hybrid):
    with claude(hybrid) as client:

        def send(stamp, messages):
            texts = [f"x-anthropic-billing-header: cch={stamp};", "A rule for agents. " * 20]
            system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in texts]
            return client.beta.messages.create(
                model="claude", max_tokens=1, system=system, messages=messages, thinking={"type": "adaptive"},
                context_management={"edits": []}, output_config={"effort": "high"}, metadata={"user_id": "1"},
            ).usage  # fmt: skip

        history = [*HELLO, {"role": "system", "content": "A reminder."}]
        first = send(1, history)
        second = send(2, [*history, {"role": "assistant", "content": "Yes."}, *history])
    assert second.cache_read_input_tokens > first.input_tokens + first.cache_read_input_tokens - 20


def test_stop_sequences_prefill_and_errors_in_anthropics_terms(scripted, hybrid):
    with claude(scripted) as client:
        options = {"model": "any", "max_tokens": 9, "extra_body": {"logit_bias": script_start("count")}}
        begun = [*HELLO, {"role": "assistant", "content": "zero"}]
        answer = client.messages.create(messages=begun, stop_sequences=["four", " th"], **options)
        assert (answer.content[0].text, answer.stop_reason, answer.stop_sequence) == ("one two", "stop_sequence", " th")
        with pytest.raises(anthropic.AuthenticationError) as refusal:
            client.with_options(api_key="other").messages.create(messages=HELLO, **options)
        assert refusal.value.body["error"]["type"] == "authentication_error"
    with (
        claude(hybrid) as client,
        pytest.raises(anthropic.BadRequestError, match=r"too long: 50\d\d tokens > 4095 maximum"),
    ):
        client.messages.create(model="any", max_tokens=1, messages=[{"role": "user", "content": "\x01" * 5000}])


def test_stopping_the_server_ends_each_kind_of_stream_with_its_error(program, tmp_path):
    endless = {
        "model": "any",
        "stream": True,
        "extra_body": {"logit_bias": {"0": 100}, "ignore_eos": True, "max_tokens": -1},
    }
    with (
        serving(program, write_scripted_model(tmp_path / "model", "qwen3_6"), "--decode-concurrency", 1) as client,
        claude(client) as other,
    ):
        streams = {
            openai.APIError: client.responses.create(input="Hello", **endless),
            anthropic.APIStatusError: other.messages.create(messages=HELLO, max_tokens=1, **endless),
        }
        client.process.terminate()
        for error, stream in streams.items():
            with pytest.raises(error, match="shutting down"):
                list(stream)
        client.process.wait(timeout=60)
    assert sum(" 503 " in line for line in client.log) == 2


def test_responses_have_log_probabilities(scripted):
    options = {"model": "any", "top_logprobs": 2}
    part = (
        scripted.responses.create(input="Hello", include=["message.output_text.logprobs"], **options)
        .output[1]
        .content[0]
    )
    chat = scripted.chat.completions.create(messages=HELLO, logprobs=True, **options).choices[0].logprobs.content
    assert [entry.model_dump() for entry in part.logprobs] == [entry.model_dump() for entry in chat[-2:]]
