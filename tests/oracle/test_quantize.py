"""The bytes that quantize, convert and dequantize write, against MLX and torch."""

import json
import math
import struct

import mlx.core as mx
import mlx_lm
import pytest
import tiny_models
import torch
import transformers
from references import differing, mlx_tensors
from safetensors.torch import load_file


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("group", [32, 64, 128])
@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_rtn_is_mx_quantize(run, tiny_model, bits, group, dtype, tmp_path):
    source = tiny_model("qwen2", dtype, intermediate_size=256)
    run("quantize", source, "-o", tmp_path / "out", "--method", "rtn", "--bits", bits, "--group-size", group)
    expected = mlx_tensors(source)
    for name in [name for name, tensor in expected.items() if tensor.ndim == 2]:
        parts = mx.quantize(expected[name], group, bits, stream=mx.cpu)
        module = name.removesuffix("weight")
        expected |= zip((name, module + "scales", module + "biases"), parts, strict=True)
    assert differing(mlx_tensors(tmp_path / "out"), expected) == []


@pytest.mark.parametrize("family", tiny_models.SWEPT)
def test_convert_writes_what_mlx_lm_writes(run, tiny_model, family, tmp_path):
    source = tmp_path / "source"
    original = tiny_model(family, full=family.startswith("qwen3_5"), fused=family == "qwen3_5_moe")
    tiny_models.rewrite(original, source, tiny_models.add_old_config_keys)
    run("convert", "--hf-path", source, "--mlx-path", tmp_path / "ours", "-q", "--method", "rtn")
    with mx.stream(mx.cpu):
        mlx_lm.convert(str(source), str(tmp_path / "theirs"), quantize=True)
    assert differing(mlx_tensors(tmp_path / "ours"), mlx_tensors(tmp_path / "theirs")) == []


def expert_error(source, build):
    """Relative RMS error of the 4-bit experts, decoded by MLX in float32."""
    originals, tensors = mlx_tensors(source), mlx_tensors(build)
    lost = total = 0.0
    for module in [name.removesuffix(".scales") for name in tensors if "switch_mlp" in name and "scales" in name]:
        scales, biases = (tensors[f"{module}.{part}"].astype(mx.float32) for part in ("scales", "biases"))
        for index, expert in enumerate(mx.dequantize(tensors[module + ".weight"], scales, biases, 64, 4)):
            name = module.removeprefix("language_model.").replace("switch_mlp", f"experts.{index}") + ".weight"
            original = originals[name].astype(mx.float32)
            lost += mx.square(original - expert).sum().item()
            total += mx.square(original).sum().item()
    return math.sqrt(lost / total)


def test_search_beats_rtn_and_the_report_is_true(run_json, tiny_model, tmp_path, figure):
    source = tiny_model("qwen3_5_moe")
    errors = {}
    for method in ("rtn", "clip", "search"):
        written = run_json("quantize", source, "-o", tmp_path / method, "--method", method)
        errors[method] = expert_error(source, tmp_path / method)
        for report in (written, run_json("report", tmp_path / method, "--source", source)):
            assert report["classes"]["routed_experts"]["relative_rms"] == pytest.approx(errors[method], rel=1e-3)
            tensors = mlx_tensors(tmp_path / method).values()
            assert (report["tensors"], report["bytes"]) == (len(tensors), sum(tensor.nbytes for tensor in tensors))
    assert figure("Expert error, clip over rtn", errors["clip"] / errors["rtn"]) < 1
    assert figure("Expert error, search over rtn", errors["search"] / errors["rtn"]) <= 0.90


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_fused_and_separate_experts_give_one_build(run, tiny_model, family, tmp_path):
    run("quantize", tiny_model(family), "-o", tmp_path / "separate")
    run("quantize", tiny_model(family, fused=True), "-o", tmp_path / "fused")
    assert differing(mlx_tensors(tmp_path / "separate"), mlx_tensors(tmp_path / "fused")) == []


@pytest.mark.parametrize("layout", [{"family": "qwen3"}, {"family": "qwen3_5_moe", "full": True}], ids=["dense", "moe"])
def test_bf16_master_of_fp8_is_exact(run, tiny_model, layout, tmp_path):
    source = tiny_model(dtype="fp8", **layout)
    run("dequantize", source, "-o", tmp_path / "out")
    expected = load_file(source / "model.safetensors")
    tiny_models.decode_fp8(expected, {"quantization_config": None})
    master = {name: t for path in (tmp_path / "out").glob("*.safetensors") for name, t in load_file(path).items()}
    assert master.keys() == expected.keys()
    for name, tensor in expected.items():
        assert torch.equal(master[name].view(torch.int16), tensor.bfloat16().view(torch.int16)), name
    assert "quantization_config" not in json.loads((tmp_path / "out" / "config.json").read_text())


def test_flagship_size(run_json, tmp_path):
    """transformers' default config of this family has the flagship's shapes. The weights are a hole in a file."""
    config = transformers.AutoConfig.for_model("qwen3_5_moe_text")
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    header, end = {}, 0
    for name, tensor in shapes.items():
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [end, end + 2 * tensor.numel()]}
        end += 2 * tensor.numel()
    assert end == 2 * 34_660_610_688
    source = tmp_path / "source"
    config.save_pretrained(source)
    tiny_models.write_tokenizer(source)
    text = json.dumps(header).encode()
    with (source / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(8 + len(text) + end)
    plan = run_json("quantize", source, "-o", tmp_path / "out", "--dry-run")
    (source / "model.safetensors").unlink()
    assert (plan["bytes"], plan["tensors"]) == (20_012_590_336, 1477)
    assert not (tmp_path / "out").exists()
