"""SFT computes old logprobs only if it has a sampler's logprobs to compare them with."""

import pytest

from tests.support.passes import sizes_of_forward_passes
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import file_config


@pytest.mark.parametrize(
    ("columns", "have_gradients"),
    [({}, [True, True]), ({"rollout_logprobs": [-1.0, -2.0]}, [False, True, True])],
    ids=["examples", "rollouts"],
)
def test_a_second_update_costs_an_extra_pass_only_with_a_samplers_logprobs(
    columns, have_gradients, tiny_model, tmp_path
):
    rows = [{"prompt_ids": [token], "response_ids": [7, 8]} | columns for token in (5, 6)]
    config = file_config(
        tiny_model(),
        write(tmp_path / "rows.jsonl", rows),
        tmp_path / "run",
        loss={"policy": "sft"},
        off_policy_correction={},
        train={"minibatches": 2},
    )
    (passes,) = run_ranks(1, sizes_of_forward_passes, config)
    assert [has_gradient for _, has_gradient in passes] == have_gradients
