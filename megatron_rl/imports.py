"""Importing torch, Transformers and Megatron in half the time."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Imports make a million lasting objects, which the collector would scan again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
