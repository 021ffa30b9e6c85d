"""The simulated embedding models: what each takes, and the vectors that they make up."""

import hashlib
import math
import re
from collections.abc import Container
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .records import ModelRequest, Result, Tokens
from .wire import Rejection


class Embedder(NamedTuple):
    pattern: str
    dimensions: int = 384
    sizes: Container[int] = range(1, 8193)
    """The dimensions that can be asked for."""
    most_tokens: int = 8192
    rescales: bool = True
    """Whether a shortened vector has unit length."""


_EMBEDDERS = [
    Embedder(r"text-embedding-3-small", 1536, range(1, 1537)),
    Embedder(r"text-embedding-3-large", 3072, range(1, 3073)),
    Embedder(r"text-embedding-ada", 1536, ()),
    Embedder(r"gemini-embedding-001", 3072, range(1, 3073), 2048, rescales=False),
    Embedder(r"gemini-embedding-2", 3072, range(1, 3073)),
    Embedder(r"mistral-embed", 1024, ()),
    Embedder(r"codestral-embed", 1536, range(1, 3073)),
    Embedder(r"titan-embed-text-v2", 1024, (256, 512, 1024)),
]


def simulated_vector(text: str, dimensions: int) -> NDArray[np.float32]:
    """The vector that the simulator makes up for a text. It has unit length, and says nothing of the text's meaning."""
    noise = hashlib.shake_128(text.encode(errors="replace")).digest(2 * dimensions)
    # The half keeps every number from 0, so that even a single one has a length.
    vector: NDArray[np.float64] = np.frombuffer(noise, "<i2") + 0.5
    return (vector / math.sqrt(vector @ vector)).astype(np.float32)


@lru_cache(maxsize=256)
def embedder_of(model: str) -> Embedder:
    return next((each for each in _EMBEDDERS if re.search(each.pattern, model)), Embedder(""))


def size_refusal(model: str, dimensions: int | None) -> Rejection | None:
    if dimensions is None or dimensions in embedder_of(model).sizes:
        return None
    return Rejection(400, f"The model {model} does not support {dimensions} dimensions.", "invalid_value")


def fill(result: Result, request: ModelRequest, most_tokens: int) -> None:
    """Complete `result` from its `answer`. A longer input than `most_tokens` is cut."""
    answer, tokens, text = result.answer, request.prompt_tokens, request.prompt
    if tokens > most_tokens:
        tokens, text = most_tokens, text.encode(errors="replace")[: most_tokens * 4].decode(errors="ignore")
    result.outcome = "succeeded"
    result.tokens = Tokens(tokens if answer.input_tokens is None else answer.input_tokens)
    if isinstance(answer.text, list | np.ndarray):
        result.vector = np.asarray(answer.text, np.float64)
        return
    embedder = embedder_of(result.model)
    dimensions = request.settings.dimensions or embedder.dimensions
    result.vector = simulated_vector(text, dimensions)
    if not embedder.rescales:
        result.vector *= math.sqrt(dimensions / embedder.dimensions)
