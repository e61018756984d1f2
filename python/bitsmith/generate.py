"""Generating text."""

import json
import os
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import refuse_given
from .models.cache import PromptCache, _only_part
from .sample_utils import LogitsProcessor, Sampler
from .tokenizer_utils import Tokenizer
from .utils import Model

_UNSUPPORTED = ("max_kv_size", "input_embeddings", "prompt_progress_callback", "stream")
_ENGINE_KEYWORDS = ("draft", "mtp_head", "num_draft_tokens", "kv_bits", "kv_group_size", "quantized_kv_start")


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


@dataclass
class BatchStats:
    prompt_tokens: int
    prompt_tps: float
    prompt_time: float
    generation_tokens: int
    generation_tps: float
    generation_time: float
    peak_memory: float


@dataclass
class BatchResponse:
    """In the order of the prompts. The end token is in none of the lists."""

    texts: list[str]
    stats: BatchStats
    caches: list[list[PromptCache]] | None
    token_ids: list[list[int]] | None = None
    logprobs: list[list[float]] | None = None


def _rate(tokens: int, seconds: float) -> float:
    return tokens / seconds if seconds > 0 else 0.0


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


def _prompt_tokens(tokenizer: Tokenizer | None, prompt: str | Iterable[int]) -> list[int]:
    if not isinstance(prompt, str):
        return [int(token) for token in prompt]
    if tokenizer is None:
        raise TypeError("generate_step takes token ids, not text")
    return list(tokenizer._native.encode_prompt(prompt))


def _schema_text(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    return schema if isinstance(schema, str) else json.dumps(schema)


def _request(
    model: Model,
    tokenizer: Tokenizer | None,
    prompt: list[int],
    max_tokens: int,
    cache: PromptCache | None,
    *,
    sampler: Sampler | None = None,
    logits_processors: Iterable[LogitsProcessor] | None = None,
    stop: str | Iterable[str] = (),
    json_schema: Any = None,
    **others: Any,
) -> _core.Request:
    refuse_given("generate", **{name: others.pop(name, None) for name in _UNSUPPORTED})
    for name in others.keys() - _ENGINE_KEYWORDS:
        raise TypeError(f"generate got an unknown keyword {name!r}; sampling settings go in sampler=make_sampler(...)")
    request = _core.Request()
    request.prompt = prompt
    if cache is not None:
        cache._continue_with(model, request)
    if max_tokens >= 0:
        request.max_tokens = max_tokens
    request.sampling = _sampling(sampler, logits_processors)
    request.stop_strings = [stop] if isinstance(stop, str) else list(stop)
    if tokenizer is not None:
        request.stop_tokens = sorted(tokenizer.eos_token_ids.difference(tokenizer._native.stop_tokens()))
    if json_schema is not None:
        if tokenizer is None:
            raise TypeError("json_schema needs a tokenizer; use stream_generate")
        request.constrain(
            tokenizer._grammars, _schema_text(json_schema), tokenizer._native, tokenizer.chat_template or ""
        )
    return request


def _engine_settings(options: Mapping[str, Any]) -> _core.EngineSettings:
    """As in mlx-lm, a keyword that only qualifies another does nothing by itself."""
    settings = _core.EngineSettings()
    if options.get("kv_bits") not in (None, 16):
        for name in "kv_bits", "kv_group_size", "quantized_kv_start":
            setattr(settings, name, options.get(name))
    if options.get("draft") is not None:
        settings.draft = options["draft"]
        if options.get("num_draft_tokens") is not None:
            settings.num_draft_tokens = options["num_draft_tokens"]
    if options.get("mtp_head") is not None:
        settings.draft_model = os.fspath(options["mtp_head"])
    return settings


def _events(
    model: Model,
    tokenizer: Tokenizer | None,
    jobs: Sequence[tuple[_core.Request, PromptCache | None]],
    prefill_step_size: int | None,
    options: Mapping[str, Any],
    batch_size: int = 1,
) -> Iterator[tuple[int, _core.Event]]:
    """Each event with the index of its job. A cache always holds the tokens that have been yielded."""
    if prefill_step_size is not None and prefill_step_size < 1:
        raise ValueError(f"prefill_step_size is {prefill_step_size}; give at least 1")
    native = tokenizer._native if tokenizer is not None else None
    generation = _core.Generation(model._native, native, batch_size, prefill_step_size, _engine_settings(options))
    indices = {generation.add(request): index for index, (request, _) in enumerate(jobs)}
    while events := generation.next_events():
        for event in events:
            request, cache = jobs[indices[event.id]]
            if cache is not None:
                cache._record(model, request, event)
            if event.token >= 0:
                yield indices[event.id], event


def _response(event: _core.Event, prompt_tokens: int) -> GenerationResponse:
    usage = event.usage
    return GenerationResponse(
        text=event.text,
        token=event.token,
        logprobs=memoryview(event.logprob_bytes()).cast("f"),
        from_draft=event.from_draft,
        prompt_tokens=prompt_tokens,
        prompt_tps=_rate(usage.prompt_tokens - usage.cached_tokens, usage.prompt_seconds),
        generation_tokens=usage.generated_tokens,
        generation_tps=_rate(usage.generated_tokens - 1, usage.decode_seconds),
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
    prompt_cache: list[PromptCache] | None = None,
    json_schema: Any = None,
    **others: Any,
) -> Generator[GenerationResponse, None, None]:
    """Yields each token as it is made. No chat template is applied. max_tokens=-1 runs to the end of the context.

    The prompt continues what `prompt_cache` holds, and joins it with the answer. `json_schema` is a dict, JSON text or
    a pydantic model; after any thinking, the answer keeps to it. `draft` is "lookup" or "mtp", and changes only the
    speed. `kv_bits=8` halves the memory of keys and values.
    """
    refuse_given("generate", draft_model=draft_model)
    if max_tokens == 0:
        raise ValueError("max_tokens cannot be 0; use -1 for no limit")
    tokens, cache = _prompt_tokens(tokenizer, prompt), None if prompt_cache is None else _only_part(prompt_cache)
    others |= {"sampler": sampler, "logits_processors": logits_processors, "stop": stop, "json_schema": json_schema}
    request = _request(model, tokenizer, tokens, max_tokens, cache, **others)
    request.all_logprobs = bool(logprobs)
    for _, event in _events(model, tokenizer, [(request, cache)], prefill_step_size, others):
        yield _response(event, len(tokens))


def generate_step(
    prompt: Iterable[int],
    model: Model,
    *,
    max_tokens: int = 256,
    prompt_cache: list[PromptCache] | None = None,
    prefill_step_size: int | None = None,
    **options: Any,
) -> Generator[tuple[int, Sequence[float]], None, None]:
    """Yields each token with all log-probabilities, and stops at no end token. max_tokens=0 only fills the cache."""
    cache = None if prompt_cache is None else _only_part(prompt_cache)
    request = _request(model, None, _prompt_tokens(None, prompt), max_tokens, cache, **options)
    request.all_logprobs = True
    for _, event in _events(model, None, [(request, cache)], prefill_step_size, options):
        yield event.token, memoryview(event.logprob_bytes()).cast("f")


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


def batch_generate(
    model: Model,
    tokenizer: Tokenizer,
    prompts: Sequence[str | Iterable[int]],
    prompt_caches: Sequence[list[PromptCache] | None] | None = None,
    max_tokens: int | Sequence[int] = 128,
    verbose: bool = False,
    return_prompt_caches: bool = False,
    return_token_ids: bool = False,
    return_logprobs: bool = False,
    *,
    completion_batch_size: int = 32,
    prefill_batch_size: int = 8,
    prefill_step_size: int | None = None,
    **options: Any,
) -> BatchResponse:
    """Answers the prompts together, each exactly as generate would. The caches that are given stay as they are."""
    limits = [max_tokens] * len(prompts) if isinstance(max_tokens, int) else max_tokens
    starts = prompt_caches or [None] * len(prompts)
    if not len(prompts) == len(limits) == len(starts):
        raise ValueError("max_tokens and prompt_caches must have one item for each prompt")
    caches = [PromptCache() if start is None else _only_part(start).copy() for start in starts]
    tokens = [_prompt_tokens(tokenizer, prompt) for prompt in prompts]
    requests = [_request(model, tokenizer, *job, **options) for job in zip(tokens, limits, caches, strict=True)]
    for request in requests:
        request.keep_snapshot = bool(return_prompt_caches)
        if return_logprobs:
            request.top_logprobs = 0

    answers: list[list[_core.Event]] = [[] for _ in prompts]
    started = prompts_ended = time.perf_counter()
    jobs = [(request, cache if return_prompt_caches else None) for request, cache in zip(requests, caches, strict=True)]
    for index, event in _events(model, tokenizer, jobs, prefill_step_size, options, completion_batch_size):
        answers[index].append(event)
        if len(answers[index]) == 1 and index < completion_batch_size:
            prompts_ended = time.perf_counter()
    prompt_time, generation_time = prompts_ended - started, time.perf_counter() - prompts_ended
    read, written = sum(map(len, tokens)), sum(map(len, answers))
    stats = BatchStats(
        read,
        _rate(read, prompt_time),
        prompt_time,
        written,
        _rate(written, generation_time),
        generation_time,
        _core.peak_memory_bytes() / 1e9,
    )
    if verbose:
        print(f"[batch_generate] Prompt: {read} tokens, {stats.prompt_tps:.3f} tokens-per-sec")
        print(f"[batch_generate] Generation: {written} tokens, {stats.generation_tps:.3f} tokens-per-sec")
        print(f"[batch_generate] Peak memory: {stats.peak_memory:.3f} GB")
    kept = [[event for event in answer if not event.is_stop_token] for answer in answers]
    return BatchResponse(
        ["".join(event.text for event in answer) for answer in answers],
        stats,
        [[cache] for cache in caches] if return_prompt_caches else None,
        [[event.token for event in answer] for answer in kept] if return_token_ids else None,
        [[event.logprob for event in answer] for answer in kept] if return_logprobs else None,
    )
