import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.config import OptimizerConfig, ParallelConfig
from megatron_rl.engine.optimizer import learning_rate
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.layout import check_layout
from megatron_rl.runtime.errors import UserError
from tests.support import models

SIZES = {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30}
SMOL = Architecture.of(models.config("llama", **SIZES, hidden_size=576, intermediate_size=1536))
MOE = Architecture.of(models.config("qwen3_moe_normed"))


@pytest.mark.parametrize(
    ("layout", "world", "words"),
    [
        ({"tensor": 2}, 2, "tensor 2 does not divide the 9 attention heads.*parallel.tensor=1$"),
        ({"tensor": 6}, 6, "parallel.tensor=3$"),
        (
            {"tensor": 3, "pipeline": 2},
            4,
            "= 6 does not divide the world size, 4.*parallel.tensor=1$",
        ),
        (
            {"pipeline": 8, "virtual_pipeline": 4},
            8,
            "32 pipeline stages .* 30 layers.*virtual_pipeline=3$",
        ),
        ({"expert": 2}, 2, "0 experts.*parallel.expert=1$"),
    ],
)
def test_an_impossible_layout_names_the_numbers(layout, world, words):
    with pytest.raises(UserError, match=words):
        check_layout(ParallelConfig(**layout), SMOL, world)


sizes = st.integers(1, 9)


@given(
    st.sampled_from([SMOL, MOE]),
    st.integers(1, 24),
    sizes,
    sizes,
    sizes,
    sizes,
    sizes,
    st.booleans(),
)
def test_the_suggested_layout_works(
    model, world, tensor, pipeline, virtual, context, expert, sequence
):
    layout = {
        "tensor": tensor,
        "pipeline": pipeline,
        "context": context,
        "expert": expert,
        "sequence": sequence,
    }
    layout["virtual_pipeline"] = virtual if pipeline > 1 else 1
    try:
        check_layout(ParallelConfig(**layout), model, world)
    except UserError as error:
        changes = dict(re.findall(r"parallel\.(\w+)=(\w+)", str(error)))
        check_layout(ParallelConfig(**layout | changes), model, world)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
    ],
)
def test_the_schedule_counts_updates(schedule, rates):
    config = OptimizerConfig(lr=1.0, schedule=schedule, warmup_steps=1)
    assert [learning_rate(config, update, 3, 2) for update in range(6)] == pytest.approx(
        rates, abs=1e-6
    )


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_the_schedule_ends_at_min_lr_and_warms_up_from_zero(schedule):
    config = OptimizerConfig(lr=1.0, min_lr=0.6, schedule=schedule, warmup_steps=2)
    rates = [learning_rate(config, update, 6, 1) for update in (0, 2, 4, 6, 9)]
    assert rates == pytest.approx([0.5, 1, 0.8, 0.6, 0.6])
