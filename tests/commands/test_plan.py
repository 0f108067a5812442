"""Tests of `megatron-rl plan`, which searches layouts and sizes the samplers and the hosts."""

import itertools
import json
import re

import pytest
import torch

from megatron_rl import UserError
from megatron_rl.commands.plan import describe, plan
from megatron_rl.commands.planning.loading import load_for_planning, overridden_keys
from megatron_rl.config import ParallelConfig
from megatron_rl.engine.memory import MemoryEstimator
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.distributed.transformer_config import transformer_config
from megatron_rl.model.kernels import Kernels
from megatron_rl.model.layout import check_layout
from tests.support import commands, recipes
from tests.support.commands import MEGATRON_RL, ROOT

MODELS = ROOT / "tools" / "models"
RECIPE = ROOT / "configs" / "qwen3_8b.yaml"
OWN_SERVERS = ("rollout.urls=[]", "rollout.max_staleness=0", "server.weight_sync=disk")
# Qwen3-8B has this many parameters, and its cache holds this many bytes for each token.
PARAMETERS = 8_190_735_360
CACHE_BYTES = 36 * 8 * (128 + 128) * 2


def load(model, *overrides):
    """Return the Qwen3-8B recipe with the model `tools/models/MODEL`, and with overrides."""
    return load_for_planning(RECIPE, [f"model.path={MODELS / model}", *overrides])


def planned(*overrides, model="qwen3-8b", gpus=16, gpu_memory=80, **options):
    """Return the report of `plan` for `load(model, *overrides)`, as the command line makes it."""
    config = load(model, *overrides)
    return plan(config, gpus, gpu_memory, fixed=overridden_keys(config, overrides), **options)


def sizes(layout):
    """Return the tensor, pipeline, context and expert sizes of one of a report's layouts."""
    return tuple(layout["parallel"][name] for name in ("tensor", "pipeline", "context", "expert"))


def test_the_command_needs_only_a_config_json_and_its_overrides_give_the_stated_memory(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(f"model: {{path: {MODELS / 'qwen3-8b'}}}\nrollout: {{source: vllm}}\n")
    arguments = path, "--gpus", "4", "rollout.max_new_tokens=8192", "--gpu-memory", "48"
    result = commands.run(*MEGATRON_RL, "plan", *arguments, "--json")
    report = json.loads(result.stdout)
    first = report["layouts"][0]
    assert report["longest_sample"] == 1024 + 8192
    assert "assumed to have up to 1,024 tokens" in report["notes"][0]
    assert f"   {' '.join(first['overrides'])}" in describe(report)

    rest = f"output_dir={tmp_path / 'run'}", "data.path=absent.jsonl", "rewards=[exact_match]"
    arguments = path, *arguments[3:], *rest, *first["overrides"], "--dry-run", "--world-size", "4"
    output = commands.run(*MEGATRON_RL, "train", *arguments).stdout
    assert re.search(r"in all +([\d.]+)", output)[1] == f"{first['memory_gb']:.1f}"
    assert output.endswith("the config and the layout passed their checks\n")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--gpus", "0", "--gpu-memory", "80"], "--gpus"),
        (["--gpus", "8", "--gpu-memory", "nan"], "--gpu-memory must be a number of GB above 0"),
        (["--gpus", "8", "--gpu-memory", "80", "data=3"], "`data` must be a section"),
        (["--gpus", "1", "--gpu-memory", "16"], "error: no layout fits on 1 GPU of 16 GB"),
    ],
)
def test_bad_input_ends_the_command_with_its_cause(arguments, words):
    model = f"model.path={MODELS / 'qwen3-8b'}"
    result = commands.run(*MEGATRON_RL, "plan", RECIPE, model, *arguments, status=2)
    assert words in result.stderr
    assert not result.stdout


def test_the_search_finds_exactly_the_layouts_that_the_trainer_accepts_and_that_fit():
    """Try every combination of sizes, each with all savings, without the search's shortcuts."""
    config = load("moe-small", "optimizer.offload=true")
    model = Architecture.read(MODELS / "moe-small")
    memory = MemoryEstimator(config, model, itemsize=2)
    expected = set()
    too_large = set()
    divisors = 1, 2, 3, 4, 6, 12
    for candidate in itertools.product(divisors, repeat=4):
        tensor, pipeline, context, expert = candidate
        layout = ParallelConfig(
            tensor=tensor, pipeline=pipeline, context=context, expert=expert, recompute="full"
        )
        if 12 % layout.ranks_per_replica:  # Refusing these would take most of the test's time.
            continue
        try:
            check_layout(layout, model, 12)
        except UserError:
            continue
        parts = memory.estimate(config.model_copy(update={"parallel": layout}), 12, 9216, 1024)
        (expected if sum(parts.values()) <= 0.85 * 8e9 else too_large).add(candidate)

    layouts = planned(model="moe-small", gpus=12, gpu_memory=8)["layouts"]
    assert expected
    assert too_large
    assert sorted(map(sizes, layouts)) == sorted(expected)
    seconds = [layout["step_seconds"] for layout in layouts]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    ("name", "gpus", "overrides"),
    [
        ("qwen3.5-9b", 24, ["model.lora={}"]),
        ("gemma-3-27b-it", 48, ["advantage.estimator=gae"]),
        ("gpt-oss-20b", 8, []),
        ("qwen3-8b", 8, ["model.megatron={overlap_p2p_comm: true}"]),
        ("moe-small", 4, ["model.megatron={moe_token_dispatcher_type: flex}"]),
        pytest.param("deepseek-v3", 4096, [], marks=pytest.mark.slow),
    ],
)
def test_the_trainer_and_megatron_accept_every_layout(name, gpus, overrides):
    layouts = planned(*overrides, model=name, gpus=gpus)["layouts"]
    model = Architecture.read(MODELS / name)
    kernels = Kernels(torch.bfloat16, transformer_engine=False, thd_attention=False)
    for layout in layouts:
        config = load(name, *overrides, *layout["overrides"])
        assert config.parallel.model_dump() == layout["parallel"]
        assert config.critic.optimizer.offload == (config.has_critic and config.optimizer.offload)
        check_layout(config.parallel, model, gpus)
        built = transformer_config(config, model, kernels)
        # Megatron checks this only once its schedule runs.
        if built.overlap_p2p_comm and config.parallel.pipeline > 1:
            assert config.parallel.virtual_pipeline > 1
        assert layout["memory_gb"] <= 0.85 * 80


def test_every_layout_also_splits_a_local_teacher():
    teacher = f"distillation.teacher={MODELS / 'moe-small'}"
    layouts = planned(teacher, gpus=32)["layouts"]
    model = Architecture.read(MODELS / "moe-small")
    for layout in layouts:
        check_layout(ParallelConfig(**layout["parallel"]), model, 32)
        assert layout["memory_gb_by_part"]["teacher"] > 0


def test_memory_is_saved_only_as_far_as_the_gpu_needs_and_in_the_cheapest_way():
    fixed = "parallel={tensor: 2, pipeline: 1, context: 1}", "train={micro_batch_tokens: 8192}"

    def savings(gpu_memory):
        (layout,) = planned(*fixed, gpu_memory=gpu_memory)["layouts"]
        return layout["parallel"]["recompute"], layout["optimizer"]["offload"]

    # The recipe needs 54.6 GB, of which 6.1 are the optimizer's and 23.9 are activations.
    assert savings(80) == ("none", False)
    assert savings(60) == ("none", True)
    assert savings(48) == ("full", False)
    assert savings(36) == ("full", True)


def test_the_micro_batch_shrinks_only_if_it_must_and_the_longest_sample_is_known():
    def first(*overrides, gpu_memory):
        fixed = "parallel.tensor", "parallel.pipeline", "parallel.context", "optimizer.offload"
        config = load("qwen3-8b", "rollout.max_new_tokens=1024", *overrides)
        layout = plan(config, 16, gpu_memory, fixed=fixed)["layouts"][0]
        return layout["train"]["micro_batch_tokens"], layout["parallel"]["recompute"]

    assert first(gpu_memory=80) == (8192, "none")
    assert first(gpu_memory=55) == (4096, "none")
    assert first("data.max_prompt_tokens=null", gpu_memory=55) == (8192, "full")


def test_the_speed_estimate_charges_for_slow_links_and_for_the_pipelines_bubble():
    def seconds(*overrides, **options):
        fixed = "parallel.context=1", "parallel.recompute=none", "optimizer.offload=false"
        (layout,) = planned(*fixed, *overrides, gpu_memory=999, **options)["layouts"]
        return layout["step_seconds_by_part"]

    # In each of 36 layers and 256 micro-batches, ten collectives send 7/8 of the hidden states.
    tensor_8 = "parallel.tensor=8", "parallel.pipeline=1"
    sent = 36 * 256 * 10 * (9216 * 4096 * 2) * 7 / 8
    assert seconds(*tensor_8)["communication"] == pytest.approx(sent / 360e9, rel=0.2)
    across_nodes = seconds(*tensor_8, gpus_per_node=2)["communication"]
    assert across_nodes == pytest.approx(sent / (2 * 40e9), rel=0.1)

    # Each of 4 replicas has 128 micro-batches, and waits for 3 more, or for thirds of them.
    for virtual in (1, 3):
        parts = seconds(
            "parallel.tensor=1", "parallel.pipeline=4", f"parallel.virtual_pipeline={virtual}"
        )
        busy = parts["compute"] + parts["communication"]
        assert parts["pipeline bubble"] == pytest.approx(busy * 3 / virtual / 128, rel=0.05)


def test_if_nothing_fits_the_error_names_the_closest_layout_and_hardware_that_would_do():
    with pytest.raises(UserError) as refusal:
        planned(gpus=2, gpu_memory=24)
    message = str(refusal.value)
    assert "parallel.recompute=full optimizer.offload=true" in message
    assert "model.lora={}" in message
    gpus = int(re.search(r"--gpus (\d+)", message)[1])
    gpu_memory = int(re.search(r"--gpu-memory (\d+)", message)[1])
    assert planned(gpus=gpus, gpu_memory=24)["layouts"]
    assert planned(gpus=2, gpu_memory=gpu_memory)["layouts"]
    for too_little in (
        {"gpus": gpus // 2, "gpu_memory": 24},
        {"gpus": 2, "gpu_memory": gpu_memory - 1},
    ):
        with pytest.raises(UserError, match="no layout fits"):
            planned(**too_little)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["parallel.tensor=3"], "parallel.tensor=3 cannot split both the model and 4 ranks"),
        (["rollout.max_new_tokens=50000"], "no room for a prompt in a context of 40960"),
        (["rollout={source: embedded}", "server={}"], "embedded engine would hold the whole model"),
        ([*OWN_SERVERS, "server.tensor_parallel=3"], "does not divide the trainer's 4 GPUs"),
        (["model.megatron={fp8: hybrid}"], "model.megatron.fp8 is refused"),
        (["model.megatron={recompute_granularity: full}"], "Megatron refuses model.megatron"),
    ],
)
def test_settings_that_no_layout_could_run_are_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        planned(*overrides, gpus=4, gpu_memory=48)


def test_separate_servers_are_sized_to_hold_all_of_a_steps_episodes():
    servers = planned()["samplers"]["servers"]
    by_gpus = {size["gpus_per_server"]: size for size in servers}
    assert next(iter(by_gpus)) == min(by_gpus, key=lambda gpus: gpus * by_gpus[gpus]["servers"])
    cache = 0.85 * 80e9 - 2e9 - 2 * PARAMETERS / 2
    assert by_gpus[2]["kv_cache_gb"] == pytest.approx(cache / 1e9, abs=1e-3)
    assert by_gpus[2]["sequences"] == cache // (9216 * CACHE_BYTES / 2) == 85
    assert by_gpus[2]["servers"] == 7  # A step has 512 episodes.
    assert by_gpus[8]["sequences"] == 256  # This is server.concurrency.


def test_fp8_halves_the_servers_matrices_and_keeps_its_blocks_whole():
    report = planned("server.quantization=fp8", model="moe-small", gpus=2)
    by_gpus = {size["gpus_per_server"]: size for size in report["samplers"]["servers"]}
    vocabulary = 2 * 151_936 * 2048  # The embedding and the output layer are not quantized.
    weights = (report["parameters"] + vocabulary) / 1e9
    assert by_gpus[1]["weights_gb"] == pytest.approx(weights, abs=1e-3)
    # An expert is 768 wide, which is six blocks.
    assert {gpus for gpus in by_gpus if by_gpus[gpus]["needs_expert_parallel"]} == {4, 8}
    assert "--ep-size" in report["notes"][-1]


def test_a_server_that_shares_the_gpus_must_fit_beside_every_layout():
    apart = planned(gpus=4, gpu_memory=64)
    shared = planned(*OWN_SERVERS, gpus=4, gpu_memory=64)
    # The trainer keeps 4.5 bytes for each parameter, and a server needs 2 and its cache.
    assert not all(layout["optimizer"]["offload"] for layout in apart["layouts"])
    assert all(layout["optimizer"]["offload"] for layout in shared["layouts"])
    (servers,) = shared["samplers"]["servers"]
    kept = shared["layouts"][0]["memory_gb_by_part"]["weights and gradients"]
    assert servers["servers"] == 4
    assert kept + servers["weights_gb"] + servers["kv_cache_gb"] + 2 == pytest.approx(
        54.4, abs=0.01
    )


@pytest.mark.parametrize("model", ["qwen3-8b", "moe-small"])
def test_one_host_holds_the_whole_state_once_for_offloading_and_once_for_a_checkpoint(model):
    report = planned("optimizer.offload=true", model=model, gpus=8)
    billions = report["parameters"] / 1e9
    expected = {
        "offloaded optimizer": 12 * billions,
        "checkpoint": (2 + 12) * billions,
        "export and weight sync": min(8 * 2, 2 * billions),
    }
    for layout in report["layouts"]:
        assert layout["host_memory_gb_by_part"] == pytest.approx(expected, abs=0.01)


def test_hosts_share_the_optimizers_state_and_the_first_saves_the_weights():
    (layout,) = planned("parallel={tensor: 2, pipeline: 1, context: 1}")["layouts"]
    parts = layout["host_memory_gb_by_part"]
    assert parts["offloaded optimizer"] == 0
    assert parts["checkpoint"] == pytest.approx((2 + 12 / 2) * PARAMETERS / 1e9, abs=0.01)


@pytest.mark.parametrize("name", recipes.SHAPES)
def test_a_large_recipe_has_the_first_layout_of_its_plan(name):
    first = recipes.first_planned_layout(name)
    assert recipes.load(name, *first["overrides"]) == recipes.load(name)


def test_an_override_of_the_virtual_pipeline_alone_leaves_the_pipeline_to_the_search():
    layouts = [layout["parallel"] for layout in planned("parallel.virtual_pipeline=2")["layouts"]]
    assert {layout["virtual_pipeline"] for layout in layouts} == {2}
    assert len({layout["pipeline"] for layout in layouts}) > 1


def test_options_that_need_transformer_engine_rule_out_what_the_trainer_would_refuse():
    offloading = "model.megatron={cpu_offloading: true, cpu_offloading_num_layers: 4}"
    layouts = [layout["parallel"] for layout in planned(offloading)["layouts"]]
    assert {(layout["pipeline"], layout["recompute"]) for layout in layouts} == {(1, "none")}
    with pytest.raises(UserError, match="cpu_offloading needs Transformer Engine"):
        planned(offloading, "model.kernels=torch")


def test_an_sft_step_has_one_sample_for_each_group():
    def compute_seconds(*overrides):
        model = f"model.path={MODELS / 'qwen3-1.7b'}"
        config = load_for_planning(ROOT / "configs/sft.yaml", [model, *overrides])
        return plan(config, 1, 80)["layouts"][0]["step_seconds_by_part"]["compute"]

    assert compute_seconds("loss.policy=ppo") == pytest.approx(8 * compute_seconds(), rel=0.01)


def test_a_step_of_a_few_milliseconds_is_not_printed_as_zero():
    config = load_for_planning(ROOT / "configs/sft.yaml", [f"model.path={MODELS / 'hybrid-small'}"])
    report = plan(config, 8, 80)
    seconds = report["layouts"][0]["step_seconds"]
    assert 0 < seconds < 0.05
    assert any(line.startswith(f"1. {seconds:.3f} s a step") for line in describe(report))
