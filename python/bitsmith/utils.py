"""Loading a model."""

import json
import os
import tempfile
from functools import cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal, overload

from . import _core
from ._arguments import StrPath, refuse_given
from .tokenizer_utils import Tokenizer


class Model:
    """Weights mapped from a folder. Threads may share one; their steps take turns."""

    def __init__(self, path: Path, threads: int = 0, device: str = "auto", adapter: StrPath | None = None) -> None:
        if not 0 <= threads <= 1024:
            raise ValueError(f"threads is {threads}; give 1 to 1024, or 0 for all cores")
        if adapter is not None:
            self._merged = tempfile.TemporaryDirectory(prefix="bitsmith-")
            source, path = path, Path(self._merged.name, "merged")
            _core.merge_adapter(str(source), os.fspath(adapter), str(path), threads)
        self.path = path
        self._native = _core.Model(str(path), threads, device)
        self._tokenizer: _core.Tokenizer | None = None

    @cached_property
    def args(self) -> SimpleNamespace:
        """The fields of config.json, and those of its text_config where it lacks them."""
        config = json.loads((self.path / "config.json").read_bytes())
        return SimpleNamespace(**(config.get("text_config") or {}) | config)

    @cached_property
    def _vocabulary(self) -> str:
        """Equal for models whose token ids mean the same."""
        return self._tokenizer.fingerprint() if self._tokenizer else ""

    @property
    def model_type(self) -> str:
        return str(self.args.model_type)

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r})"


@overload
def load(
    path_or_hf_repo: StrPath, *options: Any, return_config: Literal[False] = False, **keywords: Any
) -> tuple[Model, Tokenizer]: ...
@overload
def load(
    path_or_hf_repo: StrPath, *options: Any, return_config: Literal[True], **keywords: Any
) -> tuple[Model, Tokenizer, dict[str, Any]]: ...
def load(  # type: ignore[misc]
    path_or_hf_repo: StrPath,
    tokenizer_config: dict[str, Any] | None = None,
    model_config: dict[str, Any] | None = None,
    adapter_path: StrPath | None = None,
    lazy: bool = False,
    return_config: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    *,
    threads: int = 0,
    device: str = "auto",
) -> tuple[Model, Tokenizer] | tuple[Model, Tokenizer, dict[str, Any]]:
    """Loads a folder or a Hugging Face name: BF16, F16, F32, FP8 or MLX affine.

    Weights are always read as they are needed, whatever `lazy` says. Code in a model's folder is never run, whatever
    `trust_remote_code` says. `tokenizer_config` may set "eos_token" and "chat_template". A LoRA in `adapter_path` is
    merged into temporary files, which last as long as the model.
    """
    overrides = dict(tokenizer_config or {})
    overrides.pop("trust_remote_code", None)
    eos_token, chat_template = overrides.pop("eos_token", None), overrides.pop("chat_template", None)
    if overrides:
        raise ValueError(f"load: bitsmith does not support {', '.join(overrides)} in tokenizer_config")
    refuse_given("load", model_config=model_config)

    path = Path(_core.resolve_model(os.fspath(path_or_hf_repo), revision or "main"))
    model = Model(path, threads, device, adapter_path)
    tokenizer = Tokenizer(model.path)
    model._tokenizer = tokenizer._native
    if eos_token is not None:
        tokenizer.add_eos_token(eos_token)
    if chat_template is not None:
        tokenizer.chat_template = chat_template
    if return_config:
        return model, tokenizer, json.loads((model.path / "config.json").read_bytes())
    return model, tokenizer
