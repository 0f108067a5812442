"""Protects `output_dir`: from a second run, and its existing files from being overwritten."""

import contextlib
import fcntl
import logging
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from megatron_rl.checkpoint.exports import ADAPTER, MODEL, name_for_best
from megatron_rl.checkpoint.store import saved_steps
from megatron_rl.config import Config
from megatron_rl.monitor.record import saved_config
from megatron_rl.runtime.activity import waiting
from megatron_rl.runtime.errors import UserError, writing
from megatron_rl.runtime.outcome import RESTART_VARIABLE

log = logging.getLogger(__name__)

LOCK = ".lock"
# A network file system frees the lock of a lost node only when that node's lease has run out.
SECONDS_FOR_LOST_LOCK = 300
POLL_SECONDS = 0.5


def check_output_dir(config: Config) -> None:
    """Raise a `UserError` if a new run would overwrite a model or a user's file in `output_dir`."""
    folder = config.output_dir
    if config.checkpoint.keep_best:
        _refuse_start_from_best_export(config)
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
    names += ["evals/step_*.jsonl"] * config.has_held_out_data
    for name in names:
        for path in folder.glob(name):
            raise UserError(
                f"{path} is not from a run in this folder, and this one would write over it: "
                "choose another output_dir"
            )


def _refuse_start_from_best_export(config: Config) -> None:
    """Refuse a starting model that `checkpoint.keep_best` would replace, as a resume needs it."""
    lora = config.model.lora
    for kind, start in {MODEL: config.model.path, ADAPTER: lora and lora.path}.items():
        folder = config.output_dir / name_for_best(kind)
        if start and Path(start).expanduser().resolve().is_relative_to(folder.resolve()):
            raise UserError(
                f"checkpoint.keep_best would replace {folder}, which the run starts from: "
                "choose another output_dir"
            )


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock a run's folder for the length of the block, and refuse it if another run has the lock.

    The operating system frees the lock when its holder dies, so a stale lock cannot remain. That
    can take a while on a lost node, so a job that a launch script has restarted waits for it.
    """
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            _lock(descriptor, SECONDS_FOR_LOST_LOCK if RESTART_VARIABLE in os.environ else 0)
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


def _lock(descriptor: int, seconds: float) -> None:
    """Lock a file, and raise `BlockingIOError` if another process keeps the lock for `seconds`."""
    for attempt in range(int(seconds / POLL_SECONDS)):
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if attempt == 0:
            log.warning(f"waiting up to {seconds:g} s for the failed start's lock on output_dir")
        with waiting():
            time.sleep(POLL_SECONDS)
    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
