"""Sampling beside training: what each sample's version means, and what a resume repeats."""

from unittest import mock

import numpy as np
import pytest

from megatron_rl.orchestrator.run import Run
from tests.servers.training import each_transport, train
from tests.support import commands
from tests.support.compare import assert_tensors_match
from tests.support.in_flight import assert_sampled_across_versions, in_flight
from tests.support.ranks import run_ranks
from tests.support.runs import read_metrics, read_weights, saved_rows


def _train_and_stop_after_two_steps(config):
    report = Run.report

    def report_then_stop(run, metrics):
        if run.step == 2:
            if config.rollout.max_staleness:
                # Step 3 is sampled although this rank, and so the loader, does nothing about it.
                commands.wait_until((config.output_dir / "rollouts" / "step_3.jsonl").exists, 60)
            (config.output_dir / "STOP").touch()
        report(run, metrics)

    with mock.patch.object(Run, "report", report_then_stop):
        train(config)


@pytest.mark.parametrize(("limit", "refill_rounds"), [(1, 0), (3, 0), (2, 1)])
def test_staleness_is_bounded_and_a_resume_trains_each_prompt_once(
    limit, refill_rounds, served, prompts
):
    rollout = {"max_staleness": limit, "groups_per_step": 1, "refill_rounds": refill_rounds}
    rollout["filters"] = ["tests.support.hooks:drops_the_second_prompt"]
    data = {"shuffle": False, "eval_path": str(prompts)}
    rewards = ["tests.support.hooks:noisy"]
    config = served(
        "vllm", {}, rollout=rollout, data=data, rewards=rewards, checkpoint={"every": 9}
    )
    run_ranks(1, _train_and_stop_after_two_steps, config)
    run_ranks(1, train, config)

    steps, taken = read_metrics(config.output_dir), []
    for number, step in enumerate(steps, 1):
        rows = saved_rows(config, number)
        taken.append(sorted({int(row["group_id"][-1]) for row in rows}))
        oldest = min(row["weights_version"] for row in rows)
        assert 0 <= step["staleness"] == number - 1 - oldest <= limit
        assert step["staleness"] or step.get("is_ratio_std", 0) < 1e-4
    assert taken == ([[1], [2, 3], [4], [5]] if refill_rounds else [[1], [2], [3], [4], [5]])
    assert max(step["staleness"] for step in steps) > 0
    assert steps[2]["staleness"] == 0  # what was sampled before the stop is not used


def test_with_no_staleness_a_resume_equals_an_unbroken_run(served, tmp_path):
    config = served("sglang", {}, {}, checkpoint={"every": 9}, train={"steps": 4})
    run_ranks(1, _train_and_stop_after_two_steps, config)
    run_ranks(1, train, config)
    unbroken = config.model_copy(update={"output_dir": tmp_path / "unbroken"})
    run_ranks(1, train, unbroken)
    for step in range(1, 5):
        for row, other in zip(saved_rows(config, step), saved_rows(unbroken, step), strict=True):
            assert np.array_equal(row["response_ids"], other["response_ids"])
    assert_tensors_match(read_weights(config.output_dir), read_weights(unbroken.output_dir), "", 0)


@each_transport
def test_a_running_request_goes_on_with_the_new_weights(sync, served, tiny_model, tmp_path):
    config = served("vllm", {"token_delay": 0.02}, server={"weight_sync": sync})
    (sampled,) = run_ranks(1, in_flight, config, tiny_model(), tmp_path)
    assert_sampled_across_versions(sampled, tmp_path)
