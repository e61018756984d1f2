"""Long jobs. Each fills and runs the native job of its command, so its keywords are named as that command's flags."""

import functools
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _core
from . import _values as read
from ._arguments import StrPath, refuse_given

# For each keyword, the job's field and how to read a value for it.
_Fields = Mapping[str, tuple[str, Callable[[str, Any], Any]]]

_MODEL: _Fields = {
    "source": ("source", read.text),
    "output": ("output", read.text),
    "revision": ("revision", read.text),
    "adapter": ("adapter", read.text),
    "calibration": ("calibration", read.texts),
    "calibration_tokens": ("calibration_tokens", read.integer),
    "max_decode_size": ("max_decode_bytes", read.size),
    "probes": ("probes", read.integer),
    "probe_tokens": ("probe_tokens", read.integer),
    "set": ("overrides", read.texts),
    "dtype": ("dtype", read.choice("bfloat16", "float16")),
    "keep_mtp": ("keep_mtp", read.switch),
    "keep_vision": ("keep_vision", read.switch),
    "text_only": ("text_only", read.switch),
    "repo": ("repo", read.text),
    "base_model": ("base_model", read.text),
    "max_memory": ("max_memory", read.size),
    "overwrite": ("overwrite", read.switch),
    "dry_run": ("dry_run", read.switch),
}
_QUANTIZE: _Fields = {
    **_MODEL,
    "recipe": ("recipe", read.text),
    "bits": ("bits", read.integer),
    "group_size": ("group_size", read.integer),
    "method": ("method", read.choice("rtn", "clip", "search", "calibrated")),
    "target_size": ("target_bytes", read.size),
    "target_bpw": ("target_bits_per_weight", read.real),
}
_BUILD: _Fields = {
    **{name: (f"model.{field}", reader) for name, (field, reader) in _MODEL.items()},
    "target_size": ("target_sizes", read.texts),
    "target_bpw": ("target_bits_per_weight", read.texts),
    "writer": ("writer", read.text),
    "text": ("text", read.texts),
    "max_tokens": ("max_tokens", read.integer),
    "context": ("context", read.integer),
    "compare": ("compare", read.texts),
}
_EVALUATE: _Fields = {
    "models": ("models", read.texts),
    "teacher": ("teacher", read.text),
    "adapter": ("adapter", read.text),
    "max_memory": ("max_memory", read.size),
    "dry_run": ("dry_run", read.switch),
    "text": ("settings.text_files", read.texts),
    "context": ("settings.context", read.integer),
    "max_tokens": ("settings.max_tokens", read.integer),
    "tasks": ("settings.task_files", read.texts),
    "max_items": ("settings.max_items", read.integer),
    "activations": ("settings.activations", read.activations),
    "chart": ("chart", read.text),
    "overwrite": ("overwrite", read.switch),
    "update_card": ("update_card", read.switch),
    "no_cache": ("use_cache", lambda name, value: not read.switch(name, value)),
}
_CONVERT: _Fields = {
    "hf_path": ("source", read.text),
    "mlx_path": ("output", read.text),
    "revision": ("revision", read.text),
    "quantize": ("quantize", read.switch),
    "q_group_size": ("group_size", read.integer),
    "q_bits": ("bits", read.integer),
    "method": ("method", read.choice("rtn", "clip", "search")),
    "dtype": ("dtype", read.choice("bfloat16", "float16", "float32")),
    "dequantize": ("dequantize", read.switch),
}


def _run(
    job: _core.BuildJob | _core.QuantizeJob | _core.EvalJob | _core.ConvertJob,
    fields: _Fields,
    keywords: Mapping[str, Any],
) -> dict[str, Any]:
    given = read.given_keywords(keywords)
    given.pop("json", None)  # the result is a dict either way
    threads = read.threads(given.pop("threads")) if "threads" in given else 0
    device = read.text("device", given.pop("device", "cpu"))
    for name, value in given.items():
        if name not in fields:
            flag = "--" + name.replace("_", "-")
            raise ValueError(f"there is no keyword {name} (flag {flag}); use {', '.join(fields)}, threads or device")
        path, reader = fields[name]
        *owners, field = path.split(".")
        setting = reader(name, value)
        try:
            setattr(functools.reduce(getattr, owners, job), field, setting)
        except TypeError:
            raise ValueError(f"{name} cannot be {value!r}; give a smaller number, or text that is UTF-8") from None
    result: dict[str, Any] = json.loads(job.run(threads, device))
    return result


def build(source: StrPath, output: StrPath, **options: Any) -> dict[str, Any]:
    """Does what `bitsmith build` does, and returns each build's size and figures under "builds".

    build(name, "out-{}", target_bpw=[3.5, 4.5], calibration=["chats.jsonl"], text="held-out.txt")
    """
    return _run(_core.BuildJob(), _BUILD, {"source": source, "output": output, **options})


def quantize(source: StrPath, output: StrPath, **options: Any) -> dict[str, Any]:
    """Does what `bitsmith quantize` does, and returns its report.

    quantize(name, "out", target_size="20GB", calibration=["chats.jsonl"], set={"lm_head": 6})
    """
    return _run(_core.QuantizeJob(), _QUANTIZE, {"source": source, "output": output, **options})


def evaluate(models: StrPath | Iterable[StrPath], teacher: StrPath, **options: Any) -> dict[str, Any]:
    """Does what `bitsmith eval` does, and returns its figures.

    evaluate(["ours", "theirs"], teacher=name, text="held-out.txt", context=512)
    """
    return _run(_core.EvalJob(), _EVALUATE, {"models": models, "teacher": teacher, **options})


def convert(
    hf_path: StrPath,
    mlx_path: StrPath = "mlx_model",
    quantize: bool = False,
    q_group_size: int | None = None,
    q_bits: int | None = None,
    q_mode: str = "affine",
    dtype: str | None = None,
    upload_repo: str | None = None,
    revision: str | None = None,
    dequantize: bool = False,
    quant_predicate: str | None = None,
    trust_remote_code: bool = False,
    **options: Any,
) -> None:
    """Writes an MLX checkpoint as mlx-lm's convert does. Code in a model's folder is never run."""
    refuse_given("convert", upload_repo=upload_repo, **{"a function as quant_predicate": callable(quant_predicate)})
    if quant_predicate:
        raise ValueError("convert: bitsmith does not support quant_predicate; quantize(target_bpw=...) mixes bits")
    if q_mode:
        read.choice("affine")("q_mode", q_mode)
    keywords = {
        "hf_path": hf_path,
        "revision": revision,
        "mlx_path": mlx_path,
        "quantize": bool(quantize),
        "q_group_size": q_group_size,
        "q_bits": q_bits,
        "dtype": dtype,
        "dequantize": bool(dequantize),
    }
    _run(_core.ConvertJob(), _CONVERT, keywords | options)
