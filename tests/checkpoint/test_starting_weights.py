"""A run resumes only with the weights that it started from, which may have moved."""

import contextlib
import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

import megatron_rl
from megatron_rl.checkpoint.convert import convert
from tests.support.ranks import reuses_ranks, run_ranks
from tests.support.runs import file_config, read_metrics

RELEASED = Path(__file__).parents[1] / "released" / "3516665" / "critic"


@reuses_ranks
def _refusals(configs):
    """Train each config in turn. Return each one's error message, or None if it ran."""
    messages = []
    for config in configs:
        try:
            megatron_rl.train(config)
            messages.append(None)
        except megatron_rl.UserError as error:
            messages.append(str(error))
    return messages


def tuned_copy(folder, destination):
    """Copy a model or an adapter, and change one matrix slightly."""
    (path,) = shutil.copytree(folder, destination).glob("*.safetensors")
    tensors = load_file(path)
    tensors[max(name for name in tensors if "v_proj" in name)] *= 1.01
    save_file(tensors, path)
    return destination


def test_other_weights_are_refused_and_moved_ones_resume(
    tiny_model, tiny_adapter, rollout_file, tmp_path
):
    def config(model, adapter, steps):
        changes = {"model": {"lora": {"path": adapter}}} if adapter else {}
        changes |= {"checkpoint": {"every": 1}, "train": {"steps": steps}}
        run = tmp_path / ("lora" if adapter else "full")
        return file_config(model, rollout_file("single_turn"), run, **changes)

    model = tiny_model()
    adapter = tiny_adapter("llama")
    tuned = tuned_copy(model, tmp_path / "tuned")
    convert(str(model), tmp_path / "converted", "megatron")
    first = [config(model, None, 1), config(model, adapter, 1)]
    assert run_ranks(2, _refusals, first) == [[None, None]] * 2
    configs = [
        config(tuned, None, 2),
        config(model, tuned_copy(adapter, tmp_path / "tuned_adapter"), 2),
        config(tmp_path / "converted", None, 2),
        config(model, shutil.copytree(adapter, tmp_path / "moved_adapter"), 2),
    ]
    ((other_model, other_adapter, *moved),) = run_ranks(1, _refusals, configs)
    assert f"started from {model}, and model.path now names other weights, {tuned}" in other_model
    assert "model.lora.path now names other weights" in other_adapter
    assert moved == [None, None]
    assert [len(read_metrics(tmp_path / run)) for run in ("full", "lora")] == [2, 2]


@reuses_ranks
def _resume_released(folder, models):
    with contextlib.chdir(folder):
        overrides = [[f"model.path={model}", "train.steps=2"] for model in models]
        return _refusals([megatron_rl.load_config("replayed.yaml", pair) for pair in overrides])


def test_a_released_checkpoint_is_checked_against_the_folder_that_it_names(tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "copy")
    shutil.copytree(folder / "model", folder / "same")
    ((other, same),) = run_ranks(1, _resume_released, folder, ["run/hf", "same"])
    assert "started from model, and model.path now names other weights, run/hf" in other
    assert same is None
    shutil.rmtree(folder / "model")
    assert run_ranks(1, _resume_released, folder, ["same"]) == [[None]]
