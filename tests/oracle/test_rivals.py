"""`eval` on other tools' builds: GGUF files and MLX's float modes, against their own libraries' decoding."""

import json
import shutil
from pathlib import Path

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from gguf_files import encode, write_gguf
from references import mlx_logits, mlx_tensors, row_kl, transformers_logits
from tiny_models import SWEPT, YARN, add_old_config_keys, rewrite
from tokenizers import Tokenizer
from transformers import AutoModel

PROSE = Path(__file__).parent / "prose.txt"
CONTEXT = 48
WINDOW = ("--context", CONTEXT, "--max-tokens", CONTEXT)
TEXT = ("--text", PROSE, *WINDOW)
TYPES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"
F32 = gguf.GGMLQuantizationType.F32


@pytest.fixture
def llama(tiny_model):
    return tiny_model("llama", "float32")


@pytest.fixture
def scored_like_decoded(run_json, figure):
    def check(source, path, size, decoded):
        # One thread has the longest tasks, which take several bands of decoded rows.
        ours, theirs = run_json("eval", path, decoded, "--teacher", source, *TEXT, "--threads", 1)["models"]
        assert ours["bytes"] == size
        assert ours["kl"]["mean"] == pytest.approx(theirs["kl"]["mean"], rel=1e-3, abs=1e-6)
        assert ours["perplexity"] == pytest.approx(theirs["perplexity"], rel=1e-5)
        if theirs["kl"]["mean"] > 1e-3:
            figure("KL of a GGUF file, relative error", abs(ours["kl"]["mean"] / theirs["kl"]["mean"] - 1))
        return ours

    return check


@pytest.mark.parametrize("kind", TYPES.split())
def test_each_gguf_type_is_read_as_its_library_reads_it(tiny_model, scored_like_decoded, tmp_path, kind):
    source = tiny_model("llama", "float32", hidden_size=256, intermediate_size=512, num_hidden_layers=1)
    path = tmp_path / "model.gguf"
    assert scored_like_decoded(source, path, *write_gguf(source, path, kind))["format"] == f"GGUF {kind}"


@pytest.mark.parametrize(
    ("family", "fused"),
    [(family, False) for family in SWEPT] + [("qwen2", True), ("qwen3_5_moe", True), ("granitemoe", True)],
)
def test_each_family_is_found_in_its_gguf(tiny_model, scored_like_decoded, tmp_path, family, fused):
    # Two value heads to each of two key heads would hide an order that is the wrong way round.
    options = {"linear_num_value_heads": 6} if family.startswith("qwen3_5") else {}
    options |= {"attention_bias": True} if family.startswith("granite") else {}
    source, path = tiny_model(family, "float32", **options), tmp_path / "model.gguf"
    scored_like_decoded(source, path, *write_gguf(source, path, "Q4_0", fused))


def test_a_split_gguf_is_opened_by_any_part(run, llama, scored_like_decoded, tmp_path):
    written = write_gguf(llama, tmp_path / "model.gguf", split_max_tensors=8)
    parts = [part.rename(part.with_suffix(".GGUF")) for part in sorted(tmp_path.glob("*.gguf"))]
    scored_like_decoded(llama, parts[1], *written)
    command = ("eval", parts[0], "--teacher", llama, *TEXT)
    assert "which this command reads" in run(*command, "--chart", parts[2], "--overwrite", status=(1, 2)).stderr
    shutil.copy(parts[1], parts[2])
    assert "not the part that its name says" in run(*command, status=1).stderr
    parts[2].unlink()
    assert f"{parts[2]} is missing" in run(*command, status=1).stderr


def test_what_a_converter_adds_or_drops_does_no_harm(run_json, tiny_model, tmp_path):
    def change(tensors, writer):
        tensors["token_embd.weight"] = tensors["token_embd.weight"][0][:508], F32
        tensors["rope_freqs.weight"] = tensors["blk.3.attn_norm.weight"] = np.ones(32, np.float32), F32
        writer.add_nextn_predict_layers(1)
        writer.add_block_count(4)

    source, path = tiny_model("gemma3", "float32"), tmp_path / "model.gguf"
    size, _ = write_gguf(source, path, "F32", change=change)
    [model] = run_json("eval", path, "--teacher", source, *TEXT)["models"]
    assert model["kl"]["max"] < 1e-5
    assert model["bytes"] == size - 2 * 32 * 4


def test_a_stored_head_is_used_though_the_teachers_is_tied(run_json, llama, tmp_path):
    def change(tensors, _writer):
        tensors["output.weight"] = np.zeros((512, 128), np.float32), F32

    size, _ = write_gguf(llama, tmp_path / "model.gguf", change=change)
    [model] = run_json("eval", tmp_path / "model.gguf", "--teacher", llama, *TEXT)["models"]
    assert (model["bytes"], model["perplexity"]) == (size, pytest.approx(512))


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    "own",
    [
        {"rms_norm_eps": 0.01},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 50_000.0, "factor": 4.0}},
        {"rope_parameters": YARN},
        {"rope_parameters": YARN | LLAMA3},
    ],
    ids=["epsilon", "linear", "YaRN", "rope_freqs"],
)
def test_a_gguf_runs_with_its_own_settings(run_json, tiny_model, llama, scored_like_decoded, tmp_path, own):
    def store_divisors(tensors, _writer):
        plain, scaled = (AutoModel.from_pretrained(folder).rotary_emb.inv_freq for folder in (llama, source))
        if "llama3" in str(own):
            tensors["rope_freqs.weight"] = (plain / scaled).numpy(), F32

    source, path = tiny_model("llama", "float32", **own), tmp_path / "model.gguf"
    size, decoded = write_gguf(source, path, "F32", change=store_divisors)
    assert scored_like_decoded(llama, path, size - 64 * ("llama3" in str(own)), decoded)["kl"]["mean"] > 1e-3
    assert run_json("eval", path, "--teacher", source, *TEXT)["models"][0]["kl"]["mean"] < 1e-6


def replaced(name, shape, kind="F32"):
    kind = gguf.GGMLQuantizationType[kind]
    return lambda tensors, _: tensors.update({name: (encode(np.ones(shape, np.float32), kind), kind)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (replaced("blk.0.ffn_up.weight", (192, 256), "TQ2_0"), "blk.0.ffn_up.weight has type TQ2_0"),
        (replaced("blk.1.ffn_up.weight", (128, 192)), "shape [128, 192], but the teacher implies [192, 128]"),
        (replaced("token_embd.weight", (510, 128)), "a vocabulary of 510 tokens, but the teacher has 512"),
        (replaced("blk.0.attn_q.bias", 128), "has tensor blk.0.attn_q.bias, which the teacher lacks"),
        (lambda tensors, _: tensors.pop("blk.1.attn_k.weight"), "lacks tensor blk.1.attn_k.weight"),
        (lambda _, writer: writer.add_string("general.architecture", "qwen2"), "architecture qwen2"),
        (lambda _, writer: writer.add_head_count(8), "llama.attention.head_count = 8, but the teacher implies 4"),
        (lambda _, writer: writer.add_rope_freq_base(1e4), "llama.rope.freq_base = 10000"),
        (lambda _, writer: writer.add_token_list(["<other>"]), 'id 0 is "<|endoftext|>" in the teacher'),
        (lambda _, writer: writer.add_uint32("prism.hadamard.version", 1), "rotated inputs"),
    ],
)
def test_a_gguf_that_is_not_the_teachers_is_refused(run, llama, tmp_path, change, message):
    write_gguf(llama, tmp_path / "model.gguf", change=change)
    line = run("eval", tmp_path / "model.gguf", "--teacher", llama, *TEXT, status=1).stderr.splitlines()[-1]
    assert message in line
    assert "model.gguf" in line


def write_mlx(source, folder, mode, **options):
    rewrite(source, folder, add_old_config_keys)
    model, _, config = mlx_lm.load(str(folder), return_config=True)
    model, config = mlx_lm.utils.quantize_model(model, config, None, None, mode, **options)
    mx.eval(model.parameters())
    (folder / "model.safetensors").unlink()
    mlx_lm.utils.save_model(folder, model)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def mode_by_module(path, _module):
    modes = {"gate_proj": ("mxfp4", 4, 32), "up_proj": ("nvfp4", 4, 16), "down_proj": ("mxfp8", 8, 32)}
    return dict(zip(("mode", "bits", "group_size"), modes.get(path.split(".")[-1], ("affine", 4, 32)), strict=True))


def with_global_scales_decoded(build):
    """mlx-lm runs them only on a GPU, but MLX decodes them anywhere."""
    tensors, config = mlx_tensors(build), json.loads((build / "config.json").read_text())
    for path in [name.removesuffix(".global_scale") for name in tensors if name.endswith(".global_scale")]:
        experts = zip(*(tensors.pop(f"{path}.{part}") for part in ("weight", "scales", "global_scale")), strict=True)
        tensors[f"{path}.weight"] = mx.stack(
            [mx.dequantize(q, s, mode="nvfp4", global_scale=g, dtype=mx.float32) for q, s, g in experts]
        )
        config["quantization"][path] = False
    folder = shutil.copytree(build, build.with_name("decoded"))
    mx.save_safetensors(str(folder / "model.safetensors"), tensors)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("family", "mode", "options", "name"),
    [
        ("llama", "mxfp4", {}, "mxfp4"),
        ("llama", "nvfp4", {}, "nvfp4"),
        ("llama", "mxfp8", {}, "mxfp8"),
        ("granitemoe", "nvfp4", {"global_scale": True, "quant_predicate": lambda *_: True}, "nvfp4"),
        ("granitemoe", "affine", {"quant_predicate": mode_by_module}, "affine+mxfp4+mxfp8+nvfp4"),
    ],
)
def test_mlx_float_modes_match_mlx_lm(run_json, tiny_model, tmp_path, figure, family, mode, options, name):
    source = tiny_model(family, "float32", **({"attention_bias": True} if family == "granitemoe" else {}))
    build = write_mlx(source, tmp_path / "build", mode, **options)
    [ours] = run_json("eval", build, "--teacher", source, *TEXT)["models"]
    ids = Tokenizer.from_file(str(source / "tokenizer.json")).encode(PROSE.read_text(encoding="utf-8")).ids[:CONTEXT]
    logits = mlx_logits(with_global_scales_decoded(build), ids)
    kl = row_kl(transformers_logits(source, ids), logits)[CONTEXT // 2 : -1].mean().item()
    assert figure("KL of MLX's float modes, relative error", abs(ours["kl"]["mean"] / kl - 1)) < 0.01
    tensors = mlx_tensors(build)
    assert (ours["format"], ours["bytes"]) == (f"MLX {name}", sum(tensor.nbytes for tensor in tensors.values()))
    assert any(key.endswith(".global_scale") for key in tensors) == ("global_scale" in options)


def test_byte_scales_that_fit_no_mode_are_named(run, llama, tmp_path):
    build = write_mlx(llama, tmp_path / "build", "mxfp4")
    tensors = mlx_tensors(build)
    tensors["model.layers.1.mlp.up_proj.scales"] = mx.zeros((192, 2), mx.uint8)
    mx.eval(tensors)
    mx.save_safetensors(str(build / "model.safetensors"), tensors)
    error = run("eval", build, "--teacher", llama, *TEXT, status=1).stderr
    assert "layers.1.mlp.up_proj.weight has shape [192, 16] and byte scales [192, 2]" in error


def test_rivals_are_only_scored_and_keep_their_cards(run, llama, tmp_path):
    ours, theirs, path = tmp_path / "ours", write_mlx(llama, tmp_path / "theirs", "mxfp4"), tmp_path / "model.gguf"
    write_gguf(llama, path)
    (theirs / "README.md").write_text("Their card")
    run("quantize", llama, "-o", ours)
    notes = run("eval", ours, theirs, path, "--teacher", llama, *TEXT, "--update-card").stderr
    assert [f"leaves {model} alone" in notes for model in (ours, theirs, path)] == [False, True, True]
    assert (theirs / "README.md").read_text() == "Their card"
    card = (ours / "README.md").read_text()
    assert "theirs" in card
    assert "model.gguf" in card
    for rival in theirs, path:
        for command in (
            ("generate", "--prompt", "a", "--model"),
            ("quantize", "-o", tmp_path / "out"),
            ("report",),
            ("eval", ours, *TEXT, "--teacher"),
        ):
            assert "read only as a MODEL of `bitsmith eval`" in run(*command, rival, status=1).stderr


def test_scoring_calibration_text_is_warned_of(run, llama, tmp_path):
    build, renamed, namesake = tmp_path / "build", tmp_path / "renamed.txt", tmp_path / PROSE.name
    shutil.copy(PROSE, renamed)
    namesake.write_bytes(PROSE.read_bytes().swapcase())
    run("quantize", llama, "-o", build, "--calibration", PROSE, "--calibration-tokens", 256)

    def warned_of():
        errors = run("eval", build, "--teacher", llama, "--text", renamed, namesake, *WINDOW).stderr
        return [file for file in (renamed, namesake) for line in errors.splitlines() if f"{file} " in line]

    assert warned_of() == [renamed]

    (build / "bitsmith.json").write_text('{"command": 3, "calibration_files": [1, {"bytes": "many"}]}')
    assert warned_of() == []
