"""Prompt caches: a sequence that later prompts continue."""

import copy
import json
import os
from typing import Any

from .. import _core
from .._arguments import StrPath, refuse_given
from ..utils import Model


class PromptCache:
    """The tokens so far, and the model's state after the last prompt. The next prompt computes the rest again.

    The state only saves time. Where it cannot serve, as after trimming a recurrent model, the tokens are run again.
    """

    def __init__(self) -> None:
        self._tokens: list[int] = []
        self._snapshot = _core.Snapshot()
        self._made_by = ""
        self._vocabulary = ""
        self._from_file = False

    @property
    def offset(self) -> int:
        return len(self._tokens)

    @property
    def nbytes(self) -> int:
        return self._snapshot.bytes()

    def trim(self, count: int) -> int:
        count = max(0, min(count, self.offset))
        del self._tokens[self.offset - count :]
        return count

    def copy(self) -> "PromptCache":
        other = copy.copy(self)
        other._tokens = list(self._tokens)
        return other

    def __deepcopy__(self, memo: dict[int, Any]) -> "PromptCache":
        return self.copy()  # a snapshot never changes

    def _continue_with(self, model: Model, request: _core.Request) -> None:
        if self._tokens and self._vocabulary != model._vocabulary:
            raise ValueError("the prompt cache holds the token ids of another tokenizer; make it again with this model")
        request.prompt = self._tokens + request.prompt
        request.keep_snapshot = True
        if self._made_by == model._native.identity and (not self._from_file or self._snapshot.fits(model._native)):
            request.start_from(self._snapshot)

    def _record(self, model: Model, request: _core.Request, event: _core.Event) -> None:
        if (snapshot := event.snapshot()) is not None:
            self._tokens, self._snapshot = request.prompt, snapshot
            self._made_by, self._from_file = model._native.identity, False
            self._vocabulary = model._vocabulary
        if event.token >= 0:
            self._tokens.append(event.token)


def _only_part(cache: list[PromptCache]) -> PromptCache:
    if not isinstance(cache, list) or len(cache) != 1 or not isinstance(cache[0], PromptCache):
        raise TypeError("a prompt cache must come from bitsmith.models.cache")
    return cache[0]


def make_prompt_cache(model: Model, max_kv_size: int | None = None) -> list[PromptCache]:
    """A list, as in mlx-lm, but of one part for all layers."""
    refuse_given("make_prompt_cache", max_kv_size=max_kv_size)
    return [PromptCache()]


def can_trim_prompt_cache(cache: list[PromptCache]) -> bool:
    _only_part(cache)
    return True


def trim_prompt_cache(cache: list[PromptCache], num_tokens: int) -> int:
    """Drops the last tokens, and returns how many."""
    return _only_part(cache).trim(num_tokens)


def save_prompt_cache(file_name: StrPath, cache: list[PromptCache], metadata: dict[str, str] | None = None) -> None:
    part, path = _only_part(cache), os.fspath(file_name)
    note = {
        "tokens": part._tokens,
        "made_by": part._made_by,
        "vocabulary": part._vocabulary,
        "metadata": metadata or {},
    }
    part._snapshot.save(path if path.endswith(".safetensors") else path + ".safetensors", json.dumps(note))


def load_prompt_cache(file_name: StrPath, return_metadata: bool = False) -> Any:
    """The cache, or with `return_metadata` a pair of it and its metadata. mlx-lm's files cannot be read."""
    part = PromptCache()
    part._snapshot, text = _core.Snapshot.load(os.fspath(file_name))
    try:
        note = json.loads(text)
        part._tokens, part._made_by, metadata = list(map(int, note["tokens"])), note["made_by"], note["metadata"]
        part._vocabulary = note["vocabulary"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{file_name} is a damaged prompt cache; make it again") from None
    part._from_file = True
    return ([part], metadata) if return_metadata else [part]
