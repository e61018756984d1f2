"""Long jobs. Their keywords are the commands' flags, which the native table of options checks."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from . import _core
from ._arguments import StrPath, refuse_given


def _words(value: Any) -> list[str]:
    """As it would be typed: one value or several. A mapping gives KEY=VALUE for each of its items."""
    if value is None or value is False:
        return []
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items]


def _run(command: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.replace("-", "_"): words for name, value in keywords.items() if (words := _words(value))}
    threads, device = " ".join(given.pop("threads", [])), " ".join(given.pop("device", ["auto"]))
    if threads and not (threads.isdecimal() and 1 <= int(threads) <= 1024):
        raise ValueError(f"threads is {threads}; give 1 to 1024, or leave it out for all cores")
    for name, words in given.items():
        try:
            "".join(words).encode()
        except UnicodeEncodeError:
            raise ValueError(f"{name} cannot be {words!r}; give text that is UTF-8") from None
    result: dict[str, Any] = json.loads(_core.run_job(command, list(given.items()), int(threads or 0), device))
    return result


def build(source: StrPath, output: StrPath, **options: Any) -> dict[str, Any]:
    """Does what `bitsmith build` does, and returns each build's size and figures under "builds".

    build(name, "out-{}", target_bpw=[3.5, 4.5], calibration=["chats.jsonl"], text="held-out.txt")
    """
    return _run("build", {"source": source, "output": output, **options})


def quantize(source: StrPath, output: StrPath, **options: Any) -> dict[str, Any]:
    """Does what `bitsmith quantize` does, and returns its report.

    quantize(name, "out", target_size="20GB", calibration=["chats.jsonl"], set={"lm_head": 6})
    """
    return _run("quantize", {"source": source, "output": output, **options})


def evaluate(models: StrPath | Iterable[StrPath], teacher: StrPath, **options: Any) -> dict[str, Any]:
    """Does what `bitsmith eval` does, and returns its figures.

    evaluate(["ours", "theirs"], teacher=name, text="held-out.txt", context=512)
    """
    return _run("eval", {"model": models, "teacher": teacher, **options})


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
    keywords = {
        "hf_path": hf_path,
        "revision": revision,
        "mlx_path": mlx_path,
        "quantize": bool(quantize),
        "q_group_size": q_group_size,
        "q_bits": q_bits,
        "q_mode": q_mode or None,
        "dtype": dtype,
        "dequantize": bool(dequantize),
    }
    _run("convert", keywords | options)
