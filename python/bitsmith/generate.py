"""Generating text."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import refuse_given
from .sample_utils import LogitsProcessor, Sampler
from .tokenizer_utils import Tokenizer
from .utils import Model

_UNSUPPORTED = ("prompt_cache", "max_kv_size", "kv_bits", "input_embeddings", "prompt_progress_callback", "stream")
# These only qualify the ones above, or a draft model.
_WITHOUT_EFFECT = ("kv_group_size", "quantized_kv_start", "num_draft_tokens")


@dataclass
class GenerationResponse:
    """One token. `logprobs` holds a float32 for each token id, and numpy.asarray takes it without a copy."""

    text: str
    token: int
    logprobs: Sequence[float]
    from_draft: bool
    prompt_tokens: int
    prompt_tps: float
    generation_tokens: int
    generation_tps: float
    peak_memory: float
    finish_reason: str | None = None


def _sampling(sampler: Sampler | None, processors: Iterable[LogitsProcessor] | None) -> _core.Sampling:
    sampling = _core.Sampling()
    for part in [sampler or Sampler({}), *(processors or [])]:
        if not isinstance(part, Sampler | LogitsProcessor):
            raise TypeError("sampler and logits_processors must come from bitsmith.sample_utils, not be functions")
        for name, value in part.settings.items():
            try:
                setattr(sampling, name, value)
            except TypeError:
                raise ValueError(f"{name} cannot be {value!r}") from None
    return sampling


def _prompt_tokens(tokenizer: Tokenizer, prompt: str | Iterable[int]) -> list[int]:
    if not isinstance(prompt, str):
        return [int(token) for token in prompt]
    has_begin_token = tokenizer.bos_token is not None and prompt.startswith(tokenizer.bos_token)
    return tokenizer.encode(prompt, add_special_tokens=not has_begin_token)


def _response(event: _core.Event) -> GenerationResponse:
    usage = event.usage
    return GenerationResponse(
        text=event.text,
        token=event.token,
        logprobs=memoryview(event.logprob_bytes()).cast("f"),
        from_draft=False,
        prompt_tokens=usage.prompt_tokens,
        prompt_tps=usage.prompt_tokens / usage.prompt_seconds if usage.prompt_seconds else 0.0,
        generation_tokens=usage.generated_tokens,
        generation_tps=(usage.generated_tokens - 1) / usage.decode_seconds if usage.decode_seconds else 0.0,
        peak_memory=_core.peak_memory_bytes() / 1e9,
        finish_reason=event.finish_reason(),
    )


def stream_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompt: str | Iterable[int],
    max_tokens: int = 256,
    draft_model: None = None,
    *,
    sampler: Sampler | None = None,
    logits_processors: Iterable[LogitsProcessor] | None = None,
    prefill_step_size: int | None = None,
    stop: str | Iterable[str] = (),
    logprobs: bool = True,
    **others: Any,
) -> Generator[GenerationResponse, None, None]:
    """Yields each token as it is made. No chat template is applied. max_tokens=-1 runs to the end of the context."""
    refuse_given("generate", draft_model=draft_model, **{name: others.pop(name, None) for name in _UNSUPPORTED})
    for name in others.keys() - _WITHOUT_EFFECT:
        raise TypeError(f"generate got an unknown keyword {name!r}; sampling settings go in sampler=make_sampler(...)")
    if max_tokens == 0:
        raise ValueError("max_tokens cannot be 0; use -1 for no limit")
    if prefill_step_size is not None and prefill_step_size < 1:
        raise ValueError(f"prefill_step_size is {prefill_step_size}; give at least 1")

    request = _core.Request()
    request.prompt = _prompt_tokens(tokenizer, prompt)
    if max_tokens > 0:
        request.max_tokens = max_tokens
    request.sampling = _sampling(sampler, logits_processors)
    request.stop_strings = [stop] if isinstance(stop, str) else list(stop)
    request.stop_tokens = sorted(tokenizer.eos_token_ids.difference(tokenizer._native.stop_tokens()))
    request.all_logprobs = bool(logprobs)
    generation = _core.Generation(model._native, tokenizer._native, request, prefill_step_size)
    while (event := generation.next()) is not None:
        yield _response(event)


def generate(
    model: Model, tokenizer: Tokenizer, prompt: str | Iterable[int], verbose: bool = False, **options: Any
) -> str:
    """The whole answer. It takes the keywords of stream_generate; `verbose` prints the text and the speed."""
    if verbose:
        print("=" * 10)
    pieces = []
    options.setdefault("logprobs", False)
    for response in stream_generate(model, tokenizer, prompt, **options):
        pieces.append(response.text)
        if verbose:
            print(response.text, end="", flush=True)
    if verbose:
        print("\n" + "=" * 10)
        print(f"Prompt: {response.prompt_tokens} tokens, {response.prompt_tps:.3f} tokens-per-sec")
        print(f"Generation: {response.generation_tokens} tokens, {response.generation_tps:.3f} tokens-per-sec")
        print(f"Peak memory: {response.peak_memory:.3f} GB")
    return "".join(pieces)
