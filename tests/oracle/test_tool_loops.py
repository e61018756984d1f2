"""Whole histories of agents, through each family's published template and all three protocols."""

import json
import re

import pytest
from served_models import real_template, scripted_tokenizer, serving, write_scripted_model

TEMPLATES = """deepseek_r1_distill deepseekv3 deepseekv3_v3 deepseekv3_v4 deepseekv3_v6 gemma3 gemma4 gemma4_v10 glm4moe
    glm4_7 gptoss lfm2 lfm2_2_5 lfm2_2_5_v4 llama3 llama3_1 llama3_2 mistral mistral_v2 mistral_v3 mistral_medium_3_5
    olmo3_instruct olmo3_think phi3 phi4 phi4_mini qwen2 qwen2_5 qwen3 qwen3_5_think qwen3_6 qwen3_coder_next
    smollm2 muse_glimmer nemotron_3_nano qwen3_vl qwen3_8"""
FIND = {
    "name": "find",
    "description": "Finds-a-word.",
    "parameters": {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}},
}
# Each round has two calls. The user speaks again after the second round's results.
ROUNDS = [
    [(f"toolu_long_id_{turn}{call}", f"word{turn}{call}", f"found{turn}{call}") for call in "ab"] for turn in "123"
]
QUESTION, REMARK = "Question.", "Remark."


def chat_body():
    messages = [{"role": "user", "content": QUESTION}]
    for calls in ROUNDS:
        entries = [
            {"id": key, "type": "function", "function": {"name": "find", "arguments": f'{{"word":"{word}"}}'}}
            for key, word, _ in calls
        ]
        messages.append({"role": "assistant", "content": None, "tool_calls": entries})
        messages += [{"role": "tool", "tool_call_id": key, "content": found} for key, _, found in calls]
        messages += [{"role": "user", "content": REMARK}] * (calls is ROUNDS[1])
    return {"messages": messages, "tools": [{"type": "function", "function": FIND}]}


def responses_body():
    items = [{"type": "additional_tools", "role": "developer", "tools": [{"type": "function"} | FIND]}]
    items.append({"role": "user", "content": QUESTION})
    for calls in ROUNDS:
        for key, word, _ in calls:
            items.append({"type": "function_call", "call_id": key, "name": "find", "arguments": f'{{"word":"{word}"}}'})
        items += [{"type": "function_call_output", "call_id": key, "output": found} for key, _, found in calls]
        items += [{"role": "user", "content": REMARK}] * (calls is ROUNDS[1])
    return {"input": items}


def messages_body():
    messages = [{"role": "user", "content": QUESTION}]
    for calls in ROUNDS:
        uses = [{"type": "tool_use", "id": key, "name": "find", "input": {"word": word}} for key, word, _ in calls]
        results = [{"type": "tool_result", "tool_use_id": key, "content": found} for key, _, found in calls]
        results += [{"type": "text", "text": REMARK}] * (calls is ROUNDS[1])
        messages += [{"role": "assistant", "content": uses}, {"role": "user", "content": results}]
    tool = {"name": "find", "description": FIND["description"], "input_schema": FIND["parameters"]}
    return {"messages": messages, "tools": [tool]}


def post(client, path, body):
    return client.post(path, body={"max_tokens": 1} | body, cast_to=object)


def assert_same_prompt(client, chat, others):
    """The cache serves all of a prompt but its last token only if every token is the same."""
    length = post(client, "/chat/completions", chat)["usage"]["prompt_tokens"]
    for path, body in others.items():
        usage = post(client, path, body)["usage"]
        if path == "/messages":
            assert (usage["cache_read_input_tokens"], usage["input_tokens"]) == (length - 1, 1)
        else:
            assert (usage["input_tokens_details"]["cached_tokens"], usage["input_tokens"]) == (length - 1, length)
    return length


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("loops") / "model", "qwen3")


@pytest.mark.parametrize("template", TEMPLATES.split())
def test_a_three_round_loop_with_parallel_calls_reaches_the_model_whole(run, program, model, tmp_path, template):
    (tmp_path / "t.jinja").write_text(real_template(template))
    (tmp_path / "chat.json").write_text(json.dumps(chat_body() | {"chat_template_kwargs": {"enable_thinking": True}}))
    flags = ["--chat-template", tmp_path / "t.jinja"]
    prompt = run("tokenize", "--model", model, "--chat", tmp_path / "chat.json", "--text", *flags).stdout
    assert FIND["description"] in prompt
    shown = re.findall(r"Question\.|Remark\.|word\d[ab]|found\d[ab]", prompt)
    together, in_turn = [QUESTION], [QUESTION]
    for calls in ROUNDS:
        remark = [REMARK] * (calls is ROUNDS[1])
        together += [word for _, word, _ in calls] + [found for *_, found in calls] + remark
        in_turn += [text for _, *texts in calls for text in texts] + remark
    assert shown in (together, in_turn), prompt
    with serving(program, model, *flags) as client:
        length = assert_same_prompt(client, chat_body(), {"/responses": responses_body(), "/messages": messages_body()})
    assert length == len(scripted_tokenizer().encode(prompt).ids)


@pytest.mark.parametrize("template", TEMPLATES.split())
def test_histories_as_other_clients_send_them_lose_nothing(run, model, tmp_path, template):
    def calls(text, *words):
        entries = [
            {"id": f"{w}0000", "type": "function", "function": {"name": "find", "arguments": {"word": w}}}
            for w in words
        ]
        return {"role": "assistant", "content": text, "tool_calls": entries}

    def result(word):
        return {"role": "tool", "tool_call_id": f"{word}0000", "content": word.replace("word", "found")}

    user = {"role": "user", "content": REMARK}
    messages = [{"role": "user", "content": QUESTION}, calls("", "word1"), calls("", "word2"), result("word1"), user]
    messages += [result("word2"), calls("text3", "word3"), result("word3"), calls("text4", "word4"), result("word4")]
    (tmp_path / "t.jinja").write_text(real_template(template))
    (tmp_path / "chat.json").write_text(json.dumps(chat_body() | {"messages": messages}))
    flags = ["--chat", tmp_path / "chat.json", "--text", "--chat-template", tmp_path / "t.jinja"]
    prompt = run("tokenize", "--model", model, *flags).stdout
    wanted = [REMARK, "text3", "text4", *(f"{kind}{number}" for kind in ("word", "found") for number in "1234")]
    assert [text for text in wanted if not re.search(text + "(?!0000)", prompt)] == []


def test_what_is_not_text_becomes_a_line_that_says_so(program, model):
    def left_out(kind):
        return f'[A block of type "{kind}" was left out here: only text can be read.]'

    def chat(question, result):
        call = {"id": "1", "type": "function", "function": {"name": "shell", "arguments": "{}"}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "1", "content": result}]
        return {"messages": [{"role": "user", "content": question}, *turns]}

    texts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Three."}}
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    messages = [
        {"role": "user", "content": [*texts, document]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "shell", "input": {}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "1", "is_error": True, "content": [image]}],
        },
    ]
    items = [
        {
            "type": "agent_message",
            "author": "/root",
            "recipient": "/a",
            "content": [{"type": "input_text", "text": "Go."}],
        },
        {"type": "shell_call", "call_id": "1", "action": {}},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": "data:,"}]},
    ]
    with serving(program, model) as client:
        expected = chat("One.\nTwo.\nNotes\nThree.", "[The tool failed.]\n" + left_out("image"))
        assert_same_prompt(client, expected, {"/messages": {"messages": messages}})
        expected = chat('[A message from the agent "/root".]\nGo.', [{"type": "input_image"}])
        assert_same_prompt(client, expected, {"/responses": {"input": items}})
    assert any(line.endswith("ignoring blocks of type 'image'") for line in client.log)


@pytest.mark.parametrize(
    ("template", "offer"),
    [
        ("{{ xml_tools }}<tool_call>{{ messages }}", {"chat_template_kwargs": {"xml_tools": [{"name": "save"}]}}),
        ("{{ messages }}", {"tools": [{"type": "function", "function": {"name": "save"}}]}),
    ],
    ids=["a variable of its own", "no form of call"],
)
def test_calls_are_read_however_the_template_learns_of_the_tools(program, model, template, offer):
    bias = {str(scripted_tokenizer().token_to_id('<tool_call>Ċ{"name":Ġ"save",Ġ')): 5}
    body = {"messages": [{"role": "user", "content": "Hello"}], "logit_bias": bias, "max_tokens": 9} | offer
    with serving(program, model, "--chat-template", template) as client:
        (call,) = post(client, "/chat/completions", body)["choices"][0]["message"]["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("save", {"count": 10})
