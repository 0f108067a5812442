"""Training goes on while a checkpoint is written, and every ending of a run waits for the write.

No test here is timed. The disk is held back until something has happened that can only happen if
training goes on, or if the run waits. `test_resume.py` resumes after a kill in such a write.
"""

import contextlib
import errno
import os
import time
from concurrent.futures import Future
from unittest import mock

import pytest

import megatron_rl
from megatron_rl import RunError
from megatron_rl.checkpoint import torch_dist
from megatron_rl.checkpoint.checksummed_file import ChecksummedFile
from megatron_rl.checkpoint.manifest import Manifest
from megatron_rl.checkpoint.writer_thread import WriterThread
from megatron_rl.engine import checkpointing
from megatron_rl.engine.trainable import Trainable
from megatron_rl.inference.sampler import Sampler
from megatron_rl.monitor.progress import Progress
from megatron_rl.monitor.record import read_metrics
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.orchestrator.stopping import StopRequests
from megatron_rl.runtime.host_memory import MemoryRequest
from tests.support.commands import wait_until
from tests.support.outcomes import train_on_this_rank
from tests.support.ranks import rank_errors, reuses_ranks, run_ranks
from tests.support.runs import file_config, merge
from tests.support.steps import after_each_step, saved_checkpoints, touch_stop_file, writer_threads


@pytest.fixture
def settings(tiny_model, rollout_file, tmp_path):
    def make(name="run", **changes):
        base = {"checkpoint": {"every": 2, "keep": 9}, "train": {"steps": 5}}
        inputs = tiny_model(), rollout_file("single_turn"), tmp_path / name
        return file_config(*inputs, **merge(base, changes))

    return make


@contextlib.contextmanager
def _step_2_held_back(config):
    """Let no rank write a tensor of step 2 until some rank waits for that write."""
    is_awaited = config.output_dir / "awaited"
    write_blocks = torch_dist.write_blocks
    wait = WriterThread.wait

    def wait_and_write(file, blocks):
        wait_until(is_awaited.exists, deadline=60)
        return write_blocks(file, blocks)

    def release_and_wait(writer):
        is_awaited.touch()
        wait(writer)

    with (
        mock.patch.object(torch_dist, "write_blocks", wait_and_write),
        mock.patch.object(WriterThread, "wait", release_and_wait),
    ):
        yield


def _is_last_rank():
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


@reuses_ranks
def _train_two_steps_ahead_of_the_disk(config):
    """Hold the save of step 2 back, and keep the main thread busy until step 4 is saved.

    Returns:
        Each line that announced a save, with the newest checkpoint and the last step at the time.
    """
    announcements = []

    def say(_, text):
        if text.startswith("saved"):
            steps = len(read_metrics(config.output_dir))
            announcements.append((text, saved_checkpoints(config)[-1], steps))

    def wait_without_a_command(run):
        if run.step == 5:
            wait_until(lambda: "step_4" in saved_checkpoints(config), deadline=60)

    with (
        _step_2_held_back(config),
        after_each_step(wait_without_a_command),
        mock.patch.object(Progress, "say", say),
    ):
        megatron_rl.train(config)
    return announcements


def contents(config, step):
    """Verify a checkpoint, and return its data files' checksums and its place in the run."""
    folder = config.output_dir / "checkpoints" / f"step_{step}"
    manifest = Manifest.read(folder)
    manifest.verify(folder)
    data = {name: crc for name, crc in manifest.checksums.items() if name.endswith(".distcp")}
    return data, manifest.progress | {"settings": None}


@pytest.mark.parametrize(
    ("ranks", "changes"),
    [(1, {}), (2, {"model": {"dtype": "bfloat16"}, "optimizer": {"offload": True}})],
)
def test_a_checkpoint_holds_its_own_step_although_training_has_gone_on(ranks, changes, settings):
    config = settings(**changes)
    waiting = settings("waiting", checkpoint={"background": False}, **changes)
    announcements, *_ = run_ranks(ranks, _train_two_steps_ahead_of_the_disk, config)
    run_ranks(ranks, megatron_rl.train, waiting)

    assert announcements == [
        ("saved step 2", "step_2", 4),  # Training went on until the next save was due.
        ("saved step 4", "step_4", mock.ANY),
        ("saved step 5", "step_5", 5),
    ]
    assert saved_checkpoints(config) == saved_checkpoints(waiting)
    assert contents(config, 2) == contents(waiting, 2)
    assert contents(config, 2)[0] != contents(config, 4)[0]
    pauses = [step["time_checkpoint"] > 0 for step in read_metrics(config.output_dir)]
    assert pauses == [False, False, True, False, True]


def _at_step_3(action):
    return after_each_step(lambda run: action(run) if run.step == 3 else None)


def _stop_request():
    return _at_step_3(touch_stop_file)


def _error_between_steps():
    return _at_step_3(mock.Mock(side_effect=RunError("its own words")))


def _interrupt():
    return _at_step_3(mock.Mock(side_effect=KeyboardInterrupt))


def _error_of_the_last_rank_alone():
    apply = Trainable.apply

    def fail_in_step_3(trainable, *arguments):
        if trainable.updates == 2 and _is_last_rank():
            raise MemoryError("its own words")
        apply(trainable, *arguments)

    return mock.patch.object(Trainable, "apply", fail_in_step_3)


def _end_with_step_2_in_flight(config, ending):
    with _step_2_held_back(config), ending():
        megatron_rl.train(config)


@reuses_ranks
def _end_in_order_with_step_2_in_flight(config, ending):
    with contextlib.suppress(RunError, KeyboardInterrupt):
        _end_with_step_2_in_flight(config, ending)
    return len(writer_threads())


@pytest.mark.parametrize(
    ("ranks", "ending", "saved"),
    [
        (2, _stop_request, ["step_2", "step_3"]),
        (2, _error_between_steps, ["step_2", "step_3"]),
        (1, _interrupt, []),
    ],
)
def test_a_run_that_ends_early_leaves_no_save_in_flight(ranks, ending, saved, settings):
    config = settings()
    assert run_ranks(ranks, _end_in_order_with_step_2_in_flight, config, ending) == [0] * ranks
    assert saved_checkpoints(config) == saved
    assert len(read_metrics(config.output_dir)) == 3


def test_a_rank_that_fails_alone_first_completes_the_save_in_flight(settings):
    config = settings()
    for error in rank_errors(2, _end_with_step_2_in_flight, config, _error_of_the_last_rank_alone):
        assert "its own words" in str(error)
    assert saved_checkpoints(config) == ["step_2"]
    contents(config, 2)


def _fail_while_rank_0_waits_for_rollouts(config):
    """Step 3's batch never comes, and the last rank's disk fails once rank 0 waits for it."""
    is_waiting = config.output_dir / "waiting"
    wait_for = Sampler.wait_for

    def touch_and_wait(sampler, future):
        is_waiting.touch()
        return wait_for(sampler, future)

    def withhold_the_batch(run):
        if run.step == 2:
            Loader.next_batch = lambda _: Future()
            Sampler.wait_for = touch_and_wait

    def fail(*_):
        wait_until(is_waiting.exists, deadline=60)
        raise OSError(errno.ENOSPC, "No space left on device")

    if _is_last_rank():
        ChecksummedFile.write = fail
    with after_each_step(withhold_the_batch):
        megatron_rl.train(config)


def test_a_failed_write_on_one_rank_ends_the_run_without_waiting_for_rollouts(settings):
    config = settings()
    for error in rank_errors(2, _fail_while_rank_0_waits_for_rollouts, config, deadline=90):
        assert "step_2: No space left on device" in str(error)
    assert saved_checkpoints(config) == []


def test_the_time_limit_leaves_time_to_save(settings):
    config = settings(train={"max_minutes": 60})
    requests = StopRequests(config, mock.Mock(received=lambda: None), started=time.time())
    assert requests.reason(seconds_to_save=0) is None
    assert requests.reason(seconds_to_save=3600) == "train.max_minutes"


def _no_room_by_the_estimate():
    return mock.patch.object(MemoryRequest, "of", lambda nbytes: MemoryRequest(nbytes, 0, {"x": 9}))


def _refused_allocation():
    return mock.patch.object(checkpointing, "_host_copy", side_effect=RuntimeError("x has no room"))


@reuses_ranks
def _train_short_of_memory_on_the_last_rank(config, shortage):
    """Return the warnings, and how many writers were left after each save of this rank."""
    writers_left = []
    save = checkpointing.Checkpointer.save

    def save_and_count(*arguments):
        outcome = save(*arguments)
        writers_left.append(len(writer_threads()))
        return outcome

    with (
        shortage() if _is_last_rank() else contextlib.nullcontext(),
        mock.patch.object(checkpointing.Checkpointer, "save", save_and_count),
    ):
        return train_on_this_rank(config), writers_left


@pytest.mark.parametrize("shortage", [_no_room_by_the_estimate, _refused_allocation])
def test_all_ranks_wait_for_the_write_if_one_has_no_room_for_a_copy(shortage, settings):
    config = settings(checkpoint={"every": 1}, train={"steps": 3})
    results = run_ranks(2, _train_short_of_memory_on_the_last_rank, config, shortage)
    warnings, writers_left = zip(*results, strict=True)
    assert warnings[0].count("host memory cannot hold a copy") == 1
    assert "x has" in warnings[0]
    assert writers_left == ([0, 0, 0], [0, 0, 0])
    assert saved_checkpoints(config) == ["step_1", "step_2", "step_3"]
