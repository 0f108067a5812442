"""Whole training steps on a stand-in GPU, which runs torch's CUDA code but computes nothing.

The tests check memory, compilations, host-device synchronizations and an estimate of the speed.
They cannot check any value. docs/gpus.md describes the method.
"""

import json
import os

import pytest

from megatron_rl.commands.plan import plan
from tests.rehearsal import rehearsed_runs, stock_megatron
from tests.rehearsal.estimate import MICRO_BATCHES, Estimate
from tests.rehearsal.stalls import assert_no_stalls_after_warm_up
from tests.support import recipes
from tests.support.commands import ROOT
from tests.support.ranks import run_ranks

pytestmark = [pytest.mark.rehearsal, pytest.mark.timeout(1500)]

PPO = ("advantage.estimator=gae", "loss.kl_coef=0.01", "parallel.recompute=full")
# The MoE families without a recipe are rehearsed with tensor, pipeline and expert parallelism.
MOE_LAYOUT = ("parallel={tensor: 2, pipeline: 2, expert: 8}", "optimizer.offload=false")
# With these overrides, a very large model fits in the memory of the 30B recipe's GPUs.
LOW_MEMORY = (*MOE_LAYOUT, "model.lora.rank=16", "parallel.recompute=full", "parallel.expert=64")
HUGE = (*LOW_MEMORY, "parallel.pipeline=4")
# Only tensor parallelism splits Qwen4's table of n-grams, which has 51 billion parameters.
TABLE = (*LOW_MEMORY, "parallel.tensor=8", "parallel.expert=8")
NANO = "nemotron-3-nano-30b-a3b"
SUPER = "nemotron-3-super-120b-a12b"
GEMMA_MOE = "gemma-4-26b-a4b"
# The 35B recipe recomputes, which lowers the MFU. This layout shows that of its kernels alone.
NO_RECOMPUTATION = ("parallel={tensor: 2, expert: 8}",)
# The least estimated MFU on an H100, for the step benchmark and by recipe and overrides.
BENCHMARK_MFU = 0.50
RECIPE_MFU = {
    ("qwen3_8b", ()): 0.50,
    ("qwen3_30b_a3b", ()): 0.35,
    ("qwen3_5_35b_a3b", NO_RECOMPUTATION): 0.35,
    ("qwen3_235b_a22b", ()): 0.35,
}


def model_shape(name):
    """Return the override that selects the model shape `tools/models/NAME`."""
    return f"model.path={ROOT / 'tools' / 'models' / name}"


def case(name, recipe, rank, *overrides):
    """Return a test case, grouped with its recipe's others so that they reuse cached kernels."""
    marks = pytest.mark.xdist_group(recipe)
    return pytest.param(recipe, rank, overrides, id=name, marks=marks)


def rehearse_one_rank(configs, rank, world_size):
    """Call `rehearsed_runs.rehearse_one_rank` in a new process, and return its result."""
    arguments = configs, rank, world_size
    return run_ranks(1, rehearsed_runs.rehearse_one_rank, *arguments, gpu=True, deadline=1400)[0]


def speed_estimate(step, repeats):
    """Print the speed estimate of a traced step, and return it."""
    assert step.trace.unseen_launches == 0, "some kernels are missing from the estimate"
    estimate = Estimate(step.trace, step.model_flops, repeats)
    print(estimate.table(top=int(os.environ.get("TOP_KERNELS", 12))))
    return estimate


def assert_plan_matches_rehearsal(recipe, rank, peak_gigabytes, traced_seconds):
    """Check that the rehearsed layout is the first of the recipe's plan, and has its figures."""
    first = recipes.first_planned_layout(recipe)
    assert recipes.load(recipe, *first["overrides"]) == recipes.load(recipe)
    parts = first["step_seconds_by_part"]
    planned_seconds = parts["compute"] + parts["recomputation"]
    print(f"plan: {first['memory_gb']:.1f} GB, and {planned_seconds:.1f} s in kernels")
    if rank == 0:
        assert peak_gigabytes == pytest.approx(first["memory_gb"], rel=0.1)
    # The plan is for the slowest pipeline stage, which need not be the one that was rehearsed.
    assert traced_seconds == pytest.approx(planned_seconds, rel=0.15)


@pytest.mark.xdist_group("small")
def test_the_step_benchmark_reaches_its_estimated_mfu(tmp_path):
    """Rehearse two of the eight groups that `make test-gpu` times. Each fills a micro-batch."""
    config = recipes.two_equal_steps(
        tmp_path,
        model_shape("qwen3-1.7b"),
        "train.micro_batch_tokens=8192",
        groups=2,
        responses=8,
        prompt_tokens=512,
        response_tokens=960,
    )
    (steps,) = rehearse_one_rank([config], rank=0, world_size=1)
    assert_no_stalls_after_warm_up(steps)
    step = steps[1]
    assert step.trained_sizes == [8192, 8192]
    metrics = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1])
    reported_flops = metrics["tflops_per_rank"] * metrics["time_train"] * 1e12
    assert step.model_flops == pytest.approx(reported_flops)
    print(f"peak {step.peak_bytes / 1e9:.2f} GB")
    assert speed_estimate(step, repeats=4).mfu >= BENCHMARK_MFU


@pytest.mark.xdist_group("small")
@pytest.mark.parametrize("recompute", ["none", "full"])
def test_trunks_of_any_length_compile_once_and_fit_the_dry_runs_estimate(recompute, tmp_path):
    """Each step has 8 responses of 2,000 tokens to one history, in micro-batches of 24,000."""
    histories = [12_000, 9_000, 22_000]
    config = recipes.steps_with_prompts(
        tmp_path,
        model_shape("qwen3-1.7b"),
        "train.micro_batch_tokens=24000",
        f"parallel.recompute={recompute}",
        prompts_by_step=[histories[:2], histories[2:] * 2],
        responses=8,
        response_tokens=2000,
    )
    (steps,) = rehearse_one_rank([config], rank=0, world_size=1)
    assert_no_stalls_after_warm_up(steps)
    assert steps[1].trained_sizes.count(22_016) == 4
    peak = steps[1].peak_bytes / 1e9
    estimate = recipes.estimated_gigabytes(config, 1)
    print(f"peak {peak:.2f} GB, dry run {estimate}")
    assert estimate["in all"] == pytest.approx(peak, rel=0.1)


@pytest.mark.xdist_group("small")
def test_the_plan_has_the_time_of_a_step_with_trunks(tmp_path):
    shared = model_shape("qwen3-1.7b"), "train.micro_batch_tokens=8192"
    shape = {"responses": 16, "prompt_tokens": 8192, "response_tokens": 512}
    config = recipes.two_equal_steps(tmp_path, *shared, groups=2, **shape)
    (steps,) = rehearse_one_rank([config], rank=0, world_size=1)
    traced_seconds = speed_estimate(steps[1], repeats=1).total.seconds

    step = "rollout.groups_per_step=2", "rollout.group_size=16"
    lengths = "data.max_prompt_tokens=8192", "rollout.max_new_tokens=512"
    sampled = recipes.load("qwen3_8b", *shared, *step, *lengths)
    planned_seconds = plan(sampled, gpus=1, gpu_memory=80)["layouts"][0]["step_seconds"]
    print(f"plan: {planned_seconds:.2f} s")
    assert traced_seconds == pytest.approx(planned_seconds, rel=0.15)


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
        case("35B, TP, no recomputation", "qwen3_5_35b_a3b", 0, *NO_RECOMPUTATION),
        case("235B, first rank", "qwen3_235b_a22b", 0),
        case("128k context", "qwen3_30b_a3b_128k", 0),
        # The families that have no recipe, at their true sizes, in the dense or the MoE recipe.
        case("family: GLM", "qwen3_30b_a3b", 0, model_shape("glm-4.5-air"), *LOW_MEMORY),
        case("family: gpt-oss", "qwen3_30b_a3b", 0, model_shape("gpt-oss-20b"), *MOE_LAYOUT),
        case("family: DeepSeek", "qwen3_30b_a3b", 0, model_shape("deepseek-v3"), *LOW_MEMORY),
        # In the warm-up, the first of 8 TP ranks has only the prompt, and so would compile no loss.
        case("family: Gemma", "qwen3_8b", -1, model_shape("gemma-3-27b-it"), "parallel.tensor=8"),
        case("family: Ministral", "qwen3_8b", 0, model_shape("ministral-8b-instruct-2410")),
        case("family: GLM-4.7", "qwen3_30b_a3b", 0, model_shape("glm-4.7-flash"), *MOE_LAYOUT),
        case("family: Kimi K2", "qwen3_30b_a3b", 0, model_shape("kimi-k2-instruct"), *HUGE),
        case("family: Kimi K2.5", "qwen3_30b_a3b", 0, model_shape("kimi-k2.5"), *HUGE),
        case("family: Qwen4", "qwen3_8b", 0, model_shape("qwen4-defaults"), "parallel.tensor=2"),
        case("family: Qwen4 MoE", "qwen3_30b_a3b", 0, model_shape("qwen3.8-flash-next"), *TABLE),
        case("family: Nemotron", "qwen3_30b_a3b", 0, model_shape(NANO), *MOE_LAYOUT),
        case("family: Nemotron, latent", "qwen3_30b_a3b", 0, model_shape(SUPER), *LOW_MEMORY),
        case("family: Gemma 4 E4B", "qwen3_8b", -1, model_shape("gemma-4-e4b-it")),
        case("family: Gemma 4", "qwen3_8b", -1, model_shape("gemma-4-31b-it"), "parallel.tensor=8"),
        case("family: Gemma 4 MoE", "qwen3_30b_a3b", 0, model_shape(GEMMA_MOE), *MOE_LAYOUT),
        case("family: GLM-5.2", "qwen3_30b_a3b", 0, model_shape("glm-5.2"), *HUGE),
        case("family: DeepSeek-V3.2", "qwen3_30b_a3b", 0, model_shape("deepseek-v3.2"), *HUGE),
    ],
)
def test_a_recipes_memory_traffic_and_estimated_mfu(recipe, rank, overrides, tmp_path):
    config = recipes.load(recipe, *overrides)
    gpus = recipes.trainer_gpus(recipe, *overrides)
    with_trunks = not overrides and recipes.prompts_become_trunks(config, gpus)
    rehearsed_config = recipes.on_synthetic_rollouts(config, gpus, tmp_path, with_trunks)
    (steps,) = rehearse_one_rank([rehearsed_config], rank % gpus, gpus)
    assert_no_stalls_after_warm_up(steps)

    longest = steps[1]
    prompt = config.data.max_prompt_tokens
    response = config.rollout.max_new_tokens
    longest_without_trunks = steps[-2]
    assert max(longest_without_trunks.trained_sizes) == prompt + response
    assert (prompt in longest.trained_sizes) == with_trunks
    peak = max(step.peak_bytes for step in steps) / 1e9
    parts = recipes.dry_run_gigabytes(recipe, tmp_path, *overrides)
    unused = 0 if with_trunks else parts.get("kept prefixes", 0)
    estimate = round(parts["in all"] - unused, 1)
    traffic = longest.tensor_parallel_bytes / len(longest.trained_sizes)
    print(f"peak {peak:.2f} GB, dry run {estimate} GB, TP {traffic / 1e9:.1f} GB a micro-batch")
    speed = speed_estimate(longest, recipes.longest_step_repeats(config, gpus, with_trunks))
    if rank == 0 or config.parallel.pipeline == 1:
        assert estimate == pytest.approx(peak, rel=0.1)
    else:  # The dry run reports only the pipeline stage that needs the most memory.
        assert peak < estimate
    if recipe == "qwen3_8b" and not overrides:
        arguments = config, longest.trained_sizes[0], gpus
        (stock,) = run_ranks(1, stock_megatron.tensor_parallel_bytes, *arguments, gpu=True)
        print(f"{traffic / stock:.4f} of stock Megatron's {stock / 1e9:.1f} GB")
        assert traffic == pytest.approx(stock, rel=0.01)
    if not overrides:
        assert_plan_matches_rehearsal(recipe, rank, peak, speed.total.seconds)
    if (recipe, overrides) in RECIPE_MFU:
        assert speed.mfu >= RECIPE_MFU[recipe, overrides]


@pytest.mark.parametrize(
    ("name", "only_layer", "tensor"),
    [
        ("qwen4-defaults", {"layer_types": ["indexed_attention"]}, 2),
        ("deepseek-v3.2", {"quantization_config": None}, 8),
    ],
    ids=["family: Qwen4", "family: DeepSeek-V3.2"],
)
def test_the_memory_of_indexed_attention_grows_linearly(name, only_layer, tensor, tmp_path):
    """Train one layer that has its true attention, beside a tiny MLP and a tiny vocabulary."""
    settings = json.loads((ROOT / "tools/models" / name / "config.json").read_text())
    settings = settings.get("text_config", settings) | only_layer
    settings |= {"num_hidden_layers": 1, "intermediate_size": 128, "vocab_size": 1024}
    settings |= {"max_position_embeddings": 163840}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    configs = [
        recipes.two_equal_steps(
            tmp_path / str(tokens),
            f"model.path={tmp_path}",
            f"parallel.tensor={tensor}",
            f"train.micro_batch_tokens={tokens}",
            groups=1,
            responses=2,
            prompt_tokens=tokens - 64,
            response_tokens=32,
        )
        for tokens in (256, 8192, 81920)
    ]
    runs = rehearse_one_rank(configs, rank=tensor - 1, world_size=tensor)
    assert [step.trained_sizes for _, step in runs] == [[256], [8192], [81920]]
    base, short, long = (step.peak_bytes / 1e9 for _, step in runs)
    print(f"peak above the base: {short - base:.2f} GB at 8k, and {long - base:.2f} GB at 80k")
    assert long - base <= 12 * (short - base)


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
    runs = rehearse_one_rank(list(configs.values()), rank=0, world_size=2)
    launches = {8: {}, 16: {}}
    for (variant, experts), (_, step) in zip(configs, runs, strict=True):
        assert step.trained_sizes == [256]
        assert step.trace.unseen_launches == 0
        launches[experts][variant] = step.trace.launches_in(MICRO_BATCHES)
    print(f"launches by the number of experts: {launches}")
    assert launches[8] == launches[16]
