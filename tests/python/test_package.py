"""The Python package, as built under build/python."""

# ruff: noqa: F811
import inspect
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bitsmith
import pytest
from bitsmith import build, convert, evaluate, generate, load, quantize, stream_generate
from bitsmith.sample_utils import make_logits_processors, make_sampler
from conftest import program, real_model, run, run_json, tiny_model  # noqa: F401

PROSE = Path(__file__).parents[1] / "oracle" / "prose.txt"


@pytest.fixture(scope="module")
def source(tiny_model):
    return tiny_model("qwen3_5_moe")


@pytest.fixture(scope="module")
def loaded(source):
    return load(source, threads=1)


def python(*arguments):
    environment = os.environ | {"PYTHONPATH": str(Path(bitsmith.__file__).parents[1])}
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    "name",
    ["load", "generate", "stream_generate", "batch_generate", "convert", "make_sampler", "make_logits_processors"],
)
def test_signatures_begin_as_mlx_lms_do(name):
    import mlx_lm.sample_utils

    def positional(function):
        parameters = inspect.signature(function).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "stream"]

    theirs = getattr(mlx_lm, name, None) or getattr(mlx_lm.sample_utils, name)
    assert positional(getattr(bitsmith, name)) == positional(theirs)


def test_a_real_model_answers(real_model):
    model, tokenizer = load(real_model)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    assert "Paris" in generate(model, tokenizer, prompt, max_tokens=16)


def test_streaming_whole_answers_and_the_command_agree(loaded, source, run):
    responses = list(stream_generate(*loaded, "Hello", max_tokens=12))
    text = "".join(response.text for response in responses)
    assert text == generate(*loaded, prompt=loaded[1].encode("Hello"), max_tokens=12)
    assert [response.finish_reason for response in responses] == [None] * 11 + ["length"]
    assert [response.generation_tokens for response in responses] == list(range(1, 13))
    assert sum(map(math.exp, responses[0].logprobs)) == pytest.approx(1, abs=1e-4)
    assert responses[0].logprobs[responses[0].token] == max(responses[0].logprobs)
    command = ("generate", "--model", source, "--prompt", "Hello", "--max-tokens", 12, "--ignore-chat-template")
    assert python("-m", "bitsmith", *command).stdout == run(*command).stdout != "\n"


def test_sampling_settings_reach_the_engine(source):
    model, tokenizer = load(source, threads=1)

    def tokens(**options):
        return [response.token for response in stream_generate(model, tokenizer, "Hello", 8, **options)]

    assert tokens(sampler=make_sampler(2, seed=1)) == tokens(sampler=make_sampler(2, seed=1))
    assert tokens(sampler=make_sampler(2, seed=1)) != tokens(sampler=make_sampler(2, seed=2))
    assert tokens(sampler=make_sampler(2, top_k=1)) == tokens()
    forced = make_logits_processors({70: 100}, repetition_penalty=1.1)
    assert tokens(logits_processors=forced) == [70] * 8
    tokenizer.add_eos_token(70)
    assert tokens(logits_processors=forced) == [70]


def test_streams_and_threads_share_a_model(loaded):
    def answer(prompt):
        return generate(*loaded, prompt, max_tokens=20)

    prompts = ["One", "Two two", "Three"]
    alone = list(map(answer, prompts))
    suspended = stream_generate(*loaded, prompts[0], 20)
    start = next(suspended).text
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, prompts)) == alone
    assert start + "".join(response.text for response in suspended) == alone[0]


def test_quantize_convert_and_evaluate(source, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    report = quantize(source, tmp_path / "four bits", bits=4, set={"head": 6}, threads=1)
    assert (report["classes"]["routed_experts"]["bits"], report["classes"]["head"]["bits"]) == (4, 6)
    convert(source, tmp_path / "eight", quantize=True, q_bits=8)
    assert load(tmp_path / "eight", return_config=True)[2]["quantization"]["bits"] == 8
    builds = [tmp_path / "four bits", tmp_path / "eight"]
    figures = evaluate(builds, teacher=source, text=PROSE, context=64, max_tokens=256)
    four, eight = (model["kl"]["mean"] for model in figures["models"])
    assert four > eight > 0


@pytest.mark.parametrize(("command", "function"), [("build", build), ("quantize", quantize), ("eval", evaluate)])
def test_every_flag_is_a_keyword(command, function, run):
    flags = {
        flag.replace("-", "_") for flag in re.findall(r"^ +(?:-\w, *)?--([\w-]+)", run(command, "-h").stdout, re.M)
    }
    with pytest.raises(ValueError, match="there is no keyword") as refusal:
        function("a", "b", colour="red")
    keywords = set(re.split(", | or ", str(refusal.value).partition("; use ")[2]))
    assert flags - {"help"} == keywords - {"model" if command == "eval" else "source"}


def test_keywords_give_what_the_flags_give(source, run_json, tmp_path):
    flags = ("--bits", 3, "--group-size", 32, "--method", "rtn", "--dtype", "float16", "--max-memory", "2GB")
    expected = run_json("quantize", source, *flags, "--set", "head=6", "--set", "attention=8/64", "--dry-run")
    usual = {"bits": 3, "group_size": 32, "method": "rtn", "dtype": "float16", "max_memory": "2GB", "dry_run": True}
    for forms in [
        {"set": {"head": 6, "attention": "8/64"}, "threads": 1, "device": "cpu", "recipe": None, "calibration": []},
        {"set": iter(["head=6", "attention=8/64"]), "bits": "3", "group_size": [32], "method": "RTN", "json": True},
        {"set": ("head=6", "attention=8/64"), "max_memory": 2e9, "dry_run": 1, "keep_vision": "no"},
    ]:
        assert quantize(source, None, **usual | forms)["classes"] == expected["classes"]

    convert(source, tmp_path / "out", quantize=True, q_mode="Affine", method="rtn", threads=1)
    flags = ("--text", PROSE, "--context", 32, "--max-tokens", 64, "--activations", "int8", "--no-cache")
    expected = run_json("eval", tmp_path / "out", "--teacher", source, *flags)
    keywords = {"text": [PROSE], "context": "32", "max_tokens": 64, "activations": "int8", "no_cache": True}
    assert evaluate(tmp_path / "out", source, **keywords)["models"][0]["kl"] == expected["models"][0]["kl"]


def test_build_takes_a_ladder(source, tmp_path, monkeypatch):
    monkeypatch.setenv("BITSMITH_CACHE", str(tmp_path / "cache"))
    small = {"calibration_tokens": 64, "probe_tokens": 16, "probes": 2, "max_tokens": 32}
    builds = build(source, tmp_path / "out-{}", target_bpw=[4.5, 8], calibration=PROSE, **small)["builds"]
    assert [Path(entry["path"]).name for entry in builds] == ["out-4.5", "out-8"]
    assert builds[0]["kl"]["mean"] > builds[1]["kl"]["mean"] > 0
    assert evaluate(builds[0]["path"], source, dry_run=True)["needs"]["seconds"] > 0


def test_ctrl_c_stops_a_job(source):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    started = os.times().user
    with pytest.raises(KeyboardInterrupt):
        evaluate(source, source, max_tokens=2_000_000, no_cache=True, threads=1)
    signal.signal(signal.SIGINT, previous)
    assert os.times().user - started < 5, "writing two million tokens takes minutes"


def test_errors_are_ordinary_exceptions(loaded, source, tmp_path):
    for error, words, action in [
        ((ValueError, OSError), "config.json", lambda: load(tmp_path)),
        (ValueError, "model_config", lambda: load(source, model_config={"vocab_size": 1})),
        (ValueError, "kv.bits", lambda: generate(*loaded, "a", kv_bits=4)),
        (ValueError, "kv.group.size", lambda: generate(*loaded, "a", kv_bits=8, kv_group_size=32)),
        (ValueError, "xtc_probability", lambda: make_sampler(xtc_probability=0.5)),
        (ValueError, "top.p", lambda: generate(*loaded, "a", sampler=make_sampler(1, top_p=7))),
        (ValueError, "token", lambda: generate(*loaded, [10**8])),
        (TypeError, "make_sampler", lambda: generate(*loaded, "a", temp=0.5)),
        (TypeError, "not be functions", lambda: generate(*loaded, "a", sampler=max)),
        (ValueError, "--colour", lambda: evaluate(source, source, colour="red")),
        (ValueError, "bits", lambda: quantize(source, tmp_path, bits=4.5)),
        (ValueError, "bits", lambda: quantize(source, tmp_path, bits=2**40)),
        (ValueError, "recipe", lambda: quantize(source, tmp_path, recipe=["a", "b"])),
        (ValueError, "target_size", lambda: quantize(source, tmp_path, target_size="large")),
        (ValueError, "threads", lambda: quantize(source, tmp_path, threads=0)),
        (ValueError, "q_mode", lambda: convert(source, tmp_path, q_mode="mxfp4")),
        (ValueError, "role", lambda: loaded[1].apply_chat_template([{"content": "a"}])),
    ]:
        with pytest.raises(error, match=words):
            action()


def test_ctrl_c_stops_a_long_prompt(real_model):
    """The timer can only fire during the native call if that has released the GIL."""
    model, tokenizer = load(real_model, threads=1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    started = os.times().user
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        generate(model, tokenizer, [100] * 8000, max_tokens=1, prefill_step_size=4)
    signal.signal(signal.SIGINT, previous)
    assert os.times().user - started < 5, "the whole prompt is over ten seconds of work for a core"
    assert generate(model, tokenizer, "Hello", max_tokens=2)


def test_it_imports_no_framework():
    modules = json.loads(python("-c", "import bitsmith, json, sys; print(json.dumps(list(sys.modules)))").stdout)
    assert "bitsmith._core" in modules
    assert not {"torch", "mlx", "numpy", "transformers"} & set(modules)


def test_the_command_has_the_programs_exit_statuses():
    assert python("-m", "bitsmith", "--version").stdout == f"bitsmith {bitsmith.__version__}\n"
    refused = python("-m", "bitsmith", "generate", "--model", "m", "--kv-bits", "4")
    assert (refused.returncode, "--kv-bits" in refused.stderr) == (2, True)
