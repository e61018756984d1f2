"""Text to tokens and back, and chats to prompts."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, SupportsInt

from . import _core
from ._arguments import StrPath, refuse_given
from ._tool_schemas import tool_schema

_PADDING_KEYWORDS = ("padding", "truncation", "max_length", "return_tensors", "return_dict", "tokenizer_kwargs")
_THINK_TAGS = (("<think>", "</think>"), ("<|channel>thought", "<channel|>"))


def _plain(value: Any) -> Any:
    """The messages of OpenAI's client are pydantic models."""
    if hasattr(value, "model_dump"):
        return value.model_dump()
    raise TypeError(f"a chat cannot hold a {type(value).__name__}; give messages and tool schemas as dicts")


_dumps = json.JSONEncoder(default=_plain).encode


def _with_text_content(message: Any) -> Any:
    """Scripts hand a tool's result over as it is, and a template would print it."""
    content = message.get("content") if isinstance(message, (dict, Mapping)) else None
    if isinstance(content, str):
        return message
    if isinstance(content, int | float):
        return {**message, "content": str(content)}
    return {**message, "content": json.dumps(content, ensure_ascii=False)} if isinstance(content, Mapping) else message


class BatchEncoding(dict[str, Any]):
    """What calling a tokenizer gives. Its keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class StreamingDetokenizer:
    """Turns tokens into text one at a time, and holds back a character until it is whole."""

    def __init__(self, tokenizer: _core.Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.reset()

    def reset(self) -> None:
        self._native = _core.Detokenizer(self._tokenizer)
        self.text = ""
        self.tokens: list[int] = []
        self.offset = 0

    def add_token(self, token: SupportsInt) -> None:
        self.tokens.append(int(token))
        self.text += self._native.add(int(token))

    def finalize(self) -> None:
        self.text += self._native.finish()

    @property
    def last_segment(self) -> str:
        """The text since this was last read."""
        segment, self.offset = self.text[self.offset :], len(self.text)
        return segment


class Tokenizer:
    """A model folder's tokenizer.json and chat template, with the methods that mlx-lm's tokenizers have."""

    def __init__(self, path: StrPath) -> None:
        self._native = _core.Tokenizer.load(os.fspath(path))
        self._grammars = _core.GrammarCompiler(self._native)
        self._template = _core.ChatTemplate.load(os.fspath(path))
        self.chat_template: str | None = self._template.source() if self._template else None
        self.bos_token_id, self.bos_token = self._named_token("bos_token")
        self.eos_token_id, self.eos_token = self._named_token("eos_token")
        self.eos_token_ids = set(self._native.stop_tokens())
        self.pad_token, self.unk_token = self._named_token("pad_token")[1], self._named_token("unk_token")[1]
        tags = [pair for pair in _THINK_TAGS if self._has_tags(*pair)]
        self.think_start: str | None = tags[0][0] if tags else None
        self.think_end: str | None = tags[0][1] if tags else None

    def _named_token(self, key: str) -> tuple[int | None, str | None]:
        token = self._native.named_token(key)
        return token, None if token is None else self._native.token_name(token)

    def _has_tags(self, *tags: str) -> bool:
        return all(self._native.find_token(tag[: tag.index(">") + 1]) is not None for tag in tags)

    def _id_of(self, name: str | None) -> int | None:
        return None if name is None else self._native.find_token(name)

    def _ids_of(self, text: str | None) -> tuple[int, ...] | None:
        return None if text is None else tuple(self.encode(text, add_special_tokens=False))

    def __call__(self, text: str | Iterable[str], add_special_tokens: bool = True, **options: Any) -> BatchEncoding:
        refuse_given("tokenizer", **options)
        if isinstance(text, str):
            ids = self.encode(text, add_special_tokens)
            return BatchEncoding(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(item, add_special_tokens) for item in text]
        return BatchEncoding(input_ids=rows, attention_mask=[[1] * len(row) for row in rows])

    def __len__(self) -> int:
        return self._native.size()

    @property
    def has_chat_template(self) -> bool:
        return self.chat_template is not None

    @property
    def has_thinking(self) -> bool:
        return self.think_start is not None

    @property
    def think_start_tokens(self) -> tuple[int, ...] | None:
        return self._ids_of(self.think_start)

    @property
    def think_end_tokens(self) -> tuple[int, ...] | None:
        return self._ids_of(self.think_end)

    @property
    def think_start_id(self) -> int | None:
        return self._id_of(self.think_start)

    @property
    def think_end_id(self) -> int | None:
        return self._id_of(self.think_end)

    @property
    def pad_token_id(self) -> int | None:
        return self._id_of(self.pad_token)

    @property
    def unk_token_id(self) -> int | None:
        return self._id_of(self.unk_token)

    @cached_property
    def vocab_size(self) -> int:
        """Without the added tokens, as in transformers; len() counts them too."""
        return self._native.model_size()

    def get_vocab(self) -> dict[str, int]:
        return {name: token for token in range(len(self)) if (name := self._native.token_name(token))}

    @property
    def vocab(self) -> dict[str, int]:
        return self.get_vocab()

    @property
    def all_special_ids(self) -> list[int]:
        return [token for token in range(len(self)) if self._native.is_special(token)]

    @property
    def all_special_tokens(self) -> list[str]:
        return [self._native.token_name(token) for token in self.all_special_ids]

    @property
    def detokenizer(self) -> StreamingDetokenizer:
        """A new one each time."""
        return StreamingDetokenizer(self._native)

    @property
    def has_tool_calling(self) -> bool:
        return self.tool_call_start is not None

    @property
    def tool_call_start(self) -> str | None:
        return _core.call_tags(self._tool_template())[0] or None

    @property
    def tool_call_end(self) -> str | None:
        return _core.call_tags(self._tool_template())[1] if self.has_tool_calling else None

    @property
    def tool_parser(self) -> Callable[..., Any] | None:
        """Reads what stands between tool_call_start and tool_call_end, as {"name", "arguments"} or a list of those."""
        return self._parse_calls if self.has_tool_calling else None

    def _own_template(self, source: str | None) -> _core.ChatTemplate | None:
        return self._template if self._template is not None and self._template.source() == source else None

    def _tool_template(self) -> str:
        own = self._own_template(self.chat_template)
        return own.source_for_tools() if own is not None else self.chat_template or ""

    def _parse_calls(self, text: str, tools: Iterable[Any] | None = None) -> Any:
        offered = [tool_schema(tool) for tool in tools or ()] or [{}]
        reply = f"{self.tool_call_start}{text}{self.tool_call_end}"
        found = _core.read_calls(self._tool_template(), reply, _dumps(offered))
        if not found:
            raise ValueError(f"no tool call can be read from {text[:80]!r}")
        calls = [{"name": name, "arguments": json.loads(arguments)} for name, arguments in found]
        return calls[0] if len(calls) == 1 else calls

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._native.encode(text, bool(add_special_tokens))

    def decode(self, token_ids: int | Iterable[SupportsInt], skip_special_tokens: bool = False) -> str:
        tokens = list(map(int, token_ids)) if isinstance(token_ids, (list, Iterable)) else [int(token_ids)]
        return self._native.decode(tokens, bool(skip_special_tokens))

    def batch_decode(self, sequences: Iterable[Iterable[SupportsInt]], skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(tokens, skip_special_tokens) for tokens in sequences]

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        return [self._native.token_name(token) for token in self.encode(text, add_special_tokens)]

    def convert_tokens_to_string(self, tokens: Iterable[str]) -> str:
        return self.decode(token for token in self.convert_tokens_to_ids(tokens) if token is not None)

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
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None = None,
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
        template = self._own_template(source) or _core.ChatTemplate.parse(source)

        named = {"bos_token": self.bos_token, "eos_token": self.eos_token, "documents": documents}
        defaults = {name: value for name, value in named.items() if value} | {"enable_thinking": self.has_thinking}
        text = template.render(
            [_with_text_content(message) for message in conversation],
            tools and [tool_schema(tool) for tool in tools],
            defaults | variables,
            _dumps,
            bool(add_generation_prompt),
            bool(continue_final_message),
        )
        return self.encode(text, add_special_tokens=False) if tokenize else text
