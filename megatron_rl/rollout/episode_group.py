"""Play the episodes of one prompt, keep their environments for the rewards, and add the scores."""

import asyncio
from collections.abc import Sequence

import numpy as np

from megatron_rl.data.sample import EPISODE_REWARD, Trajectory
from megatron_rl.rollout.episodes import Episode
from megatron_rl.rollout.reward_host import Score
from megatron_rl.runtime.event_loop import run_concurrently


class EpisodeGroup:
    """The episodes of one prompt, from their start until they have their scores.

    Args:
        episodes: The episodes, none of which has been played.
        slots: Limits the number of episodes that the whole run plays at once.
    """

    def __init__(self, episodes: Sequence[Episode], slots: asyncio.Semaphore) -> None:
        self._episodes = episodes
        self._slots = slots
        self._submitted: list[tuple[Episode, Trajectory]] = []
        self.trajectories: list[Trajectory] = []
        """This has each episode's trajectory, once `play` has returned."""

    @property
    def needs_replay(self) -> bool:
        """Return whether `release` found an environment dead, so that `play` must be repeated."""
        return any(episode.lost_because for episode in self._episodes)

    async def play(self) -> None:
        """Play all episodes concurrently, or on a later call all that have not failed.

        Rewards score a group's episodes together, and need all their environments for that. So
        after `release`, the episodes that lost nothing are played again too.
        """

        async def play_again(episode: Episode, earlier: Trajectory) -> Trajectory:
            if earlier.error:
                return earlier
            return await self._play(episode, episode.lost_because or earlier.replayed_after)

        if self.trajectories:
            plays = map(play_again, self._episodes, self.trajectories)
        else:
            plays = map(self._play, self._episodes)
        self.trajectories = await run_concurrently(plays)
        await self.replay_lost()

    async def replay_lost(self) -> bool:
        """Play again the episodes whose held environments have died, and return whether any had.

        An episode that has ended still shares a process with others, which may crash it.
        """

        async def replay(episode: Episode) -> None:
            assert episode.environment is not None
            await episode.environment.close()
            cause = "the environment's process died before the episode was scored"
            self.trajectories[episode.number] = await self._play(episode, cause)

        lost = [
            episode
            for episode, trajectory in zip(self._episodes, self.trajectories, strict=True)
            if episode.environment and episode.environment.is_lost and not trajectory.error
        ]
        if lost:
            await run_concurrently(map(replay, lost))
        return bool(lost)

    def submit_for_scoring(self) -> list[tuple[Episode, Trajectory]]:
        """Return the episodes that did not fail. `add_scores` then expects a score for each."""
        pairs = zip(self._episodes, self.trajectories, strict=True)
        self._submitted = [(episode, played) for episode, played in pairs if not played.error]
        return self._submitted

    async def release(self) -> None:
        """Collect the held environments' own rewards, once no reward function needs them."""
        if held := [pair for pair in self._submitted if pair[0].environment]:
            await run_concurrently(episode.release(trajectory) for episode, trajectory in held)

    async def close(self) -> None:
        """Close the environments that are still held, because the step has been interrupted."""
        for episode in self._episodes:
            if episode.environment:
                await episode.environment.close()

    def add_scores(self, scores: Sequence[Score]) -> None:
        """Give the submitted episodes the reward functions' scores, and their environments'."""
        for (episode, trajectory), score in zip(self._submitted, scores, strict=True):
            for name, value in episode.environment_scores.items():
                _add_part(score, name, value)
            if not trajectory.error:
                _add_score(trajectory, score)

    async def _play(self, episode: Episode, replayed_after: str | None = None) -> Trajectory:
        async with self._slots:
            return await episode.play(replayed_after)


def _add_part(score: Score, name: str, value: float | None) -> None:
    """Add the result of an environment's `get_reward`, as a reward function of weight 1."""
    score.parts[name] = np.nan if value is None else value
    score.not_finite |= value is not None and not np.isfinite(value)
    if not (score.failed or np.isnan(score.parts[name])):
        score.total = score.parts[name] + (0.0 if np.isnan(score.total) else score.total)


def _add_score(episode: Trajectory, score: Score) -> None:
    """Add the reward functions' score to the reward of the episode's last turn."""
    last_turn = episode.turns[-1]
    if not np.isnan(episode.reward):
        last_turn.metadata[EPISODE_REWARD] = episode.reward
    last_turn.metadata |= score.extra | {"rewards": score.parts, "reward_failed": score.failed}
    if score.retried:
        last_turn.metadata["reward_retried"] = True
    if score.not_finite:
        last_turn.metadata["reward_not_finite"] = True
    # A failed score is NaN, so it leaves the episode unscored even if the episode had a reward.
    if score.failed or not np.isnan(score.total):
        last_turn.reward = (last_turn.reward or 0.0) + score.total
