"""Sampling settings under mlx-lm's names. The engine applies them; they are not functions of arrays."""

from dataclasses import dataclass
from typing import Any

from ._arguments import refuse_given


@dataclass(frozen=True)
class Sampler:
    settings: dict[str, Any]


@dataclass(frozen=True)
class LogitsProcessor:
    settings: dict[str, Any]


def make_sampler(
    temp: float = 0.0,
    top_p: float = 0.0,
    min_p: float = 0.0,
    min_tokens_to_keep: int = 1,
    top_k: int = 0,
    xtc_probability: float = 0.0,
    xtc_threshold: float = 0.1,
    xtc_special_tokens: list[int] | None = None,
    *,
    seed: int | None = None,
) -> Sampler:
    """For the `sampler` of generate. With a seed, every call that uses it draws the same numbers."""
    refuse_given("make_sampler", xtc_probability=xtc_probability)
    settings = {"temperature": temp, "top_p": top_p, "min_p": min_p, "min_tokens_to_keep": min_tokens_to_keep}
    return Sampler(settings | {"top_k": max(top_k, 0)} | ({} if seed is None else {"seed": seed}))


def make_logits_processors(
    logit_bias: dict[int, float] | None = None,
    repetition_penalty: float | None = None,
    repetition_context_size: int | None = 20,
    presence_penalty: float | None = None,
    presence_context_size: int | None = 20,
    frequency_penalty: float | None = None,
    frequency_context_size: int | None = 20,
) -> list[LogitsProcessor]:
    """For the `logits_processors` of generate."""
    processors = [LogitsProcessor({"logit_bias": list(logit_bias.items())})] if logit_bias else []
    for name, penalty, context in (
        ("repetition", repetition_penalty, repetition_context_size),
        ("presence", presence_penalty, presence_context_size),
        ("frequency", frequency_penalty, frequency_context_size),
    ):
        if penalty:
            # To mlx-lm a size of 0 means every token.
            processors.append(LogitsProcessor({f"{name}_penalty": penalty, f"{name}_context": context or 2**31 - 1}))
    return processors
