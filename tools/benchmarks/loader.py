"""The loader of 256 ranks, beside an earlier commit's, without GPUs."""

import argparse
import importlib
import os
import sys
import time
from pathlib import Path

import harness
import numpy as np

RANKS, STAGES = 64, 4
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
}


def ours(_: Path, samples: int) -> harness.Measured:
    """From samples in memory to each rank's bytes. Lengths vary, about a mean of 8,000."""
    from transformers import LlamaConfig

    from megatron_rl import Config, Sample
    from megatron_rl.batching.balance import work
    from megatron_rl.batching.batch import Batch
    from megatron_rl.batching.filters import FilterChain
    from megatron_rl.batching.rules import packing_rules
    from megatron_rl.batching.step_plan import StepPlan
    from megatron_rl.model.architecture import Architecture
    from megatron_rl.orchestrator.filtered import FilteredRollouts
    from megatron_rl.parallel.control import serialize

    rng, groups = np.random.default_rng(0), []
    for _ in range(samples // 8):
        prompt = rng.integers(100_000, size=rng.integers(200, 1800), dtype=np.int32)
        responses = [
            rng.integers(100_000, size=n, dtype=np.int32) for n in rng.integers(2000, 12_000, 8)
        ]
        groups.append(
            [
                Sample(prompt, ids, rng.random(), None, -rng.random(len(ids), np.float32))
                for ids in responses
            ]
        )
    settings = {"parallel": {"pipeline": STAGES}, "train": {"micro_batch_tokens": 32_768}}
    config = Config(
        output_dir="-", model={"path": "-"}, rollout={"source": "file", "path": "-"}, **settings
    )
    rules = packing_rules(
        config, Architecture.of(LlamaConfig(**LLAMA_8B)), RANKS * STAGES, gpu=True
    )

    before, started, in_kernel = harness.peak_gib(), time.perf_counter(), os.times().system
    rollouts = FilteredRollouts(
        FilterChain(["mask_truncated", "drop_zero_advantage"]), 128_256, 16_384
    )
    rollouts.validate(groups)
    rollouts.filter(groups)
    batch = Batch(rollouts.survivors)
    batch.add_advantages(config.advantage)
    shares = StepPlan(batch, 1, rules, "token_mean").replica_batches()
    size = sum(int(serialize(share)[0]) for share in shares)
    seconds, in_kernel = time.perf_counter() - started, os.times().system - in_kernel

    packs = [update.packs for (update,) in shares]
    loads = [
        sum(work(p.lengths, p.shared, p.target_counts, rules).sum() for p in own) for own in packs
    ]
    return [seconds], {
        "seconds of it in the kernel": round(in_kernel, 1),
        "GiB added": round(harness.peak_gib() - before, 2),
        "GB sent": round(size / 1e9, 2),
        "million tokens": round(sum(pack.size for own in packs for pack in own) / 1e6, 1),
        "PFLOP": round(sum(loads) * rules.flops_per_token / 1e15),
        "busiest rank over the mean": f"{max(loads) / np.mean(loads) - 1:.2%}",
        "micro-batches a rank": len(packs[0]),
        "fillers": f"{np.mean([not len(pack.lengths) for own in packs for pack in own]):.1%}",
        "pipeline bubble": f"{(STAGES - 1) / (len(packs[0]) + STAGES - 1):.1%}",
    }


def earlier(folder: Path, samples: int, checkout: Path) -> harness.Measured:
    """The same work, as that commit's benchmark does it."""
    sys.path[:0] = [str(checkout), str(checkout / "tools" / "benchmarks")]
    assert Path(str(importlib.import_module("megatron_rl").__file__)).is_relative_to(checkout)
    return importlib.import_module("scale").loader(folder, samples)


def main(options: argparse.Namespace) -> None:
    with harness.checked_out(harness.BASELINE) as checkout:
        # In turns, and each time in a new process, which has no freed memory to reuse.
        pairs = [
            (
                harness.run("megatron_rl", ours, options.samples),
                harness.run(harness.BASELINE, earlier, options.samples, checkout),
            )
            for _ in range(options.repeats)
        ]
    own, peer = (
        runs[0]._replace(seconds=[each.median for each in runs])
        for runs in zip(*pairs, strict=True)
    )
    print(own.details, peer.details, sep="\n")
    harness.conclude(f"the loader, {options.samples:,} samples", own, peer, None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=8192)
    parser.add_argument("--repeats", type=int, default=5)
    main(parser.parse_args())
