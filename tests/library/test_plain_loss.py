"""`PolicyLoss` with `RolloutLoader` matches the float64 reference, alone and under DeepSpeed."""

import sys
from dataclasses import replace

import pytest
import torch

import megatron_rl as rl
from megatron_rl.checkpoint.convert import convert
from megatron_rl.engine.verification.reference_model import load_reference
from tests.support import commands
from tests.support.compare import assert_tensors_match
from tests.support.hooks import fails_on_second_group
from tests.support.oracle import expected_history
from tests.support.ranks import megatron_groups, rank_errors, run_ranks
from tests.support.rollouts import TEMPERATURE
from tests.support.runs import TOKEN_MASK, file_config


def assert_first_step_matches(gradients, metrics, config):
    expected = expected_history(config)
    assert_tensors_match(gradients, expected.gradients[0], "gradient")
    wanted = {
        name: value
        for name, value in expected.metrics[0].items()
        if name not in ("step", "grad_norm", "skipped_updates")
    }
    assert {name: metrics[name] for name in wanted} == pytest.approx(wanted, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"loss": {"policy": "gspo", "reduction": "sequence_mean", "entropy_coef": 0.3}},
        {"loss": {"reduction": "sequence_sum"}, "advantage": {"estimator": "reinforce++"}},
    ],
)
def test_one_process_matches_the_reference(changes, tiny_model, rollout_file):
    config = file_config(tiny_model(), rollout_file("multi_turn"), "unused", **changes)
    model = load_reference(tiny_model()).float()
    groups = rl.RolloutFiles(rollout_file("multi_turn"))
    loader = rl.RolloutLoader(
        groups, groups_per_step=4, filters=[rl.mask_truncated], advantage=config.advantage
    )
    loss = rl.PolicyLoss(
        config.loss, config.off_policy_correction, temperature=TEMPERATURE, max_new_tokens=12
    )

    step = next(iter(loader))
    sums = [loss(model(batch.tokens).logits, batch) for batch in step.micro_batches]
    (sum(loss_sum.total for loss_sum in sums) / loss.denominator(sums)).backward()

    assert len(sums) > 1
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_first_step_matches(gradients, step.metrics | loss.metrics(sums), config)


def test_a_masked_sample_is_not_counted():
    finished = rl.Sample([1], [2] * 2, 0.0)
    truncated = rl.Sample([1], [3] * 6, 2.0, finish_reason="length")
    loader = rl.RolloutLoader(
        [[finished, truncated]],
        filters=["mask_truncated"],
        advantage=rl.AdvantageConfig(normalize_std=False),
    )
    (step,) = loader
    (batch,) = step.micro_batches
    total, count, _ = rl.PolicyLoss()(torch.zeros(*batch.tokens.shape, 5), batch)
    assert (total / count, count) == (1.0, 2)


def test_the_loader_and_the_plain_loss_do_not_import_megatron():
    script = "import sys; from megatron_rl import PolicyLoss, RolloutLoader; print(*sys.modules)"
    modules = commands.run(sys.executable, "-c", script).stdout.split()
    assert "torch" in modules
    assert "megatron" not in modules


def test_a_batch_that_was_already_shifted_is_refused():
    batch = rl.TokenBatch(torch.zeros(1, 4), torch.ones(1, 4), torch.ones(1, 4))
    with pytest.raises(ValueError, match=r"advantages is \[1, 3\]"):
        replace(batch, advantages=torch.ones(1, 3))
    with pytest.raises(ValueError, match="logits are"):
        rl.PolicyLoss()(torch.zeros(1, 3, 5), batch)


def _load_with_a_failing_filter(path):
    with megatron_groups() as control:
        list(
            rl.RolloutLoader(
                rl.RolloutFiles(path) if control.rank == 0 else None,
                filters=[fails_on_second_group],
            )
        )


def test_the_loaders_error_reaches_every_rank(rollout_file):
    errors = rank_errors(3, _load_with_a_failing_filter, rollout_file("single_turn"))
    assert all("the filter's own words" in str(error) for error in errors)


def _first_step_under_deepspeed(model, rollouts, checkpoint):
    import deepspeed
    from deepspeed.utils import safe_get_full_grad

    from examples import deepspeed_loop

    # On a CPU, DeepSpeed would first compile a shared-memory all-reduce. Without it, it uses gloo.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False

    engine = deepspeed_loop.build_engine(model)
    gradients = {}
    step = engine.step

    def record_and_step():
        if engine.is_gradient_accumulation_boundary():
            gradients.update(
                {
                    name: safe_get_full_grad(parameter).clone()
                    for name, parameter in engine.module.named_parameters()
                }
            )
        step()

    engine.step = record_and_step
    metrics = next(deepspeed_loop.train(engine, rollouts, TEMPERATURE))
    engine.save_checkpoint(checkpoint)
    weights = {
        name: parameter.detach().clone() for name, parameter in engine.module.named_parameters()
    }
    return gradients, metrics, weights


@pytest.fixture(scope="module")
def zero_run(tiny_model, rollout_file, tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("zero")
    arguments = str(tiny_model()), rollout_file("single_turn"), str(checkpoint)
    return checkpoint, *run_ranks(2, _first_step_under_deepspeed, *arguments)[0]


@pytest.mark.slow
@pytest.mark.xdist_group("deepspeed")
def test_the_deepspeed_example_matches_the_reference(zero_run, tiny_model, rollout_file):
    _, gradients, metrics, _ = zero_run
    config = file_config(
        tiny_model(), rollout_file("single_turn"), "unused", off_policy_correction=TOKEN_MASK
    )
    assert_first_step_matches(gradients, metrics, config)


@pytest.mark.slow
@pytest.mark.xdist_group("deepspeed")
def test_a_zero_checkpoint_converts_only_with_trust_and_a_config(zero_run, tiny_model, tmp_path):
    checkpoint, _, _, weights = zero_run
    with pytest.raises(rl.UserError, match="--trust"):
        convert(str(checkpoint), tmp_path / "hf", "hf", str(tiny_model()))
    with pytest.raises(rl.UserError, match="--hf-config"):
        convert(str(checkpoint), tmp_path / "hf", "hf", trust=True)
    convert(str(checkpoint), tmp_path / "megatron", "megatron", str(tiny_model()), trust=True)
    convert(str(tmp_path / "megatron"), tmp_path / "hf", "hf")
    assert_tensors_match(
        dict(load_reference(tmp_path / "hf").named_parameters()), weights, "weights", 0
    )
