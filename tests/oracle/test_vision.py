"""--keep-vision builds, in mlx-vlm (LM Studio's loader) and in mlx-lm."""

import json
import shutil

import mlx.core as mx
import numpy as np
import pytest
import tiny_models
import torch
import transformers
from mlx.utils import tree_flatten
from references import differing, mean_kl, mlx_logits, mlx_tensors, mlx_vlm_model, our_logits, random_ids

IDS = random_ids(10)


@pytest.fixture(scope="module", params=["qwen3_5", "qwen3_5_moe"])
def source(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision") / "source"
    shutil.copytree(tiny_model(request.param, full=True), folder)
    (folder / "preprocessor_config.json").write_text('{"patch_size": 16, "temporal_patch_size": 2, "merge_size": 2}')
    return folder


@pytest.fixture(scope="module")
def build(run_json, source):
    report = run_json("quantize", source, "-o", source.parent / "out", "--keep-vision")
    assert not report.get("problems")
    return source.parent / "out"


@pytest.fixture(scope="module")
def in_mlx_vlm(build):
    return mlx_vlm_model(build)


def test_both_loaders_give_our_logits(run, build, in_mlx_vlm):
    ours = our_logits(run, build, IDS)
    assert mean_kl(mlx_logits(build, IDS), ours) < 1e-5
    assert mean_kl(np.array(in_mlx_vlm(mx.array([IDS])).logits[0]), ours) < 1e-5


def test_the_tower_sees_what_the_sources_sees(source, build, in_mlx_vlm):
    assert (build / "preprocessor_config.json").read_bytes() == (source / "preprocessor_config.json").read_bytes()
    assert "vision_config" in json.loads((build / "config.json").read_text())
    patches, grid = np.random.default_rng(0).standard_normal((16, 3 * 2 * 16 * 16), dtype=np.float32), [[1, 4, 4]]
    tower = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32).model.visual
    with torch.no_grad():
        expected = tower(torch.tensor(patches), torch.tensor(grid)).pooler_output.numpy()
    seen = np.array(in_mlx_vlm.vision_tower(mx.array(patches), mx.array(grid))[0])
    assert np.linalg.norm(seen - expected) < 0.01 * np.linalg.norm(expected)


def test_gemma_carries_its_tower_and_projector(run, run_json, tiny_model, tmp_path):
    source = shutil.copytree(tiny_model("gemma3", full=True), tmp_path / "source")
    (source / "preprocessor_config.json").write_text("{}")
    assert not run_json("quantize", source, "-o", tmp_path / "out", "--keep-vision")["problems"]
    assert mean_kl(mlx_logits(tmp_path / "out", IDS), our_logits(run, tmp_path / "out", IDS)) < 1e-9
    loaded = mlx_vlm_model(tmp_path / "out")

    pixels = np.random.default_rng(0).standard_normal((1, 3, 16, 16), dtype=np.float32)
    model = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32).model
    with torch.no_grad():
        expected = model.multi_modal_projector(model.vision_tower(torch.tensor(pixels)).last_hidden_state).numpy()
    seen = loaded.multi_modal_projector(loaded.vision_tower(mx.array(pixels).transpose(0, 2, 3, 1), True)[0])
    assert np.linalg.norm(np.array(seen) - expected) < 0.01 * np.linalg.norm(expected)


def carried_along(run, run_json, source, tmp_path):
    """The model in mlx-vlm after --keep-vision, and the source's in transformers."""
    source = shutil.copytree(source, tmp_path / "source")
    (source / "preprocessor_config.json").write_text("{}")
    assert not run_json("quantize", source, "-o", tmp_path / "out", "--keep-vision")["problems"]
    loaded, ours = mlx_vlm_model(tmp_path / "out"), our_logits(run, tmp_path / "out", IDS)

    assert mean_kl(mlx_logits(tmp_path / "out", IDS), ours) < 1e-9
    assert mean_kl(np.array(loaded(mx.array([IDS]), None, None).logits[0]), ours) < 1e-5
    return loaded, transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32).model


@pytest.mark.parametrize("family", ["gemma4_moe", "gemma4_small", "ministral3"])
def test_every_tensor_of_the_tower_arrives(run, run_json, tiny_model, family, tmp_path):
    loaded, original = carried_along(run, run_json, tiny_model(family, full=True), tmp_path)
    arrived = {name.replace("vision_model.", ""): tensor for name, tensor in tree_flatten(loaded.parameters())}
    tower = {name: tensor for name, tensor in original.state_dict().items() if "language_model" not in name}
    assert len(tower) > 10
    for name, tensor in tower.items():
        expected = tensor.permute(0, 2, 3, 1) if name.endswith("patch_conv.weight") else tensor
        assert np.array_equal(np.array(arrived[name]), expected.numpy()), name


def test_gemma_4s_embedder_arrives(run, run_json, tiny_model, tmp_path):
    loaded, original = carried_along(run, run_json, tiny_model("gemma4_unified", full=True), tmp_path)
    patches = np.random.default_rng(0).standard_normal((1, 2, 192), dtype=np.float32)
    places = [[[0, 0], [1, 0]]]
    with torch.no_grad():
        expected = original.embed_vision(torch.tensor(patches), torch.tensor(places)).pooler_output.numpy()
    seen = np.array(loaded.embed_vision(loaded.vision_embedder(mx.array(patches), mx.array(places))))
    assert np.linalg.norm(seen - expected) < 0.01 * np.linalg.norm(expected)


def test_a_tower_under_the_language_models_name_is_found(run, source, build, tmp_path):
    def move(tensors, _config):
        for name in [name for name in tensors if ".visual." in name]:
            tensors["model.language_model.visual." + name.split("visual.")[1]] = tensors.pop(name)

    tiny_models.rewrite(source, tmp_path / "source", move)
    run("quantize", tmp_path / "source", "-o", tmp_path / "out", "--keep-vision")
    assert not differing(mlx_tensors(tmp_path / "out"), mlx_tensors(build))


def test_a_source_without_a_tower_is_refused(run, tiny_model, tmp_path):
    result = run("quantize", tiny_model("qwen3_5"), "-o", tmp_path / "out", "--keep-vision", status=1)
    assert "no vision tower" in result.stderr
