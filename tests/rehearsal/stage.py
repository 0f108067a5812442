"""One rank of a large job, alone: real `train`, with the other ranks and the numbers made up."""

import contextlib
import ctypes
import functools
import importlib
import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch.testing._internal.distributed.fake_pg import FakeStore

from megatron_rl.checkpoint.source import ModelSource
from megatron_rl.engine.optimizer import Optimizer
from megatron_rl.engine.verification.criteria import Report
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.distributed.network import Network
from megatron_rl.orchestrator.probe import Probe
from megatron_rl.orchestrator.run import Run
from megatron_rl.parallel import world
from megatron_rl.parallel.control import Control
from megatron_rl.parallel.watchdog import Watchdog
from tests.rehearsal.kernel_trace import Trace
from tests.rehearsal.plausible_numbers import plausible_numbers
from tests.rehearsal.step_trace import tracing_step

loop = importlib.import_module("megatron_rl.orchestrator.loop")


@dataclass
class Step:
    """What a step asked of the device."""

    peak_bytes: int = 0
    compiled: list = field(default_factory=list)
    loop_waits: Counter = field(default_factory=Counter)
    """By the line that made the host wait."""
    optimizer_waits: Counter = field(default_factory=Counter)
    trained_sizes: list = field(default_factory=list)
    """The positions of each micro-batch that had a backward pass."""
    tensor_parallel_bytes: int = 0
    """The whole buffers of those passes' gathers and scatters."""
    trace: Trace | None = None
    """Its kernels, if this is the step that is traced."""
    model_flops: float = 0.0
    """This rank's share of the FLOPs behind the `mfu` metric, if this step is traced."""


def play_alone(config, rank, world_size):
    """Return each `Step` of that rank. No weights are read or written.

    The kernels of the second step are traced, since the first is a warm-up.
    """
    (steps,) = play_each_alone([config], rank, world_size)
    return steps


def play_each_alone(configs, rank, world_size):
    """Do as `play_alone` does for several configs, which then share what has been compiled."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    torch.backends.cuda.enable_cudnn_sdp(False)  # the stand-in has no cuDNN
    no_weights = SimpleNamespace(read=lambda blocks: None)
    with (
        mock.patch.object(world, "Control", _LoneControl),
        mock.patch.object(ModelSource, "weights", return_value=no_weights),
        mock.patch.object(Run, "export"),
        mock.patch.object(Watchdog, "_exchange"),  # the other ranks give no sign of life
        # No kernel is faster than another here, so one of each is enough to compile.
        mock.patch("triton.runtime.Autotuner.prune_configs", lambda tuner, _: tuner.configs[:1]),
    ):
        return [_watched(config, traced_step=2) for config in configs]


def play_stock(config, positions, world_size):
    """The bytes that Megatron's own model and loss gather and scatter for one micro-batch."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    parallel_state.initialize_model_parallel(
        config.parallel.tensor, create_gloo_process_groups=False
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    shape = Architecture.read(Path(config.model.path))
    attention = shape.layers[0].mixer
    settings = TransformerConfig(
        num_layers=len(shape.layers),
        hidden_size=shape.hidden,
        num_attention_heads=attention.heads,
        tensor_model_parallel_size=config.parallel.tensor,
        sequence_parallel=True,
        params_dtype=torch.bfloat16,
        bf16=True,
        add_bias_linear=False,
        perform_initialization=False,
        hidden_dropout=0,
    )
    # Its torch norms refuse SP, and its attention would not fit. Neither communicates.
    layer = get_gpt_layer_local_spec()
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = IdentityOp
    layer.submodules.self_attention.submodules.core_attention = _NoAttention
    layers = TransformerBlockSubmodules([layer] * len(shape.layers), layer_norm=IdentityOp)
    model = GPTModel(
        settings, layers, shape.vocab, positions, position_embedding_type="none"
    ).cuda()
    tokens = torch.zeros(1, positions, dtype=torch.int64, device="cuda")
    with _tensor_parallel_traffic() as sizes:
        model(tokens, tokens, None, labels=tokens).sum().backward()
    return sum(sizes)


class _NoAttention(IdentityOp):
    def forward(self, query, *_, **__):
        return query.flatten(2)


def play_together(*configs):
    """On each of several real ranks, whose messages are real and whose devices' are not."""
    store, rank, world_size = next(dist.rendezvous("env://"))
    dist.init_process_group("fake", store=store, rank=rank, world_size=world_size)
    torch.backends.cuda.enable_cudnn_sdp(False)  # the stand-in has no cuDNN
    # The probe of the servers and the preflight check would compare real values with zeros.
    with (
        mock.patch.object(Probe, "judge", return_value=None),
        mock.patch.object(Report, "failed", []),
    ):
        return [_watched(config) for config in configs]


class _LoneControl(Control):
    """Does rank 0's work itself, and hears from nobody."""

    def __init__(self):
        self.rank, self.size, self.shared_failure = 0, dist.get_world_size(), None

    def find_replicas(self, data_parallel_rank):
        self.replica = data_parallel_rank

    def all_gather(self, item):
        return [item]

    gather = all_gather

    def on_rank_zero(self, work):
        return work()

    def scatter(self, make_parts):
        return make_parts()[self.replica]


def _watched(config, traced_step=None):
    steps, waits = [Step()], []  # the first is the start-up, with its probe of the servers

    def around(owner, name):
        """Makes a generator the context of each call."""

        def patch(watch):
            original = getattr(owner, name)

            def watched(*arguments, **keywords):
                with contextlib.contextmanager(watch)(*arguments, **keywords):
                    return original(*arguments, **keywords)

            stack.enter_context(mock.patch.object(owner, name, watched))

        return patch

    with contextlib.ExitStack() as stack:
        stack.enter_context(plausible_numbers())
        stack.enter_context(_on_host_wait(lambda: waits.append(_caller())))
        traffic = stack.enter_context(_tensor_parallel_traffic())

        @around(loop, "train_step")
        def whole_step(run):
            steps.append(Step())
            torch.cuda.reset_peak_memory_stats()
            torch._dynamo.utils.clear_compilation_metrics()
            is_traced = run.step + 1 == traced_step
            with tracing_step(run, steps[-1]) if is_traced else contextlib.nullcontext():
                yield
            steps[-1].peak_bytes = torch.cuda.max_memory_allocated()
            steps[-1].compiled = [m.co_name for m in torch._dynamo.utils.get_compilation_metrics()]

        @around(Network, "run_schedule")
        def micro_batches(network, chunks, batches, head, forward_only):
            waits.clear()
            traffic.clear()
            yield
            steps[-1].loop_waits.update(waits)
            if not forward_only:
                steps[-1].trained_sizes += [batch.size for batch in batches]
                steps[-1].tensor_parallel_bytes += sum(traffic)

        def update(*_):
            waits.clear()
            yield
            steps[-1].optimizer_waits.update(waits)

        around(Optimizer, "gradient_norm")(update)
        around(Optimizer, "step")(update)
        loop.train(config)
    return steps[1:]


@contextlib.contextmanager
def _on_host_wait(callback):
    report = ctypes.CDLL(None).report_host_waits
    report(pointer := ctypes.CFUNCTYPE(None)(callback))
    try:
        yield pointer
    finally:
        report(None)


def _caller():
    for frame, line in traceback.walk_stack(sys._getframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("megatron"):
            return f"{module}:{line}"
    return "a backward function of torch's"


@contextlib.contextmanager
def _tensor_parallel_traffic():
    sizes = []

    def counted(original, group, output, input, *options):
        if group is parallel_state.get_tensor_model_parallel_group():
            sizes.append(max(output.nbytes, input.nbytes))
        return original(group, output, input, *options)

    with contextlib.ExitStack() as stack:
        for name in ("all_gather_single", "reduce_scatter_single"):
            method = functools.partialmethod(
                lambda group, original, *rest: counted(original, group, *rest),
                getattr(dist.ProcessGroup, name),
            )
            stack.enter_context(mock.patch.object(dist.ProcessGroup, name, method))
        yield sizes
