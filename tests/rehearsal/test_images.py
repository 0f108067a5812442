"""Steps with images on the stand-in GPU, for each family with a tower, at its true size."""

import json
import re

import PIL.Image
import pytest
from transformers import AutoConfig

from megatron_rl import Config, load_config
from megatron_rl.chat.image_processor import ImageProcessor
from megatron_rl.commands.dry_run import dry_run
from megatron_rl.data.images import read_image
from megatron_rl.engine.verification.synthetic_images import with_image_tokens
from tests.rehearsal import rehearsed_runs
from tests.rehearsal.stalls import (
    assert_no_stalls_after_warm_up,
    assert_second_step_never_waits,
)
from tests.support import rollouts
from tests.support.commands import ROOT
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.rehearsal, pytest.mark.timeout(1500)]

QWEN = {"size": {"shortest_edge": 65536, "longest_edge": 16777216}, "patch_size": 16}
GEMMA = {"size": {"height": 896, "width": 896}}
GPUS = 8
MICRO_BATCH = 8192


def write_model(folder, shape, processor):
    """Write a model's settings. A Qwen3 becomes a Qwen3-VL, with Transformers' default tower."""
    settings = json.loads((ROOT / "tools" / "models" / shape / "config.json").read_text())
    model_type = settings.pop("model_type")
    if "vision_config" not in settings:
        model_type = model_type.replace("qwen3", "qwen3_vl")
        tower = {"out_hidden_size": settings["hidden_size"]}
        settings = {"text_config": settings, "vision_config": tower}
    AutoConfig.for_model(model_type, **settings).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def write_rollouts(folder, model, groups, side):
    """Write three steps in which every group has its own image of `side` x `side` pixels."""
    processor = ImageProcessor.of(model)
    rows = []
    # The first step has several sizes of micro-batch, so that it compiles kernels for any size.
    # In the second, each group fills a micro-batch, as the estimate assumes.
    for step in range(3):
        for number in range(groups):
            group = step * groups + number
            path = folder / f"{group}.png"
            PIL.Image.new("RGB", (side, side), (group, 0, 0)).save(path)
            prompt = with_image_tokens([group] * 20, read_image(path, "", folder), processor)
            shared = {"group_id": group, "prompt_ids": prompt.tolist(), "images": [path.name]}
            lengths = 1700 + 70 * number, (MICRO_BATCH - len(prompt)) // 2, 8
            for reward in (0, 1):
                response = [reward + 1] * lengths[step]
                rows.append(shared | {"response_ids": response, "reward": reward})
    return rollouts.write(folder / "rollouts.jsonl", rows)


@pytest.mark.parametrize(
    ("shape", "processor", "side", "tower", "layout"),
    [
        pytest.param("qwen3-8b", QWEN, 1024, "trained", {"tensor": 2}, id="family: Qwen3-VL"),
        pytest.param(
            *("qwen3-30b-a3b", QWEN, 1024, "frozen", {"tensor": 2, "expert": 4}),
            id="family: Qwen3-VL MoE",
        ),
        # This image is too large for the tower to keep its activations.
        pytest.param("qwen3.5-9b", QWEN, 1536, "trained", {"tensor": 2}, id="family: Qwen3.5"),
        pytest.param("gemma-3-27b-it", GEMMA, 896, "frozen", {"tensor": 8}, id="family: Gemma"),
    ],
)
def test_memory_with_images_is_as_estimated(shape, processor, side, tower, layout, tmp_path):
    model = write_model(tmp_path / "model", shape, processor)
    groups = 16
    path = write_rollouts(tmp_path, model, groups, side)
    has_lora = shape in ("qwen3-30b-a3b", "gemma-3-27b-it")
    settings = {
        "output_dir": tmp_path / "run",
        "model": {"path": str(model), "vision": tower, "dtype": "bfloat16"},
        "rollout": {"source": "file", "path": str(path), "groups_per_step": groups},
        "parallel": layout | {"recompute": "full"},
        "train": {"preflight": False, "micro_batch_tokens": MICRO_BATCH},
        "checkpoint": {"every": 0},
        "report": {"every": 0},
    }
    settings["model"]["lora"] = {} if has_lora else None
    config = Config.model_validate(settings)
    report = "\n".join(dry_run(config, GPUS))
    estimate = float(re.search(r"in all +([\d.]+)", report)[1])
    arguments = [config], 0, GPUS, None
    ((steps,),) = run_ranks(
        1, rehearsed_runs.rehearse_one_rank, *arguments, gpu=True, deadline=1400
    )
    assert_no_stalls_after_warm_up(steps)
    peak = max(step.peak_bytes for step in steps) / 1e9
    print(f"{report}\npeak {peak:.2f} GB")
    assert estimate == pytest.approx(peak, rel=0.1)


def test_smolvlm_samples_and_trains_its_tower_without_device_errors(tmp_path):
    """Use made-up rewards, because a device that computes nothing gives identical responses."""
    overrides = [
        f"output_dir={tmp_path}",
        f"data.path={ROOT / 'examples/stroop/train.jsonl'}",
        "data.eval_path=null",
        "model.vision=trained",
        "rewards=[tests.support.hooks:place_in_the_step]",
        "rollout.groups_per_step=2",
        "train={steps: 2, preflight: false}",
    ]
    config = load_config(ROOT / "configs" / "images.yaml", overrides)
    assert_second_step_never_waits(config)
