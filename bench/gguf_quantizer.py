#!/usr/bin/env python3
"""Quantize a llama-family model with llama.cpp and an importance matrix, for comparison.

usage: gguf_quantizer.py SOURCE TEXT TOKENS OUT [TYPE [FLAG...]]

OUT gets the quantized weights decoded to float32 in the source's layout, so that `bitsmith eval` scores them exactly
as it scores any other model. The GGUF is kept as OUT.gguf, and the size of its tensors printed. It needs the gguf
package, and llama-imatrix and llama-quantize on the PATH. The tokenizer must be SmolLM's.
"""

import importlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

gguf: Any = importlib.import_module("gguf")
tensor_files: Any = importlib.import_module("safetensors.torch")
torch: Any = importlib.import_module("torch")


def rope_rows(name: str, rows: int, config: dict[str, Any]) -> Any:
    """The source row at each row of the GGUF, which keeps the two members of a rotated pair side by side."""
    heads = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}.get(name.split(".")[-2])
    order = np.arange(rows)
    return order.reshape(config[heads], 2, -1).swapaxes(1, 2).ravel() if heads else order


def describe(writer: Any, source: Path, config: dict[str, Any]) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    tokenizer = json.loads((source / "tokenizer.json").read_text(encoding="utf-8"))
    vocabulary, added = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([3 if token in added else 1 for token in range(len(vocabulary))])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


def main() -> None:
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    source, text, tokens, out = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), Path(sys.argv[4])
    config = json.loads((source / "config.json").read_text(encoding="utf-8"))
    weights = tensor_files.load_file(source / "model.safetensors")
    table = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    names = {table.get_name(name, try_suffixes=(".weight",)): name for name in weights}

    with tempfile.TemporaryDirectory() as folder:
        exact, importance, small = f"{folder}/exact.gguf", f"{folder}/importance.gguf", f"{out}.gguf"
        writer = gguf.GGUFWriter(exact, "llama")
        describe(writer, source, config)
        for theirs, ours in names.items():
            writer.add_tensor(theirs, weights[ours].float().numpy()[rope_rows(ours, len(weights[ours]), config)])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        measure = ["llama-imatrix", "-m", exact, "-f", text, "-o", importance, "--parse-special", "-c", "512"]
        subprocess.run([*measure, "--chunks", str(tokens // 512)], check=True, stdout=sys.stderr)
        kind = sys.argv[5] if len(sys.argv) > 5 else "Q4_K_M"
        quantize = ["llama-quantize", *sys.argv[6:], "--imatrix", importance, exact, small, kind]
        subprocess.run(quantize, check=True, stdout=sys.stderr)

        tensors = gguf.GGUFReader(small).tensors
        for tensor in tensors:
            name, values = names[tensor.name], gguf.dequantize(tensor.data, tensor.tensor_type)
            weights[name] = torch.from_numpy(values[np.argsort(rope_rows(name, len(values), config))])
        print(sum(int(tensor.n_bytes) for tensor in tensors), "bytes")

    shutil.copytree(source, out, ignore=shutil.ignore_patterns("*.safetensors", ".*"))
    tensor_files.save_file(weights, out / "model.safetensors", metadata={"format": "pt"})


if __name__ == "__main__":
    main()
