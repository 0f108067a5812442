"""Checks, before a run starts, that `checkpoint.keep_best` names a metric that the run will log."""

from collections.abc import Iterator, Sequence

from megatron_rl.config import Config
from megatron_rl.orchestrator.held_out_loss import PAIR_METRICS
from megatron_rl.rollout.evaluation import attempt_counts, pooled_names
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.hooks import metric_names

# A name that ends in this stands for all that begin with the rest, which users' code chooses.
_ANY = "*"


def check_keep_best(config: Config) -> None:
    """Raise a `UserError` if `checkpoint.keep_best` is not one of the training loop's results."""
    metric = config.checkpoint.keep_best
    if metric is None:
        return
    names = list(dict.fromkeys([*_held_out_metrics(config), *_training_metrics(config)]))
    prefixes = tuple(name.removesuffix(_ANY) for name in names if name.endswith(_ANY))
    if metric not in names and not metric.startswith(prefixes):
        hint = "" if config.has_held_out_data else ". The `eval/` metrics need data.eval_path"
        raise UserError(
            f"checkpoint.keep_best: this run logs no `{metric}` by which to choose a model. "
            f"Name one of {', '.join(names)}{hint}"
        )


def _held_out_metrics(config: Config) -> Iterator[str]:
    tasks_by_set: dict[str, list[Config]] = {}
    for task_name, task in config.task_configs.items():
        for set_name in task.data.eval_sets:
            for name in pooled_names("/".join(filter(None, [task_name, set_name]))):
                tasks_by_set.setdefault(name, []).append(task)
    for set_name, tasks in tasks_by_set.items():
        if config.evaluates_by_loss:
            names = ["loss", *(PAIR_METRICS if config.loss.compares_pairs else ())]
        else:
            pass_rates = [f"pass@{k}" for k in attempt_counts(config.eval.samples)]
            names = [*_episode_metrics(tasks), *pass_rates]
        yield from ("/".join(filter(None, ["eval", set_name, name])) for name in names)


def _training_metrics(config: Config) -> Iterator[str]:
    tasks = {name: config.task_configs[name] for name in config.task_weights}
    if not config.evaluates_by_loss:
        yield from _episode_metrics(list(tasks.values()))
    for name, task in tasks.items() if config.tasks else ():
        yield from (f"task/{name}/{metric}" for metric in _episode_metrics([task]))
    yield "loss"
    if config.loss.compares_pairs:
        yield from PAIR_METRICS
    if config.loss.kl_coef:
        yield "kl"
    if config.loss.user_function:
        yield f"loss/{_ANY}"
    if config.distillation.teacher:
        yield "distillation/kl"


def _episode_metrics(tasks: Sequence[Config]) -> Iterator[str]:
    """Yield the metrics that judge the pooled episodes of these tasks."""
    for task in tasks:
        if task.rewards or task.rollout.may_reward or task.rollout.path:
            yield "reward_mean"
        for function in metric_names([reward.name for reward in task.rewards]):
            yield from (f"reward/{function}", f"reward/{function}/{_ANY}")
        if task.rollout.environment_factory:
            yield f"reward/{_ANY}"
        if task.rollout.has_tools:
            yield "tools/failure_frequency"
    yield from ("response_length_mean", "truncated_ratio")
