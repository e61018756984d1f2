#!/usr/bin/env python3
"""Run one of mlx-lm's own quantizers on a given text file, for comparison.

usage: mlx_lm_quantizer.py gptq|awq|dwq|dynamic_quant TEXT TOKENS [the quantizer's own flags]

The quantizers are unchanged but for two things. They read TEXT where they would download a data set. And they work in
float32, because MLX has no fast bfloat16 product on the CPU; the result is stored as bfloat16.

MLX's Linux wheel carries the reference BLAS. Put OpenBLAS in LD_PRELOAD, or its products take ten times as long.
"""

import importlib
import sys
from pathlib import Path
from typing import Any

WINDOW = 512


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
            return samples, samples[:1]
        return mx.array(windows)

    def load_as_float32(*args: Any, **kwargs: Any) -> Any:
        loaded = load(*args, **kwargs)
        loaded[0].set_dtype(mx.float32)
        return loaded

    def save_as_bfloat16(path: str, source: str, model: Any, *args: Any) -> None:
        model.set_dtype(mx.bfloat16)
        save(path, source, model, *args)

    tool.load_data, tool.load, tool.save = load_data, load_as_float32, save_as_bfloat16
    sys.argv[1:4] = []
    tool.main()


if __name__ == "__main__":
    main()
