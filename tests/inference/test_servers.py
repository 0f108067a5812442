"""The vLLM and SGLang engines, against stand-ins that play faults."""

import os
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from megatron_rl.inference.servers.dialects import sglang
from megatron_rl.inference.servers.roster import SIGN_OF_LIFE
from megatron_rl.orchestrator.run import Run
from megatron_rl.parallel.world import joined_job
from tests.servers.training import train
from tests.support import models, stand_in
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import read_metrics, sampling_config, saved_rows

both = pytest.mark.parametrize("kind", ["vllm", "sglang"])


@both
@pytest.mark.parametrize("sync", ["disk", "collective"])
def test_two_servers_share_the_work_and_both_get_each_update(kind, sync, served):
    config = served(
        kind,
        {"delay": 0.1},
        {"delay": 0.1},
        server={"weight_sync": sync, "concurrency": 3},
        parallel={"tensor": 2},
    )
    run_ranks(2, train, config)
    for step in read_metrics(config.output_dir):
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-4)
        assert step["grad_norm"] > 0
    first, second = map(stand_in.statistics, config.rollout.urls)
    assert first["most_running"] == second["most_running"] == 3
    assert abs(len(first["prompts"]) - len(second["prompts"])) <= 6


@both
def test_an_error_an_abort_or_a_cut_reply_costs_no_sample(kind, served):
    config = served(kind, {"error_at": 6, "abort_at": 9, "cut_at": 14})
    run_ranks(1, train, config)
    assert len(saved_rows(config, 1)) == 8
    assert read_metrics(config.output_dir)[0]["is_ratio_min"] == pytest.approx(1, abs=1e-4)
    prompts = stand_in.statistics(config.rollout.urls[0])["prompts"]
    assert len([ids for ids in prompts if ids != SIGN_OF_LIFE.ids.tolist()]) == 4 + 20 + 3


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


@pytest.mark.parametrize("wrong", [0, 1])
def test_each_server_is_probed_by_itself(wrong, served):
    config = served("vllm", *({"untempered": number == wrong} for number in (0, 1)))
    (error,) = rank_errors(1, train, config)
    assert str(error).startswith(f"{config.rollout.urls[wrong]} reports logprobs")


def test_a_key_that_no_header_can_carry_is_not_quoted(served):
    (error,) = rank_errors(1, train, served("vllm", {}), {"VLLM_API_KEY": "secret\nsecret"})
    assert "VLLM_API_KEY holds a character" in str(error)
    assert "secret" not in str(error)


def _train_with_a_bound_default_group(config):
    """As `init_process_group(device_id=...)` leaves it. On GPUs, torch would then split it."""
    c10d, seen = dist.distributed_c10d, []
    new_group = c10d._new_process_group_helper
    connect = sglang._connect

    def watch(*arguments, **options):
        seen.append(dist.group.WORLD.bound_device_id)
        return new_group(*arguments, **options)

    def bind_then_connect(rendezvous):
        dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
        with mock.patch.object(c10d, "_new_process_group_helper", watch):
            group = connect(rendezvous)
        seen.append(dist.group.WORLD.bound_device_id)
        return group

    with mock.patch.object(sglang, "_connect", bind_then_connect):
        train(config)
    return seen


def test_sglangs_group_is_not_split_off_the_trainers(served):
    config = served("sglang", {}, server={"weight_sync": "collective"}, train={"steps": 1})
    (seen,) = run_ranks(1, _train_with_a_bound_default_group, config)
    assert seen == [None, torch.device("cpu", 0)]


def _train_with_short_time_outs(config):
    publish = Run.publish

    def shorten_then_publish(run):
        patient = (run.control.group, run.control._replica_group)
        for group in set(dist.distributed_c10d._world.pg_map) - set(patient):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=8), group)
        publish(run)

    with mock.patch.object(Run, "publish", shorten_then_publish):
        train(config)


@pytest.mark.slow
def test_ranks_outwait_a_slow_rollout(served):
    config = served("sglang", {"delay": 9}, train={"steps": 1}, parallel={"pipeline": 2})
    run_ranks(2, _train_with_short_time_outs, config)
    assert [step["time_rollout"] > 8 for step in read_metrics(config.output_dir)] == [True]


def _cumem_when_the_job_is_joined(config, users_value, has_joined_before):
    os.environ.pop("NCCL_CUMEM_ENABLE", None)
    if users_value:
        os.environ["NCCL_CUMEM_ENABLE"] = users_value
    if has_joined_before:
        with joined_job():
            pass
    with (
        mock.patch.object(dist, "init_process_group", side_effect=InterruptedError),
        pytest.raises(InterruptedError),
    ):
        train(config)
    return os.environ.get("NCCL_CUMEM_ENABLE")


@pytest.mark.parametrize(
    ("kind", "sync", "users_value", "has_joined_before", "expected"),
    [
        ("sglang", "collective", None, False, "0"),
        ("sglang", "collective", "1", False, "1"),
        ("sglang", "collective", None, True, None),
        ("sglang", "disk", None, False, None),
        ("vllm", "collective", None, False, None),
    ],
)
def test_the_trainer_takes_sglangs_cumem_setting_before_nccl_reads_it(
    kind, sync, users_value, has_joined_before, expected, prompts, tmp_path
):
    rollout = {"source": kind, "urls": ["http://127.0.0.1:1"]}
    config = sampling_config("m", prompts, tmp_path, rollout=rollout, server={"weight_sync": sync})
    arguments = config, users_value, has_joined_before
    assert run_ranks(1, _cumem_when_the_job_is_joined, *arguments) == [expected]


def test_nccls_refusal_of_another_version_comes_with_a_remedy(served):
    faults = {"refuse_group": "NCCL error: invalid usage (run with NCCL_DEBUG=WARN for details)"}
    config = served("vllm", faults, server={"weight_sync": "collective"})
    (error,) = rank_errors(1, train, config)
    assert "invalid usage" in str(error)
    assert "set VLLM_NCCL_SO_PATH in the trainer" in str(error)
