"""Time a training step of this project against TRL's `GRPOTrainer`, on the same tokens.

    python tools/benchmarks/step.py --prompt 512 --length 64
    python tools/benchmarks/step.py --rollouts ROLLOUTS.jsonl --groups 4
    python tools/benchmarks/step.py --prompt 128 --length 32 --responses 4 --turns 6
    python tools/benchmarks/step.py --groups 4 --flat 0.75
    python tools/benchmarks/step.py --lora

Both trainers mask truncated responses. TRL runs at each of --micro-batches, and its fastest run
counts. It cannot train on each turn as a separate sample, so with --turns the peer is this project
without prefix sharing. That is also the peer if TRL is not installed.
"""

import argparse
import contextlib
import importlib.util
import math
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np
import trainers
from trainers import Rows, time_megatron_rl


def random_rows(options: Namespace) -> Iterator[dict[str, Any]]:
    """Yield one step's rollouts of random tokens, in the shape that the command line asks for."""
    rng = np.random.default_rng(0)

    def random_tokens(count: int) -> list[int]:
        return rng.integers(20, 5000, count).tolist()

    group_count = options.groups or 1
    for group in range(group_count):
        first_prompt = random_tokens(options.prompt)
        has_equal_rewards = group < round(options.flat * group_count)
        for trajectory in range(options.responses):
            prompt = first_prompt
            for _ in range(options.turns):
                response = random_tokens(options.length)
                yield {
                    "group_id": group,
                    "trajectory_id": trajectory,
                    "prompt_ids": prompt,
                    "response_ids": response,
                    "reward": 0.0 if has_equal_rewards else rng.random(),
                }
                observation = random_tokens(options.length)
                prompt = prompt + response + observation


def read_rows(options: Namespace) -> Rows:
    """Return the first groups in the file `--rollouts` that have exactly `--responses` samples.

    Other groups are skipped, since TRL needs all groups to have the same size.
    """
    groups: dict[str, Rows] = {}
    for row in harness.read_jsonl(options.rollouts):
        groups.setdefault(row["group_id"], []).append(row)
    full_groups = [group for group in groups.values() if len(group) == options.responses]
    return [row for group in full_groups[: options.groups or 8] for row in group]


def time_matrix_product(_: Path, options: Namespace) -> harness.Measurement:
    """Find the best FLOP rate that a plain matrix product reaches on this machine.

    Several sizes are tried, each with and without the project's CPU tuning.
    """
    import torch

    from megatron_rl.parallel.cpu_tuning import tuned_for_cpu

    device = "cuda" if torch.cuda.is_available() else "cpu"
    sizes = (1024, 2048, 8192) if device == "cuda" else (1024, 2048)
    best_rate = 0.0
    best_seconds = []
    for size in sizes:
        matrix = torch.randn(size, size, device=device, dtype=getattr(torch, options.dtype))
        for tuning in (contextlib.nullcontext, tuned_for_cpu):
            timestamps = []
            with tuning():
                for _ in range(12):
                    matrix @ matrix.T
                    timestamps.append(harness.now())
            seconds = np.diff(timestamps).tolist()
            rate = 2 * size**3 / min(seconds)
            if rate > best_rate:
                best_rate = rate
                best_seconds = seconds
    return best_seconds, {"flops_per_second": best_rate}


def run_peers(result: harness.Result, options: Namespace, rows: Rows) -> harness.Result:
    """Run the peers on the same rows, and return the fastest peer's result.

    The benchmark exits with an error if a peer's gradient norms differ from those in `result`.
    """
    if options.turns > 1 or not importlib.util.find_spec("trl"):
        unshared = harness.run("no prefix sharing", time_megatron_rl, options, rows, False)
        token_ratio = unshared.details["tokens"] / result.details["tokens"]
        realized = unshared.median / result.median / token_ratio
        print(f"{token_ratio:.2f}x fewer tokens, and the speed-up is {realized:.0%} of that")
        trainers.check_gradient_norms([result, unshared], options)
        return unshared

    fastest, peers = trainers.run_at_each_micro_batch(
        "GRPOTrainer", trainers.time_grpo_trainer, options, rows
    )
    contenders = [result, *peers]
    if not harness.has_gpu():
        untuned = harness.run("without CPU tuning", time_megatron_rl, options, rows, True, False)
        harness.print_speedup_factors(result, untuned, fastest)
        contenders.append(untuned)
    trainers.check_gradient_norms(contenders, options)
    return fastest


def describe_work(options: Namespace) -> str:
    """Return the label of the step that the command line asks for, such as "step, 512 + 8 x 64"."""
    work = f"step, {options.prompt} + {options.responses} x {options.length}"
    if options.turns > 1:
        work = f"step, {options.responses} x {options.turns} turns"
    elif options.rollouts:
        work = "step, real rollouts"
    elif options.flat:
        work += f", {options.flat:.0%} of groups with equal rewards"
    if options.adapter:
        work += ", LoRA"
    return work


def print_utilization(result: harness.Result, options: Namespace) -> None:
    """Print a step's FLOP rate against a plain matrix product's, and its MFU if that is known."""
    product = harness.run("a plain matrix product", time_matrix_product, options)
    rate = result.details["flops"] / result.median
    best_rate = product.details["flops_per_second"]
    print(
        f"{rate / 1e9:,.0f} useful GFLOP/s, {rate / best_rate:.0%} of the best, "
        f"{best_rate / 1e9:,.0f}"
    )
    if options.dtype == "bfloat16" and math.isfinite(result.details["peak_flops"]):
        print(f"MFU {rate / result.details['peak_flops']:.1%}")


def compare(options: Namespace) -> None:
    """Time the step that the command line asks for, and print each comparison that applies."""
    rows = read_rows(options) if options.rollouts else list(random_rows(options))
    if options.adapter:
        harness.in_new_process(trainers.save_fresh_adapter, options)

    result = harness.run("megatron_rl", time_megatron_rl, options, rows)
    details = result.details
    print(f"{details['tokens']:,} positions, {details['backward_tokens']:,} with a backward pass")
    if options.flat:
        varied_rows = list(random_rows(Namespace(**vars(options) | {"flat": 0})))
        varied = harness.run("no zero-advantage group", time_megatron_rl, options, varied_rows)
        print(f"{result.median / varied.median:.2f} of the time with no zero-advantage group")
    if options.adapter:
        without_lora = Namespace(**vars(options) | {"adapter": None})
        full = harness.run("all weights", time_megatron_rl, without_lora, rows)
        print(f"{result.peak_gib / full.peak_gib:.0%} of the memory of training all weights")
    print_utilization(result, options)
    if options.micro_batches:
        peer = run_peers(result, options, rows)
        harness.print_comparison(describe_work(options), result, peer, options.results)


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of this benchmark's command line."""
    parser = trainers.step_parser(__doc__)
    add = parser.add_argument
    add("--prompt", type=int, default=512, help="the tokens in each prompt")
    add("--length", type=int, default=64, help="the tokens in each response and observation")
    add("--responses", type=int, default=8, help="the responses or trajectories in a group")
    add("--turns", type=int, default=1, help="the turns in a trajectory")
    add("--rollouts", type=Path, help="a rollout file with token ids, in place of random tokens")
    add("--groups", type=int, help="the groups in a step: by default 1, or 8 with --rollouts")
    add("--flat", type=float, default=0, help="the share of groups whose rewards are all equal")
    add(
        "--micro-batches",
        type=int,
        nargs="*",
        default=[1, 2],
        help="TRL's micro-batch sizes to try; with no sizes, no peer runs",
    )
    add("--lora", action="store_true", help="train an adapter of rank 16, for which TRL uses PEFT")
    return parser


def main() -> None:
    """Parse the command line, and run the benchmark."""
    with (
        harness.parse_with_weights(build_parser()) as options,
        tempfile.TemporaryDirectory() as adapter_folder,
    ):
        options.adapter = adapter_folder if options.lora else None
        compare(options)


if __name__ == "__main__":
    main()
