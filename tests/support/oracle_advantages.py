"""The oracle's rollouts and their advantages, computed with plain loops over Python lists.

An episode is a list of `Turn`s, and a group is a list of the episodes that answer one prompt.
"""

import json
import pkgutil
import statistics
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megatron_rl.config import Hook
from megatron_rl.data.sample import Sample


@dataclass(eq=False)
class Turn:
    """One sample, with an advantage, a return and a critic's value for each trainable token."""

    sample: Sample
    advantages: list = field(default_factory=list)
    returns: list = field(default_factory=list)
    values: list = field(default_factory=list)

    @property
    def size(self):
        """Return the number of trainable tokens."""
        return int(self.sample.trainable.sum())


def read_groups(path):
    """Read a rollout file into groups, and mask the episodes that are truncated or unscored."""
    episodes_by_group = {}
    for number, line in enumerate(Path(path).read_text().splitlines()):
        row = json.loads(line)
        episodes_by_id = episodes_by_group.setdefault(row["group_id"], {})
        episode = episodes_by_id.setdefault(row.get("trajectory_id", f"row {number}"), [])
        episode.append(Turn(Sample(**row)))
    groups = [list(episodes_by_id.values()) for episodes_by_id in episodes_by_group.values()]
    episodes = [episode for group in groups for episode in group]
    has_rewards = any(episode_reward(episode) is not None for episode in episodes)
    for episode in episodes:
        is_unscored = has_rewards and episode_reward(episode) is None
        for turn in episode:
            turn.sample.remove_sample = is_unscored or is_truncated(episode)
    return groups


def is_truncated(episode):
    """Return whether any turn of an episode was cut off at the token limit."""
    return any(turn.sample.truncated for turn in episode)


def episode_reward(episode):
    """Return the sum of an episode's rewards, or None if its last turn has no reward."""
    if episode[-1].sample.reward is None:
        return None
    return sum(turn.sample.reward or 0 for turn in episode)


def set_discounted_advantages(episodes, config):
    """Set each turn's advantages and returns by generalized advantage estimation, and whiten them.

    Args:
        episodes: The episodes of one step, whose turns already have their `values`.
        config: The `AdvantageConfig`.
    """
    for episode in episodes:
        tokens = [(turn, value) for turn in episode for value in turn.values]
        rewards = _token_rewards(episode)
        advantage = 0.0
        next_value = 0.0
        for (turn, value), reward in zip(tokens[::-1], rewards[::-1], strict=True):
            td_error = reward + config.gamma * next_value - value
            advantage = td_error + config.gamma * config.lambd * advantage
            next_value = value
            turn.advantages.insert(0, advantage)
            turn.returns.insert(0, advantage + value)
    turns = [turn for episode in episodes for turn in episode]
    advantages = [advantage for turn in turns for advantage in turn.advantages]
    mean = statistics.mean(advantages)
    std = (statistics.variance(advantages) + 1e-8) ** 0.5
    for turn in turns:
        turn.advantages = [(advantage - mean) / std for advantage in turn.advantages]


def _token_rewards(episode):
    """Put each turn's reward on the latest trainable token, or on the first if none precedes it."""
    rewards = []
    early_reward = 0.0
    for turn in episode:
        rewards += [0.0] * turn.size
        if rewards:
            rewards[-1] += turn.sample.reward or 0.0
        else:
            early_reward += turn.sample.reward or 0.0
    if rewards:
        rewards[0] += early_reward
    return rewards


def set_episode_advantages(groups, config):
    """Give all trainable tokens of each scored episode one advantage, relative to its group.

    Args:
        groups: The groups of one step.
        config: The `AdvantageConfig`. With the estimator `given`, the rows' advantages are used.
    """
    scored_episodes = []
    advantages = []
    for group in groups:
        for turn in (turn for episode in group for turn in episode):
            given = turn.sample.advantages if config.estimator == "given" else 0.0
            per_token = np.ones(len(turn.sample.response_ids)) * given
            turn.advantages = per_token[turn.sample.trainable]
        if scored := [episode for episode in group if episode_reward(episode) is not None]:
            scored_episodes += scored
            advantages += _advantages_in_group(scored, config)
    scale = statistics.stdev(advantages) + 1e-6 if config.normalize_std == "batch" else 1
    for episode, advantage in zip(scored_episodes, advantages, strict=True):
        for turn in episode:
            turn.advantages = [advantage / scale] * turn.size


def _advantages_in_group(episodes, config):
    rewards = list(map(episode_reward, episodes))
    if isinstance(config.estimator, Hook):
        style = [episode[-1].sample.metadata["rewards"]["style"] for episode in episodes]
        samples = [[turn.sample for turn in episode] for episode in episodes]
        function = pkgutil.resolve_name(config.estimator.name)
        return function(rewards, {"style": style}, samples, **config.estimator.options).tolist()
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    mean = statistics.mean(rewards)
    std = statistics.stdev(rewards)
    formulas = {
        "grpo": lambda reward: (
            (reward - mean) / (std + 1e-6 if config.normalize_std is True else 1)
        ),
        "rloo": lambda reward: reward - (sum(rewards) - reward) / (len(rewards) - 1),
        "maxrl": lambda reward: (reward - mean) / (mean + 1e-6),
    }
    return list(map(formulas[config.estimator], rewards))
