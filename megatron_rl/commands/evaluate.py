"""`megatron-rl eval`: a run's evaluation by itself, with no trainer and no optimizer."""

import contextlib
import math
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Column, Table

from megatron_rl.batching.rules import packing_rules
from megatron_rl.checkpoint.peft import with_adapters_template
from megatron_rl.checkpoint.source import Weights, whole_blocks
from megatron_rl.config import AdvantageConfig, Config, ParallelConfig
from megatron_rl.config.prompts import UNNAMED_SET
from megatron_rl.engine.model_files import find_adapter, find_model
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.lora.adapter import Adapter, merged
from megatron_rl.model.weights import Named
from megatron_rl.orchestrator.engines import connect_engine
from megatron_rl.orchestrator.loader import Loader
from megatron_rl.orchestrator.parts import RunParts
from megatron_rl.orchestrator.servers import match_nccl_to_servers
from megatron_rl.parallel.control import OnRankZero
from megatron_rl.parallel.world import joined_job, local_device
from megatron_rl.rollout.evaluation import Scores, as_metrics
from megatron_rl.runtime.errors import RunError, writing
from megatron_rl.runtime.messages import escape_control_codes
from megatron_rl.sources.saved_rows import as_line

_ALWAYS_SHOWN = ("prompts", "reward_mean", "pass@", "reward/")


@dataclass
class _StoredPolicy:
    """Rank 0 reads the weights as they are sent, so the model is never whole in its memory."""

    weights: Weights
    model: Architecture
    dtype: torch.dtype
    rank: int
    adapter: Adapter | None
    updates: int = 0

    def hf_weights(self) -> Named:
        table = self.adapter.lora.table(self.model) if self.adapter else []
        yield from merged(self._frozen(), table, dict(self.factors()))

    def factors(self) -> Named:
        if self.adapter and self.rank == 0:
            yield from self.adapter.factors(self.model).items()

    def _frozen(self) -> Named:
        for block in whole_blocks(self.weights, self.model) if self.rank == 0 else ():
            dtype = block.weight.dtype_in(self.dtype)
            yield from block.weight.split(block.data.to(local_device(), dtype))


def evaluate(config: Config, save_to: Path | None) -> Scores:
    """Call it on every rank. With the embedded engine, each of them samples."""
    match_nccl_to_servers(config)
    with joined_job() as control, contextlib.ExitStack() as stack:
        control.find_replicas(control.rank)
        source = find_model(config.model.path, control)
        model = control.on_all_ranks(source.architecture)
        weights = control.on_all_ranks(lambda: source.weights(model, control.rank, control.size))
        has_adapter = config.model.lora and config.model.lora.path  # a fresh one changes nothing
        adapter, adapter_folder = (
            find_adapter(config, model, control) if has_adapter else (None, None)
        )
        config = with_adapters_template(config, source.hf_assets, adapter_folder)
        folder = control.on_rank_zero(lambda: stack.enter_context(_folder_for_servers(config)))
        config = _without_training(config, folder)
        dtype = Kernels.choose(config, model).dtype
        rules = packing_rules(config, model, control.size, gpu=False)
        loader = OnRankZero(
            control,
            lambda: stack.enter_context(
                contextlib.closing(Loader(config, model, source.hf_assets, rules))
            ),
        )
        parts = RunParts(config, control, loader, source, model, dtype, rules)
        parts = parts._replace(lora=adapter.lora if adapter else None)
        engine = connect_engine(parts, stack)
        policy = _StoredPolicy(weights, model, dtype, control.rank, adapter)
        engine.sync(policy, 0)
        loader.call(Loader.order_evaluation, 0, 0, save_to)
        engine.wait(policy, 0)
        scores = loader.call(Loader.evaluation)
        if math.isnan(scores[UNNAMED_SET]["reward_mean"]):
            raise RunError("no episode got a reward, for the reasons in the warnings above")
        return scores


def show(scores: Scores, as_json: bool) -> None:
    """The table has a column for each set, and leaves out the counts that are 0."""
    if as_json:
        print(as_line(as_metrics(scores)), end="")
        return
    table = Table("", *(Column(name or "all", justify="right") for name in scores), box=None)
    for metric in dict.fromkeys(name for metrics in scores.values() for name in metrics):
        values = [metrics.get(metric, 0) for metrics in scores.values()]
        if any(values) or metric.startswith(_ALWAYS_SHOWN):
            cells = [f"{each:,}" if isinstance(each, int) else f"{each:.3f}" for each in values]
            table.add_row(escape_control_codes(metric), *cells)
    Console(markup=False, emoji=False, width=10_000).print(table)


def _without_training(config: Config, output_dir: Path) -> Config:
    """The training data is not read. A held-out set stands in, and is never drawn from."""
    stand_in = next(iter(config.data.eval_sets.values()))
    changes = {
        "output_dir": output_dir,
        "data": config.data.model_copy(update={"path": stand_in}),
        "rollout": config.rollout.model_copy(update={"max_staleness": 0, "filters": []}),
        "parallel": ParallelConfig(),
        "advantage": AdvantageConfig(),
    }
    return config.model_copy(update=changes)


@contextlib.contextmanager
def _folder_for_servers(config: Config) -> Iterator[Path]:
    """For their weights and logs: on the disk that they share, and apart from a run's own."""
    if not config.uses_servers:
        yield config.output_dir
        return
    with writing(config.output_dir):
        config.output_dir.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix="eval_", dir=config.output_dir)
    with folder as path:
        yield Path(path)
