"""Writes a random-weight GGUF with Qwen3.6-35B-A3B's shapes, for timing llama.cpp and its forks.

Bits per weight match the mixed 4/6/5 recipe: experts Q4_K (4.5), always-on projections Q6_K (6.56),
embeddings and head Q5_K (5.5). Embeddings dominate the residual stream, so different tokens route to
different experts, as in the real model. The file has no vocabulary: it serves the bench tools only.

usage: peer_gguf.py OUT.gguf [LAYERS]        (40 layers: 20 GB; needs numpy)
"""

import math
import struct
import sys

import numpy as np

F32, Q4_K, Q5_K, Q6_K = 0, 12, 13, 14
BLOCK_BYTES = {Q4_K: 144, Q5_K: 176, Q6_K: 210}
HIDDEN, VOCAB, EXPERTS, EXPERT_DIM = 2048, 248320, 256, 512
ARCH = "qwen35moe"

# name, shape (innermost first), type, standard deviation, mean
Tensor = tuple[str, tuple[int, ...], int, float, float]


def tensors(layers: int) -> list[Tensor]:
    out: list[Tensor] = [
        ("token_embd.weight", (HIDDEN, VOCAB), Q5_K, 1.0, 0),
        ("output_norm.weight", (HIDDEN,), F32, 0, 1),
        ("output.weight", (HIDDEN, VOCAB), Q5_K, 0.02, 0),
    ]
    attention: list[Tensor] = [
        ("attn_q.weight", (HIDDEN, 8192), Q6_K, 0.02, 0),
        ("attn_k.weight", (HIDDEN, 512), Q6_K, 0.02, 0),
        ("attn_v.weight", (HIDDEN, 512), Q6_K, 0.02, 0),
        ("attn_output.weight", (4096, HIDDEN), Q6_K, 0.002, 0),
        ("attn_q_norm.weight", (256,), F32, 0, 1),
        ("attn_k_norm.weight", (256,), F32, 0, 1),
    ]
    delta_net: list[Tensor] = [
        ("attn_qkv.weight", (HIDDEN, 8192), Q6_K, 0.02, 0),
        ("attn_gate.weight", (HIDDEN, 4096), Q6_K, 0.02, 0),
        ("ssm_conv1d.weight", (4, 8192), F32, 0.3, 0),
        ("ssm_dt.bias", (32,), F32, 0, -2),
        ("ssm_a", (32,), F32, 0, -1),
        ("ssm_beta.weight", (HIDDEN, 32), F32, 0.02, 0),
        ("ssm_alpha.weight", (HIDDEN, 32), F32, 0.02, 0),
        ("ssm_norm.weight", (128,), F32, 0, 1),
        ("ssm_out.weight", (4096, HIDDEN), Q6_K, 0.002, 0),
    ]
    common: list[Tensor] = [
        ("attn_norm.weight", (HIDDEN,), F32, 0, 1),
        ("post_attention_norm.weight", (HIDDEN,), F32, 0, 1),
        ("ffn_gate_inp.weight", (HIDDEN, EXPERTS), F32, 0.02, 0),
        ("ffn_gate_exps.weight", (HIDDEN, EXPERT_DIM, EXPERTS), Q4_K, 0.02, 0),
        ("ffn_up_exps.weight", (HIDDEN, EXPERT_DIM, EXPERTS), Q4_K, 0.02, 0),
        ("ffn_down_exps.weight", (EXPERT_DIM, HIDDEN, EXPERTS), Q4_K, 0.01, 0),
        ("ffn_gate_inp_shexp.weight", (HIDDEN,), F32, 0.02, 0),
        ("ffn_gate_shexp.weight", (HIDDEN, EXPERT_DIM), Q6_K, 0.02, 0),
        ("ffn_up_shexp.weight", (HIDDEN, EXPERT_DIM), Q6_K, 0.02, 0),
        ("ffn_down_shexp.weight", (EXPERT_DIM, HIDDEN), Q6_K, 0.01, 0),
    ]
    for layer in range(layers):
        mixer = attention if layer % 4 == 3 else delta_net
        out += [(f"blk.{layer}.{t[0]}", *t[1:]) for t in mixer + common]
    return out


def metadata(layers: int) -> dict[str, object]:
    model = {
        "block_count": layers, "context_length": 262144, "embedding_length": HIDDEN,
        "vocab_size": VOCAB, "feed_forward_length": EXPERT_DIM, "full_attention_interval": 4,
        "attention.head_count": 16, "attention.head_count_kv": 2, "attention.key_length": 256,
        "attention.value_length": 256, "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "rope.freq_base": 1e7,
        "expert_count": EXPERTS, "expert_used_count": 8, "expert_feed_forward_length": EXPERT_DIM,
        "expert_shared_feed_forward_length": EXPERT_DIM, "ssm.conv_kernel": 4, "ssm.inner_size": 4096,
        "ssm.state_size": 128, "ssm.time_step_rank": 32, "ssm.group_count": 16,
    }  # fmt: skip
    general = {"general.architecture": ARCH, "tokenizer.ggml.model": "no_vocab"}
    return general | {f"{ARCH}.{key}": value for key, value in model.items()}


def text(value: str) -> bytes:
    return struct.pack("<Q", len(value)) + value.encode()


def typed(value: object) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", 8) + text(value)
    if isinstance(value, list):
        return struct.pack(f"<IIQ{len(value)}i", 9, 5, len(value), *value)
    return struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<II", 4, value)


def half(value: float) -> np.ndarray:
    return np.array([value], np.float16).view(np.uint8)


def payload(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    _, shape, kind, std, mean = tensor
    count = math.prod(shape)
    if kind == F32:
        return (mean + std * rng.standard_normal(count)).astype(np.float32)
    width = BLOCK_BYTES[kind]
    blocks = rng.bit_generator.random_raw(count // 256 * width // 8).view(np.uint8).reshape(-1, width)
    levels = {Q4_K: 16, Q5_K: 32, Q6_K: 64}[kind]
    step = std * math.sqrt(12) / levels
    if kind == Q6_K:
        blocks[:, 192:208] = [1, 255] * 8  # sub-block scales of +1 and -1 cancel the codes' mean
        blocks[:, 208:] = half(step)
    else:
        blocks[:, 0:2], blocks[:, 2:4] = half(step), half(step * (levels - 1) / 2)
        blocks[:, 4:16] = [1] * 8 + [0x11] * 4  # every sub-block scale and minimum is 1
    return blocks


def main() -> None:
    layers = int(sys.argv[2]) if len(sys.argv) > 2 else 40
    plan, keys, offset = tensors(layers), metadata(layers), 0
    header = b"GGUF" + struct.pack("<IQQ", 3, len(plan), len(keys))
    header += b"".join(text(key) + typed(value) for key, value in keys.items())
    for name, shape, kind, *_ in plan:
        header += text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)
        count = math.prod(shape)
        offset += count * 4 if kind == F32 else count // 256 * BLOCK_BYTES[kind]  # all 32-byte aligned
    rng = np.random.default_rng(0)
    with open(sys.argv[1], "wb") as out:
        out.write(header + bytes(-len(header) % 32))
        for tensor in plan:
            out.write(payload(tensor, rng).data)


if __name__ == "__main__":
    main()
