"""Importing torch, Transformers and Megatron in half the time."""

import atexit
import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """What imports make is there to stay, and the collector would scan it again and again."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Or some builds of Triton list their frozen objects as leaks, on every rank.
        atexit.register(gc.unfreeze)
