import contextlib
import io

import pytest

from megatron_rl import Sample
from megatron_rl.commands import verify as check
from megatron_rl.commands.verify import verify
from megatron_rl.engine.verification.reference import load_reference, score
from megatron_rl.parallel.world import joined_job
from megatron_rl.runtime.errors import RunError
from tests.support import algorithms, faults, models
from tests.support.ranks import rank_errors, run_ranks
from tests.support.runs import file_config


def _printed(config, shrink):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        verify(config, shrink)
    return output.getvalue()


def _failures(dtype, config):
    """Each fault is there only in the pass of that dtype, like one in a kernel."""
    sound, messages = check._check, {}

    def with_each_fault(pass_dtype, *arguments):
        for fault in faults.ALL if pass_dtype == dtype else ():
            with fault(), pytest.raises(RunError) as raised:
                sound(pass_dtype, *arguments)
            messages[fault.__name__] = str(raised.value)

    check._check = with_each_fault
    verify(config)
    return messages


@pytest.mark.parametrize(
    ("model", "ranks", "layout", "shrink"),
    [
        ("qwen3_moe_normed", 8, {"tensor": 2, "pipeline": 2, "expert": 2}, True),
        ("qwen2", 2, {"context": 2}, True),
        ("qwen3_moe", 2, {"context": 2, "recompute": "full"}, True),
        ("llama3", 2, {"pipeline": 2, "virtual_pipeline": 2}, False),
    ],
)
def test_a_sound_layout_passes_in_both_dtypes(model, ranks, layout, shrink, tiny_model):
    config = file_config(
        tiny_model(model), "unused", "unused", parallel=layout, model={"dtype": "bfloat16"}
    )
    printed = run_ranks(ranks, _printed, config, shrink)[0]
    assert "verified (float32" in printed
    assert "verified (bfloat16" in printed


@pytest.mark.parametrize(
    ("model", "dtype", "bound"),
    [("llama", "float32", "0.0001"), ("mixtral", "bfloat16", "what rounding explains")],
)
def test_each_planted_fault_fails_on_every_rank(model, dtype, bound, tiny_model):
    config = file_config(
        tiny_model(model), "unused", "unused", parallel={"tensor": 2}, model={"dtype": dtype}
    )
    for messages in run_ranks(2, _failures, dtype, config):
        assert messages.keys() == {fault.__name__ for fault in faults.ALL}
        assert all(f"errors are over {bound}" in message for message in messages.values())


def _printed_for_each(configs):
    with joined_job():
        return [_printed(config, True) for config in configs]


def test_each_new_kind_of_layer_passes_in_both_dtypes_in_full_or_with_lora(tiny_model):
    cases = {"qwen3_5_moe": {}, "deepseek_v3": None, "gpt_oss": {}, "gemma3": None}
    configs = [
        file_config(
            tiny_model(design),
            "unused",
            "unused",
            parallel={"tensor": 2},
            model={"dtype": "bfloat16", "lora": lora},
        )
        for design, lora in cases.items()
    ]
    for printed, lora in zip(
        run_ranks(2, _printed_for_each, configs)[0], cases.values(), strict=True
    ):
        assert printed.count("verified (") == 2
        assert ("lora_A" in printed) == (lora is not None)


def test_an_own_loss_is_checked_with_all_that_is_replayed(tiny_model):
    config = file_config(
        tiny_model("mixtral"),
        "unused",
        "unused",
        parallel={"tensor": 2},
        model={"dtype": "bfloat16"},
        rollout={"top_p": 0.9, "replay_routing": True},
        loss={"policy": algorithms.reads_everything, "reduction": "prompt_mean"},
        distillation={"teacher": "unused"},
    )
    assert run_ranks(2, _printed, config, True)[0].count("verified (") == 2


def test_an_own_loss_that_changes_with_the_layout_fails(tiny_model):
    config = file_config(
        tiny_model(), "unused", "unused", loss={"policy": algorithms.takes_a_plain_mean}
    )
    (error,) = rank_errors(1, verify, config)
    assert "takes_a_plain_mean` on one whole sample" in str(error)


def test_the_reference_trains_the_embedding_of_the_padding_id(tmp_path):
    model = load_reference(models.save("llama3", tmp_path, pad_token_id=5))
    score(model, Sample([5], [6]), 1.0)[0].sum().backward()
    assert model.get_input_embeddings().weight.grad[5].any()
