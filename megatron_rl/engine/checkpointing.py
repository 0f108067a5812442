"""The engine's part of a checkpoint: the weights, the optimizers' state, and where they began."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from megatron_rl.checkpoint.frozen import check_same_frozen, fingerprint_frozen
from megatron_rl.checkpoint.manifest import Manifest
from megatron_rl.checkpoint.side_files import SideFiles
from megatron_rl.checkpoint.source import Weights
from megatron_rl.checkpoint.store import CheckpointStore
from megatron_rl.engine.setup import Setup
from megatron_rl.engine.starting_weights import check_starting_weights
from megatron_rl.engine.trainable import Trainable
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.model.weights import Block
from megatron_rl.parallel.control import Control
from megatron_rl.runtime.errors import UserError

Trainables = Mapping[str, Trainable]
"""The policy and any critic, by the prefix of their tensors in a checkpoint."""


class Checkpointer:
    """Saves and restores the trainable models. Creating it and every method are collectives.

    Args:
        folder: The run's `checkpoints/` folder.
        setup: The run's set-up.
        weights: The weights that `model.path` names.
        control: The job's ranks.
    """

    def __init__(self, folder: Path, setup: Setup, weights: Weights, control: Control) -> None:
        self._setup = setup
        self._control = control
        self._store = CheckpointStore(folder, setup.config.checkpoint.keep, setup.source, control)
        self.newest = self._store.newest()
        """This was the newest undamaged checkpoint when the run started, or None."""
        self._fingerprints = check_starting_weights(
            setup.config, setup.model, weights, setup.adapter, self.newest, control
        )

    def describe_base_model(self, weights: Weights) -> None:
        """Note which frozen model an adapter is trained on, since checkpoints do not copy it."""
        setup = self._setup
        if lora := setup.lora:
            self._base_model = self._control.on_rank_zero(
                lambda: fingerprint_frozen(setup.source, weights, setup.model, lora)
            )

    def save(
        self, step: int, trainables: Trainables, progress: dict[str, Any], side_files: SideFiles
    ) -> None:
        """Write a checkpoint. Its manifest holds the caller's `progress`, and the engine's own."""
        progress = progress | {
            "updates": {prefix: model.updates for prefix, model in trainables.items()},
            "scheduled": {prefix: model.scheduled for prefix, model in trainables.items()},
            "starting_weights": self._fingerprints,
        }
        if lora := self._setup.lora:
            progress |= {"lora": asdict(lora), "frozen": self._base_model}
        blocks = _state_blocks(trainables, main_only=True)
        self._store.save(step, blocks, self._setup.model, progress, side_files)

    def load(self, folder: Path, trainables: Trainables, earlier_minibatches: int) -> None:
        """Restore the models from a checkpoint that had `earlier_minibatches` updates a step.

        Raises:
            UserError: The checkpoint lacks the critic, or has another adapter or base model.
        """
        control = self._control
        progress = control.on_rank_zero(lambda: Manifest.read(folder).progress)
        control.on_rank_zero(lambda: self._refuse_other_models(folder, progress, trainables))
        self._store.load(folder, _state_blocks(trainables, main_only=False))
        # The schedule keeps its place among the steps, even if a step now has fewer updates.
        minibatches = self._setup.config.train.minibatches
        for prefix, trainable in trainables.items():
            scheduled = progress.get("scheduled", progress["updates"])[prefix]
            scheduled = scheduled * minibatches / earlier_minibatches
            latest = progress["step"] * minibatches
            trainable.resume_at(progress["updates"][prefix], min(scheduled, latest))

    def _refuse_other_models(
        self, folder: Path, progress: dict[str, Any], trainables: Trainables
    ) -> None:
        if set(trainables) - set(progress["updates"]):
            raise UserError(f"{folder} has no critic to resume: start PPO in a new output_dir")
        _refuse_another_adapter(folder, progress.get("lora"), self._setup.lora)
        if self._setup.lora:
            check_same_frozen(folder, progress["frozen"], self._base_model)


def _state_blocks(trainables: Trainables, main_only: bool) -> list[Block]:
    return [
        replace(block, prefix=prefix + block.prefix)
        for prefix, trainable in trainables.items()
        for block in trainable.state_blocks(main_only)
    ]


def _refuse_another_adapter(
    folder: Path, saved: Mapping[str, Any] | None, current: Lora | None
) -> None:
    """Refuse a checkpoint whose adapter has other matrices, ranks or scales than the config's."""

    def describe_modules(lora: Lora | None) -> dict[str, str]:
        sizes = lora.modules.items() if lora else ()
        return {name: f"rank {rank} and scale {scale:g}" for name, (rank, scale) in sizes}

    old = describe_modules(Lora(**saved) if saved else None)
    new = describe_modules(current)
    for name in old | new:
        if old.get(name) != new.get(name):
            raise UserError(
                f"{folder} was trained with another model.lora: {name} had "
                f"{old.get(name, 'no adapter')}, and would have {new.get(name, 'none')}. Restore "
                "that setting, or start from the run's export in a new output_dir"
            )
