"""Impossible parallel layouts are refused, and the layout that the message suggests works."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.config import ParallelConfig
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.layout import check_layout
from megatron_rl.runtime.errors import UserError
from tests.support import models

SIZES = {"num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 30}
DENSE = Architecture.of(models.config("llama", **SIZES, hidden_size=576, intermediate_size=1536))
MOE = Architecture.of(models.config("qwen3_moe_normed"))


@pytest.mark.parametrize(
    ("layout", "world_size", "message"),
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
def test_an_impossible_layout_is_refused_with_the_sizes_and_a_suggestion(
    layout, world_size, message
):
    with pytest.raises(UserError, match=message):
        check_layout(ParallelConfig(**layout), DENSE, world_size)


sizes = st.integers(1, 9)


@given(
    model=st.sampled_from([DENSE, MOE]),
    world_size=st.integers(1, 24),
    layout=st.fixed_dictionaries(
        {
            "tensor": sizes,
            "pipeline": sizes,
            "virtual_pipeline": sizes,
            "context": sizes,
            "expert": sizes,
            "sequence": st.booleans(),
        }
    ),
)
def test_the_suggested_layout_is_accepted(model, world_size, layout):
    if layout["pipeline"] == 1:
        layout = layout | {"virtual_pipeline": 1}
    try:
        check_layout(ParallelConfig(**layout), model, world_size)
    except UserError as error:
        changes = dict(re.findall(r"parallel\.(\w+)=(\w+)", str(error)))
        check_layout(ParallelConfig(**layout | changes), model, world_size)
