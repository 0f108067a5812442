"""Find the settings of a config that cannot work together, or that would have no effect."""

from collections.abc import Iterator

from megatron_rl.config.objective_conflicts import objective_conflicts
from megatron_rl.config.prompts import EvalConfig
from megatron_rl.config.rollouts import ServerConfig
from megatron_rl.config.top_level import TopLevel
from megatron_rl.config.training import CriticConfig

# These keys of `data` say how prompts are read for sampling.
_ABOUT_PROMPTS = ("prompt_key", "system_prompt", "max_prompt_tokens")


def conflicts_in(config: TopLevel, is_training: bool) -> Iterator[str]:
    """Yield an error message for each conflict.

    Args:
        config: The settings, each of which is valid by itself.
        is_training: Whether the config is for training, and not only for an evaluation.
    """
    yield from _task_conflicts(config, is_training)
    yield from server_conflicts(config)
    yield from _unused_settings(config)
    if is_training:
        yield from _training_conflicts(config)
    elif not config.has_held_out_data:
        yield "data.eval_path must name the prompts to evaluate on"


def _task_conflicts(config: TopLevel, is_training: bool) -> Iterator[str]:
    """Yield the errors in each task's settings. One that several tasks have is given once."""
    if config.rollout.source == "file":
        yield from _file_conflicts(config)
        return
    if config.evaluates_by_loss and not is_training:
        for name in config.data.changed(*_ABOUT_PROMPTS):
            yield f"a held-out loss reads its rows as they are, so data.{name} would not be read"
        return
    if is_training and config.loss.compares_pairs:
        yield (
            "dpo learns from given pairs and samples nothing: name a file of them in data.path, "
            "and leave rollout.source unset"
        )
        return
    trained = config.task_weights if is_training and config.rollout.path is None else {}
    tasks_by_error: dict[str, list[str]] = {}
    for name, task in config.task_configs.items():
        errors = list(_sampling_conflicts(task))
        if name in trained:
            errors += _online_training_conflicts(task)
        if name and "max_turns" in config.tasks[name].rollout.model_fields_set:
            errors += _unused_max_turns(task)
        own_limit = name and config.tasks[name].rollout.max_completion_tokens
        if own_limit and not task.rollout.has_tools:
            errors.append("rollout.max_completion_tokens needs rollout.tools")
        for error in errors:
            tasks_by_error.setdefault(error, []).append(name)
    for error, (first, *others) in tasks_by_error.items():
        more = f" and {len(others)} more" if others else ""
        yield f"tasks.{first}{more}: {error}" if first else error
    if is_training and config.distillation.teacher:
        yield from _partly_rewarded_distillation(config)
    if is_training and not config.task_weights:
        yield "every task has the weight 0, so there is nothing to train on"


def _partly_rewarded_distillation(config: TopLevel) -> Iterator[str]:
    """Refuse a task without rewards beside tasks with some, as it would never be trained."""
    configs = config.task_configs
    tasks = {name: configs[name] for name in config.task_weights}
    unrewarded = [
        name for name, task in tasks.items() if not (task.rewards or task.rollout.may_reward)
    ]
    if unrewarded and any(task.rewards for task in tasks.values()):
        yield (
            f"tasks.{unrewarded[0]} has no rewards while other tasks have some, so its "
            "episodes would count as unscored. To let only the teacher train it, give it a "
            "reward with `weight: 0`"
        )


def _file_conflicts(config: TopLevel) -> Iterator[str]:
    """Yield an error for each setting that does not fit `rollout.source: file`."""
    # A DPO config that names its pairs in `data.path` does not mention `rollout.source`.
    source = "dpo" if config.loss.compares_pairs else "`rollout.source: file`"
    if config.rollout.path is None:
        yield "`rollout.source: file` needs rollout.path"
    if config.tasks:
        yield f"{source} samples nothing, so `tasks` would not be read"
    if config.rewards and config.loss.compares_pairs:
        yield "dpo learns from which response was chosen, so `rewards` would never run"
    elif config.rewards:
        yield "a rollout file carries its own rewards, so `rewards` would never run"
    for name in config.rollout.changed("environment", "agent", "tools", "environment_factory"):
        yield f"{source} samples nothing, so rollout.{name} would never run"
    if config.rollout.stop:
        yield f"{source} samples nothing, so rollout.stop would never end anything"
    if config.loss.compares_pairs:
        for name in config.rollout.changed("top_p", "top_k", "replay_routing", "reward_key"):
            yield f"preference rows were not sampled or scored, so rollout.{name} does not apply"
        if any(hook.name == "drop_zero_advantage" for hook in config.rollout.filters):
            yield "preference rows have no rewards, so drop_zero_advantage would drop every pair"
    if given := config.data.changed("path", *_ABOUT_PROMPTS, "skip_flat_passes"):
        yield f"{source} samples nothing, so data.{given[0]} would not be read"
    if config.data.eval_sets and not config.loss.is_supervised:
        yield (
            "`rollout.source: file` samples nothing, so data.eval_path would not be read: only sft "
            "and dpo have a held-out loss"
        )


def _sampling_conflicts(config: TopLevel) -> Iterator[str]:
    """Yield the errors of a config that samples its rollouts, to train or to evaluate."""
    if config.rollout.path is not None:
        yield "rollout.path is read only with `rollout.source: file`"
        return
    if not (config.rewards or config.rollout.may_reward or config.distillation.teacher):
        message = "`rewards` must name at least one reward function"
        if config.loss.policy == "sft":
            message += ". For sft on your own examples, set `rollout: {source: file, path: ...}`"
        yield message
    if config.rollout.shuffle:
        yield "rollout.shuffle is for `rollout.source: file`; prompts have data.shuffle"
    if config.rollout.environment and config.rollout.agent:
        yield "rollout.environment and rollout.agent would both play the episodes: set one"
    if config.rollout.has_tools and (others := config.rollout.changed("environment", "agent")):
        key = "tools" if config.rollout.tools else "environment_factory"
        yield f"rollout.{key} and rollout.{others[0]} would both play the episodes: set one"


def _online_training_conflicts(config: TopLevel) -> Iterator[str]:
    if config.data.path is None and None not in config.rollout.toolkit.factories:
        yield "data.path must name the prompts to sample from"
    elif config.data.path is None and config.train.steps is None:
        yield "without data.path the environment gives the prompts, so train.steps must be set"
    if config.data.path is None and config.data.skip_flat_passes:
        yield "data.skip_flat_passes needs the prompts of a data.path, which can come up again"
    if config.rollout.max_staleness and config.rollout.source == "embedded":
        yield (
            "rollout.max_staleness needs servers, since the embedded engine cannot sample "
            "while the trainer trains: set rollout.source to vllm or sglang"
        )
    need_several_episodes = [
        hook.name for hook in config.rollout.filters if hook.name == "drop_zero_advantage"
    ]
    if config.data.skip_flat_passes:
        need_several_episodes.append("data.skip_flat_passes")
    # With a teacher, a reward whose weight is 0 is only logged, and needs no baseline.
    is_rewarded = config.distillation.teacher and any(reward.weight for reward in config.rewards)
    if config.advantage.compares_within_group and (config.needs_rewards or is_rewarded):
        need_several_episodes.append(str(config.advantage.estimator))
    if config.rollout.group_size == 1 and need_several_episodes:
        yield (
            f"{need_several_episodes[0]} compares a prompt's responses, and rollout.group_size "
            "is 1: set it to 2 or more"
        )
    if config.advantage.estimator == "given" and not config.rollout.has_user_filters:
        yield (
            "`advantage.estimator: given` needs a rollout file that holds advantages, "
            "or a filter that sets them"
        )


def server_conflicts(config: TopLevel) -> Iterator[str]:
    """Yield an error message for each conflict among the settings of inference servers."""
    urls = config.rollout.urls
    if urls and (given := config.server.changed("command", "devices", "tensor_parallel")):
        yield f"server.{given[0]} is for servers that the run starts, and rollout.urls is set"
    if devices := config.server.devices:
        if len(set(devices)) < len(devices):
            yield "server.devices names a device twice"
        if len(devices) % config.server.tensor_parallel:
            yield f"server.tensor_parallel does not divide the {len(devices)} server.devices"
    # The limits on requests also apply to a teacher's server, so they are then in use.
    limits = ("concurrency", "timeout", "retries") if config.distillation.teacher_url else ()
    unused = set(config.server.changed(*ServerConfig.model_fields)).difference(limits)
    if not config.uses_servers and (urls or unused):
        yield "rollout.urls and `server` are used only with `rollout.source: vllm` or `sglang`"
    if len(set(urls)) < len(urls):
        yield "rollout.urls names a server twice"
    if config.distillation.teacher_url in urls:
        yield "distillation.teacher is among rollout.urls, whose weights the run replaces"


def _unused_settings(config: TopLevel) -> Iterator[str]:
    if config.critic != CriticConfig() and not config.has_critic:
        yield "`critic` is used only with `advantage.estimator: gae`"
    given = config.eval.changed(*EvalConfig.model_fields)
    if given and not config.has_held_out_data:
        yield f"eval.{given[0]} needs data.eval_path"
    elif config.evaluates_by_loss:
        for name in config.eval.changed("samples", "pass_reward", "temperature"):
            yield f"the held-out loss of {config.loss.policy} samples nothing: remove eval.{name}"
    tasks = config.task_configs.values()
    # A top-level setting is in use if any task can use it.
    if config.rollout.changed("max_turns") and all(any(_unused_max_turns(task)) for task in tasks):
        yield from _unused_max_turns(config)
    if config.rollout.max_completion_tokens and not any(task.rollout.has_tools for task in tasks):
        yield "rollout.max_completion_tokens needs rollout.tools or rollout.environment_factory"
    if config.rollout.changed("agent_host") and not any(task.rollout.agent for task in tasks):
        yield "rollout.agent_host needs rollout.agent"


def _unused_max_turns(config: TopLevel) -> Iterator[str]:
    has_turn_limit = config.rollout.environment or config.rollout.has_tools
    if config.rollout.changed("max_turns") and not has_turn_limit:
        yield "rollout.max_turns needs rollout.environment or rollout.tools"


def _training_conflicts(config: TopLevel) -> Iterator[str]:
    """Yield the errors that matter only for training, which `megatron-rl eval` ignores."""
    yield from objective_conflicts(config)
    train = config.train
    if train.minibatches > config.rollout.groups_per_step:
        yield (
            f"train.minibatches is {train.minibatches}, but an update takes whole groups "
            f"and rollout.groups_per_step is {config.rollout.groups_per_step}: "
            "lower train.minibatches"
        )
    if train.max_minutes and not config.checkpoint.every:
        yield (
            "train.max_minutes would lose the run's work, since checkpoint.every is 0: "
            "set checkpoint.every above 0"
        )
