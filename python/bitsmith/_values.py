"""Reads the value of a job's keyword. As on the command line, a number or a switch may also be given as text."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any

from . import _core

_ON, _OFF = ("true", "t", "yes", "y", "on", "enable", "+"), ("false", "f", "no", "n", "off", "disable", "-")


def given_keywords(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """None, False and an empty collection leave a keyword out."""
    given = {}
    for name, value in keywords.items():
        if isinstance(value, Iterator):
            value = list(value)
        empty = isinstance(value, Sized) and not isinstance(value, str) and len(value) == 0
        if not (value is None or value is False or empty):
            given[name.replace("-", "_")] = value
    return given


def texts(name: str, value: Any) -> list[str]:
    """One value or several. A mapping gives KEY=VALUE for each of its items."""
    if value is True:
        raise ValueError(f"{name} is not a switch; give it a value")
    if isinstance(value, Mapping):
        return [f"{key}={item}" for key, item in value.items()]
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return [os.fspath(item) if isinstance(item, os.PathLike) else str(item) for item in items]


def text(name: str, value: Any) -> str:
    items = texts(name, value)
    if len(items) != 1:
        raise ValueError(f"{name} has {len(items)} values; give one")
    return items[0]


def integer(name: str, value: Any) -> int:
    digits = text(name, value)
    try:
        return int(digits, 16 if digits.lower().startswith("0x") else 10)
    except ValueError:
        raise ValueError(f"{name} is {value!r}; give a whole number") from None


def real(name: str, value: Any) -> float:
    digits = text(name, value)
    try:
        return float(digits)
    except ValueError:
        raise ValueError(f"{name} is {value!r}; give a number") from None


def size(name: str, value: Any) -> int:
    return _core.parse_size(text(name, value), name)


def switch(name: str, value: Any) -> bool:
    word = "true" if value is True else text(name, value).lower()
    if word in _ON or word in _OFF:
        return word in _ON
    try:
        return float(word) > 0
    except ValueError:
        raise ValueError(f"{name} is {value!r}; give True or False") from None


def choice(*words: str) -> Callable[[str, Any], str]:
    def read(name: str, value: Any) -> str:
        word = text(name, value).lower()
        if word not in words:
            raise ValueError(f"{name} is {value!r}; use {' or '.join(words)}")
        return word

    return read


def activations(name: str, value: Any) -> _core.Activations:
    return _core.Activations[choice("float", "int8")(name, value).upper()]


def threads(value: Any) -> int:
    count = integer("threads", value)
    if not 1 <= count <= 1024:
        raise ValueError(f"threads is {count}; give 1 to 1024, or leave it out for all cores")
    return count
