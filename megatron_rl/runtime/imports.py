"""Faster imports of large packages such as torch, Transformers and Megatron."""

import atexit
import contextlib
import gc
import random
from collections.abc import Iterator


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """Turn the garbage collector off during a block of imports, and freeze what they create.

    Imported objects live until the process exits, so scanning them for cycles only wastes time.
    After the block, the collector runs again but skips every object that exists by then.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        # Some builds of Triton would report their frozen objects as leaks at exit, on every rank.
        atexit.register(gc.unfreeze)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Put the state of `random` back after a block, since some libraries draw from it on import."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)
