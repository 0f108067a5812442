"""Traces one step of the training loop, and tells its micro-batches from its once-a-step work."""

import contextlib
import importlib
from unittest import mock

from megatron_rl.model.distributed.network import Network
from tests.rehearsal.estimate import MICRO_BATCHES, ONCE_A_STEP
from tests.rehearsal.kernel_trace import recording
from tests.rehearsal.model_flops import rank_flops

loop = importlib.import_module("megatron_rl.orchestrator.loop")


@contextlib.contextmanager
def tracing_step(run, step):
    """Set `step.trace` and `step.model_flops` from the step that `run` takes in this context."""
    to_device = loop.to_device
    run_schedule = Network.run_schedule
    packs = []

    def traced_to_device(updates, end_ids):
        packs.extend(pack for update in updates for pack in update.packs)
        with trace.in_phase(MICRO_BATCHES):
            return to_device(updates, end_ids)

    def traced_schedule(network, *arguments, **keywords):
        # Megatron's schedule ends by finalizing the gradients, whatever the micro-batches.
        finalize = network.config.finalize_model_grads_func
        once = finalize and trace.in_phase(ONCE_A_STEP)(finalize)
        with (
            trace.in_phase(MICRO_BATCHES),
            mock.patch.object(network.config, "finalize_model_grads_func", once),
        ):
            return run_schedule(network, *arguments, **keywords)

    with (
        recording() as trace,
        trace.in_phase(ONCE_A_STEP),
        mock.patch.object(loop, "to_device", traced_to_device),
        mock.patch.object(Network, "run_schedule", traced_schedule),
    ):
        yield

    network = run.learner.policy.network
    layers = [layer.layer_number - 1 for stage in network.stages for layer in stage.decoder.layers]
    step.trace = trace
    step.model_flops = rank_flops(run.config, network.architecture, layers, packs)
