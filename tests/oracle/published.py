"""Tiny models as their publishers lay them out, where that is not how transformers 5 saves them.

Each function edits a model's tensors and config, for tiny_models.rewrite.
"""

import mlx.core as mx
import numpy as np
import tiny_models
import torch


def flat_rope(config: dict) -> None:
    rope = config.pop("rope_parameters")
    rope = rope.get("full_attention", rope)
    config["rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        config["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope


def flat_keys(_tensors: dict, config: dict) -> None:
    flat_rope(config.get("text_config", config))


def gemma4(tensors: dict, config: dict) -> None:
    """Two keys size the full layers, and the layers that share keys still store a k_proj."""
    text = config["text_config"]
    wide = list(text.pop("per_layer_config").values())[-1]
    text |= {"global_head_dim": wide["head_dim"], "num_global_key_value_heads": wide.get("num_key_value_heads")}
    last = f"model.language_model.layers.{text['num_hidden_layers'] - 1}.self_attn.k_proj.weight"
    tensors.setdefault(last, torch.zeros(128, 128, dtype=torch.bfloat16))


def with_mtp_layer(tensors: dict, config: dict) -> None:
    flat_rope(config)
    config.pop("mlp_layer_types", None)
    config |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1, "topk_method": "noaux_tc"}
    tensors[f"model.layers.{config['num_hidden_layers']}.eh_proj.weight"] = torch.zeros(128, 256, dtype=torch.bfloat16)


def deepseek(tensors: dict, config: dict) -> None:
    with_mtp_layer(tensors, config)
    tiny_models.encode_fp8(tensors, config)


def ministral(tensors: dict, config: dict) -> None:
    """FP8, with one scale for each matrix and one for its input."""
    for name in [name for name in tensors if name.endswith("_proj.weight") and "language_model" in name]:
        scale = (tensors[name].abs().max() / 448).bfloat16()
        tensors[name] = (tensors[name].float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scale
        tensors[name.removesuffix("weight") + "activation_scale"] = torch.tensor(1.0)
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}


def gpt_oss(tensors: dict, config: dict) -> None:
    """The experts as MXFP4, rounded by MLX."""
    flat_rope(config)
    for name in [name for name in tensors if ".experts." in name and name.endswith("_proj")]:
        weights = mx.array(tensors.pop(name).transpose(1, 2).float().contiguous().numpy())
        codes, scales = mx.quantize(weights, mode="mxfp4")
        tensors[name + "_blocks"] = torch.tensor(np.array(codes.view(mx.uint8))).reshape(*scales.shape, 16)
        tensors[name + "_scales"] = torch.tensor(np.array(scales))
    config["quantization_config"] = {"quant_method": "mxfp4"}


def lfm2(_tensors: dict, config: dict) -> None:
    flat_rope(config)
    del config["layer_types"]
    config |= {"block_ff_dim": config.pop("intermediate_size"), "block_dim": config["hidden_size"]}
    config["tie_embedding"] = config.pop("tie_word_embeddings")


def minimax(_tensors: dict, config: dict) -> None:
    flat_rope(config)
    config["rotary_dim"] = int(config.pop("partial_rotary_factor") * config["head_dim"])


def nemotron(_tensors: dict, config: dict) -> None:
    del config["layers_block_type"]
    config |= {"hybrid_override_pattern": "ME*-", "num_hidden_layers": 4, "time_step_limit": [0.0, float("inf")]}


def granite4(_tensors: dict, config: dict) -> None:
    flat_rope(config)
    del config["time_step_limit"]
    config |= {"layer_types": ["mamba", "attention"], "position_embedding_type": "nope"}


def qwen3_vl(_tensors: dict, config: dict) -> None:
    text = config["text_config"]
    text["rope_scaling"] = text.pop("rope_parameters")
    text["rope_theta"] = text["rope_scaling"].pop("rope_theta")


def as_floats(tensors: dict, config: dict) -> None:
    """The same values in a form that transformers runs on a CPU. Its own code decodes MXFP4."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        tensors[name] = convert_moe_packed_tensors(tensors.pop(name + "_blocks"), tensors.pop(name + "_scales"))
    for name in [name for name in tensors if name + "_scale_inv" in tensors and tensors[name + "_scale_inv"].ndim == 0]:
        tensors[name] = tensors[name].float() * tensors.pop(name + "_scale_inv").float()
    tiny_models.decode_fp8(tensors, config)


# A family of tiny_models, whether it has a vision tower, and what makes it the published layout.
LAYOUTS = {
    "gemma4": ("gemma4", True, gemma4),
    "gemma4_small": ("gemma4_small", True, gemma4),
    "gemma4_unified": ("gemma4_unified", True, gemma4),
    "mistral3": ("mistral", True, flat_keys),
    "ministral3": ("ministral3", True, ministral),
    "mixtral": ("mixtral", False, flat_keys),
    "glm4_moe": ("glm4_moe", False, with_mtp_layer),
    "glm4_moe_lite": ("glm4_moe_lite", False, with_mtp_layer),
    "deepseek_v3": ("deepseek_v3", False, deepseek),
    "qwen3_next": ("qwen3_next", False, flat_keys),
    "gpt_oss": ("gpt_oss", False, gpt_oss),
    "lfm2": ("lfm2", False, lfm2),
    "phi3": ("phi3", False, flat_keys),
    "smollm3": ("smollm3", False, flat_keys),
    "olmo3": ("olmo3", False, flat_keys),
    "lfm2_moe": ("lfm2_moe", False, flat_keys),
    "qwen3_vl_moe": ("qwen3_vl_moe", True, qwen3_vl),
    "minimax_m2": ("minimax_m2", False, minimax),
    "nemotron_h": ("nemotron_h", False, nemotron),
    "granitemoehybrid": ("granitemoehybrid", False, granite4),
}
