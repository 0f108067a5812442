"""Finished steps are saved whenever the ranks can, and a resume goes on from where they ended."""

import json
import os
import signal
from types import SimpleNamespace
from unittest import mock

import pytest

from megatron_rl.checkpoint.convert import convert
from megatron_rl.config.training import CheckpointConfig
from megatron_rl.model.distributed.network import Network
from megatron_rl.monitor.record import read_metrics as read_metrics_so_far
from megatron_rl.orchestrator import save_schedule
from megatron_rl.sources import prompts as prompts_module
from tests.support.compare import assert_tensors_match
from tests.support.outcomes import shared_errors, train, train_on_this_rank
from tests.support.ranks import rank_errors, reuses_ranks, run_ranks
from tests.support.rollouts import write
from tests.support.runs import (
    merge,
    read_metrics,
    read_model_weights,
    sampling_config,
    saved_rows,
)
from tests.support.steps import kill_this_rank, saved_checkpoints, touch_stop_file

HOOKS = """
import sys, time

def reward(completions, trainer_state, until=99):
    if trainer_state.global_step >= until:
        raise ConnectionResetError("the service is down")
    return [len(set(str(text))) for text in completions]

groups = 0

def fails_at_step_4(group, how):
    global groups
    groups += 1
    while groups > 5:
        if how == "exits":
            sys.exit(0)
        try:
            time.sleep(600)
        except Exception:
            pass
    return group

def drops_odd_rows(group):
    return [] if int(group[0].group_id.rpartition(":")[2]) % 2 else group
"""


@pytest.fixture
def sampled(tiny_model, prompts, tmp_path):
    (tmp_path / "user.py").write_text(HOOKS)

    def make(path=prompts, name="run", **changes):
        named = json.loads(json.dumps(changes).replace("user:", f"{tmp_path}/user.py:"))
        base = {"checkpoint": {"every": 50}}
        return sampling_config(tiny_model(), path, tmp_path / name, **merge(base, named))

    return make


def _hang_up(run):
    os.kill(os.getpid(), signal.SIGHUP)


def _close_the_output(run):
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)
    run.progress.say("to nobody")


def _block_the_export(run):
    (run.config.output_dir / "hf_steps").touch()


def _run_out_of_memory(run):
    Network.run_schedule = mock.Mock(side_effect=MemoryError("its own words"))


def filtered(how):
    return {"rollout": {"filters": [{"user:fails_at_step_4": {"how": how}}], "hook_timeout": 1}}


@pytest.mark.parametrize(
    ("ranks", "changes", "action", "words"),
    [
        (2, {}, _hang_up, None),
        (2, {}, _close_the_output, None),
        (2, filtered("exits"), None, "SystemExit: 0"),
        (2, filtered("hangs"), None, r"time.sleep(600)" "\nthe filter `fails_at_step_4` was ended"),
        (1, {}, _run_out_of_memory, "its own words"),
        (
            2,
            {"rewards": [{"user:reward": {"until": 3}}], "rollout": {"groups_per_step": 5}},
            None,
            "the service is down",
        ),
    ],
)
def test_healthy_ranks_save_the_finished_steps(ranks, changes, action, words, sampled, settings):
    make_config = sampled if changes else settings  # A run that does not sample is much cheaper.
    config = make_config(**changes, train={"steps": 9})
    for error in rank_errors(ranks, train_on_this_rank, config, action and 3, action):
        assert error is None if words is None else words in str(error)
    assert saved_checkpoints(config) == ["step_3"]
    assert [step["step"] for step in read_metrics(config.output_dir)] == [1, 2, 3]


def test_a_failed_export_saves_its_step_and_is_written_by_the_resume(settings):
    config = settings(train={"steps": 4}, checkpoint={"hf_every": 3})
    for error in shared_errors(2, config, 3, _block_the_export):
        assert "cannot write" in str(error)
    assert saved_checkpoints(config) == ["step_3"]
    assert [step["step"] for step in read_metrics(config.output_dir)] == [1, 2, 3]

    (config.output_dir / "hf_steps").unlink()
    train(config)
    convert(str(config.output_dir / "checkpoints" / "step_3"), config.output_dir / "saved", "hf")
    exported = read_model_weights(config.output_dir / "hf_steps" / "step_3")
    assert_tensors_match(exported, read_model_weights(config.output_dir / "saved"), "weights", 0)


def test_a_step_that_is_half_applied_is_never_saved(settings):
    config = settings(train={"steps": 3, "minibatches": 2})
    (error,) = rank_errors(1, train_on_this_rank, config, 1, _fail_in_the_second_update)
    assert isinstance(error, MemoryError)
    assert not (config.output_dir / "checkpoints").exists()


def _fail_in_the_second_update(run):
    forward_backward = run.engine.forward_backward

    def fail_after_the_first(minibatch):
        if minibatch > 0:
            raise MemoryError
        return forward_backward(minibatch)

    run.engine.forward_backward = fail_after_the_first


def rates(config):
    return [step["lr"] / config.optimizer.lr for step in read_metrics(config.output_dir)]


@pytest.mark.parametrize("as_released", [False, True])
def test_the_lr_schedule_keeps_its_place_after_a_resume_with_fewer_minibatches(
    as_released, settings
):
    def config(minibatches, **changes):
        train = {"steps": 4, "minibatches": minibatches}
        return settings(optimizer={"schedule": "linear"}, train=train, **changes)

    train(config(4), 2, touch_stop_file)
    if as_released:
        path = config(4).output_dir / "checkpoints" / "step_2" / "megatron_rl.json"
        manifest = json.loads(path.read_text())
        kept = {key: manifest["progress"][key] for key in ("step", "data_position", "updates")}
        released = {"format_version": 1, "progress": kept | {"settings": {"seed": 0}}}
        path.write_text(json.dumps(manifest | released))
    warnings = train(config(1, loss={"clip_high": 0.3}, rollout={"filters": []}))
    assert rates(config(1))[2:] == pytest.approx([0.5, 0.25])
    assert "train.minibatches was 4 and is now 1" in warnings
    assert "loss.clip_high was 0.2 and is now 0.3" in warnings
    assert "rollout.filters has changed" in warnings
    assert warnings.count("\n  ") == 3


def numbered(path, count, too_long=()):
    rows = [{"prompt": "q" * 600 if n in too_long else f"q{n}"} for n in range(count)]
    return str(write(path, rows))


def test_the_lr_schedule_shortens_as_refills_use_the_data_up(sampled, tmp_path):
    rollout = {"filters": ["user:drops_odd_rows"], "refill_rounds": 9}
    config = sampled(
        numbered(tmp_path / "a.jsonl", 16),
        rollout=rollout,
        rewards=["tests.support.hooks:noisy"],
        data={"shuffle": False},
        optimizer={"schedule": "linear"},
    )
    train(config)
    assert rates(config) == pytest.approx([1, 1 - 1 / 6, 1 - 2 / 5, 1 - 3 / 4])


def test_a_resume_warns_of_data_that_has_changed(sampled, tmp_path):
    config = sampled(numbered(tmp_path / "a.jsonl", 6), optimizer={"schedule": "linear"})
    train(config, 1, touch_stop_file)
    assert "changes" not in train(config, 2, touch_stop_file)
    numbered(tmp_path / "a.jsonl", 8)
    assert "it had 6 groups and has 8" in train(config)
    assert rates(config) == pytest.approx([1, 2 / 3, 2 / 4, 1 / 4])


@reuses_ranks
def _train_trying_few(*arguments):
    with mock.patch.multiple(prompts_module, MAX_ROWS_TRIED_IN_FULL=3, ROWS_SAMPLED=3):
        train_on_this_rank(*arguments)


def prompts_by_step(config):
    steps = range(1, len(read_metrics(config.output_dir)) + 1)
    return [list(dict.fromkeys(row["group_id"] for row in saved_rows(config, n))) for n in steps]


def test_long_prompts_are_skipped_even_if_the_start_did_not_check_them(sampled, tmp_path):
    path = numbered(tmp_path / "a.jsonl", 9, too_long=(1, 2, 5, 8))
    config = sampled(path, rollout={"save": True}, data={"shuffle": False})
    run_ranks(1, _train_trying_few, config, 1, touch_stop_file)
    run_ranks(1, _train_trying_few, config)
    lines = [[f"{path}:{number}" for number in step] for step in ([1, 4], [5, 7], [8])]
    assert prompts_by_step(config) == lines
    assert [step["prompts_left_out"] for step in read_metrics(config.output_dir)] == [2, 1, 1]


def test_a_resume_numbers_the_prompts_as_the_first_start_did(sampled, tmp_path):
    path = numbered(tmp_path / "a.jsonl", 9, too_long=(1, 2))
    unbroken, resumed = (sampled(path, name, rollout={"save": True}) for name in "ab")
    train(unbroken)
    train(resumed, 1, touch_stop_file)
    run_ranks(1, _train_trying_few, resumed)
    assert prompts_by_step(resumed) == prompts_by_step(unbroken)


@pytest.mark.parametrize("source", ["prompts", "rollouts"])
def test_rows_that_are_appended_during_a_pass_are_each_trained_once(source, sampled, tmp_path):
    path = tmp_path / "a.jsonl"
    rollout = {"save": True, "groups_per_step": 16, "group_size": 2, "max_new_tokens": 1}
    if source == "prompts":
        rows = [{"prompt": f"q{number}"} for number in range(104)]
        config = sampled(str(path), rollout=rollout, rewards=["tests.support.hooks:noisy"])
    else:
        rows = [
            {"prompt_ids": [5 + n // 20, 5 + n % 20], "response_ids": [7], "reward": 1}
            for n in range(104)
        ]
        rollout |= {"source": "file", "path": str(path), "shuffle": True}
        config = sampled(rollout=rollout, data={"path": None}, rewards=[])
    write(path, rows[:96])
    train(config, 3, touch_stop_file)
    write(path, rows)
    assert "count as new, and join the current pass" in train(config)
    steps = range(1, len(read_metrics(config.output_dir)) + 1)
    by_step = [{tuple(row["prompt_ids"]) for row in saved_rows(config, n)} for n in steps]
    assert sum(map(len, by_step)) == len(set().union(*by_step)) == 104


def _train_with_steps_of_eight_minutes(config):
    """Train on a clock that only the steps advance, and get killed after the eighth."""
    clock = SimpleNamespace(monotonic=lambda: 480 * len(read_metrics_so_far(config.output_dir)))
    with mock.patch.object(save_schedule, "time", clock):
        train_on_this_rank(config, 8, kill_this_rank)


def test_a_kill_loses_at_most_every_minutes_and_the_restart_says_so(settings):
    config = settings(train={"steps": 9}, rollout={"groups_per_step": 1}, checkpoint={"keep": 9})
    assert (config.checkpoint.every, config.checkpoint.every_minutes) == (50, 30)
    assert rank_errors(1, _train_with_steps_of_eight_minutes, config) == [None]
    assert saved_checkpoints(config) == ["step_3", "step_6"]
    warnings = train(config)
    assert "reached step 8, but its newest checkpoint is of step 6: 2 steps were lost" in warnings


@pytest.mark.parametrize("changes", [{"every": 0}, {"every_minutes": None}])
def test_saving_by_the_clock_can_be_turned_off(changes):
    schedule = save_schedule.SaveSchedule(CheckpointConfig(**{"every_minutes": 1e-9} | changes))
    assert not schedule.is_due(1)
    assert save_schedule.SaveSchedule(CheckpointConfig(every_minutes=1e-12)).is_due(1)


def test_a_save_by_the_clock_begins_early_enough_to_be_whole_in_time():
    schedule = save_schedule.SaveSchedule(CheckpointConfig(every_minutes=30))
    assert not schedule.is_due(1, write_seconds=20 * 60)
    assert schedule.is_due(2, write_seconds=30 * 60)


def test_a_restart_with_no_checkpoint_says_how_many_steps_were_lost(settings):
    config = settings(train={"steps": 3})
    assert rank_errors(1, train_on_this_rank, config, 2, kill_this_rank) == [None]
    assert "reached step 2, but saved nothing: 2 steps were lost" in train(config)
