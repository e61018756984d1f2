"""Default builds in the loaders that people use: mlx-lm, mlx-vlm (LM Studio's), and by their rules Swift and Ollama."""

import json
import shutil
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
import tiny_models
import yaml
from references import mean_kl, mlx_logits, mlx_tensors, mlx_vlm_model, our_logits, random_ids
from safetensors.torch import load_file

IDS = random_ids(12)
PROSE = Path(__file__).with_name("prose.txt")
# Only the amounts of text are not the defaults.
LITTLE = ["--calibration-tokens", 128, "--probe-tokens", 32, "--probes", 2, "--text", PROSE, "--max-tokens", 64]
LITTLE += ["--context", 32]
TARGET = ["--target-bpw", 5.5]
TOWERS = [name for name in tiny_models.FAMILIES if name.startswith(("qwen3_5", "gemma", "mistral", "ministral"))]
CASES = [(family, False) for family in tiny_models.FAMILIES] + [(family, True) for family in TOWERS]


@pytest.fixture
def release(tiny_model, tmp_path):
    def copy(family, full=True):
        source = shutil.copytree(tiny_model(family, full=full), tmp_path / "source")
        if full:
            (source / "preprocessor_config.json").write_text("{}")
        return source

    return copy


def text_logits_in_mlx_vlm(folder):
    """From embeddings, since mlx-vlm's Granite drops its multiplier when its language model is given token ids."""
    model, ids = mlx_vlm_model(folder), mx.array([IDS])
    inputs = {key: value for key, value in model.get_input_embeddings(ids, None).to_dict().items() if value is not None}
    return np.array(model.language_model(ids, **inputs).logits[0])


def is_tower(name):
    return any(part in name for part in ("vision", "visual", "projector"))


def card_fields(folder):
    return yaml.safe_load((folder / "README.md").read_text().split("---")[1])


@pytest.mark.parametrize(("family", "full"), CASES)
def test_a_default_build_gives_our_logits_in_both_loaders(run, run_json, release, tmp_path, figure, family, full):
    out = tmp_path / "out"
    run("build", release(family, full), "-o", out, *TARGET, *LITTLE)
    report = run_json("report", out)
    assert not report["problems"]
    assert any(map(is_tower, mlx_tensors(out))) == (full or family in tiny_models.WITH_TOWER)
    ours = our_logits(run, out, IDS)
    assert figure("KL of a default build in mlx-lm", mean_kl(mlx_logits(out, IDS), ours)) < 1e-9
    in_mlx_vlm = mean_kl(text_logits_in_mlx_vlm(out), ours)
    if any("routes by a softmax" in note for note in report["notes"]):
        assert in_mlx_vlm > 1e-3, "mlx-vlm is mended, so the note should go"
    else:
        assert figure("KL of a default build in mlx-vlm", in_mlx_vlm) < 1e-5


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3", "gemma4", "gemma4_unified", "ministral3"])
def test_text_only_drops_the_tower_and_says_so(run, release, tmp_path, family):
    source, out = release(family), tmp_path / "out"
    assert "LM Studio" in run("build", source, "--text-only", *TARGET, "--dry-run").stderr
    run("build", source, "-o", out, "--text-only", *TARGET, *LITTLE)
    assert not any(map(is_tower, mlx_tensors(out)))
    assert card_fields(out)["pipeline_tag"] == "text-generation"
    ours = our_logits(run, out, IDS)
    assert mean_kl(mlx_logits(out, IDS), ours) < 1e-9
    assert mean_kl(text_logits_in_mlx_vlm(out), ours) < 1e-5


def test_bits_per_weight_count_the_text_and_a_size_counts_everything(run, run_json, release, tmp_path):
    source = release("qwen3_5")
    (source / "README.md").write_text("---\npipeline_tag: image-text-to-text\n---\n")
    run("build", source, "-o", tmp_path / "whole", "--target-bpw", 5, *LITTLE)
    run("build", source, "-o", tmp_path / "text", "--target-bpw", 5, "--text-only", *LITTLE)
    whole, text = ({name: t.nbytes for name, t in mlx_tensors(tmp_path / name).items()} for name in ("whole", "text"))
    assert {name: size for name, size in whole.items() if not is_tower(name)} == text
    assert card_fields(tmp_path / "whole")["pipeline_tag"] == "image-text-to-text"

    size = sum(whole.values())
    result = run("build", source, "-o", tmp_path / "sized", "--target-size", f"{size}B", *LITTLE)
    assert sum(text.values()) < sum(t.nbytes for t in mlx_tensors(tmp_path / "sized").values()) <= size
    assert "vision tower" in result.stderr
    assert run_json("report", tmp_path / "sized")["vision"]


@pytest.mark.parametrize("command", ["build", "quantize"])
def test_a_dry_run_names_what_is_left_out(run, release, tmp_path, command):
    def add_mtp(tensors, _config):
        tensors["mtp.fc.weight"] = next(iter(tensors.values())).clone()

    tiny_models.rewrite(release("qwen3_5"), tmp_path / "with mtp", add_mtp)
    result = run(command, tmp_path / "with mtp", "--dry-run", *TARGET)
    said = result.stdout + result.stderr
    dropped = [line for line in said.splitlines() if "is dropped" in line]
    assert any("MTP" in line for line in dropped)
    assert any("vision tower" in line for line in dropped) == (command == "quantize")
    assert ("LM Studio" in said) == (command == "quantize")


@pytest.mark.parametrize(
    ("family", "named"),
    [
        ("llama", "Ollama takes no mixed build"),
        ("deepseek_v3", "Swift"),
        ("granitemoe", "Swift"),
        ("minimax_m2", "Swift"),
        ("ministral3", "Swift"),
        ("gemma4_moe", "swift"),
        ("granite", "embedding_multiplier"),
    ],
)
def test_a_loader_that_will_refuse_is_named_before_any_work(run, tiny_model, family, named):
    assert named in run("build", tiny_model(family), "--dry-run", *TARGET).stderr


def test_a_uniform_build_is_fit_for_ollama(run, tiny_model, tmp_path):
    assert "Ollama" not in run("convert", "--hf-path", tiny_model("llama"), "-q", "--mlx-path", tmp_path / "out").stderr


@pytest.mark.parametrize(("family", "full"), [("gemma3", False), ("gemma3", True), ("ministral3", True)])
def test_swift_finds_every_modules_format(run, release, tmp_path, family, full):
    """Its text loaders strip language_model. from the tensors' names, but not from the config's entries."""
    run("build", release(family, full), "-o", tmp_path / "out", *TARGET, *LITTLE)
    entries = json.loads((tmp_path / "out/config.json").read_text())["quantization"]
    tensors, formats = mlx_tensors(tmp_path / "out"), set()
    modules = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
    for module in modules:
        entry = entries.get(module.removeprefix("language_model."), entries)
        formats.add((entry["bits"], entry["group_size"]))
        width = tensors[module + ".scales"].shape[-1] * entry["group_size"]
        assert tensors[module + ".weight"].shape[-1] * 32 == width * entry["bits"], module
    assert len(formats) > 1
    assert any(module.endswith("lm_head") for module in modules)
    assert any(module.endswith("embed_tokens") for module in modules)


def loud(tensors, _config):
    tensors["model.layers.0.mlp.down_proj.weight"] *= 60_000


@pytest.mark.parametrize("command", [["quantize"], ["build", *TARGET, *LITTLE]], ids=["quantize", "build"])
def test_a_float16_source_that_would_overflow_is_built_in_bfloat16(run, tiny_model, tmp_path, command):
    tiny_models.rewrite(tiny_model("qwen3", "float16"), tmp_path / "loud", loud)
    assert all(tensor.isfinite().all() for tensor in load_file(tmp_path / "loud/model.safetensors").values())
    assert not mx.isfinite(mlx_lm.load(str(tmp_path / "loud"))[0](mx.array([IDS]))).all()
    assert "bfloat16" in run(*command, tmp_path / "loud", "-o", tmp_path / "out").stderr
    assert mx.isfinite(mlx_lm.load(str(tmp_path / "out"))[0](mx.array([IDS]))).all()
    assert (
        "--dtype bfloat16"
        in run(*command, tmp_path / "loud", "-o", tmp_path / "no", "--dtype", "float16", status=1).stderr
    )
    assert not (tmp_path / "no").exists()

    run(*command, tiny_model("qwen3", "float16"), "-o", tmp_path / "quiet")
    assert mlx_tensors(tmp_path / "quiet")["model.norm.weight"].dtype == mx.float16


def test_eval_says_that_a_float16_build_overflows(run, tiny_model, tmp_path):
    tiny_models.rewrite(tiny_model("qwen3", "float16"), tmp_path / "loud", loud)
    mlx_lm.convert(str(tmp_path / "loud"), str(tmp_path / "theirs"), quantize=True)
    flags = ["--teacher", tmp_path / "loud", "--text", PROSE, "--max-tokens", 64, "--context", 32]
    assert "overflow" in run("eval", tmp_path / "theirs", *flags).stderr
