#!/usr/bin/env python3
"""Run llm-compressor's GPTQ on a text file, and save the rounded weights as a plain model that `bitsmith eval` scores.

It rounds to 4 bits with a scale and a zero point for each 64 weights, but leaves the embedding and the head alone.
Run it with a Python that has llmcompressor.
"""

import argparse
import importlib
from pathlib import Path
from typing import Any

WINDOW = 512


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a Hugging Face model")
    parser.add_argument("out", type=Path)
    parser.add_argument("--text", type=Path, required=True, help="plain text, with any chats already in the template")
    parser.add_argument("--tokens", type=int, default=32768, help="taken from the start of the text")
    arguments = parser.parse_args()
    transformers: Any = importlib.import_module("transformers")
    datasets: Any = importlib.import_module("datasets")
    compressor: Any = importlib.import_module("llmcompressor")
    modifiers: Any = importlib.import_module("llmcompressor.modifiers.quantization")

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.source)
    ids = tokenizer.encode(arguments.text.read_text(encoding="utf-8"))[: arguments.tokens]
    windows = [ids[first : first + WINDOW] for first in range(0, len(ids) - WINDOW + 1, WINDOW)]
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.source, dtype="float32")
    weights = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group", "group_size": 64}
    compressor.oneshot(
        model=model,
        processor=tokenizer,
        dataset=datasets.Dataset.from_dict({"input_ids": windows, "attention_mask": [[1] * WINDOW] * len(windows)}),
        recipe=modifiers.GPTQModifier(
            config_groups={"all": {"targets": ["Linear"], "weights": weights}}, ignore=["lm_head"]
        ),
        max_seq_length=WINDOW,
        num_calibration_samples=len(windows),
    )
    # GPTQ leaves each weight on its grid, so a plain copy computes what the packed model would.
    plain = transformers.AutoModelForCausalLM.from_pretrained(arguments.source, dtype="float32")
    rounded = model.state_dict()
    plain.load_state_dict({name: rounded[name] for name in plain.state_dict()})
    plain.save_pretrained(arguments.out)
    tokenizer.save_pretrained(arguments.out)


if __name__ == "__main__":
    main()
