"""Input past a stated limit is refused quickly, in a process whose memory and processor time are capped."""

import json
import resource
import shutil
import struct
import subprocess
import sys

import pytest

MEMORY, SECONDS = 1_000_000_000, 10
QUANTIZE = "quantize model -o out"
RECIPE = f"{QUANTIZE} --recipe input"
GENERATE = "generate --model model --prompt hi --max-tokens 1"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on a process's data")


def hole(size, start=b""):
    def write(path):
        with path.open("wb") as file:
            file.write(start)
            file.truncate(size)

    return write


def text(value):
    return lambda path: path.write_text(value)


def with_keys(**keys):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def header(value):
    data = json.dumps(value).encode()
    return hole(len(data) + 100, struct.pack("<Q", len(data)) + data)


HUGE_TENSOR = {"a": {"dtype": "F32", "shape": [2**40, 2**40], "data_offsets": [0, 0]}}
ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(s='x') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
CASES = {
    "long header": (QUANTIZE, "model/model.safetensors", hole(2**32, struct.pack("<Q", 2**31)), "limit"),
    "huge tensor": (QUANTIZE, "model/model.safetensors", header(HUGE_TENSOR), "shape"),
    "huge config": (QUANTIZE, "model/config.json", hole(2**32), "config.json"),
    "deep config": (QUANTIZE, "model/config.json", text("[" * 1_000_000), "config.json"),
    "many layers": (QUANTIZE, "model/config.json", with_keys(num_hidden_layers=10**9), "num_hidden_layers"),
    "huge vocabulary": (QUANTIZE, "model/config.json", with_keys(vocab_size=10**12), "vocab_size"),
    "huge recipe": (RECIPE, "input", hole(2**32), "input"),
    "many rules": (RECIPE, "input", text(json.dumps({"rules": [{"match": "mlp", "bits": 4}] * 8193})), "8192"),
    "huge tokenizer": (GENERATE, "model/tokenizer.json", hole(2**32), "tokenizer.json"),
    "huge template": (GENERATE, "model/chat_template.jinja", hole(2**32), "chat_template.jinja"),
    "deep template": (GENERATE, "model/chat_template.jinja", text("{{" + "(" * 100_000), "template"),
    "endless template": (GENERATE, "model/chat_template.jinja", text(ENDLESS), "template"),
    "doubling template": (GENERATE, "model/chat_template.jinja", text(DOUBLING), "template"),
    "recursive template": (
        GENERATE,
        "model/chat_template.jinja",
        text("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}"),
        "template",
    ),
    "huge calibration text": (f"{QUANTIZE} --calibration input", "input", hole(2**36), "input"),
    "deep record": (f"{QUANTIZE} --calibration input.jsonl", "input.jsonl", text('{"text":' * 100_000), "input.jsonl"),
    "many calibration tokens": (f"{QUANTIZE} --calibration-tokens {10**12}", "input", text(""), "--calibration-tokens"),
    "huge task file": ("eval model --teacher model --tasks input", "input", hole(2**32), "input"),
    "huge list of ids": ("logits --model model --ids input -o out", "input", hole(2**32), "input"),
}


def cap():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))


@pytest.mark.parametrize(("arguments", "file", "write", "named"), CASES.values(), ids=CASES)
def test_input_past_a_limit_is_refused(program, tiny_model, tmp_path, arguments, file, write, named):
    shutil.copytree(tiny_model("llama"), tmp_path / "model")
    write(tmp_path / file)
    command = [program, *arguments.split(), "--threads", "2"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, preexec_fn=cap, check=False)
    assert result.returncode in (1, 2), result.stderr
    assert named in result.stderr.splitlines()[-1]
    assert "memory" not in result.stderr
    assert not list(tmp_path.glob("out*"))
