"""What reaches stand-in servers in a weight sync: from which ranks, how often and in what form."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from megatron_rl import Sample, UserError
from megatron_rl.checkpoint import fp8
from megatron_rl.engine.verification.reference import score
from megatron_rl.engine.verification.reference_model import load_reference
from megatron_rl.model.architecture import Architecture
from tests.servers.training import (
    LARGE_UPDATES,
    around_each_sync,
    assert_on_policy,
    ratio_errors,
    train,
)
from tests.support import stand_in
from tests.support.ranks import rank_errors, reuses_ranks, run_ranks
from tests.support.runs import merge, read_weights, sampling_config, saved_rows

# SGLang cannot take an adapter of this projection alone, so it gets merged weights.
QUERY_ADAPTER = {"lora": {"rank": 2, "targets": ["q_proj"]}}
KEEPING_STEP_2 = {"checkpoint": {"hf_every": 2}, "rollout": {"save": True}}


@pytest.fixture
def configure(prompts, tmp_path):
    """Return a function from a model, a kind of server, URLs and changes to a run's config."""

    def make(model, kind, urls, /, **changes):
        settings = LARGE_UPDATES | {"rollout": {"source": kind, "urls": urls, "max_new_tokens": 3}}
        return sampling_config(model, prompts, tmp_path / "run", **merge(settings, changes))

    return make


@pytest.mark.parametrize(
    ("kind", "reload_mode", "resends_frozen"),
    [("sglang", None, False), ("vllm", "layerwise", False), ("vllm", "auto", True)],
)
def test_two_ranks_broadcast_and_frozen_weights_are_sent_once_if_the_server_allows(
    kind, reload_mode, resends_frozen, configure, tiny_model
):
    with stand_in.serving(kind, tiny_model(), keys=stand_in.KEYS, reload_mode=reload_mode) as url:
        config = configure(
            tiny_model(),
            kind,
            [url],
            model=QUERY_ADAPTER,
            server={"weight_sync": "collective"},
            parallel={"tensor": 2},
        )
        run_ranks(2, train, config)
        received = stand_in.statistics(url)["received"]
    assert_on_policy(config.output_dir)
    assert len({sender for sender, _ in received}) == 2
    names = [name for _, name in received]
    for name in load_file(tiny_model() / "model.safetensors"):
        assert names.count(name) == (3 if resends_frozen or ".self_attn." in name else 1), name


@reuses_ranks
def _train_and_list_files(config):
    """Return, for each sync, when each of the servers' files was last written."""
    listings = []

    def send_and_list(number, send):
        send()
        files = (config.output_dir / "server_weights").iterdir()
        listings.append({path.name: path.stat().st_mtime_ns for path in files})
        if number == 2:
            (config.output_dir / "server_weights/model-00002-of-00002.safetensors").unlink()

    with around_each_sync(send_and_list):
        train(config)
    return listings


def test_frozen_weights_are_written_again_only_if_their_file_has_gone(configure, tiny_model):
    with stand_in.serving("sglang", tiny_model(), keys=stand_in.KEYS) as url:
        config = configure(tiny_model(), "sglang", [url], model=QUERY_ADAPTER)
        ((first, second, third),) = run_ranks(1, _train_and_list_files, config)
    assert_on_policy(config.output_dir)
    changing = "model-00001-of-00002.safetensors"
    assert [name for name in first if second[name] != first[name]] == [changing]
    assert third.keys() == first.keys()
    tensors = load_file(config.output_dir / "server_weights" / changing)
    assert all(".self_attn." in name for name in tensors)


def assert_step_3_was_sampled_in_fp8(config):
    """Assert that step 3 has the logprobs of the quantized weights after step 2, in float64."""
    folder = config.output_dir / "hf_steps/step_2"
    reference = load_reference(folder)
    for name, weight in Architecture.read(folder).storage.views(reference.state_dict()).items():
        if name.endswith("_proj.weight"):
            values, scale = fp8.quantize(weight.float())
            weight.copy_(values.float() * scale)
    for row in saved_rows(config, 3):
        sample = Sample(row["prompt_ids"], row["response_ids"])
        expected, _ = score(reference, sample, config.rollout.temperature)
        assert row["rollout_logprobs"] == pytest.approx(expected.tolist(), abs=1e-4)
    assert min(ratio_errors(config.output_dir)) > 1e-3, "the trainer must not be quantized"


@pytest.mark.slow
def test_a_server_that_the_run_starts_begins_in_fp8_and_gets_each_update_in_fp8(
    configure, tiny_model
):
    command = [sys.executable, "-m", "tests.support.stand_in", "vllm"]
    config = configure(
        tiny_model("qwen3_moe"),
        "vllm",
        [],
        server={"quantization": "fp8", "command": command},
        **KEEPING_STEP_2,
    )
    assert config.off_policy_correction.tis_ratio_type == "token"
    run_ranks(1, train, config)
    assert_step_3_was_sampled_in_fp8(config)
    for folder in ("servers/fp8_model", "server_weights"):
        settings = json.loads((config.output_dir / folder / "config.json").read_text())
        assert settings["quantization_config"]["weight_block_size"] == [128, 128]
    assert {weight.dtype for weight in read_weights(config.output_dir).values()} == {torch.float32}


def test_two_ranks_broadcast_fp8(configure, tiny_model):
    model = tiny_model("qwen3")
    with stand_in.serving("vllm", model, keys=stand_in.KEYS) as url:
        server = {"quantization": "fp8", "weight_sync": "collective"}
        config = configure(model, "vllm", [url], server=server, **KEEPING_STEP_2)
        run_ranks(2, train, config)
        names = {name for _, name in stand_in.statistics(url)["received"]}
    assert "model.layers.0.mlp.up_proj.weight_scale_inv" in names
    assert_step_3_was_sampled_in_fp8(config)


def test_fp8_is_refused_for_a_family_without_it_before_any_server_is_started(configure, tiny_model):
    config = configure(tiny_model(), "vllm", [], server={"quantization": "fp8"})
    (error,) = rank_errors(1, train, config)
    assert isinstance(error, UserError)
    assert "Llama models cannot be quantized to fp8" in str(error)
