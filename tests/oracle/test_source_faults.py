"""Odd and damaged sources, and what the output must look like for stock loaders."""

import json
import shutil
import struct

import mlx.core as mx
import mlx_lm
import pytest
import tiny_models
import torch
from references import differing, mean_kl, mlx_logits, mlx_tensors, our_logits, random_ids
from safetensors.torch import load_file, save_file

LAYER = "language_model.model.layers.0"
IDS = random_ids(9)


@pytest.fixture
def changed(tiny_model, tmp_path):
    """changed(change, family, ...) is a copy of a tiny model, with its tensors and config edited."""

    def copy(change=lambda tensors, config: None, family="qwen3_5_moe", **layout):
        tiny_models.rewrite(tiny_model(family, **layout), tmp_path / "source", change)
        return tmp_path / "source"

    return copy


@pytest.fixture
def build(run, tmp_path):
    def quantize(source, *flags, name="out"):
        result = run("quantize", source, "-o", tmp_path / name, *flags)
        return mlx_tensors(tmp_path / name), config_of(tmp_path / name), result.stderr

    return quantize


@pytest.fixture
def refused(run, tmp_path):
    def check(source, *parts, flags=()):
        error = run("quantize", source, "-o", tmp_path / "out", *flags, status=1).stderr.splitlines()[-1]
        assert all(str(part) in error for part in parts), error
        assert not list(tmp_path.glob("out*"))

    return check


@pytest.fixture(scope="module")
def clean(run, tiny_model, tmp_path_factory):
    output = tmp_path_factory.mktemp("clean") / "model"
    run("quantize", tiny_model("qwen3_5_moe"), "-o", output)
    return output


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def split_into_shards(folder, names, shard_of):
    tensors = load_file(folder / "model.safetensors")
    places = {name: names[shard_of(index, name)] for index, name in enumerate(tensors)}
    for file in names:
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def four_shards(folder, stem="model"):
    names = [f"{stem}-{number:05}-of-00004.safetensors" for number in range(1, 5)]
    split_into_shards(folder, names, lambda index, _: index % 4)
    return [folder / name for name in names]


def rename_prefix(old, new):
    def change(tensors, _config):
        for name in [name for name in tensors if name.startswith(old)]:
            tensors[new + name.removeprefix(old)] = tensors.pop(name)

    return change


def name_of(tensors, ending):
    return min(name for name in tensors if name.endswith(ending))


def test_fp8_blocks_follow_the_config_with_scales_in_another_shard(run, changed, tmp_path):
    source = changed(family="qwen2", dtype="fp8", hidden_size=200, intermediate_size=400)
    expected = load_file(source / "model.safetensors")
    assert expected["model.layers.0.mlp.down_proj.weight_scale_inv"].shape == (2, 4)
    split_into_shards(source, ["a.safetensors", "b.safetensors"], lambda _, name: name.endswith("_scale_inv"))
    run("dequantize", source, "-o", tmp_path / "out")
    tiny_models.decode_fp8(expected, {"quantization_config": None})
    master = load_file(tmp_path / "out" / "model.safetensors")
    assert all(torch.equal(master[name], tensor.bfloat16()) for name, tensor in expected.items())


def test_a_missing_block_scale_names_its_weight(changed, refused):
    weight = "model.layers.1.mlp.up_proj.weight"
    refused(changed(lambda tensors, _: tensors.pop(weight + "_scale_inv"), "qwen3", dtype="fp8"), weight)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_a_text_only_fine_tune_converts_under_either_prefix(changed, build, clean, prefix):
    def change(tensors, config):
        assert config["model_type"] == "qwen3_5_moe_text"
        rename_prefix("model.language_model.", "model.")(tensors, config)
        rename_prefix("model.", prefix)(tensors, config)

    tensors, config, _ = build(changed(change))
    assert differing(tensors, mlx_tensors(clean)) == []
    assert config["model_type"] == "qwen3_5_moe"


def test_an_unknown_prefix_is_refused(changed, refused):
    refused(changed(rename_prefix("model.", "trunk.")), "prefix", "trunk.")


@pytest.mark.parametrize("stale", [False, True], ids=["own index", "stale index"])
def test_oddly_named_shards(changed, build, clean, stale):
    source = changed()
    four_shards(source, "model.safetensors")
    if stale:
        (source / "model.safetensors.index.json").write_text(
            '{"weight_map": {"a": "model-00001-of-00002.safetensors"}}'
        )
    tensors, _, log = build(source)
    assert differing(tensors, mlx_tensors(clean)) == []
    assert ("names none of the files" in log) == stale


def test_a_missing_head_is_named_unless_tied(changed, refused, build):
    source = changed(lambda tensors, _: tensors.pop("lm_head.weight"), "qwen2")
    refused(source, "lm_head.weight", "tie_word_embeddings")
    (source / "config.json").write_text(json.dumps(config_of(source) | {"tie_word_embeddings": True}))
    assert not [name for name in build(source)[0] if "lm_head" in name]


def test_norms_gain_one_and_the_convolution_turns(changed, build):
    def change(tensors, _config):
        for name in [name for name in tensors if name.endswith("norm.weight")]:
            tensors[name].fill_(0.25)

    tensors, _, _ = build(changed(change))
    norms = [name for name in tensors if name.endswith("norm.weight")]
    assert len(norms) == 4 * 2 + 3 + 2 + 1
    for name in norms:
        assert set(tensors[name].tolist()) == {0.25 if "linear_attn" in name else 1.25}, name
    assert tensors[f"{LAYER}.linear_attn.conv1d.weight"].shape == (256, 4, 1)


def test_an_mlx_folder_with_mtp_is_not_shifted_again_and_is_reported(run, run_json, clean, tmp_path):
    tiny_models.rewrite(clean, tmp_path / "copy", lambda tensors, _: tensors.update({"mtp.fc.weight": torch.ones(2)}))
    assert (our_logits(run, tmp_path / "copy", IDS) == our_logits(run, clean, IDS)).all()
    assert not run_json("report", clean).get("problems")
    assert any("a second time" in problem for problem in run_json("report", tmp_path / "copy")["problems"])


def test_mtp_and_vision_are_dropped(changed, build):
    source = changed(lambda tensors, _: tensors.update({"mtp.fc.weight": torch.ones(2)}), full=True)
    tensors, config, _ = build(source)
    assert not [name for name in tensors if "mtp" in name or "vis" in name]
    assert "vision_config" not in config


def test_the_quantization_object_holds_only_settings_and_paths(clean):
    tensors, settings = mlx_tensors(clean), config_of(clean)["quantization"]
    assert tensors[f"{LAYER}.linear_attn.in_proj_qkv.weight"].shape[1] == 128 * 6 // 32
    assert (settings["bits"], settings[f"{LAYER}.linear_attn.in_proj_qkv"]["bits"]) == (4, 6)
    assert all(key in ("bits", "group_size", "mode") or f"{key}.scales" in tensors for key in settings)
    assert json.loads((clean / "bitsmith.json").read_text())["recipe"]["name"] == "mixed-4bit"


def test_expert_entries_use_stacked_paths(tiny_model, build, run, tmp_path):
    _, config, _ = build(tiny_model("qwen3_5_moe"), "--set", "layers.0.*.experts.down_proj=3/32")
    entry = config["quantization"][f"{LAYER}.mlp.switch_mlp.down_proj"]
    assert (entry["bits"], entry["group_size"]) == (3, 32)
    assert mean_kl(mlx_logits(tmp_path / "out", IDS), our_logits(run, tmp_path / "out", IDS)) < 1e-5


def test_eight_bits_everywhere_leaves_the_small_tensors(changed, build):
    exact = torch.tensor([0.1234567, -1.7654321, 0.3, 2.0001])
    source = changed(lambda tensors, _: tensors.update({name_of(tensors, "A_log"): exact}))
    tensors, _, _ = build(source, "--bits", 8, "--dtype", "float16")
    assert tensors.pop(f"{LAYER}.linear_attn.A_log").tolist() == exact.tolist()
    assert {tensor.dtype for tensor in tensors.values()} == {mx.uint32, mx.float16}
    for name, tensor in tensors.items():
        assert tensor.dtype != mx.uint32 or not any(part in name for part in ("A_log", "dt_bias", "conv1d", "norm"))


def test_the_template_and_the_tokens_carry_over(changed, build, tmp_path):
    source = changed()
    (source / "generation_config.json").write_text('{"eos_token_id": [2, 0]}')
    build(source)
    for name in ("chat_template.jinja", "tokenizer.json", "generation_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (source / name).read_bytes()
    assert set(mlx_lm.load(str(tmp_path / "out"))[1].eos_token_ids) == {0, 2}


@pytest.mark.parametrize(("width", "said"), [(96, "group size 32"), (80, "stays unquantized")])
def test_a_width_that_the_group_does_not_divide(run_json, tiny_model, build, tmp_path, width, said):
    tensors, config, log = build(tiny_model("qwen2", intermediate_size=width))
    module = "model.layers.0.mlp.down_proj"
    assert any(module in line and said in line for line in log.splitlines())
    assert config["quantization"].get(module, {}).get("group_size") == (32 if width == 96 else None)
    assert run_json("report", tmp_path / "out")["bytes"] == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("method", ["rtn", "clip", "search", "calibrated"])
def test_zeros_come_back_as_zeros(changed, build, method):
    def change(tensors, _config):
        tensors[name_of(tensors, "experts.3.up_proj.weight")].zero_()

    flags = ["--calibration-tokens", 256] if method == "calibrated" else []
    tensors, _, _ = build(changed(change), "--method", method, *flags)
    parts = (tensors[f"{LAYER}.mlp.switch_mlp.up_proj.{part}"][3] for part in ("weight", "scales", "biases"))
    assert mx.abs(mx.dequantize(*parts, 64, 4)).max().item() == 0


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        ("bfloat16", "model.layers.1.mlp.up_proj.weight"),
        ("bfloat16", "model.layers.1.input_layernorm.weight"),
        ("fp8", "model.layers.1.mlp.up_proj.weight_scale_inv"),
    ],
)
def test_a_value_that_is_not_finite_is_named(changed, refused, dtype, name, value):
    refused(changed(lambda tensors, _: tensors[name].view(-1)[1].fill_(value), "qwen3", dtype=dtype), name)


def test_a_git_lfs_pointer(changed, refused):
    shard = four_shards(changed())[1]
    shard.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 5368709120\n")
    refused(shard.parent, shard.name, "pointer", "git lfs pull")


def test_a_short_shard(changed, refused):
    shard = four_shards(changed())[3]
    whole = shard.read_bytes()
    shard.write_bytes(whole[:-100])
    refused(shard.parent, shard.name, len(whole), len(whole) - 100)


@pytest.mark.parametrize("indexed", [True, False])
def test_an_absent_shard(changed, refused, indexed):
    shard = four_shards(changed())[2]
    shard.unlink()
    if not indexed:
        (shard.parent / "model.safetensors.index.json").unlink()
    refused(shard.parent, shard.name, "missing")


def misalign(path):
    """Lengthens the header by one byte, and returns its old length."""
    whole = path.read_bytes()
    (length,) = struct.unpack_from("<Q", whole)
    path.write_bytes(struct.pack("<Q", length + 1) + whole[8 : 8 + length] + b" " + whole[8 + length :])
    return length


def test_unaligned_tensors_change_nothing(run, changed, build, clean, tmp_path):
    source = changed()
    misalign(source / "model.safetensors")
    assert differing(build(source)[0], mlx_tensors(clean)) == []
    assert misalign(tmp_path / "out" / "model.safetensors") % 8 == 0
    for flags in (["--activations", "float"], ["--activations", "int8", "--decode-from", 5]):
        assert (our_logits(run, tmp_path / "out", IDS, *flags) == our_logits(run, clean, IDS, *flags)).all()


def test_files_saved_on_windows_give_the_same_build(changed, build, clean, tmp_path):
    source = changed()
    recipe = json.loads((clean / "bitsmith.json").read_text())["recipe"]
    recipe["rules"] = [rule | {"match": f" {rule['match'].upper()}"} for rule in recipe["rules"]]
    for path, value in ((tmp_path / "My Recipe.JSON", recipe), (source / "config.json", config_of(source))):
        path.write_text(f"\n{json.dumps(value, indent=2)}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert differing(build(source, "--recipe", tmp_path / "My Recipe.JSON")[0], mlx_tensors(clean)) == []


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda folder: shutil.copy(folder / "model.safetensors", folder / "extra.safetensors"), "extra.safetensors"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "weights.safetensors"), "model*.safetensors"),
    ],
    ids=["stray weights", "no tokenizer", "misnamed"],
)
def test_report_names_what_loaders_would_refuse(run_json, clean, tmp_path, change, said):
    shutil.copytree(clean, tmp_path / "copy")
    change(tmp_path / "copy")
    assert any(said in problem for problem in run_json("report", tmp_path / "copy")["problems"])


def test_report_finds_norms_that_were_shifted_twice(run_json, clean, tmp_path):
    def change(tensors, _config):
        tensors[f"{LAYER}.input_layernorm.weight"] += 1

    tiny_models.rewrite(clean, tmp_path / "copy", change)
    assert any("shifted by 1 twice" in problem for problem in run_json("report", tmp_path / "copy")["problems"])
