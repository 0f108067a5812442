"""Whole steps on a GPU that does nothing. They show no value, and times are only estimated."""

import functools
import json
import os

import pytest

from megatron_rl import load_config
from tests.rehearsal import stage
from tests.rehearsal.estimate import MICRO_BATCHES, Estimate
from tests.support import models, recipes, stand_in
from tests.support.commands import ROOT
from tests.support.ranks import run_ranks
from tests.support.runs import sampling_config

pytestmark = [pytest.mark.rehearsal, pytest.mark.timeout(1500)]

# An all-to-all must be told on the host how many rows each rank sends.
DISPATCH = "megatron_rl.model.layers.dispatch:"
PPO = ("advantage.estimator=gae", "loss.kl_coef=0.01", "parallel.recompute=full")
LEAN = ("model.lora.rank=16", "parallel.recompute=full", "parallel.expert=64")
# The least estimated MFU on an H100, for the step benchmark and for recipes with no overrides.
BENCHMARK_MFU = 0.50
RECIPE_MFU = {"qwen3_8b": 0.50, "qwen3_30b_a3b": 0.35, "qwen3_5_35b_a3b": 0.35}


def shaped(name):
    return f"model.path={ROOT / 'tools' / 'models' / name}"


def case(name, recipe, rank, *overrides):
    """Cases of one recipe follow one another, and so share its compiled kernels."""
    marks = pytest.mark.xdist_group(recipe)
    return pytest.param(recipe, rank, overrides, id=name, marks=marks)


def assert_runs_freely(steps):
    """After a warm-up step, nothing is compiled, and the host keeps ahead of the device."""
    assert steps[0].compiled, "the warm-up compiled nothing, so compilations are not seen"
    for step in steps[1:]:
        assert step.trained_sizes
        assert not step.compiled
        assert not [line for line in step.loop_waits if not line.startswith(DISPATCH)]
        # For each model: the norm of dense and of experts' gradients, and the end of an offload.
        assert 0 < step.optimizer_waits.total() <= 4


def estimated_mfu(step, repeats):
    """Print the speed estimate of a traced step, and return its MFU."""
    assert step.trace.unseen_launches == 0, "some kernels are missing from the estimate"
    estimate = Estimate(step.trace, step.model_flops, repeats)
    print(estimate.table(top=int(os.environ.get("TOP_KERNELS", 12))))
    return estimate.mfu


@pytest.mark.xdist_group("small")
def test_the_step_benchmark(tmp_path):
    """Rehearse two of the eight groups that `make test-gpu` times. Each fills a micro-batch."""
    config = recipes.two_equal_steps(
        tmp_path,
        shaped("qwen3-1.7b"),
        "train.micro_batch_tokens=8192",
        groups=2,
        responses=8,
        prompt_tokens=512,
        response_tokens=960,
    )
    (steps,) = run_ranks(1, stage.play_alone, config, 0, 1, gpu=True, deadline=1400)
    assert_runs_freely(steps)
    step = steps[1]
    assert step.trained_sizes == [8192, 8192]
    metrics = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1])
    reported_flops = metrics["tflops_per_rank"] * metrics["time_train"] * 1e12
    assert step.model_flops == pytest.approx(reported_flops)
    print(f"peak {step.peak_bytes / 1e9:.2f} GB")
    assert estimated_mfu(step, repeats=4) >= BENCHMARK_MFU


@pytest.mark.parametrize(
    ("recipe", "rank", "overrides"),
    [
        case("8B, first rank", "qwen3_8b", 0),
        case("8B, critic, KL, recomputation", "qwen3_8b", 0, *PPO),
        case("8B, CP, offload", "qwen3_8b", -1, "parallel.context=2", "optimizer.offload=true"),
        case("30B, first rank", "qwen3_30b_a3b", 0),
        case("30B, last rank", "qwen3_30b_a3b", -1),
        case("9B, LoRA", "qwen3_5_9b_lora", 0),
        case("35B, first rank", "qwen3_5_35b_a3b", 0),
        # The other families, at their true sizes, in a recipe of their kind.
        case("family: GLM", "qwen3_30b_a3b", 0, shaped("glm-4.5-air"), *LEAN),
        case("family: gpt-oss", "qwen3_30b_a3b", 0, shaped("gpt-oss-20b")),
        case("family: DeepSeek", "qwen3_30b_a3b", 0, shaped("deepseek-v3"), *LEAN),
        # In the warm-up, the first of 8 TP ranks has only the prompt, and so would compile no loss.
        case("family: Gemma", "qwen3_8b", -1, shaped("gemma-3-27b-it"), "parallel.tensor=8"),
    ],
)
def test_a_large_recipe(recipe, rank, overrides, tmp_path):
    config, gpus = recipes.load(recipe, *overrides), recipes.trainer_gpus(recipe, *overrides)
    replayed = recipes.replayed(config, gpus, tmp_path)
    (steps,) = run_ranks(1, stage.play_alone, replayed, rank % gpus, gpus, gpu=True, deadline=1400)
    assert_runs_freely(steps)

    longest = steps[1]
    assert max(longest.trained_sizes) > config.train.micro_batch_tokens
    peak = max(step.peak_bytes for step in steps) / 1e9
    estimate = recipes.dry_run_gigabytes(recipe, tmp_path, *overrides)["in all"]
    traffic = longest.tensor_parallel_bytes / len(longest.trained_sizes)
    print(f"peak {peak:.2f} GB, dry run {estimate} GB, TP {traffic / 1e9:.1f} GB a micro-batch")
    mfu = estimated_mfu(longest, recipes.longest_step_repeats(config, gpus))
    if rank == 0 or config.parallel.pipeline == 1:
        assert estimate == pytest.approx(peak, rel=0.1)
    else:
        assert peak < estimate
    if recipe == "qwen3_8b" and not overrides:
        (stock,) = run_ranks(1, stage.play_stock, config, longest.trained_sizes[0], gpus, gpu=True)
        print(f"{traffic / stock:.4f} of stock Megatron's {stock / 1e9:.1f} GB")
        assert traffic == pytest.approx(stock, rel=0.01)
    if recipe in RECIPE_MFU and not overrides:
        assert mfu >= RECIPE_MFU[recipe]


@pytest.mark.xdist_group("small")
def test_launches_do_not_depend_on_the_number_of_experts(tmp_path):
    """Count all launches of a micro-batch's forward and backward pass through one MoE layer."""
    variants = {
        "plain": [],
        "EP": ["parallel.expert=2"],
        "LoRA": ["model.lora.rank=16"],
        "EP and LoRA": ["parallel.expert=2", "model.lora.rank=16"],
    }
    configs = {}
    for experts in (8, 16):
        model = recipes.one_moe_layer(tmp_path / f"model_{experts}", experts)
        for number, (variant, overrides) in enumerate(variants.items()):
            configs[variant, experts] = recipes.two_equal_steps(
                tmp_path / f"run_{number}_{experts}",
                f"model.path={model}",
                *overrides,
                groups=2,
                responses=2,
                prompt_tokens=64,
                response_tokens=96,
            )
    (runs,) = run_ranks(
        1, stage.play_each_alone, list(configs.values()), 0, 2, gpu=True, deadline=1400
    )
    launches = {8: {}, 16: {}}
    for (variant, experts), (_, step) in zip(configs, runs, strict=True):
        assert step.trained_sizes == [256]
        assert step.trace.unseen_launches == 0
        launches[experts][variant] = step.trace.launches_in(MICRO_BATCHES)
    print(f"launches by the number of experts: {launches}")
    assert launches[8] == launches[16]


@pytest.mark.parametrize("design", ["SmolLM2", "qwen3_moe"])
def test_the_quick_start_with_its_preflight_check(design, tmp_path):
    """The rewards are made up, since a device that computes nothing gives equal responses."""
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
    (runs,) = run_ranks(1, stage.play_together, config, gpu=True, deadline=1400)
    ((warm_up, second),) = runs
    assert warm_up.compiled
    assert second.trained_sizes
    assert not second.loop_waits
    assert (tmp_path / "run" / "preflight.json").exists()


@pytest.mark.xdist_group("qwen3_30b_a3b")
def test_sampling_syncing_saving_and_resuming(tiny_model, prompts, tmp_path, monkeypatch):
    """With the embedded engine, and then with a server that is sent the weights."""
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
            # Micro-batches of two sizes, so that the warm-up compiles the kernels for all.
            settings(train={"steps": 2, "micro_batch_tokens": 32}, rollout={"groups_per_step": 3}),
            settings(
                train={"steps": 4},
                rollout={"source": "sglang", "urls": [url]},
                optimizer={"offload": True},
            ),
        )
        ranks = run_ranks(2, stage.play_together, *configs, gpu=True, deadline=1400)
    for first, resumed in ranks:
        assert (len(first), len(resumed)) == (2, 2)
        assert_runs_freely([*first, *resumed])
    written = {str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*")}
    assert {"checkpoints/step_4", "hf_steps/step_2", "server_weights/model.safetensors"} <= written
