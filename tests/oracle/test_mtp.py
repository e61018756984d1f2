"""--keep-mtp and --draft mtp, against mlx-vlm's drafter."""

import json
import re
import shutil

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
import torch
from mlx_vlm.speculative.drafters import load_drafter
from mlx_vlm.speculative.drafters.qwen3_5_mtp.split import split_qwen3_5_mtp
from references import mean_kl, mlx_vlm_model, our_logits, random_ids

IDS = random_ids(12)


def add_head(tensors, config):
    """The layer has the shapes of one of the model's attention layers."""
    generator = torch.Generator().manual_seed(0)
    hidden = config["text_config"]["hidden_size"]
    layer = next(name for name in tensors if "self_attn.q_proj" in name).split("self_attn")[0]
    shapes = {
        "layers.0." + name[len(layer) :]: value.shape for name, value in tensors.items() if name.startswith(layer)
    }
    shapes |= {f"{name}.weight": (hidden,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    for name, shape in (shapes | {"fc.weight": (hidden, 2 * hidden)}).items():
        tensors["mtp." + name] = (0.1 * torch.randn(shape, generator=generator)).bfloat16()
    config["text_config"]["mtp_num_hidden_layers"] = 1


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5_moe"])
def source(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp") / "the source"
    tiny_models.rewrite(tiny_model(request.param, full=True, fused="moe" in request.param), folder, add_head)
    (folder / "preprocessor_config.json").write_text("{}")
    return folder


@pytest.fixture(scope="module")
def build(run, source):
    run("quantize", source, "-o", f"{source.parent / 'out'}/", "--keep-mtp", "--keep-vision")
    return source.parent / "out"


def mlx_vlm_logits(model_folder, head_folder):
    model, (head, kind) = mlx_vlm_model(model_folder), load_drafter(str(head_folder))
    assert kind == "mtp"
    head.set_dtype(mx.float32)
    head.reset(model)
    ids = mx.array([IDS])
    hidden = model.language_model(ids[:, :-1], return_hidden=True).hidden_states[-1]
    return np.array(head._lm_head_fn(head._forward_tokens(ids[:, 1:], hidden, mx.int32))[0])


def test_mlx_vlm_loads_the_folder_and_gives_our_logits(run, build, figure):
    kl = mean_kl(mlx_vlm_logits(build, f"{build}-mtp"), our_logits(run, build, IDS, "--mtp"))
    assert figure("KL of the MTP head to mlx-vlm's", kl) < 1e-8


def test_a_pruned_models_head_keeps_all_its_experts(run, tiny_model, tmp_path):
    def prune(tensors, config):
        add_head(tensors, config)
        config["text_config"]["num_experts"] = 8
        for name in [name for name in tensors if re.search(r"^model.*mlp\.(experts\.|gate\.)", name)]:
            tensors[name] = tensors[name][:8].clone()

    tiny_models.rewrite(tiny_model("qwen3_5_moe", full=True, fused=True), tmp_path / "source", prune)
    run("quantize", tmp_path / "source", "-o", tmp_path / "out", "--keep-mtp", "--keep-vision")
    assert json.loads((tmp_path / "out-mtp/config.json").read_text())["text_config"]["num_experts"] == 12
    ours = our_logits(run, tmp_path / "out", IDS, "--mtp")
    assert mean_kl(mlx_vlm_logits(tmp_path / "out", tmp_path / "out-mtp"), ours) < 1e-5


def test_the_head_is_the_one_that_mlx_vlm_splits_off_the_source(run, source, build, tmp_path):
    model = shutil.copytree(build, tmp_path / "model")
    split_qwen3_5_mtp(str(source), str(tmp_path / "model-mtp"))
    theirs = mlx_vlm_logits(model, tmp_path / "model-mtp")
    assert mean_kl(theirs, our_logits(run, model, IDS, "--mtp")) < 1e-8
    other_rows = mean_kl(theirs, theirs[::-1].copy())
    assert mean_kl(theirs, our_logits(run, build, IDS, "--mtp")) < 0.02 * other_rows
    assert mean_kl(theirs, our_logits(run, source, IDS, "--mtp")) < 0.2 * other_rows


def test_drafts_change_no_text_and_the_model_is_as_without_a_head(run, source, build, tmp_path):
    flags = ["generate", "--model", build, "-m", 20]
    drafted = run(*flags, "--draft", "mtp", "--num-draft-tokens", 2)
    assert drafted.stdout == run(*flags).stdout
    assert re.search(r"Drafts: \d+ of [1-9]", drafted.stderr)
    run("quantize", source, "-o", tmp_path / "plain", "--keep-vision")
    assert (tmp_path / "plain/model.safetensors").read_bytes() == (build / "model.safetensors").read_bytes()
    assert "--keep-mtp" in run("generate", "--model", tmp_path / "plain", "--draft", "mtp", status=1).stderr
    run("generate", "--model", tmp_path / "plain", "-m", 3, "--draft", "mtp", "--draft-model", f"{build}-mtp")


def test_a_ladder_gets_a_head_for_each_size_and_overwrites_only_when_told(run, source, build, tmp_path):
    command = ["build", source, "-o", tmp_path / "{}", "--target-bpw", 6, 7, "--keep-mtp", "--calibration-tokens", 64]
    command += ["--max-tokens", 64, "--context", 32, "--probe-tokens", 32]
    run(*command)
    shutil.rmtree(tmp_path / "6")
    shutil.rmtree(tmp_path / "7")
    assert "6-mtp exists" in run(*command, status=1).stderr
    run(*command, "--overwrite")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["6", "6-mtp", "7", "7-mtp"]
    assert (tmp_path / "7-mtp/model.safetensors").read_bytes() == (
        build.parent / "out-mtp/model.safetensors"
    ).read_bytes()
    assert json.loads((tmp_path / "7-mtp/config.json").read_text())["model_type"] == "qwen3_5_mtp"


@pytest.mark.parametrize(("family", "cause"), [("llama", "only Qwen3.5"), ("qwen3_5", "no tensors of an MTP head")])
def test_a_source_without_a_head_is_refused_before_any_work(run, tiny_model, tmp_path, family, cause):
    assert cause in run("quantize", tiny_model(family), "-o", tmp_path / "out", "--keep-mtp", status=(1, 2)).stderr
    assert not list(tmp_path.iterdir())
