"""What our code asks of the device and the network inside the micro-batch loop."""

import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import megatron_rl
from megatron_rl.model.distributed.network import Network
from megatron_rl.orchestrator import loop
from tests.support.ranks import run_ranks
from tests.support.runs import TOKEN_MASK, file_config

# Each reads a result on the host, or has a shape that depends on the data.
WAITING = {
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
EVERYTHING = {
    "loss": {"policy": "gspo", "reduction": "sequence_mean", "kl_coef": 0.1, "entropy_coef": 0.1},
    "off_policy_correction": TOKEN_MASK
    | {
        "outlier_token_is_threshold_high": 2,
        "tis_ratio_type": "sequence",
        "sequence_mask_metric": "product",
    },
}


def _waits_in_our_code(config):
    found, seen = set(), Counter()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            frame, name = sys._getframe(1), getattr(function, "__name__", "")
            module = frame.f_globals["__name__"]
            only_on_cpus = module.endswith(".cpu") or frame.f_code.co_name == "_block"
            if module.startswith("megatron_rl") and not only_on_cpus:
                seen[module] += 1
                masks = name.endswith("etitem__") and any(
                    getattr(x, "dtype", None) == torch.bool
                    for x in torch.utils._pytree.tree_leaves(args[1])
                )
                if name in WAITING or masks:
                    found.add(f"{module}:{frame.f_code.co_name}")
            return function(*args, **kwargs or {})

    run_schedule = Network.run_schedule

    def watched(*arguments, **keywords):
        with Watch():
            return run_schedule(*arguments, **keywords)

    with mock.patch.object(Network, "run_schedule", watched):
        megatron_rl.train(config)
    return found, set(seen)


def test_the_host_waits_only_for_the_sizes_of_an_all_to_all(tiny_model, rollout_file, tmp_path):
    changes = EVERYTHING | {
        "advantage": {"estimator": "gae"},
        "parallel": {"tensor": 2, "context": 2},
    }
    changes["loss"] = changes["loss"] | {"moe_aux_coef": 0.1}
    config = file_config(
        tiny_model("mixtral"), rollout_file("multi_turn", "mixtral"), tmp_path, **changes
    )
    for waits, modules in run_ranks(4, _waits_in_our_code, config):
        assert waits == {"megatron_rl.model.layers.dispatch:_read_on_host"}
        assert {
            "megatron_rl.parallel.logprobs",
            "megatron_rl.algorithms.metric_sums",
            "megatron_rl.model.layers.balancing",
        } <= modules


def _collectives_of_a_step(config):
    """Those that our own code starts, by module. Backward's mirror forward's gathers."""
    counts = Counter()

    class Count(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            frame = sys._getframe(1)
            passes_through = (
                "torch",
                "typing_extensions",
                "megatron.core.tensor_parallel.mappings",
            )
            while operator.namespace == "c10d" and frame.f_globals["__name__"].startswith(
                passes_through
            ):
                frame = frame.f_back
            if operator.namespace == "c10d" and frame.f_globals["__name__"].startswith(
                "megatron_rl"
            ):
                counts[frame.f_globals["__name__"].rpartition(".")[2]] += 1
            return operator(*args, **kwargs or {})

    train_step = loop.train_step

    def counted(run):
        with Count():
            return train_step(run)

    with mock.patch.object(loop, "train_step", counted):
        megatron_rl.train(config)
    return counts


@pytest.mark.parametrize(
    ("changes", "sample_sums"),
    [({}, 0), (EVERYTHING | {"loss": {"policy": "gspo", "reduction": "sequence_mean"}}, 2)],
)
def test_our_collectives_are_these_and_no_more(
    changes, sample_sums, tiny_model, rollout_file, tmp_path
):
    def count(budget):
        settings = changes | {
            "parallel": {"tensor": 2},
            "train": {"steps": 1, "micro_batch_tokens": budget},
        }
        return run_ranks(
            2,
            _collectives_of_a_step,
            file_config(
                tiny_model(), rollout_file("single_turn"), tmp_path / str(budget), **settings
            ),
        )[0]

    one, many = count(4096), count(1)
    micro_batches = many["logprobs"]
    assert micro_batches > 10, many
    # The hidden states, the logprobs' statistics, the samples' sums and, once, the count.
    for counts, times in ((one, 1), (many, micro_batches)):
        assert counts == Counter(
            gpt=times, logprobs=times, shard=sample_sums * times, sharding=1, control=16
        )
