"""Weights that change, and saved state that no longer fits them, are never used."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import bitsmith
import openai
import pytest
import tiny_models
from bitsmith.models.cache import load_prompt_cache, make_prompt_cache, save_prompt_cache
from served_models import serving
from tokenizers import Tokenizer

TEXT = ["--text", Path(__file__).with_name("prose.txt"), "--max-tokens", 64, "--context", 32]


@pytest.fixture
def model(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


@pytest.fixture
def other(tiny_model, tmp_path):
    """Of the same size, and unlike only in the middle of one matrix."""

    def change(tensors, _config):
        tensors["model.layers.1.mlp.up_proj.weight"][90:110] *= -4

    tiny_models.rewrite(tiny_model("llama"), tmp_path / "other", change)
    return tmp_path / "other"


def test_equal_sizes_and_times_do_not_make_models_the_same(run_json, tiny_model, model, other):
    def score():
        for path in model.iterdir():
            os.utime(path, (0, 0))
        return run_json("eval", tiny_model("llama"), "--teacher", model, *TEXT)["models"][0]["kl"]["mean"]

    assert score() < 1e-6
    shutil.copyfile(other / "model.safetensors", model / "model.safetensors")
    assert score() > 1e-3


@pytest.mark.parametrize("fault", ["copied over", "cut"])
def test_a_server_answers_with_an_error_once_its_weights_change(program, model, other, fault):
    with serving(program, model) as client:
        ask = {"model": "model", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
        assert client.chat.completions.create(**ask).choices
        if fault == "cut":
            os.truncate(model / "model.safetensors", 5000)
        else:
            shutil.copyfile(other / "model.safetensors", model / "model.safetensors")
        with pytest.raises(openai.InternalServerError, match=r"model\.safetensors"):
            client.chat.completions.create(**ask)


def test_a_file_that_is_replaced_whole_leaves_a_loaded_model_as_it_was(model, other):
    loaded = bitsmith.load(model)
    before = bitsmith.generate(*loaded, "Hello", max_tokens=8)
    (other / "model.safetensors").replace(model / "model.safetensors")
    assert bitsmith.generate(*loaded, "Hello", max_tokens=8) == before


def test_new_attributes_harm_no_loaded_model_and_a_copy_that_keeps_the_date_is_seen(model):
    loaded, path = bitsmith.load(model), model / "model.safetensors"
    before, times = bitsmith.generate(*loaded, "Hello", max_tokens=8), path.stat()
    path.chmod(times.st_mode)
    path.rename(model / "aside").rename(path)
    assert bitsmith.generate(*loaded, "Hello", max_tokens=8) == before
    time.sleep(0.02)  # past a tick of the file system's clock
    path.write_bytes(path.read_bytes()[:-5000] + bytes(5000))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(OSError, match="was changed"):
        bitsmith.generate(*loaded, "Hello", max_tokens=8)


def test_python_raises_when_weights_are_cut_and_goes_on(model, other):
    script = """
import bitsmith, os, sys
loaded = bitsmith.load(sys.argv[1])
stream = bitsmith.stream_generate(*loaded, "Hello", max_tokens=3000)
next(stream)
os.truncate(sys.argv[1] + "/model.safetensors", 5000)
try:
    list(stream)
    bitsmith.generate(*loaded, "Hello")
except OSError as error:
    print(error)
print(len(list(bitsmith.stream_generate(*bitsmith.load(sys.argv[2]), "Hello", max_tokens=2))))
"""
    env = os.environ | {"PYTHONPATH": str(Path(bitsmith.__file__).parents[1])}
    result = subprocess.run(
        [sys.executable, "-c", script, model, other], env=env, capture_output=True, text=True, check=True
    )
    error, count = result.stdout.splitlines()
    assert "model.safetensors" in error
    assert count == "2"


@pytest.fixture
def saved_cache(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded = bitsmith.load(model.name)
    monkeypatch.undo()  # a loaded model no longer needs its path
    cache = make_prompt_cache(loaded[0])
    bitsmith.generate(*loaded, "The keeper trims the wick. " * 9, max_tokens=1, prompt_cache=cache)
    save_prompt_cache(tmp_path / "cache.safetensors", cache)
    return tmp_path / "cache.safetensors"


@pytest.mark.parametrize("place", [0.3, 0.6, 0.999])
def test_a_damaged_prompt_cache_is_refused(saved_cache, place):
    assert load_prompt_cache(saved_cache)[0].offset > 50
    data = bytearray(saved_cache.read_bytes())
    data[int(len(data) * place)] ^= 1
    saved_cache.write_bytes(data)
    with pytest.raises(ValueError, match="damaged"):
        load_prompt_cache(saved_cache)


def test_a_prompt_cache_of_another_tokenizer_is_refused(model, saved_cache):
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens(["keeper"])
    tokenizer.save(str(model / "tokenizer.json"))
    with pytest.raises(ValueError, match="tokenizer"):
        bitsmith.generate(*bitsmith.load(model), "More", max_tokens=1, prompt_cache=load_prompt_cache(saved_cache))
