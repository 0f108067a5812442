"""The examples in the public library's docstrings run, and print what they show."""

import doctest

import pytest
import torch

import megatron_rl as rl

DOCUMENTED = [
    "PolicyLoss",
    "RolloutLoader",
    "TokenBatch",
    "compute_advantages",
    "drop_truncated",
    "drop_zero_advantage",
    "mask_token_truncated",
    "mask_truncated",
]


@pytest.mark.parametrize("name", DOCUMENTED)
def test_the_docstrings_example_prints_what_it_shows(name):
    names = {public: getattr(rl, public) for public in [*DOCUMENTED, "LossConfig", "Sample"]}
    example = doctest.DocTestParser().get_doctest(
        getattr(rl, name).__doc__, names | {"torch": torch}, name, None, None
    )
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > 0
    assert failed == 0
