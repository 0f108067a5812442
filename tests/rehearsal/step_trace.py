"""Trace the kernels of one training step, apart for its micro-batches and its once-a-step work."""

import contextlib
from unittest import mock

from megatron_rl.model.distributed.network import Network
from tests.rehearsal import trainer_hooks
from tests.rehearsal.estimate import MICRO_BATCHES, ONCE_A_STEP
from tests.rehearsal.kernel_trace import recording
from tests.rehearsal.model_flops import rank_flops


@contextlib.contextmanager
def tracing_step(config, step):
    """Trace the training step that runs in this context, and store the result in `step`.

    Args:
        config: The run's config.
        step: The `Step` record whose `trace` and `model_flops` are set when the context ends.
    """
    packs = []
    networks = []

    def trace_transfer(transferred_packs):
        packs.extend(transferred_packs)
        return trace.in_phase(MICRO_BATCHES)

    @contextlib.contextmanager
    def trace_schedule(network, *_, **__):
        networks.append(network)
        # Megatron's schedule finalizes the gradients once, however many micro-batches it has.
        finalize = network.config.finalize_model_grads_func
        if finalize:
            finalize = trace.in_phase(ONCE_A_STEP)(finalize)
        with (
            trace.in_phase(MICRO_BATCHES),
            mock.patch.object(network.config, "finalize_model_grads_func", finalize),
        ):
            yield

    with (
        recording() as trace,
        trace.in_phase(ONCE_A_STEP),
        trainer_hooks.around_batch_transfers(trace_transfer),
        trainer_hooks.around_calls(Network, "run_schedule", trace_schedule),
    ):
        yield

    network = networks[-1]  # The policy is trained after the critic.
    layers = [layer.layer_number - 1 for stage in network.stages for layer in stage.decoder.layers]
    step.trace = trace
    step.model_flops = rank_flops(config, network.architecture, layers, packs)
