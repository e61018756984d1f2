#!/usr/bin/env python3
"""Run one of mlx-lm's own quantizers on a given text file, for comparison.

usage: mlx_lm_quantizer.py gptq|awq|dwq|dynamic_quant TEXT TOKENS [the quantizer's own flags]

The quantizers are unchanged but for two things. They read TEXT where they would download a data set. And their
products are in float32, because MLX has no fast bfloat16 or quantized one on the CPU; the result is stored as bfloat16.

MLX's Linux wheel carries the reference BLAS. Put OpenBLAS in LD_PRELOAD, or its products take ten times as long.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

WINDOW = 512
DWQ_BATCH = 4


def borrow_torch_kernels(mx: Any) -> None:
    """Halves AWQ's time on a CPU. These have no gradients, so they suit no quantizer that needs any."""
    torch: Any = importlib.import_module("torch")
    numpy: Any = importlib.import_module("numpy")
    llama: Any = importlib.import_module("mlx_lm.models.llama")
    torch.set_num_threads(1)

    def tensor(array: Any) -> Any:
        return torch.from_numpy(numpy.array(array, copy=False))

    def attention(*rows: Any, scale: float, **_: Any) -> Any:
        attend = torch.nn.functional.scaled_dot_product_attention
        return mx.array(attend(*map(tensor, rows), scale=scale, is_causal=True, enable_gqa=True).numpy())

    def swiglu(gate: Any, up: Any) -> Any:
        return mx.array(torch.nn.functional.silu(tensor(gate)).mul_(tensor(up)).numpy())

    llama.scaled_dot_product_attention, llama.swiglu = attention, swiglu


def main() -> None:
    if len(sys.argv) < 4:
        sys.exit(__doc__)
    name, text, tokens = sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8"), int(sys.argv[3])
    mx: Any = importlib.import_module("mlx.core")
    tool: Any = importlib.import_module(f"mlx_lm.quant.{name}")
    load, save = tool.load, tool.save

    def load_data(tokenizer: Any, *_: Any, **__: Any) -> Any:
        ids = tokenizer.encode(text)[:tokens]
        windows = [ids[first : first + WINDOW] for first in range(0, len(ids) - WINDOW + 1, WINDOW)]
        if name == "dwq":
            samples = [(window, 0) for window in windows]
            return samples, samples[:DWQ_BATCH]
        return mx.array(windows)

    def load_as_float32(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        loaded[0].set_dtype(mx.float32)
        return loaded

    def save_as_bfloat16(path: str, source: str, model: Any, *args: Any) -> None:
        model.set_dtype(mx.bfloat16)
        save(path, source, model, *args)

    def unpacked_product(x: Any, words: Any, scales: Any, biases: Any, *, transpose: bool, **layout: Any) -> Any:
        # Unpacked by hand, since mx.dequantize gives DWQ no gradient for scales and biases.
        codes = mx.stop_gradient(mx.dequantize(words, mx.ones(scales.shape), mx.zeros(scales.shape), **layout))
        groups = codes.reshape(*scales.shape, -1) * scales[..., None] + biases[..., None]
        weights = groups.reshape(codes.shape)
        return x @ (weights.T if transpose else weights)

    def stored_bits_per_weight(model: Any) -> Any:
        model.set_dtype(mx.bfloat16)
        return importlib.import_module("mlx_lm.utils").compute_bits_per_weight(model)

    mx.quantized_matmul, tool.compute_bits_per_weight = unpacked_product, stored_bits_per_weight
    tool.load_data, tool.load, tool.save = load_data, load_as_float32, save_as_bfloat16
    if name == "awq":
        borrow_torch_kernels(mx)
    sys.argv[1:4] = []
    tool.main()


if __name__ == "__main__":
    main()
