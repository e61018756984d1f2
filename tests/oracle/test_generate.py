"""generate, tokenize and logits as commands, and chat on a terminal."""

import json
import os
import pty
import re
import select
import shutil
import subprocess
import termios
import time

import psutil
import pytest
import transformers
from served_models import scripted_tokenizer, write_scripted_model

STORY = "Let me ponder some more.</think>\n\nForty-two."


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("generate") / "scripted", "qwen3_6")


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        ([], STORY),
        (["-m", -1, "--verbose", "False"], STORY),
        (["--max-tokens", 2], "Let me ponder"),
        (["--extra-eos-token", "</think>"], "Let me ponder some more."),
        (["--stop", "der so"], "Let me pon"),
        (["--max-thinking-tokens", 1, "-m", 5], "Let me\n</think>\n\n"),
    ],
)
def test_standard_output_is_the_text_alone(run, scripted, flags, text):
    result = run("generate", "--model", scripted, "-p", "Hi", *flags)
    assert result.stdout == text + "\n"
    assert ("tokens-per-sec" in result.stderr) == ("False" not in flags)


def test_greedy_text_is_that_of_transformers(run, tiny_model):
    folder = tiny_model("qwen3_5_moe", "float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    messages = [("system", "Be brief."), ("user", "a\nb"), ("assistant", "Well")]
    messages = [{"role": role, "content": content} for role, content in messages]
    ids = tokenizer.apply_chat_template(messages, continue_final_message=True, return_tensors="pt")["input_ids"]
    padding = list(range(len(tokenizer), model.config.vocab_size))
    answer = model.generate(ids, max_new_tokens=12, do_sample=False, suppress_tokens=padding)[0, ids.shape[1] :]
    expected = tokenizer.decode(answer).replace("\r\n", "\n").replace("\r", "\n") + "\n"

    flags = ["--model", folder, "--system-prompt", "Be brief.", "--prefill-response", "Well", "-m", 12]
    flags += ["--activations", "float", "--prefill-step-size", 7]
    assert run("generate", *flags, "--prompt", "a\nb").stdout == expected
    assert run("generate", *flags, "--prompt", "-", input="\ufeffa\r\nb").stdout == expected


@pytest.mark.parametrize(
    "flags",
    [
        "--kv-bits 4",
        "--kv-group-size 32",
        "--quantized-kv-start 5000",
        "--draft-model other",
        "--num-draft-tokens 3",
        "--num-draft-tokens 33 --draft lookup",
        "--adapter-path folder",
        "--trust-remote-code",
        "--temp -1",
        "--top-p 1.5",
        "--max-tokens -2",
        "--chat-template-config [1]",
        "--extra-eos-token unknown",
    ],
)
def test_a_flag_is_refused_by_name(run, scripted, flags):
    result = run("generate", "--model", scripted, *flags.split(), status=2)
    assert result.stdout == ""
    assert re.fullmatch(rf"error: {flags.split()[0]}\b.*\n", result.stderr)


def test_tokenize_keeps_the_text_and_drops_a_byte_order_mark(run, scripted, tmp_path):
    text = "हिन्दी น้ำ\r\n<|im_end|>"
    (tmp_path / "text").write_bytes(text.encode("utf-8-sig"))
    ids = json.loads(run("tokenize", "--model", scripted, "--file", tmp_path / "text").stdout)
    assert ids == scripted_tokenizer().encode(text).ids
    (tmp_path / "text").write_bytes(text.encode("utf-16"))
    assert "not UTF-8" in run("tokenize", "--model", scripted, "--file", tmp_path / "text", status=1).stderr


@pytest.mark.parametrize("ids", ["[]", "[1, 384]", "[-1]", "[1.5]", '{"ids": [1]}', "[1,"])
def test_logits_names_a_bad_ids_file_and_writes_nothing(run, scripted, tmp_path, ids):
    (tmp_path / "ids.json").write_text(ids)
    result = run("logits", "--model", scripted, "--ids", tmp_path / "ids.json", "-o", tmp_path / "out", status=1)
    assert "ids.json" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["ids.json"]


def test_logits_does_not_write_over_the_model(run, scripted, tmp_path):
    (tmp_path / "ids.json").write_text("[1]")
    run("logits", "--model", scripted, "--ids", tmp_path / "ids.json", "-o", scripted / "model.safetensors", status=2)


class Terminal:
    """bitsmith chat on a pseudo-terminal."""

    def __init__(self, program, model, *flags):
        self.keyboard, device = pty.openpty()
        command = [str(part) for part in (program, "chat", "--model", model, "--threads", 1, "--verbose", *flags)]
        environment = {"TERM": "xterm", "LANG": "C"}
        # As under a shell, the terminal is the program's own, so that Ctrl-C reaches it and nothing else.
        self.process = subprocess.Popen(command, env=environment, preexec_fn=lambda: os.login_tty(device))
        os.close(device)
        self.unread = b""

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)

    def read_through(self, end):
        while end.encode() not in self.unread:
            assert select.select([self.keyboard], [], [], 30)[0], self.unread[-500:]
            self.unread += os.read(self.keyboard, 65536)
        shown, _, self.unread = self.unread.partition(end.encode())
        return shown.decode()

    def await_prompt(self):
        """libedit shows the prompt just before it takes over the keyboard."""
        shown = self.read_through(">>> ")
        while termios.tcgetattr(self.keyboard)[3] & termios.ICANON:
            time.sleep(0.01)
        return shown

    def press_ctrl_c(self):
        """libedit misses a signal between echoing one key and reading the next, where only a program can put it."""
        editing = not termios.tcgetattr(self.keyboard)[3] & termios.ICANON
        while editing and psutil.Process(self.process.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.01)
        os.write(self.keyboard, b"\x03")

    def ask(self, keys):
        """What is shown up to the next prompt, with the prompt's tokens and how many of them were cached."""
        os.write(self.keyboard, keys.encode())
        shown = self.read_through("generated") + self.await_prompt()
        return shown, *map(int, re.search(r"(\d+) prompt tokens \((\d+) cached", shown).groups())


def test_chat_edits_lines_dims_thinking_and_prefills_each_turn_once(program, scripted):
    opening = len(scripted_tokenizer().encode("<think>\n").ids)  # which the template leaves out of a past turn
    with Terminal(program, scripted) as terminal:
        terminal.await_prompt()
        shown, first, cached = terminal.ask("héllo\n")
        assert "".join(re.findall("\x1b\\[2m(.*?)\x1b\\[0m", shown)) == "Let me ponder some more."
        assert "\x1b[0m\r\n\r\nForty-two.\r\n" in shown
        assert cached == 0
        _, second, cached = terminal.ask("again\n")
        assert cached == first - opening
        assert terminal.ask("more\n")[2] == second - opening
        # After a reset, a line with the start rubbed out by Ctrl-U and "é" put in by the arrow keys is the first again.
        os.write(terminal.keyboard, b"/reset\n")
        terminal.await_prompt()
        assert terminal.ask("wrong\x15hllo\x1b[D\x1b[D\x1b[Dé\n")[1] == first
        os.write(terminal.keyboard, b"\x04")
        assert terminal.process.wait(timeout=30) == 0


def test_ctrl_c_stops_an_answer_or_clears_the_line_but_not_the_chat(program, tmp_path):
    model = write_scripted_model(tmp_path / "endless", "qwen3_6")
    # Without an end token, the script repeats for ever.
    (model / "tokenizer_config.json").write_text("{}")
    (model / "chat_template.jinja").write_text("{{ messages[-1].content }}")
    with Terminal(program, model) as terminal:
        terminal.await_prompt()
        for keys, sign in ((b"go\n", "Forty"), (b"half a line", "half a line"), (b"again\n", "Forty")):
            os.write(terminal.keyboard, keys)
            terminal.read_through(sign)
            terminal.press_ctrl_c()
            terminal.await_prompt()
        os.write(terminal.keyboard, b"/exit\n")
        assert terminal.process.wait(timeout=30) == 0


def test_chat_reads_a_pipe_without_escape_codes(run, scripted):
    result = run("chat", "--model", scripted, input="one\r\n\r\ntwo")
    assert result.stdout == "Let me ponder some more.\n\nForty-two.\n" * 2


def test_a_prompt_is_taken_as_typed(run, scripted):
    result = run("generate", "--model", scripted, "--prompt", r"C:\new\table", "--ignore-chat-template", "-m", 1)
    assert "Prompt: 12 tokens" in result.stderr


def test_chat_can_take_the_publishers_sampling(run, scripted, tmp_path):
    model = shutil.copytree(scripted, tmp_path / "model")
    (model / "generation_config.json").write_text('{"max_new_tokens": 2}')
    assert run("chat", "--model", model, "--use-generation-config", input="Hello").stdout == "Let me ponder\n"
    assert run("chat", "--model", model, "--use-generation-config", "-m", 1, input="Hello").stdout == "Let me\n"
    assert "Forty-two." in run("chat", "--model", model, input="Hello").stdout
