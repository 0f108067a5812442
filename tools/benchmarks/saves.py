"""Measure the time that training loses to a checkpoint, on a disk that needs ten steps for it.

A run takes one step to warm up and 11 timed steps, starts a save, and takes 11 more. The loss is
the extra time of the second 11. The disk is a real one, and the writer sleeps between tensors to
slow it down. The peer is the same run with `checkpoint.background: false`.

Run it on an idle machine, since the loss is a small difference between two large times.
"""

import statistics
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import numpy as np

STEPS_PER_SAVE = 10
TIMED_STEPS = 11


def paced(blocks: Iterable[Any], seconds: float) -> Iterator[Any]:
    """Yield a checkpoint's blocks at the steady rate at which all of them take this long."""
    blocks = list(blocks)
    total_bytes = sum(block.data.nbytes for block in blocks)
    due = time.perf_counter()
    for block in blocks:
        yield block
        due += seconds * block.data.nbytes / total_bytes
        time.sleep(max(due - time.perf_counter(), 0))


def train_with_one_save(folder: Path, options: Namespace, background: bool) -> harness.Measurement:
    """Return the times of the steps before a save, and what the save cost in units of a step."""
    import megatron_rl
    from megatron_rl.checkpoint import torch_dist
    from megatron_rl.checkpoint.store import CheckpointStore
    from megatron_rl.orchestrator.run import Run

    step_ends: list[float] = []
    write_times: dict[str, float] = {}
    report = Run.report
    write_blocks = torch_dist.write_blocks
    save = CheckpointStore.save

    def report_and_time(run: Run) -> None:
        report(run)
        step_ends.append(harness.now())

    def write_slowly(file: Any, blocks: Iterable[Any]) -> Any:
        seconds = STEPS_PER_SAVE * statistics.mean(np.diff(step_ends[: TIMED_STEPS + 1]))
        return write_blocks(file, paced(blocks, seconds))

    def save_and_time(*arguments: Any) -> None:
        started = time.perf_counter()
        save(*arguments)
        write_times["write"] = time.perf_counter() - started
        write_times["CPU time of the write"] = time.thread_time()

    ids = np.random.default_rng(0).integers(1, 1000, (2, options.tokens // 2)).tolist()
    rows = [
        {"group_id": 0, "prompt_ids": row[:1], "response_ids": row[1:], "reward": reward}
        for reward, row in enumerate(ids)
    ]
    settings = {
        "output_dir": folder,
        "model": {"path": options.model, "dtype": options.dtype},
        "rollout": {"source": "file", "groups_per_step": 1},
        "train": {"steps": 1 + 2 * TIMED_STEPS, "preflight": False},
        "checkpoint": {"every": 1 + TIMED_STEPS, "background": background},
        "report": {"every": 0},
    }
    with (
        mock.patch.object(Run, "report", report_and_time),
        mock.patch.object(torch_dist, "write_blocks", write_slowly),
        mock.patch.object(CheckpointStore, "save", save_and_time),
        # No training follows the final checkpoint and the export, so they are left out.
        mock.patch.object(Run, "save"),
        mock.patch.object(Run, "export"),
    ):
        metrics = megatron_rl.train(settings, data=rows)
    before, after = np.split(np.diff(step_ends), 2)
    seconds = {
        "lost": after.sum() - before.sum(),
        "pause": sum(step["time_checkpoint"] for step in metrics),
        **write_times,
    }
    return before.tolist(), {name: value / before.mean() for name, value in seconds.items()}


def main() -> None:
    """Run the benchmark with background saves and without, and print each one's cost in steps."""
    parser = harness.model_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=768, help="the number of tokens in a step")
    parser.set_defaults(repeats=1)
    with harness.parse_with_weights(parser) as options:
        for name, background in {"in the background": True, "training waits": False}.items():
            for _ in range(options.repeats):
                result = harness.run(name, train_with_one_save, options, background)
                costs = ", ".join(f"{part} {steps:.2f}" for part, steps in result.details.items())
                print(f"    in steps: {costs}", flush=True)


if __name__ == "__main__":
    main()
