"""Inside the micro-batch loop, our code rarely waits for the device and starts few collectives."""

import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_rl
from megatron_rl.engine.trainable import Trainable
from megatron_rl.model.distributed.network import Network
from tests.support.ranks import reuses_ranks, run_ranks
from tests.support.runs import TOKEN_MASK, file_config

# On a GPU each of these makes the host wait, because it copies to or from the host, or because the
# shape of its result depends on the data.
SYNCHRONIZING_CALLS = {
    "item",
    "tolist",
    "cpu",
    "numpy",
    "__bool__",
    "__int__",
    "__float__",
    "__index__",
    "nonzero",
    "masked_select",
    "unique",
    "bincount",
    "tensor",
    "as_tensor",
}
ALL_OPTIONS = {
    "loss": {"policy": "gspo", "reduction": "sequence_mean", "kl_coef": 0.1, "entropy_coef": 0.1},
    "off_policy_correction": TOKEN_MASK
    | {
        "outlier_token_is_threshold_high": 2,
        "tis_ratio_type": "sequence",
        "sequence_mask_metric": "product",
    },
}


@reuses_ranks
def _find_host_synchronizations(config):
    """Train, and return our functions that would wait for a GPU, and the modules that ran."""
    waiting_functions = set()
    watched_modules = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            frame = sys._getframe(1)
            name = getattr(function, "__name__", "")
            module = frame.f_globals["__name__"]
            only_on_cpus = module.endswith(".cpu") or frame.f_code.co_name == "_block"
            if module.startswith("megatron_rl") and not only_on_cpus:
                watched_modules.add(module)
                indexes_by_mask = name.endswith("etitem__") and any(
                    getattr(index, "dtype", None) == torch.bool
                    for index in torch.utils._pytree.tree_leaves(args[1])
                )
                if name in SYNCHRONIZING_CALLS or indexes_by_mask:
                    waiting_functions.add(f"{module}:{frame.f_code.co_name}")
            return function(*args, **kwargs or {})

    run_schedule = Network.run_schedule

    def watched(*arguments, **keywords):
        with Watch():
            return run_schedule(*arguments, **keywords)

    with mock.patch.object(Network, "run_schedule", watched):
        megatron_rl.train(config)
    return waiting_functions, watched_modules


def test_the_host_waits_only_for_the_sizes_of_an_all_to_all(tiny_model, rollout_file, tmp_path):
    changes = ALL_OPTIONS | {
        "advantage": {"estimator": "gae"},
        "parallel": {"tensor": 2, "context": 2},
        "train": {"steps": 1},
    }
    changes["loss"] = changes["loss"] | {"moe_aux_coef": 0.1}
    config = file_config(
        tiny_model("mixtral"), rollout_file("multi_turn", "mixtral"), tmp_path, **changes
    )
    for waits, modules in run_ranks(4, _find_host_synchronizations, config):
        assert waits == {"megatron_rl.model.layers.dispatch:_read_on_host"}
        assert {
            "megatron_rl.parallel.logprobs",
            "megatron_rl.algorithms.metric_sums",
            "megatron_rl.model.layers.balancing",
        } <= modules


# A collective is attributed to the first caller outside these modules.
WRAPPER_MODULES = ("torch", "typing_extensions", "megatron.core.tensor_parallel.mappings")


@reuses_ranks
def _count_collectives(config):
    """Train, and count the collectives that each of our modules starts.

    Those of the backward pass that mirror a gather of the forward pass belong to Megatron.

    Returns:
        The counts within `Trainable.add_gradient`, and the counts in the rest of the run.
    """
    counts = {"gradient": Counter(), "elsewhere": Counter()}
    phase = "elsewhere"

    class CountCollectives(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "c10d":
                frame = sys._getframe(1)
                while frame.f_globals["__name__"].startswith(WRAPPER_MODULES):
                    frame = frame.f_back
                module = frame.f_globals["__name__"]
                if module.startswith("megatron_rl"):
                    counts[phase][module.rpartition(".")[2]] += 1
            return operator(*args, **kwargs or {})

    add_gradient = Trainable.add_gradient

    def in_gradient_phase(*arguments, **keywords):
        nonlocal phase
        phase = "gradient"
        gradient = add_gradient(*arguments, **keywords)
        phase = "elsewhere"
        return gradient

    with mock.patch.object(Trainable, "add_gradient", in_gradient_phase), CountCollectives():
        megatron_rl.train(config)
    return counts["gradient"], counts["elsewhere"]


@pytest.mark.parametrize(
    ("changes", "sample_sums"),
    [({}, 0), (ALL_OPTIONS | {"loss": {"policy": "gspo", "reduction": "sequence_mean"}}, 2)],
)
def test_each_micro_batch_needs_only_a_fixed_few_collectives(
    changes, sample_sums, tiny_model, rollout_file, tmp_path
):
    def count(micro_batch_tokens):
        config = file_config(
            tiny_model(),
            rollout_file("single_turn"),
            tmp_path / str(micro_batch_tokens),
            parallel={"tensor": 2},
            rollout={"groups_per_step": 2},
            train={"steps": 1, "micro_batch_tokens": micro_batch_tokens},
            **changes,
        )
        return run_ranks(2, _count_collectives, config)[0]

    with_one_batch, elsewhere_with_one = count(4096)
    with_many_batches, elsewhere_with_many = count(1)
    micro_batches = with_many_batches["logprobs"]
    assert micro_batches > 4, with_many_batches
    assert elsewhere_with_many == elsewhere_with_one
    for counts, times in ((with_one_batch, 1), (with_many_batches, micro_batches)):
        assert counts == Counter(
            gpt=times,  # gathers the hidden states
            logprobs=times,  # merges the slices of the vocabulary
            shard=sample_sums * times,  # sums over each sample
            sharding=1,  # sums the loss's denominator
            control=4,  # gathers the metrics and broadcasts their total, each as a size and bytes
        )
