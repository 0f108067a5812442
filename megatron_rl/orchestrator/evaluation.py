"""Evaluation on the held-out prompts, as a run and `megatron-rl eval` both do it."""

from pathlib import Path
from types import SimpleNamespace

from megatron_rl.checkpoint.atomic import replace_file
from megatron_rl.rollout.evaluation import Scores
from megatron_rl.rollout.generator import RolloutGenerator
from megatron_rl.runtime.event_loop import on_main_thread


async def evaluate_held_out(
    generator: RolloutGenerator, trainer_state: SimpleNamespace, save_to: Path | None
) -> Scores:
    """Play and score every held-out set with the weights that the sampler has.

    Args:
        generator: Plays the episodes.
        trainer_state: What reward functions get as their `trainer_state`.
        save_to: A file to write, with one line for each episode.

    Returns:
        The metrics of each held-out set, by its name.
    """
    evaluation = await generator.evaluate(trainer_state)
    if save_to is not None:
        await on_main_thread(lambda: replace_file(save_to, "".join(evaluation.lines())))
    return evaluation.scores()
