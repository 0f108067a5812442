"""The load-balancing loss of an MoE model has the same gradient in any batch and any layout.

Every advantage in these runs is 0, so that this loss is the only source of a gradient.
"""

import pytest
import torch

from megatron_rl.engine.verification.reference_model import load_reference
from megatron_rl.model.architecture import Architecture
from tests.support.compare import assert_tensors_match
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import file_config, train_watched

PROMPT = [7, 8, 9]
RESPONSE = [10, 11, 12, 13, 14]
COEFFICIENT = 0.01
EXPERTS = 4
EXPERTS_PER_TOKEN = 2


def _expected_gradient(folder):
    """Return the float64 gradient of Switch Transformer's balancing loss, summed over layers."""
    model = load_reference(folder)
    output = model(torch.tensor([PROMPT + RESPONSE[:-1]]), output_router_logits=True)
    loss = 0 * output.logits.sum()  # This gives every parameter a gradient, if only of 0.
    for logits in output.router_logits:
        choices = logits.topk(EXPERTS_PER_TOKEN).indices.flatten().bincount(minlength=EXPERTS)
        token_shares = choices / choices.sum()
        mean_probabilities = logits.softmax(dim=1).mean(dim=0)
        loss = loss + COEFFICIENT * EXPERTS * (token_shares * mean_probabilities).sum()
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return Architecture.read(folder).storage.views(gradients)


# Each batch is a number of copies of one row, the tokens of a micro-batch, and the reduction.
# A row takes 7 tokens. With one copy, the second of two replicas has nothing to train on.
BATCHES = [(1, 7, "token_mean"), (4, 14, "sequence_mean")]
FURTHER_BATCHES = [(4, 7, "token_mean"), (4, 100, "token_mean")]


@pytest.mark.parametrize(
    ("ranks", "layout", "batches"),
    [
        (1, {}, BATCHES + FURTHER_BATCHES),
        (2, {"tensor": 2, "recompute": "full"}, [(4, 14, "token_mean")]),
        (2, {"expert": 2}, BATCHES),
        (4, {"context": 2, "pipeline": 2, "expert": 2}, BATCHES),
    ],
)
def test_the_gradient_does_not_grow_with_tokens_micro_batches_or_ranks(
    ranks, layout, batches, tiny_model, tmp_path
):
    row = {"prompt_ids": PROMPT, "response_ids": RESPONSE, "reward": 1}
    configs = [
        file_config(
            tiny_model("qwen3_moe"),
            write(tmp_path / f"{number}.jsonl", [row] * copies),
            tmp_path / str(number),
            parallel=layout,
            off_policy_correction={},
            loss={"moe_aux_coef": COEFFICIENT, "reduction": reduction},
            train={"share_prefixes": False, "micro_batch_tokens": budget},
        )
        for number, (copies, budget, reduction) in enumerate(batches)
    ]
    expected = _expected_gradient(tiny_model("qwen3_moe"))
    assert expected["model.layers.1.mlp.gate.weight"].norm() > 0
    for history in run_ranks(ranks, train_watched, *configs)[0]:
        assert_tensors_match(history.gradients[0], expected, "gradient")
