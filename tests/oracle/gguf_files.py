"""GGUF files of tiny models, laid out as llama.cpp's converter does, and their weights as its library decodes them."""

import json
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file, save_file

ARCHITECTURES = {
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
    "gemma3_text": "gemma3",
}
# Each with the names of its parts.
FUSIONS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


def swap_runs(array, outer, inner, width=1):
    runs = array.reshape(-1, outer, inner, width, *array.shape[1:])
    return runs.swapaxes(1, 2).reshape(array.shape)


def reorder(name, array, architecture, config):
    if architecture in {"llama", "granite", "granitemoe"} and re.search(r"\.[qk]_proj\.", name):
        return swap_runs(array, 2, config["hidden_size"] // config["num_attention_heads"] // 2)
    if ".linear_attn." not in name or ".norm." in name:
        return array
    keys, width = config["linear_num_key_heads"], config["linear_value_head_dim"]
    heads = keys, config["linear_num_value_heads"] // keys
    if ".out_proj." in name:
        return swap_runs(array.T, *heads, width).T
    if re.search("in_proj_qkv|in_proj_z|conv1d", name):
        array, start = array.squeeze(), len(array) - config["linear_num_value_heads"] * width
        return np.concatenate([array[:start], swap_runs(array[start:], *heads, width)])
    return swap_runs(array, *heads)


def stack_experts(tensors):
    """Under the names that the library's table knows."""
    for name in [name for name in tensors if ".experts.0." in name]:
        count = sum(re.fullmatch(name.replace(".experts.0.", r".experts.\d+."), other) is not None for other in tensors)
        experts = [tensors.pop(name.replace(".experts.0.", f".experts.{e}.")) for e in range(count)]
        tensors[name.replace(".experts.0.", ".experts.")] = np.stack(experts)
    for name in [name for name in tensors if ".input_linear." in name]:
        for part, half in zip(("gate", "up"), np.split(tensors.pop(name), 2, axis=1), strict=True):
            tensors[name.replace("block_sparse_moe.input_linear", f"mlp.experts.{part}_proj")] = half


def fuse(tensors):
    for fused, parts in FUSIONS.items():
        for name in [name for name in tensors if f".{parts[0]}." in name]:
            arrays = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], fused)] = np.concatenate(arrays, axis=max(arrays[0].ndim - 2, 0))


def encode(values, kind):
    """Where the library has no quantizer, random blocks whose weights are of the usual size."""
    try:
        return gguf.quantize(values, kind)
    except NotImplementedError:
        weights, size = gguf.GGML_QUANT_SIZES[kind]
        random = np.random.default_rng(values.size)
        blocks = random.integers(0, 256, (8192, size), np.uint8)
        with np.errstate(all="ignore"):
            largest = np.abs(gguf.dequantize(blocks, kind)).max(axis=1)
        chosen = random.choice(blocks[(largest > 0.02) & (largest < 0.3)], values.size // weights)
        return chosen.reshape(*values.shape[:-1], -1)


def describe(writer, source, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    rope = config["rope_parameters"]
    rope = rope.get("full_attention", rope)
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if rope["rope_type"] in {"linear", "yarn"}:
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    vocabulary = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))["model"]["vocab"]
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))


def write_gguf(source: Path, path: Path, kind="Q8_0", fused=False, change=None, **writer_options):
    """From a float32 source. Returns the size of the tensors, and a folder of the same weights, decoded.

    change(tensors, writer) may edit the file's tensors, each a pair of data and type, and its metadata.
    """
    config = json.loads((source / "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    model_arch = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(model_arch, config["num_hidden_layers"])

    # The layout is applied to the weights' places in one long vector, so that it can be undone.
    weights = load_file(source / "model.safetensors")
    flat = np.concatenate([array.ravel() for array in weights.values()])
    runs = np.split(np.arange(flat.size), np.cumsum([array.size for array in weights.values()])[:-1])
    places = {name: run.reshape(weights[name].shape) for name, run in zip(weights, runs, strict=True)}
    stored = flat.copy()
    for name, place in places.items():
        if name.endswith("A_log"):
            stored[place] = -np.exp(flat[place])
        elif architecture.startswith(("gemma3", "qwen35")) and re.search(r"(?<!linear_attn\.)norm\.weight", name):
            stored[place] += 1
    moved = {name: reorder(name, place, architecture, config) for name, place in places.items()}
    stack_experts(moved)
    moved = {
        table.get_name(name.replace("dt_bias", "dt_proj.bias"), try_suffixes=(".weight", ".bias")): place.squeeze()
        for name, place in moved.items()
    }
    if fused:
        fuse(moved)

    tensors = {}
    for name, place in moved.items():
        quantized = place.ndim > 1 and not re.search("gate_inp|conv1d", name)
        tensor_kind = gguf.GGMLQuantizationType[kind if quantized else "F32"]
        tensors[name] = encode(stored[place], tensor_kind), tensor_kind
        if quantized:
            flat[place] = gguf.dequantize(*tensors[name])
    writer = gguf.GGUFWriter(path, architecture, **writer_options)
    describe(writer, source, config)
    if change:
        change(tensors, writer)
    for name, (data, tensor_kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=tensor_kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    decoded = shutil.copytree(source, path.with_name("decoded"))
    save_file({name: flat[place] for name, place in places.items()}, decoded / "model.safetensors")
    return sum(data.nbytes for data, _ in tensors.values()), decoded
