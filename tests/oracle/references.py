"""Logits from bitsmith and from the libraries that it must agree with."""

import json
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
import transformers
from mlx_lm.models.cache import make_prompt_cache
from safetensors.numpy import load_file

# On a Mac the default is Metal, whose float32 products are too coarse for these bounds.
mx.set_default_device(mx.cpu)


def random_ids(count: int, vocabulary: int = 500) -> list[int]:
    return np.random.default_rng(count).integers(3, vocabulary, count).tolist()


def our_logits(run, model: Path, ids: list[int], *flags, **options) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        ids_file, output = Path(folder, "ids.json"), Path(folder, "logits.safetensors")
        ids_file.write_text(json.dumps(ids))
        run("logits", "--model", model, "--ids", ids_file, "-o", output, *flags, **options)
        return load_file(output)["logits"]


def transformers_logits(folder: Path, ids: list[int]) -> np.ndarray:
    config = json.loads((folder / "config.json").read_text())
    full = "vision_config" in config or config["model_type"].startswith(("qwen3_vl", "muse"))
    loader = transformers.AutoModelForImageTextToText if full else transformers.AutoModelForCausalLM
    model, loading = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not [key for key in loading["missing_keys"] if "vision_config" in config or "vis" not in key]
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0].numpy()


def mlx_logits(folder: Path, ids: list[int], decode_from: int | None = None) -> np.ndarray:
    """In float32: on a CPU, MLX sums bfloat16 products in bfloat16, which is several percent off."""
    # mlx-lm lacks this one.
    if json.loads((folder / "config.json").read_text())["model_type"] == "qwen4_exp":
        model = mlx_vlm_model(folder).language_model
    else:
        model, _ = mlx_lm.load(str(folder))
        model.set_dtype(mx.float32)
    cache = make_prompt_cache(model) if decode_from else None
    parts = [ids[:decode_from], ids[decode_from:]] if decode_from else [ids]
    outputs = [model(mx.array([part]), cache=cache) for part in parts]
    return np.concatenate([getattr(output, "logits", output)[0] for output in outputs])


def mlx_vlm_model(folder: Path):
    """As LM Studio loads it, in float32."""
    from mlx_vlm.utils import load_model

    model = load_model(folder)
    model.set_dtype(mx.float32)
    return model


def mlx_tensors(folder: Path) -> dict[str, mx.array]:
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in mx.load(str(path)).items()}


def same_bits(a: mx.array, b: mx.array) -> bool:
    return a.dtype == b.dtype and a.shape == b.shape and mx.array_equal(a.view(mx.uint8), b.view(mx.uint8)).item()


def differing(ours: dict[str, mx.array], theirs: dict[str, mx.array]) -> list[str]:
    assert ours.keys() == theirs.keys()
    return [name for name in ours if not same_bits(ours[name], theirs[name])]


def row_kl(teacher: np.ndarray, student: np.ndarray) -> torch.Tensor:
    """KL(teacher || student) in nats, for each row of logits."""
    assert teacher.shape == student.shape
    p, q = (torch.tensor(logits, dtype=torch.float64).log_softmax(-1) for logits in (teacher, student))
    return (p.exp() * (p - q)).sum(-1)


def mean_kl(teacher: np.ndarray, student: np.ndarray) -> float:
    return row_kl(teacher, student).mean().item()
