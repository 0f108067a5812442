"""`ShardedLoss` in a user's own `forward_step`."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.utils import get_batch_on_this_cp_rank

import megatron_rl as rl
from examples import megatron_loop
from megatron_rl.engine.verification.reference import Example, policy_backward, score
from megatron_rl.sources.saved_rows import lines_of_group
from tests.support.compare import assert_tensors_match
from tests.support.models import VOCAB
from tests.support.ranks import megatron_groups, run_ranks
from tests.support.runs import TOKEN_MASK, file_config


class AsTransformers(torch.nn.Module):
    """Lets the reference call any function from ids to logits."""

    def __init__(self, module, logits):
        super().__init__()
        self.module, self.logits = module, logits

    def forward(self, ids):
        return SimpleNamespace(logits=self.logits(ids)[..., :VOCAB])


def examples_for(model, temperature):
    """Four groups, a little off-policy for `model`, with their GRPO advantages."""
    rng, examples = np.random.default_rng(0), []
    for group in range(4):
        prompt, rewards = rng.integers(VOCAB, size=rng.integers(1, 9)), rng.random(4)
        for reward in rewards:
            sample = rl.Sample(
                prompt, rng.integers(VOCAB, size=rng.integers(1, 12)), reward, group_id=group
            )
            exact = score(model, sample, temperature)[0].detach().numpy()
            sample.rollout_logprobs = np.minimum(exact + rng.normal(0, 0.2, len(exact)), 0)
            advantage = (reward - rewards.mean()) / (rewards.std(ddof=1) + 1e-6)
            examples.append(Example(sample, torch.full((len(exact),), advantage)))
    return examples


def _stock_reference(path):
    """The example's model on one rank, in float64, a sample at a time."""
    megatron_loop.start(1)
    gpt = megatron_loop.build_model(1).module
    reference = megatron_loop.GPTModel(gpt.config, gpt.transformer_layer_spec, gpt.vocab_size, 512)
    reference.load_state_dict(gpt.state_dict())
    model = AsTransformers(
        reference.double(), lambda ids: reference(ids, torch.arange(ids.shape[1])[None], None)
    )
    examples = examples_for(model, 1.0)
    path.write_text("".join(lines_of_group([example.sample for example in examples], 1)))
    config = file_config(
        "unused", path, "unused", off_policy_correction=TOKEN_MASK, rollout={"temperature": 1.0}
    )
    loss, outcomes = policy_backward(model, examples, config)
    gradients = {name: parameter.grad for name, parameter in reference.named_parameters()}
    return loss, sum(int(each.kept.sum()) for each in outcomes), gradients


def _example_step(path, tensor):
    megatron_loop.start(tensor)
    model = megatron_loop.build_model(tensor)
    metrics, gradients = next(megatron_loop.train(model, path)), {}
    for name, parameter in model.module.named_parameters():
        parts = [parameter.main_grad.clone() for _ in range(tensor)]
        dist.all_gather(
            parts, parameter.main_grad, parallel_state.get_tensor_model_parallel_group()
        )
        split = getattr(parameter, "tensor_model_parallel", False)
        gradients[name] = torch.cat(parts, parameter.partition_dim) if split else parts[0]
    return metrics, gradients


@pytest.mark.parametrize("tensor", [2, 1], ids=["TP 2", "DP 2"])
def test_the_megatron_example_matches_the_reference(tensor, tmp_path):
    path = tmp_path / "rollouts.jsonl"
    ((loss, kept, expected),) = run_ranks(1, _stock_reference, path)
    for metrics, gradients in run_ranks(2, _example_step, path, tensor):
        assert (metrics["loss"], metrics["kept_tokens"]) == (pytest.approx(loss, rel=1e-5), kept)
        assert kept < metrics["trainable_tokens"]
        assert_tensors_match(gradients, expected, "gradient")


def _own_positions(batch):
    """By Megatron's own split, applied to each packed sample as Transformer Engine does."""
    positions = torch.arange(batch.tokens.shape[1])[None]
    samples = (
        [positions]
        if batch.cu_seqlens is None
        else positions.split(batch.cu_seqlens.diff().tolist(), dim=1)
    )
    return torch.cat([get_batch_on_this_cp_rank({"tokens": each})["tokens"][0] for each in samples])


def _bigram_gradient(config, packed):
    """Stock attention needs Transformer Engine for THD and CP. These logits need no attention."""
    torch.manual_seed(0)
    table, place = torch.nn.Embedding(VOCAB, 104).double(), torch.randn(64, 104)
    reference = AsTransformers(table, lambda ids: table(ids) + place[: ids.shape[1]])
    examples = examples_for(reference, config.rollout.temperature)
    expected_loss, _ = policy_backward(reference, examples, config)

    with megatron_groups(tensor=2, context=2) as control:
        own_vocabulary = slice(52 * (control.rank % 2), 52 * (control.rank % 2 + 1))
        weight = table.weight.detach().float().requires_grad_()
        model_config = SimpleNamespace(calculate_per_token_loss=True, tensor_model_parallel_size=2)
        loss = rl.ShardedLoss(
            model_config,
            VOCAB,
            config.loss,
            config.off_policy_correction,
            temperature=config.rollout.temperature,
        )
        groups = [
            [each.sample for each in examples[start : start + 4]] for start in range(0, 16, 4)
        ]
        (step,), count, parts = (
            rl.RolloutLoader(groups, micro_batch_size=5, pad_to_multiple=4),
            torch.tensor(0),
            [],
        )
        for batch in step.micro_batches:
            batch = batch.packed(multiple=4) if packed else batch
            logits = (weight[batch.tokens] + place[batch.position_ids])[
                :, _own_positions(batch), own_vocabulary
            ]
            total, own_count, metric_sums = loss(
                logits, replace(batch, old_logprobs=loss.logprobs(logits, batch))
            )
            total.backward()
            count += own_count
            parts.append(metric_sums)
        dist.all_reduce(count)
        dist.all_reduce(weight.grad)
        return loss.metrics(parts)["loss"], expected_loss, weight.grad / count, table.weight.grad


@pytest.mark.parametrize("packed", [False, True], ids=["padded", "THD"])
@pytest.mark.parametrize(
    "loss", [{"entropy_coef": 0.3}, {"policy": "gspo", "reduction": "sequence_mean"}]
)
def test_padded_and_packed_batches_under_tp_and_cp(packed, loss):
    config = file_config("unused", "unused", "unused", loss=loss)
    for actual, expected, gradient, expected_gradient in run_ranks(
        4, _bigram_gradient, config, packed
    ):
        assert actual == pytest.approx(expected, rel=1e-5)
        assert_tensors_match({"table": gradient}, {"table": expected_gradient}, "gradient")


def _gradient_of_an_own_term(layout):
    """The term takes a mean over each sample, which spans the ranks' shards."""

    def own_term(logprobs, batch):
        means = logprobs.sum(dim=1) / batch.trainable.sum(dim=1).clamp(min=1)
        return (means**2).sum() + logprobs[batch.trainable].exp().sum()

    torch.manual_seed(0)
    table = torch.randn(VOCAB, 104, requires_grad=True)
    samples = [each.sample for each in examples_for(AsTransformers(None, table.__getitem__), 1.0)]
    with megatron_groups(**layout) as control:
        (step,) = rl.RolloutLoader([samples], micro_batch_size=16, pad_to_multiple=4)
        (batch,) = step.micro_batches
        plain, _ = rl.PolicyLoss().score(table[batch.tokens][..., :VOCAB], batch)
        (expected,) = torch.autograd.grad(own_term(plain, batch), table)

        model_config = SimpleNamespace(calculate_per_token_loss=True, tensor_model_parallel_size=2)
        own_vocabulary = slice(52 * (control.rank % 2), 52 * (control.rank % 2 + 1))
        logits = table[batch.tokens][:, _own_positions(batch), own_vocabulary]
        logprobs = rl.ShardedLoss(model_config, VOCAB).logprobs(logits, batch)
        own_term(logprobs, batch).backward()
        dist.all_reduce(table.grad)
        return {"logprobs": logprobs.detach(), "table": table.grad}, {
            "logprobs": plain.detach(),
            "table": expected,
        }


@pytest.mark.parametrize("context", [1, 2])
def test_a_users_own_term_on_the_logprobs_counts_once(context):
    layout = {"tensor": 2, "context": context}
    for actual, expected in run_ranks(2 * context, _gradient_of_an_own_term, layout):
        assert_tensors_match(actual, expected, "an own term")


def test_megatrons_own_averaging_is_refused():
    with pytest.raises(ValueError, match="calculate_per_token_loss=True"):
        rl.ShardedLoss(SimpleNamespace(calculate_per_token_loss=False), VOCAB)
    model_config = SimpleNamespace(calculate_per_token_loss=True)
    loss = rl.ShardedLoss(model_config, VOCAB)
    model_config.finalize_model_grads_func = print
    with pytest.raises(ValueError, match="was replaced"):
        loss(None, None)
