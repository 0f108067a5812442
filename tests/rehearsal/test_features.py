"""Sampling, other objectives, own loops and resumes run on the stand-in GPU, with small models."""

import functools

import pytest

from megatron_rl import load_config
from tests.rehearsal import rehearsed_runs
from tests.rehearsal.stalls import assert_no_stalls_after_warm_up, assert_second_step_never_waits
from tests.support import models, rollouts, stand_in
from tests.support.commands import ROOT
from tests.support.ranks import run_ranks
from tests.support.runs import sampling_config

pytestmark = [pytest.mark.rehearsal, pytest.mark.timeout(1500)]


@pytest.mark.parametrize("design", ["SmolLM2", "qwen3_moe"])
def test_the_quick_start_and_its_preflight_check_run_without_device_errors(design, tmp_path):
    """Use made-up rewards, because a device that computes nothing gives identical responses."""
    model = models.SMOLLM
    if design != "SmolLM2":
        model = models.save(design, tmp_path / "model", moe_intermediate_size=16)
    overrides = [
        f"output_dir={tmp_path / 'run'}",
        f"model.path={model}",
        "rewards=[tests.support.hooks:place_in_the_step]",
        "rollout.filters=[]",
        "train.steps=2",
    ]
    config = load_config(ROOT / "configs" / "quickstart.yaml", overrides)
    warm_up = assert_second_step_never_waits(config)
    assert warm_up.compiled
    assert (tmp_path / "run" / "preflight.json").exists()


@pytest.mark.xdist_group("qwen3_30b_a3b")
def test_top_k_distillation_never_makes_the_host_wait(tiny_model, prompts, tmp_path):
    config = sampling_config(
        tiny_model(),
        prompts,
        tmp_path,
        rewards=[],
        distillation={"teacher": str(tiny_model()), "top_k": 20},
        train={"steps": 2},
    )
    assert_second_step_never_waits(config)


@pytest.mark.xdist_group("qwen3_30b_a3b")
def test_dpo_with_split_pairs_never_makes_the_host_wait(tiny_model, tmp_path):
    overrides = [f"output_dir={tmp_path}", f"model.path={tiny_model()}", "train.preflight=false"]
    pairs = [
        {"prompt_ids": [5] * 9, "chosen_ids": [6] * length, "rejected_ids": [7] * length}
        for length in (2, 30) * 8
    ]
    path = rollouts.write(tmp_path / "pairs.jsonl", pairs)
    overrides += [f"data.path={path}", f"data.eval_path={path}", "train.micro_batch_tokens=48"]
    config = load_config(ROOT / "configs" / "dpo.yaml", overrides)
    assert_second_step_never_waits(config)


def _use_every_call(trainer):
    groups = trainer.sample([[5, 6], [7]], n=2, max_new_tokens=3)
    for group in groups:
        group[0].advantages = 1
        group[1].advantages = -1
        trainer.forward_backward(group, loss={"kl_coef": 0.1})
    lengths = [len(logprobs) for logprobs in trainer.logprobs(groups[0])]
    assert lengths == [len(sample.response_ids) for sample in groups[0]]
    metrics = trainer.optim_step()
    trainer.export(trainer.save().parent.parent / "model")
    return metrics


@pytest.mark.xdist_group("qwen3_30b_a3b")
def test_a_users_own_loop_runs_without_device_errors(tiny_model, tmp_path):
    settings = {"output_dir": tmp_path, "model": {"path": tiny_model()}}
    arguments = settings | {"train": {"preflight": False}}, _use_every_call
    metrics, _ = run_ranks(2, rehearsed_runs.rehearse_own_loop, *arguments, gpu=True, deadline=1400)
    assert metrics["backward_tokens"] > 0
    assert metrics["skipped_updates"] == 0
    assert (tmp_path / "model" / "config.json").exists()


@pytest.mark.xdist_group("qwen3_30b_a3b")
def test_two_ranks_sample_sync_weights_save_and_resume(tiny_model, prompts, tmp_path, monkeypatch):
    """Train with the embedded engine, and then resume with a server that is sent the weights."""
    settings = functools.partial(
        sampling_config,
        tiny_model(),
        prompts,
        tmp_path,
        rewards=["tests.support.hooks:place_in_the_step"],
        checkpoint={"every": 1, "keep": 9, "hf_every": 2},
        parallel={"pipeline": 2},
    )
    for name, key in stand_in.KEYS.items():
        monkeypatch.setenv(name, key)
    with stand_in.serving("sglang", tiny_model(), keys=stand_in.KEYS) as url:
        configs = (
            # Micro-batches of two sizes, so that the warm-up compiles for any size.
            settings(train={"steps": 2, "micro_batch_tokens": 32}, rollout={"groups_per_step": 3}),
            settings(
                train={"steps": 4},
                rollout={"source": "sglang", "urls": [url]},
                optimizer={"offload": True},
            ),
        )
        ranks = run_ranks(2, rehearsed_runs.rehearse_all_ranks, *configs, gpu=True, deadline=1400)
    for first, resumed in ranks:
        assert (len(first), len(resumed)) == (2, 2)
        assert_no_stalls_after_warm_up([*first, *resumed])
    written = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")}
    assert {"checkpoints/step_4", "hf_steps/step_2", "server_weights/model.safetensors"} <= written
