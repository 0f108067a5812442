"""Writes a run's exports: the whole model for Transformers, and any adapter for PEFT."""

import functools
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from megatron_rl.checkpoint.exports import (
    ADAPTER,
    MODEL,
    Exports,
    name_for_best,
    name_for_step,
    write_to_chosen_folder,
)
from megatron_rl.checkpoint.hf import complete_model
from megatron_rl.checkpoint.merging import LARGEST_LOST_SHARE, describe_rounding_loss
from megatron_rl.checkpoint.peft import write_adapter
from megatron_rl.checkpoint.side_files import BEST_STEP, GENERATION_CONFIG, SideFiles
from megatron_rl.engine.publishing.publisher import Format
from megatron_rl.engine.setup import Setup
from megatron_rl.engine.train_engine import TrainEngine
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.errors import UserError


class Exporter:
    """Has the engine's ranks write the policy to `output_dir`, and completes the folders.

    Args:
        setup: The run's set-up.
        engine: Holds the policy.
        side_files: The config and the tokenizer that go with the weights.
        say: Prints a line for the user.
    """

    def __init__(
        self, setup: Setup, engine: TrainEngine, side_files: SideFiles, say: Callable[[str], None]
    ) -> None:
        self._setup = setup
        self._engine = engine
        self._side_files = side_files
        self._say = say
        # An export never replaces a folder that the run starts from.
        self._starting_folders = list(filter(None, [setup.source.folder, setup.adapter_folder]))
        self._exports = Exports(setup.config.output_dir, self._starting_folders)
        self._writers = {ADAPTER: self._write_adapter} if setup.lora else {}
        self._writers[MODEL] = self._write_model

    def export(self, step: int, is_final: bool, resumed_from: Path | None) -> None:
        """Write the model, and before it any adapter, which is small and holds all that was learnt.

        Args:
            step: The number of completed steps.
            is_final: Whether to write `hf/` and `adapter/`, and not folders for this step.
            resumed_from: The checkpoint that the run resumed from, if it has taken no step since.
                An export of that same checkpoint is then left alone.
        """
        for kind, write in self._writers.items():
            if resumed_from and self._exports.has_final(kind, step, resumed_from):
                self._say(f"{self._setup.config.output_dir / kind} stays as it is")
                continue
            name = kind if is_final else name_for_step(kind, step)
            folder = self._exports.write(name, step, write)
            self._say(f"the trained {'model' if kind == MODEL else kind} is in {folder}")
            if kind == MODEL and is_final:
                self._say_what_callers_must_pass()

    def export_best(self, step: int, note: str, keeps_old: bool) -> None:
        """Replace any `adapter_best/`, and then `hf_best/`, with the current weights.

        Args:
            step: The number of completed steps.
            note: The text of `best_step.json`, which each folder gets.
            keeps_old: Whether the earlier folders are renamed, and not deleted.
        """

        def fill(kind: str, folder: Path) -> None:
            self._writers[kind](folder)
            (folder / BEST_STEP).write_text(note)

        for kind in self._writers:
            name = name_for_best(kind)
            self._exports.replace(name, step, functools.partial(fill, kind), keeps_old)

    def export_to(self, folder: Path, adapter: bool) -> None:
        """Write the model, or only the `adapter`, to a folder that the user has named."""
        if adapter and not self._setup.lora:
            raise UserError("there is no adapter to export, since model.lora is not set")
        fill = self._writers[ADAPTER if adapter else MODEL]
        write_to_chosen_folder(folder, fill, self._starting_folders)

    def _write_model(self, folder: Path) -> None:
        """Write the model for Transformers, with any adapter merged in, to an empty folder."""
        format = Format(is_float32=self._needs_float32())
        files = self._engine.publisher.write_export(folder, format)
        complete_model(folder, files, self._side_files)

    def _needs_float32(self) -> bool:
        """Return whether merging an adapter into bfloat16 would lose too much of its change."""
        if self._setup.lora is None or self._setup.kernels.dtype != torch.bfloat16:
            return False
        lost_share = self._engine.publisher.rounding_loss().share
        if lost_share > LARGEST_LOST_SHARE:
            self._say(f"the merged model is in float32, since {describe_rounding_loss(lost_share)}")
        return lost_share > LARGEST_LOST_SHARE

    def _write_adapter(self, folder: Path) -> None:
        """Write the adapter for PEFT to an empty folder."""
        assert self._setup.lora is not None
        lora = self._with_base_model(self._setup.lora)
        self._side_files.for_adapter().write(folder)
        with self._engine.adapter_weights() as factors:
            write_adapter(folder, factors, lora, self._setup.model)

    def _with_base_model(self, lora: Lora) -> Lora:
        """Name the model that the adapter was trained on, so that PEFT finds it from anywhere."""
        name = self._setup.config.model.path
        folder = self._setup.source.folder
        is_local = Path(name).expanduser().is_dir()
        base = {
            "base_model_name_or_path": str(folder.resolve()) if is_local else name,
            "revision": None if is_local else folder.name,  # The hub's cache names it by commit.
        }
        return replace(lora, peft_config={**lora.peft_config, **base})

    def _say_what_callers_must_pass(self) -> None:
        """Name the settings of the run that no library reads from an export by itself."""
        tasks = self._setup.config.task_configs.values()
        if stop := list(dict.fromkeys(text for task in tasks for text in task.rollout.stop)):
            # With `stop_strings` in the generation config, a plain `generate` and `pipeline` fail.
            self._say(
                f"a model's folder cannot hold stop strings: pass {stop} as `stop_strings` "
                "to Transformers, or as `stop` to a server"
            )
        source = self._setup.source
        if self._setup.lora and source.hf_assets != source.folder:
            self._say(
                f"PEFT cannot read the adapter's base model, {source.folder}: load the adapter on "
                "the result of `megatron-rl convert --to hf`, or use the merged model"
            )
        if self._setup.lora and GENERATION_CONFIG in self._side_files.changes:
            self._say(
                "PEFT generates with the base model's settings: use the adapter's own "
                f"{GENERATION_CONFIG} with it, or use the merged model"
            )
