"""The estimated time of a training step, from the kernels that a rehearsed step launched."""

from collections import defaultdict
from dataclasses import dataclass

from megatron_rl.engine import roofline

# The two phases of a step's `Trace`. All once-a-step kernels share one row of the printed table.
MICRO_BATCHES = "micro-batches"
ONCE_A_STEP = "optimizer, once a step"


@dataclass
class Total:
    """The estimated seconds and the launches of several kernels."""

    seconds: float = 0.0
    launches: float = 0.0


class Estimate:
    """The estimated GPU time and MFU of one rank's training step.

    The estimate leaves out communication, pipeline bubbles and waits for the host.

    Args:
        trace: The kernels of the rehearsed step, labelled `MICRO_BATCHES` or `ONCE_A_STEP`.
        model_flops: This rank's share of the FLOPs that the trainer counts for its `mfu` metric.
        repeats: How many times more micro-batches the real step has than the rehearsed one.
            Kernels that run once a step, such as the optimizer's, are not multiplied by it.
        gpu: The GPU to estimate for.
    """

    def __init__(self, trace, model_flops, repeats=1, gpu=roofline.H100):
        self.gpu = gpu
        self.repeats = repeats
        self.by_kind = defaultdict(Total)
        self.by_kernel = defaultdict(Total)
        self.total = Total()
        self.launch_bound = Total()
        for (phase, kernel), count in trace.calls.items():
            is_once = phase == ONCE_A_STEP
            calls = count if is_once else count * repeats
            kind = ONCE_A_STEP if is_once else kernel.kind
            seconds = kernel.seconds(gpu)
            totals = [self.by_kind[kind], self.by_kernel[kernel.name], self.total]
            if seconds == kernel.launches * roofline.LAUNCH_SECONDS:
                totals.append(self.launch_bound)
            for total in totals:
                total.seconds += calls * seconds
                total.launches += calls * kernel.launches
        self.mfu = model_flops * repeats / self.total.seconds / roofline.NOMINAL_FLOPS

    def table(self, top=12):
        """Return the time and launches of each kind of kernel, and of the `top` slowest kernels."""
        lines = [
            f"Estimated for an {self.gpu.name}: {self.total.seconds:.3f} s a step, "
            f"MFU {self.mfu:.1%}. Each rehearsed micro-batch counts {self.repeats:g} times.",
            f"{'ms':>9} {'share':>6} {'launches':>9}",
            *self._rows(self.by_kind),
            *self._rows({"in all": self.total, "of which bound by launching": self.launch_bound}),
            "The kernels that take the most time:",
            *self._rows(self.by_kernel)[:top],
        ]
        return "\n".join(lines)

    def _rows(self, totals):
        rows = []
        for name, total in sorted(totals.items(), key=lambda item: -item[1].seconds):
            share = total.seconds / self.total.seconds
            rows.append(f"{total.seconds * 1e3:9.1f} {share:6.1%} {total.launches:9,.0f}  {name}")
        return rows
