"""Tiny random models of every family, written by transformers, and the same weights in other source layouts."""

import copy
import json
import re
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

VOCABULARY = 512
FP8_BLOCK = 128
SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50_000.0},
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": 2,
}
DENSE = {"intermediate_size": 192}
# More than ten experts, so that a reader which sorts their names as text is caught.
EXPERTS = {"num_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
HYBRID = {
    "num_hidden_layers": 4,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
    "num_position_embeddings": 16,
}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.4, "logits_scaling": 0.5}
GEMMA = {
    "num_hidden_layers": 3,
    "head_dim": 64,
    "query_pre_attn_scalar": 48,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 2_000.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 50_000.0, "factor": 4.0},
    },
    "tie_word_embeddings": True,
}
SIGLIP = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
    "vision_use_head": False,
}
FAMILIES = {
    "llama": DENSE | {"tie_word_embeddings": True},
    "qwen2": DENSE,
    "qwen3": DENSE | {"head_dim": 64},
    "qwen3_moe": DENSE | EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "qwen3_5": DENSE | HYBRID,
    "qwen3_5_moe": EXPERTS | HYBRID | {"shared_expert_intermediate_size": 64},
    "granite": DENSE | GRANITE,
    "granitemoe": GRANITE | {"intermediate_size": 64, "num_local_experts": 12, "num_experts_per_tok": 3},
    "gemma3": DENSE | GEMMA,
}
# The families that go through every sweep of types and formats, and whose GGUF files are read.
SWEPT = list(FAMILIES)

GEMMA4 = DENSE | {
    "model_type": "gemma4_text",
    "head_dim": 32,
    "global_head_dim": 64,
    "sliding_window": 9,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 2_000.0},
        "full_attention": {"rope_type": "proportional", "rope_theta": 50_000.0, "partial_rotary_factor": 0.25},
    },
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "rope_theta": 50_000.0, "factor": 128.0, "original_max_position_embeddings": 32}
MINISTRAL = DENSE | {
    "head_dim": 64,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3},
}
ROUTED = DENSE | {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
LATENT = {
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
}
FAMILIES |= {
    "gemma4": GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "gemma4_moe": GEMMA4
    | {"enable_moe_block": True, "num_experts": 12, "top_k_experts": 3, "moe_intermediate_size": 64},
    "gemma4_small": GEMMA4
    | {
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention", *GEMMA4["layer_types"] * 2],
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": VOCABULARY,
    },
    "gemma4_unified": {key: value for key, value in GEMMA4.items() if key != "hidden_size_per_layer_input"}
    | {"model_type": "gemma4_unified_text", "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "mistral": DENSE | {"sliding_window": None},
    "ministral3": MINISTRAL,
    "mixtral": {"intermediate_size": 64, "num_local_experts": 12, "num_experts_per_tok": 2},
    "glm4_moe": ROUTED | {"head_dim": 64, "attention_bias": True, "use_qk_norm": True, "routed_scaling_factor": 2.5},
    "glm4_moe_lite": ROUTED | LATENT,
    "deepseek_v3": ROUTED
    | LATENT
    | {
        "first_k_dense_replace": 1,
        "n_group": 4,
        "topk_group": 2,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "qwen3_next": EXPERTS
    | HYBRID
    | {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 64,
        "rope_parameters": COMMON["rope_parameters"],
    },
    "gpt_oss": {
        "intermediate_size": 192,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "head_dim": 32,
        "sliding_window": 9,
        "rope_parameters": YARN,
    },
    "lfm2": {"intermediate_size": 250, "block_multiple_of": 64, "full_attn_idxs": [1], "tie_word_embeddings": True},
    "phi3": DENSE | {"pad_token_id": 0, "partial_rotary_factor": 0.75},
    "smollm3": DENSE | {"pad_token_id": 0, "no_rope_layer_interval": 2},
    "olmo3": DENSE
    | {
        "sliding_window": 9,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 5e5},
            "full_attention": YARN | {"rope_theta": 5e5},
        },
    },
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 24, "mamba_chunk_size": 16, "shared_intermediate_size": 128}
MAMBA |= GRANITE | {"layer_types": ["linear_attention", "full_attention"], "intermediate_size": 64}
NEMOTRON = ROUTED | {
    "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
    "num_hidden_layers": 4,
    "head_dim": 32,
    "mamba_num_heads": 8,
    "mamba_head_dim": 24,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
    "moe_shared_expert_intermediate_size": 128,
    "routed_scaling_factor": 2.5,
}
QWEN_VL = {
    "head_dim": 32,
    "rope_parameters": COMMON["rope_parameters"] | {"mrope_section": [6, 5, 5], "mrope_interleaved": True},
}
FAMILIES |= {
    "lfm2_moe": DENSE
    | EXPERTS
    | {
        "layer_types": ["conv", "full_attention"],
        "num_dense_layers": 1,
        "routed_scaling_factor": 1.5,
        "tie_word_embeddings": True,
    },
    "qwen3_vl": DENSE | QWEN_VL | {"model_type": "qwen3_vl_text"},
    "qwen3_vl_moe": DENSE | EXPERTS | QWEN_VL | {"model_type": "qwen3_vl_moe_text", "moe_intermediate_size": 192},
    "muse_glimmer": DENSE
    | {
        "model_type": "muse_glimmer_text",
        "head_dim": 32,
        "sliding_window": 9,
        "final_logit_softcapping": 3.0,
        "output_multiplier": 0.7,
    },
    "minimax_m2": {
        "intermediate_size": 64,
        "num_local_experts": 12,
        "num_experts_per_tok": 3,
        "head_dim": 64,
        "rotary_dim": 32,
    },
    "nemotron_h": NEMOTRON,
    "nemotron_h_latent": NEMOTRON
    | {"model_type": "nemotron_h", "moe_latent_size": 64, "use_bias": True, "time_step_limit": [0.1, 0.9]},
    "granitemoehybrid": MAMBA | {"num_local_experts": 12, "num_experts_per_tok": 3},
    "granitemoehybrid_dense": MAMBA
    | {"model_type": "granitemoehybrid", "num_local_experts": 0, "position_embedding_type": "rope"},
    "qwen4_exp": EXPERTS
    | HYBRID
    | {
        "model_type": "qwen4_exp_text",
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "linear_attention", "full_attention"],
        "shared_expert_intermediate_size": 64,
        "hc_count": 3,
        "hc_lowrank": 64,
        "output_gate_type": "sigmoid",
        "ple_layer_ids": [1, 2],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 300,
        "split_ngram_parts": 4,
        "indexer_n_heads": 8,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 32,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
}
# These have no form without a vision tower, in transformers or in their loader.
WITH_TOWER = ("qwen3_vl", "qwen3_vl_moe", "muse_glimmer", "qwen4_exp")
SMALL_TOWER = {
    "num_hidden_layers": 1,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
    "patch_size": 4,
}
GEMMA4_TOWER = SMALL_TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 16,
    "position_embedding_size": 8,
    "pooling_kernel_size": 2,
    "use_clipped_linears": True,
}
GEMMA4_EMBEDDER = {"patch_size": 4, "pooling_kernel_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32}
PIXTRAL = SMALL_TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 16}


def write_tokenizer(folder: Path) -> None:
    """A byte-level BPE with fewer tokens than the matrices have rows, as in real models."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 4,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train([str(Path(__file__).parents[2] / "LICENSE")], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)


def randomize(model: torch.nn.Module) -> None:
    """The default initialization leaves norms and biases neutral and logits flat, which would hide mistakes."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if name.endswith(("A_log", "dt_bias")):
                parameter.copy_(noise - 1)
            elif parameter.ndim == 1:
                parameter.add_(0.2 * noise)
            else:
                # gpt-oss's gates must reach their clamp.
                gain = 6 if model.config.model_type == "gpt_oss" and name.endswith("gate_up_proj") else 1
                parameter.copy_(gain * noise * parameter.shape[-1] ** -0.5)
        for name, buffer in model.named_buffers():
            if name.endswith(("layer_scalar", "e_score_correction_bias", "expert_bias")):
                buffer.add_(0.1 * torch.randn(buffer.shape, generator=generator))


def write_model(folder: Path, family: str, dtype: str, full: bool, overrides: dict) -> None:
    settings = copy.deepcopy(COMMON | FAMILIES[family] | overrides)
    model_type = settings.pop("model_type", family + "_text" if family.startswith(("qwen3_5", "gemma3")) else family)
    if full or family in WITH_TOWER:
        wrapper = "mistral3" if "stral" in family else model_type.removesuffix("_text")
        tied = {"tie_word_embeddings": settings["tie_word_embeddings"]}
        tower = {
            "gemma3": {"vision_config": SIGLIP, "mm_tokens_per_image": 4} | tied,
            "gemma4": {"vision_config": GEMMA4_TOWER} | tied,
            "gemma4_unified": {"vision_config": GEMMA4_EMBEDDER} | tied,
            "mistral3": {"vision_config": PIXTRAL, "image_token_index": VOCABULARY - 1} | tied,
            "muse_glimmer": {"vision_config": SMALL_TOWER, "out_hidden_size": 128, "projector_hidden_size": 32},
            "qwen3_vl": {"vision_config": VISION | {"deepstack_visual_indexes": [0]}},
            "qwen3_vl_moe": {"vision_config": VISION | {"deepstack_visual_indexes": [0]}},
        }.get(wrapper, {"vision_config": VISION})
        config = transformers.AutoConfig.for_model(
            wrapper, text_config=settings | {"model_type": model_type}, **copy.deepcopy(tower)
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    randomize(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_tokenizer(folder)
    if family in WITH_TOWER:
        (folder / "preprocessor_config.json").write_text("{}")


def rewrite(source: Path, folder: Path, change) -> None:
    """Copies a model, letting `change` edit its tensors and config."""
    shutil.copytree(source, folder)
    tensors = load_file(source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    change(tensors, config)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


def fuse_experts(tensors: dict, _config: dict) -> None:
    for prefix in {name.split(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        gate, up, down = (
            torch.stack([tensors.pop(f"{prefix}.{e}.{part}_proj.weight") for e in range(EXPERTS["num_experts"])])
            for part in ("gate", "up", "down")
        )
        tensors[f"{prefix}.gate_up_proj"] = torch.cat([gate, up], dim=1)
        tensors[f"{prefix}.down_proj"] = down


def expand_scales(scales: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    return scales.float().repeat_interleave(FP8_BLOCK, 0).repeat_interleave(FP8_BLOCK, 1)[: shape[0], : shape[1]]


def encode_fp8(tensors: dict, config: dict) -> None:
    """The layout of Qwen's FP8 releases: projections in E4M3 with one multiplier for each block."""
    for name in [name for name in tensors if re.search(r"(_proj|in_proj_qkv|in_proj_z)\.weight$", name)]:
        if ".visual." in name or "vision_tower." in name:
            continue
        weight = tensors[name].float()
        peaks = torch.nn.functional.max_pool2d(weight.abs()[None], FP8_BLOCK, ceil_mode=True)[0]
        scales = (peaks / 448).bfloat16()
        tensors[name] = (weight / expand_scales(scales, weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scales
    config["quantization_config"] = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [FP8_BLOCK, FP8_BLOCK],
    }


def decode_fp8(tensors: dict, config: dict) -> None:
    """To float32, in which the product of a code and a BF16 scale is exact."""
    for name in [name for name in tensors if name + "_scale_inv" in tensors]:
        tensors[name] = tensors[name].float() * expand_scales(tensors.pop(name + "_scale_inv"), tensors[name].shape)
    del config["quantization_config"]


def add_old_config_keys(_tensors: dict, config: dict) -> None:
    """The keys of transformers 4, which most published models have."""
    if config["model_type"] == "gemma3_text":
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope["full_attention"].pop("rope_theta")
        config["rope_scaling"] = rope["full_attention"]
        config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
        config["sliding_window_pattern"] = config.pop("layer_types").index("full_attention") + 1
    elif "text_config" not in config:
        config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    if config["model_type"] == "qwen3_moe" and "num_local_experts" in config:
        config["num_experts"] = config.pop("num_local_experts")
