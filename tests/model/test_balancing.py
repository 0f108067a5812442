"""With every advantage at 0, the load-balancing loss is the whole gradient."""

import pytest
import torch

from megatron_rl.engine.verification.reference import load_reference
from megatron_rl.model.architecture import Architecture
from tests.support.compare import assert_tensors_match
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import file_config, train_watched

PROMPT, RESPONSE, COEFFICIENT = [7, 8, 9], [10, 11, 12, 13, 14], 0.01


def expected_gradient(folder):
    model = load_reference(folder)
    output = model(torch.tensor([PROMPT + RESPONSE[:-1]]), output_router_logits=True)
    loss = 0 * output.logits.sum()
    for logits in output.router_logits:
        choices = logits.topk(2).indices.flatten().bincount(minlength=4)
        loss = (
            loss
            + COEFFICIENT * 4 * (choices / choices.sum() * logits.softmax(dim=1).mean(dim=0)).sum()
        )
    loss.backward()
    return Architecture.read(folder).storage.views({n: p.grad for n, p in model.named_parameters()})


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, {}),
        (2, {"tensor": 2, "recompute": "full"}),
        (8, {"context": 2, "pipeline": 2, "expert": 2}),
    ],
)
def test_it_grows_with_neither_tokens_nor_micro_batches_nor_ranks(
    ranks, layout, tiny_model, tmp_path
):
    row = {"prompt_ids": PROMPT, "response_ids": RESPONSE, "reward": 1}
    cases = [
        (1, 7, "token_mean"),
        (4, 7, "token_mean"),
        (4, 100, "token_mean"),
        (4, 7, "sequence_mean"),
    ]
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
        for number, (copies, budget, reduction) in enumerate(cases)
    ]
    expected = expected_gradient(tiny_model("qwen3_moe"))
    assert expected["model.layers.1.mlp.gate.weight"].norm() > 0
    for history in run_ranks(ranks, train_watched, *configs)[0]:
        assert_tensors_match(history.gradients[0], expected, "gradient")
