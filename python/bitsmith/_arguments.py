"""Checks shared by the functions that take mlx-lm's arguments."""

import os

StrPath = str | os.PathLike[str]


def refuse_given(function: str, **arguments: object) -> None:
    """An argument that bitsmith cannot honour is an error, unless it is None, false or empty."""
    for name, value in arguments.items():
        if value is not None and not (isinstance(value, int | float | dict | list) and not value):
            raise ValueError(f"{function}: bitsmith does not support {name}; leave it out")
