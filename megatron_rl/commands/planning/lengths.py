"""The length of a run's longest sample, as far as the config tells it without any data."""

from megatron_rl.config import Config
from megatron_rl.engine.uniform_packing import SampleLengths

ASSUMED_PROMPT_TOKENS = 1024


def longest_sample(config: Config, context: int, longest_prompt: int | None) -> SampleLengths:
    """Return the most tokens that a sample can have.

    An episode of several turns can fill the model's whole context.

    Args:
        config: The run's config. A rollout file's samples are taken to fill a micro-batch.
        context: The most tokens that the model and any teacher can take.
        longest_prompt: The length of the longest prompt in the data, or None if that is unknown.

    Raises:
        UserError: A response could fill the context, and leave no room for a prompt.
    """
    rollout = config.rollout
    if rollout.source == "file":
        return SampleLengths(0, min(config.train.micro_batch_tokens, context))
    if config.tasks:
        lengths = [longest_sample(task, context, None) for task in config.task_configs.values()]
        return max(lengths, key=lambda length: length.total)
    prompt = config.data.max_prompt_tokens or longest_prompt or ASSUMED_PROMPT_TOKENS
    prompt = min(prompt, rollout.longest_prompt_within(context))
    return SampleLengths(prompt, context - prompt if rollout.has_turns else rollout.max_new_tokens)


def longest_prefix(config: Config, lengths: SampleLengths) -> int:
    """Return the most tokens that samples can share. A later turn's prompt may be nearly all."""
    return lengths.total if config.may_train_on_turns else lengths.prompt


def assumption_about_lengths(config: Config) -> str | None:
    """Return what `longest_sample` assumes when no data was read, or None if it assumes nothing."""
    if config.rollout.source == "file":
        return (
            "rollout.path was not read, so no sample is assumed to be longer than "
            "train.micro_batch_tokens: raise that to the length of your longest sample"
        )
    tasks = config.task_configs.values()
    if all(task.data.max_prompt_tokens or task.rollout.has_turns for task in tasks):
        return None
    return (
        f"the prompts were not read, so they are assumed to have up to {ASSUMED_PROMPT_TOKENS:,} "
        "tokens: set data.max_prompt_tokens to change that"
    )
