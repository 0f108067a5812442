"""A `Trainer` samples on stand-in servers with its current weights, and never from wrong ones."""

import pytest

from megatron_rl import Trainer
from megatron_rl.monitor.curves import users_metrics
from tests.inference.conftest import running_servers
from tests.servers.training import server_test_settings
from tests.servers.wrong_weights import wrong_tensor_after
from tests.support.own_loops import run_script

PROMPTS = [f"{number} q" for number in range(6)]


def _take_steps(trainer):
    """Check that every sample has the trainer's logprobs, and return each step's servers."""
    steps = []
    for _ in range(3):
        samples = [
            sample
            for prompts in (PROMPTS[:4], PROMPTS[4:])
            for group in trainer.sample(prompts, n=2)
            for sample in group
        ]
        for sample, logprobs in zip(samples, trainer.logprobs(samples), strict=True):
            assert sample.rollout_logprobs == pytest.approx(logprobs, abs=1e-4)
            assert sample.weights_version == trainer.step
            sample.advantages = sample.response_ids[0] % 3 - 1
        trainer.forward_backward(samples)
        metrics = trainer.optim_step()
        assert metrics["grad_norm"] > 0
        assert users_metrics([metrics.keys() - {"step"}]) == []  # The report knows them as ours.
        urls = {weights.url for sample in samples for weights in sample.served_by}
        steps.append((len(samples), len(urls), metrics["servers/passed"]))
    return steps


def _with_a_wrong_tensor_after_step_1(_, config):
    spoiling = wrong_tensor_after(lambda version: version == 1, config, scale=-3.0)
    with server_test_settings(), spoiling, Trainer(config) as trainer:
        return _take_steps(trainer)


def test_what_a_wrong_server_has_sampled_is_sampled_again_by_another(served):
    config = served("sglang", {}, {}, parallel={"tensor": 2})
    steps = run_script(2, _with_a_wrong_tensor_after_step_1, config)
    assert steps[:2] == [(12, 2, 2), (12, 1, 1)]
    assert steps[2][2] == 2  # It has passed a probe with the next weights.


def _with_own_servers(_, config):
    with server_test_settings(), Trainer(config) as trainer:
        steps = _take_steps(trainer)
        assert running_servers()
    assert not running_servers()
    return steps


@pytest.mark.slow
def test_a_trainer_starts_and_ends_its_own_server(configure, server_command):
    config = configure("vllm", server={"command": server_command("vllm", {})})
    assert run_script(2, _with_own_servers, config) == [(12, 1, 1)] * 3
