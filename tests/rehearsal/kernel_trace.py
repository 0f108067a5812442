"""Record every kernel that a process launches on the stand-in GPU, from any thread.

ATen operations are seen by wrapping their CUDA implementations in torch's dispatcher, below
autograd. A `TorchDispatchMode` would be simpler, but `torch.compile` and several of autograd's
formulas behave differently while one is active.
"""

import contextlib
import ctypes
import functools
import threading
import warnings
from collections import Counter
from dataclasses import dataclass, field
from unittest import mock

import torch

from tests.rehearsal.aten_costs import aten_kernel
from tests.rehearsal.attention_blocks import counting_visited_blocks
from tests.rehearsal.triton_costs import handwritten_kernel, inductor_kernel

# These launch nothing and are called very often, so wrapping them would only cost time.
NEVER_LAUNCH = {"empty", "empty_strided", "as_strided", "view", "_reshape_alias", "set_", "resize_"}


@dataclass
class Trace:
    """A count of the GPU kernels that were launched within a `recording()` block."""

    calls: Counter = field(default_factory=Counter)
    """How often each pair of a phase and a `Kernel` occurred."""
    phase: str | None = None
    """The label that new kernels are recorded under."""
    unseen_launches: int = 0
    """The number of launches that the stand-in GPU counted but no recorded call accounts for."""

    @property
    def launches(self):
        """Return the number of kernel launches in all phases."""
        return sum(kernel.launches * count for (_, kernel), count in self.calls.items())

    def launches_in(self, phase):
        """Return the number of kernel launches that were recorded under the label `phase`."""
        calls = self.calls.items()
        return sum(kernel.launches * count for (label, kernel), count in calls if label == phase)

    @contextlib.contextmanager
    def in_phase(self, phase):
        """Record the kernels that are launched in this context under the label `phase`."""
        outer_phase = self.phase
        self.phase = phase
        try:
            yield
        finally:
            self.phase = outer_phase


@contextlib.contextmanager
def recording():
    """Yield a `Trace` that fills with the kernels launched in this context.

    Run the code once beforehand. Otherwise the trace includes the launches of autotuning.
    """
    recorder = _Recorder()
    launches_before = recorder.stand_in.launches_by_all_threads()
    with (
        counting_visited_blocks() as visited_blocks,
        _wrapping_operations("aten", functools.partial(_watched_operation, recorder)),
        _wrapping_operations("c10d", functools.partial(_watched_collective, recorder)),
        _watching_triton(recorder, visited_blocks),
    ):
        yield recorder.trace
    launches = recorder.stand_in.launches_by_all_threads() - launches_before
    seen = recorder.trace.launches + recorder.collective_launches
    recorder.trace.unseen_launches = launches - seen


class _ThreadState(threading.local):
    attributed_launches = 0
    is_in_collective = False


class _Recorder:
    """A recorder that attributes each kernel launch to the innermost wrapped call that made it."""

    def __init__(self):
        self.trace = Trace()
        # Unlike CDLL, PyDLL does not release the interpreter's lock for these short calls.
        self.stand_in = ctypes.PyDLL(None)
        self.collective_launches = 0
        self._thread = _ThreadState()

    def run(self, call, make_kernel):
        """Return `call()`. If it launched anything, record `make_kernel(result, launches)`."""
        earlier_launches = self._unattributed_launches()
        result = call()
        launches = self._unattributed_launches() - earlier_launches
        if launches and not self._thread.is_in_collective:
            self._thread.attributed_launches += launches
            self.trace.calls[self.trace.phase, make_kernel(result, launches)] += 1
        return result

    def run_collective(self, call):
        """Return `call()`, without recording the copies that a fake process group makes."""
        earlier_launches = self._unattributed_launches()
        self._thread.is_in_collective = True
        try:
            return call()
        finally:
            self._thread.is_in_collective = False
            launches = self._unattributed_launches() - earlier_launches
            self._thread.attributed_launches += launches
            self.collective_launches += launches

    def _unattributed_launches(self):
        return self.stand_in.launches_by_this_thread() - self._thread.attributed_launches


@contextlib.contextmanager
def _wrapping_operations(namespace, make_wrapper):
    """Replace the CUDA implementation of each operation with `make_wrapper(original, schema)`."""
    # `copy_` launches its kernels itself, although it has one implementation for all devices.
    operations = ["aten::copy_", *torch._C._dispatch_get_registrations_for_dispatch_key("CUDA")]
    with torch.library._scoped_library(namespace, "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            for operation in operations:
                name, _, overload = operation.partition(".")
                if not name.startswith(f"{namespace}::") or name.partition("::")[2] in NEVER_LAUNCH:
                    continue
                original = torch.library.get_kernel(operation, "CUDA").call_boxed
                wrapper = make_wrapper(original, torch._C._get_schema(name, overload))
                library.impl(operation, wrapper, "CUDA", with_keyset=True, allow_override=True)
        yield


def _watched_operation(recorder, original, schema):
    def wrapper(keyset, *arguments, **keywords):
        arguments = _numbers_as_tensors(schema, arguments)
        return recorder.run(
            functools.partial(original, keyset, *arguments, **keywords),
            functools.partial(aten_kernel, schema, arguments, keywords),
        )

    return wrapper


def _watched_collective(recorder, original, _):
    def wrapper(*arguments, **keywords):
        return recorder.run_collective(functools.partial(original, *arguments, **keywords))

    return wrapper


def _numbers_as_tensors(schema, arguments):
    """Turn the 2 in `x * 2` back into a tensor on the host, as the implementation expects.

    The dispatcher unwraps such a tensor when it calls Python. The new one has the dtype that the
    number would be promoted to, so the result's dtype does not change.
    """
    arguments = list(arguments)
    for position, value in enumerate(arguments):
        is_number = isinstance(value, (int, float))
        if is_number and schema.arguments[position].type.kind() == "TensorType":
            tensor = next(other for other in arguments if isinstance(other, torch.Tensor))
            number = torch.tensor(value, dtype=torch.float64, device="cpu")
            arguments[position] = number.to(torch.result_type(tensor, value))
    return arguments


@contextlib.contextmanager
def _watching_triton(recorder, visited_blocks):
    # Triton is installed only with torch's CUDA build, and every test run imports this module.
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from triton.runtime import JITFunction

    run_generated = CachingAutotuner.run
    run_handwritten = JITFunction.run

    def generated(tuner, *arguments, **keywords):
        return recorder.run(
            functools.partial(run_generated, tuner, *arguments, **keywords),
            lambda _, launches: inductor_kernel(tuner, arguments, launches, visited_blocks),
        )

    def handwritten(function, *arguments, **keywords):
        operands = [*arguments, *keywords.values()]
        return recorder.run(
            functools.partial(run_handwritten, function, *arguments, **keywords),
            lambda _, launches: handwritten_kernel(function, operands, launches),
        )

    with (
        mock.patch.object(CachingAutotuner, "run", generated),
        mock.patch.object(JITFunction, "run", handwritten),
    ):
        yield
