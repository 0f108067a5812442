"""Weight updates while requests run: how stale a sample may be, and what a resume repeats."""

import pytest

from tests.servers.training import after_each_step, train
from tests.support import commands, stand_in
from tests.support.compare import assert_tensors_match
from tests.support.pool_session import check_update_in_flight, run_session
from tests.support.ranks import rank_errors, run_ranks
from tests.support.rollouts import write
from tests.support.runs import read_metrics, read_weights, saved_rows


def _train_and_stop_after_step_2(config):
    def stop(step):
        if step == 2:
            if config.rollout.max_staleness:
                # Step 3 is sampled in the background, although the training loop is held up here.
                commands.wait_until((config.output_dir / "rollouts" / "step_3.jsonl").exists, 60)
            (config.output_dir / "STOP").touch()

    with after_each_step(stop):
        train(config)


def _train_and_lose_the_server_after_step_4(config):
    def plant(step):
        if step == 4:
            stand_in.plant(config.rollout.urls[0], exit_after=0)

    with after_each_step(plant):
        train(config)


@pytest.mark.slow
def test_staleness_is_bounded_and_each_prompt_is_trained_once_across_a_stop_and_a_failure(
    served, tmp_path
):
    """One run is stopped, resumed until its only server dies, and resumed again to its end."""
    rows = [{"prompt": "q" * length} for length in range(1, 10)]
    prompts = write(tmp_path / "nine.jsonl", rows)
    held_out = write(tmp_path / "one.jsonl", rows[:1])

    def configure(max_staleness, refill_rounds):
        rollout = {
            "max_staleness": max_staleness,
            "refill_rounds": refill_rounds,
            "groups_per_step": 1,
            "group_size": 2,
            "filters": ["tests.support.hooks:drops_the_second_prompt"],
        }
        return served(
            "vllm",
            {},
            rollout=rollout,
            server={"retries": 0},
            data={"path": str(prompts), "eval_path": str(held_out), "shuffle": False},
            train={"steps": 8},
            checkpoint={"every": 9},
        )

    run_ranks(1, _train_and_stop_after_step_2, configure(max_staleness=2, refill_rounds=1))
    config = configure(max_staleness=1, refill_rounds=0)
    (error,) = rank_errors(1, _train_and_lose_the_server_after_step_4, config)
    assert f"no server is left: {config.rollout.urls[0]}" in str(error)
    steps_before_failure = len(read_metrics(config.output_dir))
    assert (config.output_dir / "checkpoints" / f"step_{steps_before_failure}").exists()
    run_ranks(1, train, configure(max_staleness=3, refill_rounds=0))

    steps = read_metrics(config.output_dir)
    limits = [2, 2] + [1] * (steps_before_failure - 2) + [3] * (8 - steps_before_failure)
    prompts_by_step = []
    for step, limit in zip(steps, limits, strict=True):
        samples = saved_rows(config, step["step"])
        prompts_by_step.append(sorted({int(sample["group_id"][-1]) for sample in samples}))
        oldest_version = min(sample["weights_version"] for sample in samples)
        assert 0 <= step["staleness"] == step["step"] - 1 - oldest_version <= limit
        assert step["staleness"] or step.get("is_ratio_std", 0) < 1e-4
    # Prompt 3 refills step 2, whose own prompt the filter drops.
    assert prompts_by_step == [[1], [2, 3], [4], [5], [6], [7], [8], [9]]
    assert max(step["staleness"] for step in steps) > 0
    # A resume does not use what was sampled before it.
    assert steps[2]["staleness"] == steps[steps_before_failure]["staleness"] == 0


@pytest.mark.slow
def test_with_no_staleness_a_resume_equals_an_unbroken_run(served, tmp_path):
    settings = {"rewards": ["tests.support.hooks:share_of_letters"], "checkpoint": {"every": 9}}
    config = served("sglang", {}, {}, train={"steps": 4}, rollout={"group_size": 2}, **settings)
    run_ranks(1, _train_and_stop_after_step_2, config)
    assert len(read_metrics(config.output_dir)) == 2
    run_ranks(1, train, config)
    unbroken = config.model_copy(update={"output_dir": tmp_path / "unbroken"})
    run_ranks(1, train, unbroken)
    assert any(step["grad_norm"] > 0 for step in read_metrics(config.output_dir))
    for step in range(1, 5):
        responses = [row["response_ids"] for row in saved_rows(config, step)]
        assert responses == [row["response_ids"] for row in saved_rows(unbroken, step)]
    assert_tensors_match(read_weights(config.output_dir), read_weights(unbroken.output_dir), "", 0)


def _wait_until_a_request_is_held(session):
    commands.wait_until(lambda: stand_in.statistics(session.config.rollout.urls[0])["held"])


@pytest.mark.parametrize(("kind", "sync"), [("vllm", "collective"), ("sglang", "disk")])
def test_a_running_request_goes_on_with_the_new_weights(kind, sync, served):
    config = served(kind, {"hold_at_token": 4}, server={"weight_sync": sync})
    run_session(check_update_in_flight, config, 10, _wait_until_a_request_is_held)
