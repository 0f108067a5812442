"""The built-in filters, user-defined filters, and the counts of what they remove."""

from pathlib import Path

import pytest

from megatron_rl import AdvantageConfig, Sample, UserError
from megatron_rl.batching.batch import Batch
from megatron_rl.batching.filters import FilterChain
from megatron_rl.batching.trace import Trace
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config import Hook
from megatron_rl.orchestrator.filtered import FilteredRollouts


def group():
    """Return three trajectories: two turns that end truncated, an overflow, and a finished one."""
    return [
        Sample([1], [2] * 3, 0.0, trajectory_id="long"),
        Sample([1], [3] * 3, 0.0, trajectory_id="long", finish_reason="length"),
        Sample([1], [4], 0.5, metadata={"exit_status": "ContextWindowExceededError"}),
        Sample([1], [5] * 2, 1.0),
    ]


def apply(filters, groups):
    chain = FilterChain(filters)
    counts = chain.new_counts()
    return chain.apply(groups, counts), counts.trajectories


def advantages_after(*filters):
    """Filter `group()`. Return each trained sample's advantages by its first id, and the counts."""
    survivors, counts = apply([Hook.model_validate(entry) for entry in filters], [group()])
    batch = Batch(survivors)
    batch.add_advantages(AdvantageConfig(normalize_std=False))
    advantages = {
        sample.response_ids[0]: sequence.per_target["advantages"].tolist()
        for sample, sequence in batch.sequences.items()
    }
    return advantages, counts


@pytest.mark.parametrize(
    ("filters", "advantages", "counts"),
    [
        (["mask_truncated"], {4: [0], 5: [0.5, 0.5]}, [1]),
        (["mask_token_truncated"], {5: [0.5, 0.5]}, [2]),
        (["mask_truncated", "mask_token_truncated"], {5: [0.5, 0.5]}, [1, 1]),
        (["drop_truncated", "mask_truncated"], {}, [3, 0]),
        ([{"drop_truncated": {"whole_group": False}}], {4: [-0.25], 5: [0.25, 0.25]}, [1]),
        (["mask_token_truncated", "drop_zero_advantage"], {5: [0.5, 0.5]}, [2, 0]),
        ([{"drop_zero_advantage": {"min_std": 0.5}}], {}, [3]),
    ],
)
def test_a_masked_trajectory_counts_in_the_baseline_and_a_dropped_one_does_not(
    filters, advantages, counts
):
    found, counted = advantages_after(*filters)
    assert (found, list(counted.values())) == (advantages, counts)


@pytest.mark.parametrize("rewards", [[0.35] * 8, [1.0], [1.0, None], [1e12 + 0.1] * 3])
def test_zero_advantage_groups_are_dropped(rewards):
    survivors, _ = apply(
        ["drop_zero_advantage"], [[Sample([1], [2], reward) for reward in rewards]]
    )
    assert survivors == []


def test_a_filter_from_a_users_file_gets_its_options(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def at_least(group, reward):\n    return [s for s in group if s.reward >= reward]\n"
    )
    found, counts = advantages_after({f"{tmp_path}/mine.py:at_least": {"reward": 0.5}})
    assert (list(found), counts) == ([4, 5], {"at_least": 1})


@pytest.mark.parametrize(
    ("hook", "words"),
    [
        ("mask_truncate", "unknown filter.*mask_truncated"),
        ("nowhere.py:f", "no file nowhere.py"),
        ("no_such_package.filters:f", "no module `no_such_package`"),
        ("tests.support.hooks:absent", "no function `absent`"),
        (Hook(name="drop_truncated", options={"whole": False}), "whole"),
        (Hook(name="drop_truncated", options={"whole_group": "false"}), "whole_group must be"),
        (lambda group: True, "must return a list"),
        (lambda group: None, "must return a list"),
        (lambda group: group[1:], "only some turns"),
    ],
)
def test_a_wrong_filter_is_refused_with_the_cause(hook, words):
    with pytest.raises(UserError, match=words):
        apply([hook], [group()])


def test_an_outcome_reward_copied_to_every_turn_gets_a_warning(caplog):
    FilteredRollouts(FilterChain([]), None, None).validate([group()])
    assert not caplog.messages
    copied = [Sample([1], [2], 1.0, trajectory_id=0) for _ in range(2)]
    FilteredRollouts(FilterChain([]), None, None).validate([copied])
    assert "same non-zero reward" in caplog.text


def test_updates_take_consecutive_groups_and_the_first_ones_get_the_remainder():
    batch = Batch([[Sample([number], [2], 1.0)] for number in range(5)])
    assert [[sequence.tokens[0] for sequence in update] for update in batch.updates(3)] == [
        [0, 1],
        [2, 3],
        [4],
    ]


def test_masked_tokens_are_attributed_to_the_filter_that_masked_them():
    def hide_first(group):
        group[0].loss_mask[0] = 0
        return group

    samples = [Sample([1], [2] * 3, 1.0, loss_mask=[1, 0, 1])]
    chain = FilterChain([hide_first])
    counts = chain.new_counts()
    batch = Batch(chain.apply([samples], counts))
    trace = Trace([samples], counts, batch, Tokenizer(Path("no files"))).filled([], None)
    fates = [token["fate"] for token in trace["groups"][0]["samples"][0]["tokens"]]
    assert (fates[:2], counts.tokens) == (["hide_first", "loss_mask"], {"hide_first": 1})
