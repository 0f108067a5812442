"""Options that change a run's speed, memory or files, and must never change its result.

They are `model.megatron`, optimizer offloading, exports during a run, and profiling.
"""

import functools
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

import megatron_rl
from megatron_rl.engine import offload, trainable
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.distributed.transformer_config import transformer_config
from megatron_rl.model.kernels import Kernels
from megatron_rl.runtime.errors import UserError
from tests.support.compare import assert_matches_oracle, assert_tensors_match, check_runs
from tests.support.ranks import reuses_ranks, run_ranks
from tests.support.runs import OPTIMIZER, file_config, read_weights, train_watched


@pytest.fixture
def settings(tiny_model, rollout_file, tmp_path):
    """Return a function that makes the config of a two-step run, in a folder of the given name."""

    def make(name, design="llama", **changes):
        inputs = tiny_model(design), rollout_file("single_turn", design), tmp_path / name
        defaults = {
            "rollout": {"groups_per_step": 2},
            "train": {"steps": 2, "micro_batch_tokens": 32},
        }
        return file_config(*inputs, **defaults | changes)

    return make


@pytest.mark.slow
def test_the_allowed_megatron_fields_do_not_change_the_result(settings):
    selective = {"recompute_granularity": "selective"}
    cases = [
        (
            "mistral",
            {"tensor": 2},
            selective
            | {
                "recompute_modules": ["mlp", "core_attn"],
                "bias_activation_fusion": False,
                "clone_scatter_output_in_embedding": False,
                "deterministic_mode": True,
                "gradient_accumulation_fusion": False,
            },
        ),
        (
            "qwen2",
            {"tensor": 2, "sequence": False, "recompute": "full"},
            {"recompute_method": "block", "distribute_saved_activations": True},
        ),
        ("llama3", {"pipeline": 2, "virtual_pipeline": 2}, {"overlap_p2p_comm": True}),
        (
            "llama",
            {"pipeline": 2},
            {"deallocate_pipeline_outputs": True, "bias_dropout_fusion": True},
        ),
        ("mixtral", {"expert": 2}, selective | {"recompute_modules": ["moe"]}),
    ]
    one_step = {"rollout": {"groups_per_step": 4}, "train": {"steps": 1, "micro_batch_tokens": 32}}
    configs = [
        settings(design, design, parallel=layout, model={"megatron": fields}, **one_step)
        for design, layout, fields in cases
    ]
    check_runs(2, *configs)


def _megatrons_config(config):
    model = Architecture.read(Path(config.model.path))
    return transformer_config(config, model, Kernels(torch.float32, False, False))


def test_a_field_reaches_megatron_with_its_type(settings):
    fields = {"recompute_num_layers": "2", "bias_activation_fusion": False}
    config = settings("run", parallel={"recompute": "full"}, model={"megatron": fields})
    built = _megatrons_config(config)
    assert (built.recompute_num_layers, built.bias_activation_fusion) == (2, False)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"recompute_module": []}, "recompute_module is no field.*did you mean recompute_modules"),
        ({"hidden_dropout": 0.1}, "hidden_dropout is refused, since it could change"),
        ({"calculate_per_token_loss": False}, "calculate_per_token_loss is refused"),
        ({"moe_expert_capacity_factor": 1}, "moe_expert_capacity_factor is refused"),
        ({"fp8": "hybrid"}, "fp8 is refused"),
        ({"tensor_model_parallel_size": 2}, "set parallel.tensor instead"),
        ({"recompute_num_layers": "all"}, "recompute_num_layers: .* integer"),
        ({"attention_backend": "fastest"}, "attention_backend must be one of flash"),
        ({"attention_backend": "flash"}, "attention_backend needs Transformer Engine"),
        ({"recompute_modules": ["layernorm"]}, "layernorm needs Transformer Engine"),
        ({"recompute_modules": ["mlp"]}, "an `mlp` that has biases"),
        ({"overlap_p2p_comm": True, "deallocate_pipeline_outputs": True}, "set only one"),
        ({"recompute_granularity": "full"}, r"refuses model.megatron \(recompute_granularity\)"),
    ],
)
def test_an_unknown_unsafe_or_invalid_megatron_field_is_refused_by_name(fields, words, settings):
    with pytest.raises(UserError, match=words):
        _megatrons_config(settings("run", model={"megatron": fields}))


@reuses_ranks
def _train_with_small_offload_slices(*configs):
    with mock.patch.object(offload, "SLICE_ELEMENTS", 100):
        return train_watched(*configs)


def test_offloading_changes_no_update(settings):
    offloaded = OPTIMIZER | {"offload": True}
    critic = {"advantage": {"estimator": "gae"}, "critic": {"optimizer": offloaded}}
    in_float32 = [
        settings("experts", "mixtral", optimizer=offloaded, parallel={"expert": 2}),
        settings(
            "unsharded", optimizer=offloaded, parallel={"distributed_optimizer": False}, **critic
        ),
    ]
    # The oracle cannot judge bfloat16, so these runs are compared with and without offloading.
    in_bfloat16 = [
        settings(
            f"{tensor}-{offloads}",
            model={"dtype": "bfloat16"},
            optimizer={"offload": offloads},
            parallel={"tensor": tensor},
        )
        for tensor in (1, 2)
        for offloads in (False, True)
    ]
    histories = run_ranks(2, _train_with_small_offload_slices, *in_float32, *in_bfloat16)[0]
    for history, config in zip(histories, in_float32, strict=False):
        assert_matches_oracle(history, config)
    for plain, on_host in (histories[2:4], histories[4:]):
        assert_tensors_match(on_host.weights, plain.weights, "weights", 0)


@reuses_ranks
def _train_with_small_buckets(*configs):
    small = functools.partial(trainable.DistributedDataParallelConfig, bucket_size=100)
    with mock.patch.object(trainable, "DistributedDataParallelConfig", small):
        return train_watched(*configs)


def test_no_pass_or_export_reads_weights_that_are_still_being_gathered(settings):
    """Small DDP buckets give the output and value heads their own bucket, as in a large model."""
    several_updates = {"steps": 2, "micro_batch_tokens": 32, "minibatches": 2}
    critic = {"advantage": {"estimator": "gae"}, "critic": {"optimizer": OPTIMIZER}}
    configs = [
        settings("dense", "llama3", train=several_updates, **critic),
        settings("experts", "qwen3_moe", train=several_updates),
    ]
    histories = run_ranks(2, _train_with_small_buckets, *configs)[0]
    for history, config in zip(histories, configs, strict=True):
        assert_matches_oracle(history, config)


def test_hf_every_exports_those_steps_and_profile_steps_writes_a_trace_for_each_rank(settings):
    checkpoint = {"every": 1, "keep": 1, "hf_every": 2}
    long, short = (
        settings(str(steps), checkpoint=checkpoint, train={"steps": steps, "profile_steps": [3]})
        for steps in (5, 2)
    )
    run_ranks(2, train_watched, long, short)
    exports = long.output_dir / "hf_steps"
    assert sorted(path.name for path in exports.iterdir()) == ["step_2", "step_4"]
    assert megatron_rl.load_config(long.output_dir / "config.yaml") == long
    assert len(Architecture.read(exports / "step_2").layers) == 2
    after_two_steps = load_file(exports / "step_2" / "model.safetensors")
    assert_tensors_match(after_two_steps, read_weights(short.output_dir), "weights", 0)

    traces = sorted((long.output_dir / "profiles").iterdir())
    assert [path.name for path in traces] == ["step_3_rank_0.json", "step_3_rank_1.json"]
    events = {event["name"] for event in json.loads(traces[1].read_text())["traceEvents"]}
    assert {"aten::mm", "_SliceStatisticsBackward", "aten::_fused_adamw_"} <= events
    assert not (short.output_dir / "profiles").exists()
