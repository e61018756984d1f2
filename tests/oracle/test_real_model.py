"""A small published model, from the hub to sensible answers."""

from pathlib import Path

import mlx.core as mx
import mlx_lm
import pytest
from conftest import REAL_MODEL
from huggingface_hub import scan_cache_dir, snapshot_download
from references import mean_kl, mlx_logits, our_logits, transformers_logits
from tokenizers import Tokenizer

QUESTION = "What is the capital of France?"


@pytest.fixture(scope="module")
def quantized(run, real_model, tmp_path_factory):
    output = tmp_path_factory.mktemp("real") / "model"
    run("quantize", real_model, "-o", output)
    return output


@pytest.fixture(scope="module")
def ids(real_model):
    text = (Path(__file__).parent / "prose.txt").read_text(encoding="utf-8")
    return Tokenizer.from_file(str(real_model / "tokenizer.json")).encode(text).ids


@pytest.fixture(scope="module")
def teacher(real_model, ids):
    return transformers_logits(real_model, ids)


def test_logits_match_transformers(run, real_model, ids, teacher, figure):
    assert figure("Real model, KL to transformers", mean_kl(teacher, our_logits(run, real_model, ids))) < 1e-5


def test_logits_match_mlx_lm(run, quantized, ids, figure):
    few = ids[:8]
    assert (
        figure("Real model, KL to mlx-lm", mean_kl(mlx_logits(quantized, few), our_logits(run, quantized, few))) < 1e-5
    )


def test_int8_activations_cost_little(run, quantized, ids, teacher, figure):
    kl = {kind: mean_kl(teacher, our_logits(run, quantized, ids, "--activations", kind)) for kind in ("float", "int8")}
    assert kl["int8"] != kl["float"]
    assert figure("Real model, KL with int8 activations over float", kl["int8"] / kl["float"]) <= 1.10


def test_we_answer_sensibly(run, quantized):
    answer = run("generate", "--model", quantized, "--prompt", QUESTION, "--max-tokens", 40).stdout
    assert "Paris" in answer
    assert "<|im_end|>" not in answer


def test_mlx_lm_answers_sensibly(quantized):
    model, tokenizer = mlx_lm.load(str(quantized))
    model.set_dtype(mx.float32)
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)
    assert "Paris" in mlx_lm.generate(model, tokenizer, prompt, max_tokens=8)


def test_we_read_the_cache_of_huggingface_hub(run_json, real_model):
    assert run_json("report", REAL_MODEL, env={"HF_HUB_OFFLINE": "1"}) == run_json("report", real_model)


def test_huggingface_hub_reads_our_cache(run, run_json, real_model, tmp_path):
    cache = tmp_path / "cache"
    env = {"HF_HUB_CACHE": str(cache)}
    probe = run("quantize", REAL_MODEL, "-o", tmp_path / "out", "--dry-run", env=env, status=(0, 1))
    if "cannot be reached" in probe.stderr or "HF_HUB_OFFLINE" in probe.stderr:
        pytest.skip(probe.stderr)
    assert probe.returncode == 0, probe.stderr
    assert not list(cache.rglob("*.safetensors")), "a dry run downloaded the weights"

    run_json("report", REAL_MODEL, env=env)
    snapshot = Path(snapshot_download(REAL_MODEL, cache_dir=cache, local_files_only=True))
    for name in ("config.json", "tokenizer.json", "model.safetensors"):
        assert (snapshot / name).read_bytes() == (real_model / name).read_bytes()
    scan = scan_cache_dir(cache)
    assert not scan.warnings
    assert [set(repository.refs) for repository in scan.repos] == [{"main"}]
