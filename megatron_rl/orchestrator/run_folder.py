"""Protects `output_dir`: from a second run, and its existing files from being overwritten."""

import contextlib
import fcntl
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path

from megatron_rl.checkpoint.exports import ADAPTER, MODEL
from megatron_rl.checkpoint.store import saved_steps
from megatron_rl.config import Config
from megatron_rl.monitor.record import saved_config
from megatron_rl.runtime.errors import UserError, writing

log = logging.getLogger(__name__)

LOCK = ".lock"


def check_output_dir(config: Config) -> None:
    """Raise a `UserError` if a new run would overwrite a model or a user's file in `output_dir`."""
    folder = config.output_dir
    if saved_steps(folder / "checkpoints"):
        return
    lora = config.model.lora
    is_start = lora and lora.path and Path(lora.path).resolve() == (folder / ADAPTER).resolve()
    if (folder / MODEL).exists() or (lora and (folder / ADAPTER).exists() and not is_start):
        raise UserError(
            f"{folder} holds a trained model and no checkpoint to resume from: "
            "choose another output_dir, or remove it"
        )
    if (folder / LOCK).exists() or saved_config(folder):
        return
    names = ["metrics.jsonl", "traces/step_*.json", "server_weights"]
    names += ["rollouts/step_*.jsonl"] * config.rollout.save
    names += ["evals/step_*.jsonl"] * bool(config.data.eval_sets)
    for name in names:
        for path in folder.glob(name):
            raise UserError(
                f"{path} is not from a run in this folder, and this one would write over it: "
                "choose another output_dir"
            )


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock a run's folder for the length of the block, and refuse it if another run has the lock.

    The operating system frees the lock when its holder dies, so a stale lock cannot remain.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.read(descriptor, 200).decode(errors="replace").strip()
            raise UserError(
                f"another run is using {folder} ({holder}): end it, or choose another output_dir"
            ) from None
        except OSError as error:
            log.warning(f"cannot lock {folder} ({error.strerror}): start no second run in it")
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, 0)
            os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode())
        yield
    finally:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child would otherwise keep the lock.
        os.close(descriptor)
