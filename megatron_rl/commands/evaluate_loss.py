"""`megatron-rl eval` for SFT and DPO: measure a model's loss on held-out examples or pairs."""

import logging
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import yaml

from megatron_rl.checkpoint.store import saved_steps
from megatron_rl.config import Config, ParallelConfig
from megatron_rl.config.loading import read_config
from megatron_rl.config.training import LoraConfig
from megatron_rl.engine.measuring import LossEngine
from megatron_rl.engine.setup import Purpose, Setup, set_up
from megatron_rl.engine.starting_weights import OtherStartingWeights, check_starting_weights
from megatron_rl.monitor.record import saved_config
from megatron_rl.orchestrator.held_out_loss import HeldOutLoss
from megatron_rl.parallel.control import Control
from megatron_rl.parallel.job import running_job
from megatron_rl.parallel.world import model_parallel
from megatron_rl.rollout.evaluation import Scores
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.messages import escape_control_codes

log = logging.getLogger(__name__)


class StartingModel(NamedTuple):
    """The `model.path` and the `model.lora.path` that a run started from."""

    path: str
    adapter: str | None = None
    checkpoint: Path | None = None
    """That run's newest checkpoint, which has fingerprints of the two."""

    @classmethod
    def named_in(cls, settings: object) -> "StartingModel | None":
        """Read both from a config's raw settings, or return None if those name no model."""
        model = settings.get("model") if isinstance(settings, dict) else None
        if not isinstance(model, dict) or not model.get("path"):
            return None
        lora = model.get("lora")
        adapter = lora.get("path") if isinstance(lora, dict) else None
        return cls(str(model["path"]), adapter and str(adapter))

    def __str__(self) -> str:
        return f"{self.path} with the adapter {self.adapter}" if self.adapter else self.path


def find_reference(config: Config, config_file: Path) -> StartingModel:
    """Return the model that the evaluated one was trained from, which is the loss's reference.

    That is the starting model of the run whose folder holds the evaluated model or adapter, or else
    of the run in `output_dir`. Only a run with the same kind of loss counts, since a DPO run often
    starts from the export of an SFT run.

    Args:
        config: The evaluation's config, with the command line's overrides.
        config_file: Its file, which names the model without them. It counts if there is no run.
    """
    lora = config.model.lora
    evaluated = StartingModel(config.model.path, lora.path if lora else None)
    # An export lies directly in its run's folder, and a checkpoint one level deeper.
    parents = Path(evaluated.adapter or evaluated.path).expanduser().resolve().parents
    for folder in (*parents[:2], config.output_dir):
        if path := saved_config(folder):
            settings = yaml.safe_load(path.read_bytes())
            start = StartingModel.named_in(settings)
            if start and settings.get("loss", {}).get("policy") == config.loss.policy:
                checkpoints = saved_steps(folder / "checkpoints")
                return start._replace(checkpoint=checkpoints[-1] if checkpoints else None)
    start = StartingModel.named_in(read_config(config_file)) or evaluated
    if start == evaluated:
        log.warning(
            f"{evaluated} is in no run's folder, so it is compared with itself, and every margin "
            "or KL is 0. If it is a trained model, pass its starting model as --reference"
        )
    return start


def evaluate_loss(config: Config, reference: StartingModel | None) -> Scores:
    """Measure the loss of `model.path` on `data.eval_path`. Every rank calls this.

    Args:
        config: An SFT or DPO config. Its parallel layout is ignored on a single rank.
        reference: The reference model, if the loss needs one.

    Returns:
        The metrics of each held-out set, by its name.
    """
    with running_job(config.train.stall_timeout) as job:
        control = job.control
        if control.size == 1:
            config = config.model_copy(update={"parallel": ParallelConfig()})
        setup = set_up(config, control, Purpose.MEASURING)
        reference_setup = _set_up_reference(setup, reference, control) if reference else None
        with model_parallel(config.parallel, control):
            engine = LossEngine(setup, reference_setup, job.commands)
            return job.commands.drive(lambda: _measure(setup, engine))


def _measure(setup: Setup, engine: LossEngine) -> Scores:
    held_out = HeldOutLoss(setup, setup.packing_rules(torch.cuda.is_available()))
    engine.load_models()
    return held_out.measure(engine)


def _set_up_reference(setup: Setup, reference: StartingModel, control: Control) -> Setup:
    lora = LoraConfig(path=reference.adapter) if reference.adapter else None
    model = setup.config.model.model_copy(update={"path": reference.path, "lora": lora})
    advice = "--reference names another one"
    try:
        found = set_up(setup.config.model_copy(update={"model": model}), control, Purpose.MEASURING)
    except UserError as error:
        raise UserError(f"the reference model, {reference}: {error}. {advice}") from error
    if found.model.vocab != setup.model.vocab:
        raise UserError(
            f"the reference model, {reference}, has {found.model.vocab:,} tokens in its "
            f"vocabulary, and model.path has {setup.model.vocab:,}. {advice}"
        )
    if reference.checkpoint:
        weights = found.open_weights(control)
        try:
            check_starting_weights(
                found.config, found.model, weights, found.adapter, reference.checkpoint, control
            )
        except OtherStartingWeights as error:
            raise UserError(
                f"the reference model, {reference}, no longer has the weights that the run of "
                f"{reference.checkpoint} started from. {advice}"
            ) from error
    if control.rank == 0:
        print(escape_control_codes(f"the reference model is {reference}"), file=sys.stderr)
    return found
