"""Text to tokens and back, and chats to prompts."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, SupportsInt

from . import _core
from ._arguments import StrPath, refuse_given

_PADDING_KEYWORDS = ("padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs")


def _plain(value: Any) -> Any:
    """The messages of OpenAI's client are pydantic models."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError(f"a chat cannot hold a {type(value).__name__}; give messages and tool schemas as dicts")


class Tokenizer:
    """A model folder's tokenizer.json and chat template, with the methods that mlx-lm's tokenizers have."""

    def __init__(self, path: StrPath) -> None:
        self._native = _core.Tokenizer.load(os.fspath(path))
        self._template = _core.ChatTemplate.load(os.fspath(path))
        self.chat_template: str | None = self._template.source() if self._template else None
        self.bos_token_id = self._native.bos_token()
        self.eos_token_id = self._native.eos_token()
        self.bos_token = None if self.bos_token_id is None else self._native.token_name(self.bos_token_id)
        self.eos_token = None if self.eos_token_id is None else self._native.token_name(self.eos_token_id)
        self.eos_token_ids = set(self._native.stop_tokens())

    def __len__(self) -> int:
        return self._native.size()

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    @property
    def has_thinking(self) -> bool:
        return self._native.find_token("<think>") is not None and self._native.find_token("</think>") is not None

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._native.encode(text, bool(add_special_tokens))

    def decode(self, token_ids: int | Iterable[SupportsInt], skip_special_tokens: bool = False) -> str:
        tokens = [int(token) for token in token_ids] if isinstance(token_ids, Iterable) else [int(token_ids)]
        return self._native.decode(tokens, bool(skip_special_tokens))

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> Any:
        """An id, or None, for a name; a list of those for several."""
        if isinstance(tokens, str):
            return self._native.find_token(tokens)
        return [self._native.find_token(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: int | Iterable[int]) -> Any:
        """A name, or None, for an id; a list of those for several."""
        if isinstance(ids, Iterable):
            return [self.convert_ids_to_tokens(token) for token in ids]
        return self._native.token_name(int(ids)) or None

    def add_eos_token(self, token: str | int) -> None:
        """Makes another token, given by name or id, end an answer."""
        found = int(token) if isinstance(token, int) or token.isdecimal() else self._native.find_token(token)
        if found is None:
            raise ValueError(f"{token!r} is not a token of this tokenizer")
        self.eos_token_ids.add(found)

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        documents: Sequence[Mapping[str, str]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        **variables: Any,
    ) -> Any:
        """The prompt as a list of ids, or as text with tokenize=False. Other keywords go to the template."""
        refuse_given("apply_chat_template", **{name: variables.pop(name, None) for name in _PADDING_KEYWORDS})
        if add_generation_prompt and continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message exclude each other")
        source = chat_template or self.chat_template
        if source is None:
            raise ValueError("this model has no chat template; pass chat_template, or use a plain prompt")
        template = self._template
        if template is None or template.source() != source:
            template = _core.ChatTemplate.parse(source)

        named = {"bos_token": self.bos_token, "eos_token": self.eos_token, "documents": documents}
        defaults = {name: value for name, value in named.items() if value} | {"enable_thinking": self.has_thinking}
        request = {"messages": conversation, "tools": tools, "variables": defaults | variables}
        text = template.render(
            json.dumps(request, default=_plain), bool(add_generation_prompt), bool(continue_final_message)
        )
        return self.encode(text, add_special_tokens=False) if tokenize else text
