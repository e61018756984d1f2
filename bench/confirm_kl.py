"""Repeats the KL of `bitsmith eval` on a plain text file, with transformers as the teacher and mlx-lm as the model."""

import argparse
import importlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from process import PROGRAM, run

mx: Any = importlib.import_module("mlx.core")
mlx_lm: Any = importlib.import_module("mlx_lm")
torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")


def scored(logits: Any) -> Any:
    """Log probabilities at the positions of one window that `eval` scores."""
    return torch.tensor(np.asarray(logits[0, logits.shape[1] // 2 : -1])).double().log_softmax(-1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--teacher", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--program", type=Path, default=PROGRAM)
    options = parser.parse_args()
    flags = ["--text", options.text, "--max-tokens", options.max_tokens, "--context", options.context, "--json"]
    ours = json.loads(run([options.program, "eval", *options.models, "--teacher", options.teacher, *flags]).output)

    # AutoTokenizer would put the family's usual pre-tokenizer in place of the one in tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(options.teacher)
    ids = tokenizer.encode(options.text.read_text(encoding="utf-8-sig"), add_special_tokens=False)[: options.max_tokens]
    windows = np.reshape(ids[: len(ids) - len(ids) % options.context], (-1, 1, options.context))
    teacher = transformers.AutoModelForCausalLM.from_pretrained(options.teacher, dtype=torch.float32)
    with torch.no_grad():
        expected = torch.cat([scored(teacher(torch.tensor(window)).logits) for window in windows])

    print("| Build | KL by bitsmith | KL by mlx-lm |\n| --- | ---: | ---: |")
    for path, result in zip(options.models, ours["models"], strict=True):
        model = mlx_lm.load(path)[0]
        # On a CPU, MLX sums bfloat16 products in bfloat16.
        model.set_dtype(mx.float32)
        found = torch.cat([scored(model(mx.array(window))) for window in windows])
        kl = (expected.exp() * (expected - found)).sum(-1).mean().item()
        print(f"| {Path(path).name} | {result['kl']['mean']:.6f} | {kl:.6f} |", flush=True)


if __name__ == "__main__":
    main()
