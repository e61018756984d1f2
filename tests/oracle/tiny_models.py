"""Tiny random models of every family, written by transformers, and the same weights in other source layouts."""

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
                parameter.copy_(noise * parameter.shape[-1] ** -0.5)


def write_model(folder: Path, family: str, dtype: str, full: bool, overrides: dict) -> None:
    settings = COMMON | FAMILIES[family] | overrides
    if full:
        tower = {"vision_config": VISION}
        if family == "gemma3":
            tower = {
                "vision_config": SIGLIP,
                "mm_tokens_per_image": 4,
                "tie_word_embeddings": settings["tie_word_embeddings"],
            }
        config = transformers.AutoConfig.for_model(family, text_config=settings, **tower)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model_type = family + "_text" if family.startswith(("qwen3_5", "gemma3")) else family
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    randomize(model)
    model.to(getattr(torch, dtype)).save_pretrained(folder)
    write_tokenizer(folder)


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
