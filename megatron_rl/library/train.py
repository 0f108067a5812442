"""`megatron_rl.train`, for scripts and notebooks."""

import os
import signal
import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle

from megatron_rl.config import Config
from megatron_rl.config.loading import given_settings, validate_config
from megatron_rl.config.prompts import GivenRows
from megatron_rl.config.section import Section
from megatron_rl.data.files.arrow_rows import is_dataset
from megatron_rl.library.launched_ranks import refuse_on_rank_zero_alone
from megatron_rl.monitor.record import read_metrics
from megatron_rl.runtime.ending import LAUNCHER_VARIABLE
from megatron_rl.runtime.errors import RunError, UserError
from megatron_rl.runtime.imports import keeping_random_state
from megatron_rl.runtime.launcher import check_nproc
from megatron_rl.runtime.messages import hide_megatron_warnings

Reward = str | Callable[..., Any] | Mapping[Any, Any]

# When the ranks fail, their error is looked for in this many of their last lines of output.
_LAST_LINES = 200


@keeping_random_state()
def train(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    data: Any = None,
    eval_data: Any = None,
    rewards: Reward | Sequence[Reward] | None = None,
    tools: Sequence[str | Callable[..., Any]] | None = None,
    environment_factory: str | Callable[..., Any] | Mapping[Any, Any] | None = None,
    nproc: int = 1,
) -> list[dict[str, Any]]:
    """Train, or resume if `output_dir` holds a checkpoint.

    Under a launcher such as torchrun or Slurm, call it on every rank.

    Args:
        config: A `Config`, a dict with the keys of a YAML config, or the path of one. Wherever a
            config names a function or a class, a dict may hold the object itself. The `path` and
            `eval_path` in a task's `data` may be anything that `data` and `eval_data` take.
        data: The prompts, as a list of dicts, a `datasets.Dataset` or a path. For SFT these are
            the examples, and for DPO the pairs. They replace the data that the config names.
        eval_data: Held-out rows of the same kind and forms, or a dict of several sets by name.
        rewards: One or more reward functions or built-in names, which replace the config's.
        tools: Functions that the model may call, as in TRL. They replace `rollout.tools`.
        environment_factory: A callable that returns an environment, or a dict of them by name, as
            in TRL. It replaces `rollout.environment_factory`.
        nproc: Without a launcher, the number of ranks to start on this machine.

    Returns:
        The metrics of each step of the run, as in `metrics.jsonl`.

    Raises:
        UserError: The config or the data has a mistake.
        RunError: The run could not go on, for example because a disk is full.

    Example:
        def is_short(completions, **_):
            return [float(len(text) < 20) for text in completions]

        config = {"output_dir": "runs/short", "model": {"path": "Qwen/Qwen3-0.6B"}}
        metrics = megatron_rl.train(config, data=[{"prompt": "Hello"}], rewards=is_short)
    """
    check_nproc(nproc)
    refuse_on_rank_zero_alone()
    episodes = {"tools": tools, "environment_factory": environment_factory}
    rollout = {key: value for key, value in episodes.items() if value is not None}
    settings = _settings(config, data, eval_data, rewards, rollout)
    if nproc > 1:
        _train_on_local_ranks(settings, nproc)
        return read_metrics(settings.output_dir)
    hide_megatron_warnings()
    from megatron_rl.orchestrator import start  # Only a rank needs torch and Megatron.

    return start.train(settings)


def _settings(
    config: Any, data: Any, eval_data: Any, rewards: Any, rollout: dict[str, Any]
) -> Config:
    is_complete = data is None and eval_data is None and rewards is None and not rollout
    if isinstance(config, Config) and is_complete:
        return config
    values, origin = given_settings(config)
    if rollout and not isinstance(values.get("rollout"), str):  # Validation refuses a string.
        values["rollout"] = dict(values.get("rollout") or {}) | rollout
    sources = {}
    if data is not None and _reads_rows(values, rewards):
        rows = {"source": "file", "path": _source(data, "data")}
        values["rollout"] = dict(values.get("rollout") or {}) | rows
    elif data is not None:
        sources["path"] = _source(data, "data")
    if eval_data is not None:
        sources["eval_path"] = _held_out(eval_data, "eval_data")
    if sources and not isinstance(values.get("data"), str):  # Validation refuses a string.
        values["data"] = dict(values.get("data") or {}) | sources
    if isinstance(values.get("tasks"), Mapping):
        values["tasks"] = {name: _with_rows(name, task) for name, task in values["tasks"].items()}
    if rewards is not None:
        values["rewards"] = list(rewards) if isinstance(rewards, list | tuple) else [rewards]
    return validate_config(values, origin)


def _with_rows(name: str, task: Any) -> Any:
    """Return a task's settings, with any rows in its `path` and `eval_path` made into sources."""
    if not isinstance(task, Mapping) or not isinstance(task.get("data"), Mapping):
        return task
    data = dict(task["data"])
    if data.get("path") is not None:
        data["path"] = _source(data["path"], f"tasks.{name}.data.path")
    if data.get("eval_path") is not None:
        data["eval_path"] = _held_out(data["eval_path"], f"tasks.{name}.data.eval_path")
    return {**task, "data": data}


def _reads_rows(values: dict[str, Any], rewards: Any) -> bool:
    """Return whether the data is examples or finished rollouts, and not prompts to sample from."""
    sections = [values.get(name) or {} for name in ("loss", "rollout")]
    if not all(isinstance(section, Mapping | Section) for section in sections):
        return False  # Validation will refuse the config.
    loss, rollout = map(dict, sections)
    players = ("environment", "environment_factory", "agent")
    is_rewarded = rewards or values.get("rewards") or any(map(rollout.get, players))
    is_rewarded = is_rewarded or values.get("tasks")
    if loss.get("policy") == "dpo":  # `Config` moves the pairs from `data.path` to `rollout.path`.
        return rollout.get("path") is not None
    return rollout.get("source") == "file" or (loss.get("policy") == "sft" and not is_rewarded)


def _held_out(eval_data: Any, argument: str) -> Any:
    """Turn `eval_data` into a value for `data.eval_path`: one set, or several by name.

    A `DatasetDict` with a `train` split counts as one set, of which the test split is used.
    """
    if not isinstance(eval_data, Mapping) or (is_dataset(eval_data) and "train" in eval_data):
        return _source(eval_data, argument)
    return {name: _source(rows, f"{argument}[{name!r}]") for name, rows in eval_data.items()}


def _source(rows: Any, argument: str) -> Any:
    return rows if isinstance(rows, str | os.PathLike) else GivenRows(rows, argument)


def _train_on_local_ranks(config: Config, processes: int) -> None:
    """Train in new processes, which get the pickled config and never import the user's script."""
    try:
        pickled = cloudpickle.dumps(config)
    except UserError:
        raise
    except Exception as error:  # An object's `__reduce__` can raise anything.
        raise UserError(f"the data or an option cannot be sent to the ranks: {error}") from error
    variables = {"PYTHONPATH": os.pathsep.join(sys.path), LAUNCHER_VARIABLE: str(os.getpid())}
    with tempfile.TemporaryDirectory() as folder:  # Only this user can write to it.
        path = Path(folder) / "config.pickle"
        path.write_bytes(pickled)
        launcher = subprocess.Popen(
            [sys.executable, "-m", "megatron_rl", "train-given", path, f"--nproc={processes}"],
            env=os.environ | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        )
        with launcher:
            last_lines = _relay_output(launcher)
    if launcher.returncode:
        _, found, cause = last_lines.rpartition("\nerror: ")
        failure = UserError if launcher.returncode == UserError.exit_status else RunError
        raise failure(cause.strip() if found else "the ranks failed, with the error above")


def _relay_output(launcher: subprocess.Popen[str]) -> str:
    """Copy the ranks' output to `sys.stdout`, which a notebook shows, and return its last lines.

    The first Ctrl-C asks the ranks to finish their step and save. The second kills them.
    """
    assert launcher.stdout is not None
    last_lines = deque(["\n"], maxlen=_LAST_LINES)
    is_interrupted = False
    while True:
        try:
            for line in launcher.stdout:
                print(line, end="", flush=True)
                last_lines.append(line)
            break
        except KeyboardInterrupt:
            if is_interrupted:
                launcher.kill()  # Its ranks end with it.
                raise
            is_interrupted = True
            launcher.send_signal(signal.SIGINT)
    if is_interrupted and launcher.wait() == 128 + signal.SIGINT:
        launcher.returncode = 0  # As on one rank, a run that was asked to stop just returns.
    return "".join(last_lines)
