"""The vLLM and SGLang engines, against stand-ins that play faults."""

import contextlib
import json
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_rl.inference.servers.dialects import Sglang
from megatron_rl.trainer.run import Run
from tests.servers.training import train
from tests.support import models, stand_in
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import merge, read_metrics, sampling_config

both = pytest.mark.parametrize("kind", ["vllm", "sglang"])


@pytest.fixture
def served(tiny_model, prompts, tmp_path):
    """Starts a server for each set of faults, and gives a config that uses them."""
    with contextlib.ExitStack() as stack:

        def make(kind, *faults, model=None, **changes):
            servers = (
                stand_in.serving(kind, model or tiny_model(), **{"keys": stand_in.KEYS} | each)
                for each in faults
            )
            rollout = {
                "source": kind,
                "urls": list(map(stack.enter_context, servers)),
                "save": True,
            }
            settings = merge({"rollout": rollout, "optimizer": {"lr": 0.03}}, changes)
            return sampling_config(tiny_model(), prompts, tmp_path / "run", **settings)

        yield make


def saved_rows(config, step):
    lines = (config.output_dir / "rollouts" / f"step_{step}.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


@both
@pytest.mark.parametrize("sync", ["disk", "collective"])
def test_two_servers_share_the_groups_and_both_get_each_update(kind, sync, served):
    config = served(
        kind, {}, {}, server={"weight_sync": sync, "concurrency": 3}, parallel={"tensor": 2}
    )
    run_ranks(2, train, config)
    for step in read_metrics(config.output_dir):
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-4)
        assert step["grad_norm"] > 0
    first, second = map(stand_in.statistics, config.rollout.urls)
    assert first["most_running"] == second["most_running"] == 3
    # After the probe's four requests, each server has whole groups, and no prompt is on both.
    mine, yours = ({tuple(ids) for ids in each["prompts"][4:]} for each in (first, second))
    assert (len(mine), len(yours), len(mine | yours)) == (3, 2, 5)


@both
def test_an_error_or_an_abort_costs_no_sample(kind, served):
    config = served(kind, {"error_at": 6, "abort_at": 9})
    run_ranks(1, train, config)
    assert len(saved_rows(config, 1)) == 8
    assert read_metrics(config.output_dir)[0]["is_ratio_min"] == pytest.approx(1, abs=1e-4)
    assert len(stand_in.statistics(config.rollout.urls[0])["prompts"]) == 4 + 20 + 2


@pytest.mark.parametrize(
    ("kind", "faults", "changes", "words"),
    [
        ("vllm", {"untempered": True}, {}, "--logprobs-mode processed_logprobs"),
        ("sglang", {"untempered": True}, {}, "SGLANG_RETURN_ORIGINAL_LOGPROB"),
        ("vllm", {"no_dev_mode": True}, {}, "VLLM_SERVER_DEV_MODE=1"),
        ("sglang", {"keys": {}}, {}, "start the server with --admin-api-key"),
        ("vllm", {"quotes_headers": True}, {"server": {"retries": 0}}, "Bearer $VLLM_API_KEY"),
        ("sglang", {}, {"rollout": {"source": "vllm"}}, "/v1/models refused: HTTP 404"),
        (
            "sglang",
            {"refuse_weights": True},
            {"server": {"weight_sync": "collective"}},
            "refused: HTTP 400",
        ),
    ],
)
def test_a_wrong_server_is_refused_before_training(kind, faults, changes, words, served):
    config = served(kind, faults, **changes)
    for error in rank_errors(2, train, config, deadline=60):
        assert words in str(error)
        assert "secret" not in str(error)
    assert not (config.output_dir / "rollouts").exists()


@pytest.mark.parametrize(
    ("difference", "words"),
    [
        ({"rms_norm_eps": 1.0}, "does not serve the same model"),
        ({"hidden_size": 32}, "Failed to load weights"),
    ],
)
def test_a_server_with_another_model_is_refused(difference, words, served, tmp_path):
    other = models.save("llama", tmp_path / "other", **difference)
    (error,) = rank_errors(1, train, served("sglang", {}, model=other, rollout={"temperature": 1}))
    assert words in str(error)


def test_a_key_that_no_header_can_carry_is_not_quoted(served):
    (error,) = rank_errors(1, train, served("vllm", {}), {"VLLM_API_KEY": "secret\nsecret"})
    assert "VLLM_API_KEY holds a character" in str(error)
    assert "secret" not in str(error)


def _train_with_a_bound_default_group(config):
    """As `init_process_group(device_id=...)` leaves it. On GPUs, torch would then split it."""
    c10d, seen = dist.distributed_c10d, []
    new_group, open_group = c10d._new_process_group_helper, Sglang.open_group

    def watch(*arguments, **options):
        seen.append(dist.group.WORLD.bound_device_id)
        return new_group(*arguments, **options)

    def bind_then_open(dialect, rendezvous):
        dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
        with mock.patch.object(c10d, "_new_process_group_helper", watch):
            broadcast = open_group(dialect, rendezvous)
        seen.append(dist.group.WORLD.bound_device_id)
        return broadcast

    with mock.patch.object(Sglang, "open_group", bind_then_open):
        train(config)
    return seen


def test_sglangs_group_is_not_split_off_the_trainers(served):
    config = served("sglang", {}, server={"weight_sync": "collective"}, train={"steps": 1})
    (seen,) = run_ranks(1, _train_with_a_bound_default_group, config)
    assert seen == [None, torch.device("cpu", 0)]


def _train_and_stop_after_two_steps(config):
    report = Run.report

    def report_then_stop(run, metrics):
        if run.step == 1:
            # Step 2 is sampled although this rank, and so the loader, is doing nothing about it.
            stand_in.wait_until((config.output_dir / "rollouts" / "step_2.jsonl").exists, 60)
        if run.step == 2:
            (config.output_dir / "STOP").touch()
        report(run, metrics)

    with mock.patch.object(Run, "report", report_then_stop):
        train(config)


@pytest.mark.parametrize(("limit", "versions"), [(1, [0, 0, 2, 2, 3]), (3, [0, 0, 2, 2, 2])])
def test_overlap_bounds_staleness_and_a_resume_neither_skips_nor_repeats(
    limit, versions, served, prompts
):
    rollout = {"max_staleness": limit, "groups_per_step": 1}
    data = {"shuffle": False, "eval_path": str(prompts)}
    config = served("vllm", {}, rollout=rollout, data=data, checkpoint={"every": 9})
    run_ranks(1, _train_and_stop_after_two_steps, config)
    run_ranks(1, train, config)
    for number, (step, version) in enumerate(
        zip(read_metrics(config.output_dir), versions, strict=True), 1
    ):
        assert {
            (row["group_id"], row["weights_version"]) for row in saved_rows(config, number)
        } == {(f"{prompts}:{number}", version)}
        assert step["staleness"] == number - 1 - version <= limit
        assert (step["is_ratio_std"] > 1e-3) == (step["staleness"] > 0)


def _train_with_short_time_outs(config):
    order = Run.order_rollouts

    def shorten_then_order(run, *arguments):
        patient = (run.control.group, run.control._replica_group)
        for group in set(dist.distributed_c10d._world.pg_map) - set(patient):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=8), group)
        order(run, *arguments)

    with mock.patch.object(Run, "order_rollouts", shorten_then_order):
        train(config)


def test_ranks_outwait_a_slow_rollout(served):
    config = served("sglang", {"delay": 9}, train={"steps": 2}, parallel={"pipeline": 2})
    run_ranks(2, _train_with_short_time_outs, config)
    assert [step["time_rollout"] > 8 for step in read_metrics(config.output_dir)] == [True, True]
