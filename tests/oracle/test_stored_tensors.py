"""What is stored decides how a source is read, whatever its config says."""

import json

import pytest
import tiny_models
import torch
import transformers
from references import differing, mean_kl, mlx_logits, mlx_tensors, our_logits, random_ids, transformers_logits
from safetensors.torch import load_file, save_file

IDS = random_ids(40)
FP8 = torch.float8_e4m3fn


@pytest.fixture
def changed(tiny_model, tmp_path):
    def copy(change, family="qwen3", name="source", **layout):
        tiny_models.rewrite(tiny_model(family, **layout), tmp_path / name, change)
        return tmp_path / name

    return copy


def configured(**values):
    return lambda _tensors, config: config.update(values)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def exact_build(run, run_json, tmp_path):
    """Nothing is rounded, so mlx-lm must give the source's logits."""

    def convert(source):
        run("convert", "--hf-path", source, "--mlx-path", tmp_path / "out", "--dtype", "float32")
        return tmp_path / "out", run_json("report", tmp_path / "out")

    return convert


@pytest.mark.parametrize(("family", "full"), [("qwen3", False), ("qwen3_5", True), ("granite", False)])
def test_a_stored_head_beats_the_tie_flag(run, exact_build, tiny_model, changed, family, full):
    def tie(_tensors, config):
        config["tie_word_embeddings"] = config.get("text_config", config)["tie_word_embeddings"] = True

    original, source = tiny_model(family, full=full), changed(tie, family, full=full)
    assert (our_logits(run, source, IDS) == our_logits(run, original, IDS)).all()
    assert "tie_word_embeddings" in run("report", source).stderr
    build, report = exact_build(source)
    assert not report["problems"]
    assert mean_kl(transformers_logits(original, IDS), mlx_logits(build, IDS)) < 1e-9


@pytest.mark.parametrize("stored", [["lm_head"], ["lm_head", "model.embed_tokens"]], ids=["head only", "both"])
def test_a_tied_pair_may_be_stored_under_either_name(run, tiny_model, changed, tmp_path, stored):
    def store(tensors, _config):
        table = tensors.pop("model.embed_tokens.weight")
        tensors.update({f"{name}.weight": table.clone() for name in stored})

    assert "warning" not in run("quantize", changed(store, "llama"), "-o", tmp_path / "out").stderr
    run("quantize", tiny_model("llama"), "-o", tmp_path / "clean")
    assert differing(mlx_tensors(tmp_path / "out"), mlx_tensors(tmp_path / "clean")) == []


def test_repeated_wrappers_in_the_names_change_nothing(run, tiny_model, changed):
    def repeat(tensors, _config):
        for name in list(tensors):
            tensors[name.replace("language_model.", "language_model." * 3)] = tensors.pop(name)

    source = changed(repeat, "qwen3_5", full=True)
    assert (our_logits(run, source, IDS) == our_logits(run, tiny_model("qwen3_5", full=True), IDS)).all()


def fp8_change(block, shape_of, settings, decoded=False):
    """Rounds the projections to FP8 with a scale for each block; None stands for the whole side."""

    def change(tensors, config):
        for name in [name for name in tensors if name.endswith(("_proj.weight", "_proj"))]:
            weight = tensors[name].float()
            size = [side or whole for side, whole in zip(block, weight.shape[-2:], strict=True)]
            peaks = torch.nn.functional.max_pool2d(weight.abs().reshape(-1, *weight.shape[-2:]), size, ceil_mode=True)
            scales = (peaks / 448).reshape(*weight.shape[:-2], *peaks.shape[-2:])
            spread = scales.repeat_interleave(size[0], -2).repeat_interleave(size[1], -1)
            spread = spread[..., : weight.shape[-2], : weight.shape[-1]]
            codes = (weight / spread).clamp(-448, 448).to(FP8)
            tensors[name] = codes.float() * spread if decoded else codes
            if not decoded:
                tensors[name + "_scale"] = shape_of(scales).contiguous()
                tensors[name.removesuffix(".weight") + ".input_scale"] = torch.tensor(0.5)
        if settings and not decoded:
            config["quantization_config"] = settings

    return change


def compressed_tensors(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": {"weights": weights}}}


FP8_FORMS = {
    "compressed-tensors block": ((48, 80), lambda s: s, compressed_tensors(strategy="block", block_structure=[48, 80])),
    "compressed-tensors channel": ((1, None), lambda s: s, compressed_tensors(strategy="channel")),
    "compressed-tensors tensor": ((None, None), lambda s: s[..., 0], compressed_tensors(strategy="tensor")),
    "compressed-tensors group": ((1, 32), lambda s: s, compressed_tensors(strategy="group", group_size=32)),
    "ModelOpt tensor": ((None, None), lambda s: s[..., 0, 0], None),
    "ModelOpt channel": ((1, None), lambda s: s[..., 0], {"quant_method": "modelopt"}),
    "ModelOpt block": ((128, 128), lambda s: s[..., :, None, :, None], None),
    "no block size": ((128, 128), lambda s: s, {"quant_method": "fp8"}),
}


@pytest.mark.parametrize(
    "layout", [{"family": "qwen3"}, {"family": "qwen3_moe", "fused": True}], ids=["dense", "fused"]
)
@pytest.mark.parametrize("form", FP8_FORMS)
def test_each_form_of_fp8(run, changed, tmp_path, form, layout):
    source = changed(fp8_change(*FP8_FORMS[form]), **layout)
    decoded = changed(fp8_change(*FP8_FORMS[form], decoded=True), name="decoded", **layout)
    assert mean_kl(transformers_logits(decoded, IDS), our_logits(run, source, IDS)) < 1e-9
    assert "warning" not in run("quantize", source, "-o", tmp_path / "out").stderr
    run("dequantize", source, "-o", tmp_path / "bf16")
    ours, expected = (load_file(folder / "model.safetensors") for folder in (tmp_path / "bf16", decoded))
    assert ours.keys() == expected.keys()
    assert all(torch.equal(ours[name], tensor.bfloat16()) for name, tensor in expected.items())


def test_fp8_scales_that_fit_no_block_are_named(run, changed):
    source = changed(fp8_change((48, 80), lambda s: s, None))
    assert "q_proj.weight_scale has shape [6, 2]" in run("report", source, status=1).stderr


@pytest.mark.parametrize(
    "values",
    [
        {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}},
        {"quantization": {"mode": "mxfp4", "bits": 4, "group_size": 32}},
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2, "layer_types": None},
        {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0, "layer_types": None},
        {"use_sliding_window": True, "sliding_window": 4096, "max_window_layers": 0, "layer_types": None},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
    ],
    ids=["bitsandbytes", "mxfp4", "no layer slides", "no window", "window of the whole context", "dynamic rotary"],
)
def test_settings_without_effect_do_no_harm(exact_build, tiny_model, changed, values):
    build, report = exact_build(changed(configured(**values)))
    assert not report["problems"]
    assert mean_kl(transformers_logits(tiny_model("qwen3"), IDS), mlx_logits(build, IDS)) < 1e-9


def test_a_window_that_slides_is_refused(run, changed):
    source = changed(configured(use_sliding_window=True, sliding_window=8, max_window_layers=1, layer_types=None))
    assert "use_sliding_window" in run("report", source, status=1).stderr


@pytest.mark.parametrize("method", ["gptq", "bitsandbytes"])
def test_weights_that_really_are_packed_name_their_method(run, changed, method):
    def pack(tensors, config):
        del tensors[(module := "model.layers.0.self_attn.q_proj") + ".weight"]
        tensors[module + (".qweight" if method == "gptq" else ".weight")] = torch.zeros(64, 1, dtype=torch.uint8)
        config["quantization_config"] = {"quant_method": method}

    assert method in run("report", changed(pack), status=1).stderr


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def test_yarn_lengthens_the_context(run, exact_build, changed):
    source = changed(configured(rope_parameters=YARN | {"rope_theta": 5e4}, max_position_embeddings=16))
    assert mean_kl(transformers_logits(source, IDS), our_logits(run, source, IDS)) < 1e-9
    with pytest.raises(AssertionError, match="64"):
        our_logits(run, source, random_ids(65))
    assert config_of(exact_build(source)[0])["max_position_embeddings"] == 16


@pytest.mark.parametrize(
    "scaling",
    [
        {"type": "linear", "factor": 4.0},
        YARN | {"mscale": 0.5},
        YARN | {"mscale": 1.0, "mscale_all_dim": 0},
        YARN | {"mscale": 0.5, "mscale_all_dim": 2.0},
    ],
    ids=["linear", "mscale alone", "mscale_all_dim of 0", "both"],
)
def test_mlx_lm_reads_the_scaling_as_transformers_does(exact_build, changed, scaling):
    def change(_tensors, config):
        config.update(rope_theta=config.pop("rope_parameters")["rope_theta"], rope_scaling=scaling)

    source = changed(change, "qwen2")
    build, report = exact_build(source)
    written = config_of(build)["rope_scaling"]
    assert written["type"] == written["rope_type"] == scaling.get("type", "yarn")
    assert not report["problems"]
    assert mean_kl(transformers_logits(source, IDS), mlx_logits(build, IDS)) < 1e-9


def test_a_scaling_that_mlx_lm_ignores_is_reported_and_scored_as_it_runs(run, exact_build, changed):
    source = changed(configured(rope_scaling=YARN), "qwen3_moe")
    assert "ignores rope_scaling" in run("quantize", source, "--dry-run").stderr
    build, report = exact_build(source)
    assert any("ignores rope_scaling" in problem for problem in report["problems"])
    assert mean_kl(our_logits(run, source, IDS), mlx_logits(build, IDS)) > 1e-3, "mlx-lm has learnt it; drop the rule"
    assert mean_kl(our_logits(run, build, IDS), mlx_logits(build, IDS)) < 1e-9


def test_absent_key_heads_are_those_of_transformers(run, changed):
    source = changed(
        lambda _, config: config.pop("num_key_value_heads"), "qwen3_moe", num_attention_heads=8, num_key_value_heads=4
    )
    assert transformers.AutoConfig.from_pretrained(source).num_key_value_heads == 4
    assert mean_kl(transformers_logits(source, IDS), our_logits(run, source, IDS)) < 1e-9


LORA = {"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(4, 128)}


@pytest.mark.parametrize("with_base", [False, True], ids=["as the folder", "in the folder"])
def test_a_peft_adapter_is_refused_by_name(run, changed, tmp_path, with_base):
    source = changed(configured())
    if not with_base:
        for name in ("config.json", "model.safetensors"):
            (source / name).unlink()
    save_file(LORA, source / "adapter_model.safetensors")
    (source / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert "adapter" in run("quantize", source, "-o", tmp_path / "out", status=1).stderr


def test_adapter_layers_among_the_weights_are_refused_by_name(run, changed):
    assert "LoRA" in run("report", changed(lambda tensors, _: tensors.update(LORA)), status=1).stderr


@pytest.mark.parametrize("place", [".", "adapters"])
def test_an_adapter_that_no_loader_applies_gets_a_warning(run, changed, place):
    source = changed(configured())
    (source / place).mkdir(exist_ok=True)
    save_file(LORA, source / place / "adapters.safetensors")
    assert "adapter in" in run("quantize", source, "--dry-run").stderr
