"""Long jobs. Each runs the command of its name in this process, so its keywords are that command's flags."""

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

from . import _core
from ._arguments import StrPath, refuse_given


def _values(value: Any) -> list[str]:
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items]


def _run(command: str, positional: list[str], options: Mapping[str, Any]) -> str:
    arguments = [command, *(f"./{name}" if name.startswith("-") else name for name in positional)]
    for name, value in options.items():
        flag = "--" + name.replace("_", "-")
        if value is True:
            arguments.append(flag)
        elif value is not None and value is not False:
            arguments += [f"{flag}={item}" for item in _values(value)]
    return _core.run_command(arguments)


def quantize(source: StrPath, output: StrPath, **options: Any) -> dict[str, Any]:
    """Runs `bitsmith quantize` and returns its report.

    quantize(name, "out", target_size="20GB", calibration=["chats.jsonl"], set={"lm_head": 6})
    """
    report: dict[str, Any] = json.loads(_run("quantize", _values(source), {"output": output, **options, "json": True}))
    return report


def evaluate(models: StrPath | Iterable[StrPath], teacher: StrPath, **options: Any) -> dict[str, Any]:
    """Runs `bitsmith eval` and returns its figures.

    evaluate(["ours", "theirs"], teacher=name, text="held-out.txt", context=512)
    """
    figures: dict[str, Any] = json.loads(_run("eval", _values(models), {"teacher": teacher, **options, "json": True}))
    return figures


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
    flags = {
        "hf_path": hf_path if revision is None else _core.resolve_model(os.fspath(hf_path), revision),
        "mlx_path": mlx_path,
        "quantize": bool(quantize),
        "q_group_size": q_group_size,
        "q_bits": q_bits,
        "q_mode": None if q_mode == "affine" else q_mode,
        "dtype": dtype,
        "dequantize": bool(dequantize),
        "quant_predicate": quant_predicate,
    }
    _run("convert", [], flags | options)
