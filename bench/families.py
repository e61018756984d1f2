#!/usr/bin/env python3
"""Figures for large models of the newer families, from their real shapes and no real weights.

needs: what a build takes, by --dry-run on a source that is a hole in a file. It needs torch and transformers.
layers: the peak memory of a short `build` of the first synthetic layers, beside its estimate.
decode: the rate at which four synthetic layers and the head are read, over the memory bandwidth, in turns with a probe.
It goes by CPU time, so that other programs matter less; on a busy machine the probe must do so too.
"""

import argparse
import json
import math
import re
import statistics
import struct
import tempfile
from pathlib import Path
from typing import Any

import process

Config = dict[str, Any]
# What the published configs change in transformers' defaults.
MODELS: dict[str, Config] = {
    "Qwen3.5-27B": {
        "model_type": "qwen3_5_text",
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
    },
    "Gemma 4 26B-A4B": {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "GLM-4.7-Flash": {
        "model_type": "glm4_moe_lite",
        "vocab_size": 154880,
        "hidden_size": 2048,
        "num_hidden_layers": 47,
        "num_attention_heads": 20,
        "rope_theta": 1e6,
    },
    "Gemma 4 12B": {
        "model_type": "gemma4_unified_text",
        "hidden_size": 3840,
        "intermediate_size": 15360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 1,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
        "attention_k_eq_v": True,
    },
    "Nemotron 3 Nano": {
        "model_type": "nemotron_h",
        "vocab_size": 131072,
        "hidden_size": 2688,
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "num_attention_heads": 32,
        "num_key_value_heads": 2,
        "max_position_embeddings": 262144,
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
        "routed_scaling_factor": 2.5,
    },
    "Qwen3.8-Flash-Next": {
        "model_type": "qwen4_exp_text",
        "vocab_size": 248320,
        "hidden_size": 2560,
        "num_hidden_layers": 48,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
        "output_gate_type": "sigmoid",
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        "ple_layer_ids": [2],
        "split_ngram_parts": 128,
        "eos_token_id": 248044,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
    },
    "DeepSeek-V3": {"model_type": "deepseek_v3", "quantization_config": {"quant_method": "fp8"}},
}
# Mamba-2 alone, with too small a head to matter.
MAMBA = MODELS["Nemotron 3 Nano"] | {"hybrid_override_pattern": "M" * 24, "vocab_size": 1024}
# The settings of each synthetic model, and its layers.
DECODED = {name: (MODELS[name], 4) for name in ("Gemma 4 26B-A4B", "GLM-4.7-Flash")} | {"Mamba-2": (MAMBA, 24)}
BUILT = {
    "Gemma 4 12B": (MODELS["Gemma 4 12B"], 1),
    "Nemotron 3 Nano": (MODELS["Nemotron 3 Nano"], 2),
    # The n-gram table has a hundredth of its rows.
    "Qwen3.8-Flash-Next": (MODELS["Qwen3.8-Flash-Next"] | {"ple_layer_ids": [1], "ngram_vocab_size_base": 200_000}, 1),
}
FP8_BLOCK = 128
DECODE_TOKENS = 32


def write_hollow_source(settings: Config, folder: Path) -> int:
    """Returns the bytes of its tensors. The tokenizer comes from a one-layer synthetic model of little width."""
    import torch
    import transformers

    fp8 = "quantization_config" in settings
    config = transformers.AutoConfig.for_model(**{k: v for k, v in settings.items() if k != "quantization_config"})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for module in model.modules():
        if any(not buffer.is_floating_point() for buffer in module.buffers(recurse=False)):
            model._init_weights(module.to_empty(device="cpu", recurse=False))
    tensors = model.state_dict()
    header: Config = {}
    end = 0

    def add(name: str, shape: list[int], dtype: str) -> None:
        nonlocal end
        size = math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "I64": 8}[dtype]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size

    # Integer constants are checked against the config, so they are the only values that are written.
    integers = {name: tensors.pop(name) for name in list(tensors) if not tensors[name].is_floating_point()}
    for name, tensor in integers.items():
        add(name, list(tensor.shape), "I64")
    for name, tensor in tensors.items():
        shape = list(tensor.shape)
        if fp8 and "_proj" in name:
            add(name, shape, "F8_E4M3")
            add(name + "_scale_inv", shape[:-2] + [-(-side // FP8_BLOCK) for side in shape[-2:]], "BF16")
        elif name != "lm_head.weight" or not config.tie_word_embeddings:
            add(name, shape, "BF16")
    narrow = folder.with_suffix(".json")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    narrow.write_text(json.dumps({"model_type": "llama", "vocab_size": config.vocab_size} | sizes))
    process.run([process.PROGRAM, "synth", narrow, "-o", folder, "--format", "bf16"], quiet=True)
    (folder / "model.safetensors.index.json").unlink()
    config.save_pretrained(folder)
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(tensor.numpy().tobytes() for tensor in integers.values())
        file.truncate(8 + len(text) + end)
    return end


def print_needs(options: argparse.Namespace, work: Path) -> None:
    print("| Model | Source, GB | Method | Build, GB | Hours | Memory, GB | Disk, GB |")
    for index, (name, settings) in enumerate(MODELS.items()):
        source = work / f"source-{index}"
        size = write_hollow_source(settings, source)
        for method, flags in {"search": [], "calibrated": ["--method", "calibrated"]}.items():
            command = [process.PROGRAM, "quantize", source, "--dry-run", "--json", "--threads", options.threads, *flags]
            report = json.loads(process.run(command, quiet=True).output)
            needs = report["needs"]
            figures = [
                report["bytes"] / 1e9,
                needs["seconds"] / 3600,
                needs["memory_bytes"] / 1e9,
                needs["disk_bytes"] / 1e9,
            ]
            print(f"| {name} | {size / 1e9:.1f} | {method} |", *(f"{figure:.2f} |" for figure in figures), flush=True)


def synthesize(settings: Config, layers: int, form: str, work: Path) -> Path:
    (work / "config.json").write_text(json.dumps(settings))
    model = work / "model"
    synth = ["synth", work / "config.json", "-o", model, "--format", form, "--layers", layers, "--overwrite"]
    process.run([process.PROGRAM, *synth], quiet=True)
    return model


def print_layers(options: argparse.Namespace, work: Path) -> None:
    print("| Model | Layers | Processor seconds | Their estimate | Peak memory, GB | Its estimate |")
    for name, (settings, layers) in BUILT.items():
        command = [process.PROGRAM, "build", synthesize(settings, layers, "fp8", work), "-o", work / "build"]
        command += ["--target-bpw", 4.6, "--effort", "quick", "--calibration-tokens", 512, "--probe-tokens", 128]
        command += ["--max-tokens", 512, "--threads", options.threads, "--no-cache", "--overwrite", "--json"]
        built = process.run(command, quiet=True)
        needs = json.loads(built.output)["needs"]
        seconds = f"{built.cpu_seconds:.0f} | {needs['seconds'] * options.threads:.0f}"
        memory = f"{built.peak_bytes / 1e9:.2f} | {needs['memory_bytes'] / 1e9:.2f}"
        print(f"| {name} | {layers} | {seconds} | {memory} |", flush=True)


def print_decode(options: argparse.Namespace, work: Path) -> None:
    print("| Model | Tokens/s | GB/s of weights | Bandwidth, GB/s | Ratio | Its range |")
    for name, (settings, layers) in DECODED.items():
        model = synthesize(settings, layers, "mlx", work)
        rounds = []
        for _ in range(options.rounds):
            probe = re.findall(r"bandwidth: ([\d.]+) GB/s", process.run([options.roofline, options.threads]).output)
            bench = [process.PROGRAM, "bench", "--model", model, "--json", "--threads", options.threads]
            short, long = (
                process.run([*bench, "--prompt-tokens", 0, "--decode-tokens", count], quiet=True)
                for count in (2, 2 + DECODE_TOKENS)
            )
            rate = DECODE_TOKENS * options.threads / (long.cpu_seconds - short.cpu_seconds)
            read, bandwidth = rate * json.loads(long.output)["decode_bytes_per_token"] / 1e9, float(probe[0])
            rounds.append((rate, read, bandwidth, read / bandwidth))
        medians = (f"{statistics.median(column):.2f} |" for column in zip(*rounds, strict=True))
        ratios = sorted(ratio for *_, ratio in rounds)
        print(f"| {name} |", *medians, f"{ratios[0]:.2f} to {ratios[-1]:.2f} |", flush=True)


TABLES = {"needs": print_needs, "layers": print_layers, "decode": print_decode}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=TABLES)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--roofline", help="for decode: takes the threads, and prints 'bandwidth: 40.0 GB/s'")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if options.what == "decode" and not options.roofline:
        parser.error("decode needs --roofline")
    with tempfile.TemporaryDirectory() as work:
        TABLES[options.what](options, Path(work))


if __name__ == "__main__":
    main()
