"""Quantize models into stock MLX checkpoints, judge them and run them, through mlx-lm's functions."""

from . import _core
from ._jobs import build, convert, evaluate, quantize
from .generate import BatchResponse, GenerationResponse, batch_generate, generate, stream_generate
from .sample_utils import make_logits_processors, make_sampler
from .tokenizer_utils import Tokenizer
from .utils import Model, load

__version__: str = _core.version
__all__ = [
    "BatchResponse",
    "GenerationResponse",
    "Model",
    "Tokenizer",
    "__version__",
    "batch_generate",
    "build",
    "convert",
    "evaluate",
    "generate",
    "load",
    "make_logits_processors",
    "make_sampler",
    "quantize",
    "stream_generate",
]
