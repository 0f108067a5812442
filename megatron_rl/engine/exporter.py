"""A run's exports: the whole model for Transformers, and the adapter for PEFT."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_rl.checkpoint.exports import ADAPTER, MODEL, Exports, name_for_step
from megatron_rl.checkpoint.hf import write_model
from megatron_rl.checkpoint.merging import LARGEST_LOST_SHARE, Merge, describe_loss
from megatron_rl.checkpoint.peft import write_adapter
from megatron_rl.checkpoint.side_files import GENERATION_CONFIG, SideFiles
from megatron_rl.engine.trainable import Trainable
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.model.weights import Named
from megatron_rl.orchestrator.parts import RunParts
from megatron_rl.parallel.control import OnRankZero

Say = Callable[[str], None]


class Occasion(NamedTuple):
    """The point of the run at which an export is written."""

    step: int
    is_final: bool
    resumed_from: Path | None
    """The checkpoint that the run has resumed from, if it has taken no step since."""


class Exporter:
    """Writes the policy to `output_dir`. Every method is a collective."""

    def __init__(self, parts: RunParts, side_files: SideFiles, adapter_folder: Path | None) -> None:
        """`adapter_folder` is that of `model.lora.path`, which no export may replace."""
        self._parts = parts
        self._side_files = side_files
        starts = filter(None, [parts.source.folder, adapter_folder])
        self._exports = OnRankZero(parts.control, lambda: Exports(parts.config.output_dir, starts))

    def export(self, policy: Trainable, occasion: Occasion, say: Say) -> None:
        """Write the adapter first, since it is small and holds all that was learnt."""
        if self._parts.lora and self._is_due(ADAPTER, occasion, say):
            self._write(ADAPTER, occasion, self._fill_adapter, policy.factors(), say)
        if self._is_due(MODEL, occasion, say):
            weights = self._merged(policy, say) if self._parts.lora else policy.hf_weights()
            self._write(MODEL, occasion, self._fill_model, weights, say)
            if occasion.is_final:
                self._say_what_callers_must_pass(say)

    def _say_what_callers_must_pass(self, say: Say) -> None:
        """Name the settings of the run that no library reads from an export by itself."""
        rollout = self._parts.config.rollout
        if rollout.stop and rollout.source != "file":
            # With `stop_strings` in the generation config, a plain `generate` and `pipeline` fail.
            say(
                f"a model's folder cannot hold stop strings: pass {rollout.stop} as `stop_strings` "
                "to Transformers, or as `stop` to a server"
            )
        source = self._parts.source
        if self._parts.lora and source.hf_assets != source.folder:
            say(
                f"PEFT cannot read the adapter's base model, {source.folder}: load the adapter on "
                "the result of `megatron-rl convert --to hf`, or use the merged model"
            )
        if self._parts.lora and GENERATION_CONFIG in self._side_files.changes:
            say(
                "PEFT generates with the base model's settings: use the adapter's own "
                f"{GENERATION_CONFIG} with it, or use the merged model"
            )

    def _is_due(self, kind: str, occasion: Occasion, say: Say) -> bool:
        """A run that had nothing left to train leaves its earlier export alone."""
        step, _, checkpoint = occasion
        if checkpoint and self._exports.call(Exports.has_final, kind, step, checkpoint):
            say(f"{self._parts.config.output_dir / kind} stays as it is")
            return False
        return True

    def _merged(self, policy: Trainable, say: Say) -> Named:
        """Merge the adapter, in float32 if bfloat16 would lose too much of its change."""
        merge = Merge(policy.network.adapted, dict(policy.factors()))
        lost_shares = [0.0]
        if self._parts.dtype == torch.bfloat16:
            # Only rank 0 gets the weights, so the other ranks do not need the result.
            self._exports.consume(
                lambda _, frozen: lost_shares.append(merge.lost_share(frozen)),
                policy.unmerged_weights(),
            )
        widen = lost_shares[-1] > LARGEST_LOST_SHARE
        if widen:
            say(f"the merged model is in float32, since {describe_loss(lost_shares[-1])}")
        return merge.weights(policy.unmerged_weights(), widen)

    def _write(
        self,
        kind: str,
        occasion: Occasion,
        fill: Callable[[Path, Named], None],
        gathered: Named,
        say: Say,
    ) -> None:
        def write(exports: Exports, tensors: Named) -> None:
            name = kind if occasion.is_final else name_for_step(kind, occasion.step)
            folder = exports.write(name, occasion.step, lambda new: fill(new, tensors))
            say(f"the trained {'model' if kind == MODEL else kind} is in {folder}")

        self._exports.consume(write, gathered)

    def _fill_model(self, folder: Path, tensors: Named) -> None:
        published = self._parts.source.as_published(tensors, self._parts.model)
        write_model(folder, published, self._side_files)

    def _fill_adapter(self, folder: Path, factors: Named) -> None:
        assert self._parts.lora is not None
        self._side_files.for_adapter().write(folder)
        write_adapter(folder, factors, self._on_our_model(self._parts.lora), self._parts.model)

    def _on_our_model(self, lora: Lora) -> Lora:
        """Name the model that the adapter was trained on, so that PEFT finds it from anywhere."""
        name = self._parts.config.model.path
        folder = self._parts.source.folder
        is_local = Path(name).expanduser().is_dir()
        base = {
            "base_model_name_or_path": str(folder.resolve()) if is_local else name,
            "revision": None if is_local else folder.name,  # the hub's cache names it by commit
        }
        return replace(lora, peft_config={**lora.peft_config, **base})
