"""One training step of ours against TRL's GRPOTrainer, on the same tokens, in one run.

    python tools/benchmarks/step.py --prompt 512 --length 64
    python tools/benchmarks/step.py --rollouts ROLLOUTS.jsonl --groups 4
    python tools/benchmarks/step.py --prompt 128 --length 32 --responses 4 --turns 6
    python tools/benchmarks/step.py --groups 4 --flat 0.75
    python tools/benchmarks/step.py --lora

Both mask truncated responses. TRL is tried at each micro-batch size, and its best counts. It
cannot train step-wise, so with --turns, or without TRL, the peer is ourselves without sharing.
"""

import contextlib
import importlib.util
import json
import math
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import numpy as np

LEARNING_RATE = 1e-6
Rows = list[dict[str, Any]]


def made_up_rows(options: Namespace) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(0)

    def tokens(count: int) -> list[int]:
        return rng.integers(20, 5000, count).tolist()

    groups = options.groups or 1
    for group in range(groups):
        task, is_flat = tokens(options.prompt), group < round(options.flat * groups)
        for trajectory in range(options.responses):
            prompt = task
            for _ in range(options.turns):
                response = tokens(options.length)
                yield {
                    "group_id": group,
                    "trajectory_id": trajectory,
                    "prompt_ids": prompt,
                    "response_ids": response,
                    "reward": 0.0 if is_flat else rng.random(),
                }
                prompt = prompt + response + tokens(options.length)


def rows_of_file(options: Namespace) -> Rows:
    """Its first groups of the full size, since TRL needs them equal."""
    groups: dict[str, Rows] = {}
    for row in map(json.loads, options.rollouts.read_text().splitlines()):
        groups.setdefault(row["group_id"], []).append(row)
    full = [group for group in groups.values() if len(group) == options.responses]
    return [row for group in full[: options.groups or 8] for row in group]


def ours(
    folder: Path,
    options: Namespace,
    rows: Rows,
    share: bool = True,
    tuned: bool = True,
    policy: str = "ppo",
) -> harness.Measured:
    import megatron_rl

    (folder / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    lora = {"path": options.adapter} if vars(options).get("adapter") else None
    settings = {
        "output_dir": folder,
        "model": {"path": options.model, "dtype": options.dtype, "lora": lora},
        "rollout": {
            "source": "file",
            "path": str(folder / "rollouts.jsonl"),
            "groups_per_step": len(rows),
            "filters": ["mask_truncated"],
        },
        "loss": {"policy": policy},
        "advantage": {} if policy == "sft" else {"normalize_std": False},  # TRL's epsilon differs
        "optimizer": {"lr": LEARNING_RATE},
        "train": {
            "steps": options.repeats + 1,
            "micro_batch_tokens": options.token_budget,
            "share_prefixes": share,
            "preflight": False,
        },
        "checkpoint": {"every": 0},
        "report": {"every": 0},
    }
    # The final export is no part of a step, and TRL makes none.
    with harness.cpu_tuning(allowed=tuned), mock.patch("megatron_rl.orchestrator.run.Run.export"):
        megatron_rl.train(megatron_rl.Config.model_validate(settings))
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    details = {
        "norms": [step["grad_norm"] for step in steps],
        "tokens": steps[0]["computed_tokens"],
        "backward_tokens": steps[0]["backward_tokens"],
        "flops": steps[0]["tflops_per_rank"] * steps[0]["time_train"] * 1e12,
        "peak_flops": steps[0]["tflops_per_rank"] * 1e12 / steps[0].get("mfu", math.nan),
    }
    return [step["time_rollout"] + step["time_train"] for step in steps[1:]], details


def trl_settings(folder: Path, options: Namespace, rows: int, micro_batch: int) -> dict[str, Any]:
    """Those that all its trainers have."""
    return {
        "output_dir": str(folder),
        "model_init_kwargs": {"dtype": "float32"},
        "use_cpu": not harness.has_gpu(),
        "bf16": options.dtype == "bfloat16",
        "activation_checkpointing": False,
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": rows // micro_batch,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "max_steps": options.repeats + 1,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }


def timed_steps(trainer: Any) -> harness.Measured:
    from transformers import TrainerCallback

    marks = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            marks.append(harness.now())

        on_step_end = on_step_begin

    trainer.add_callback(Clock())
    trainer.train()
    norms = [float(each["grad_norm"]) for each in trainer.state.log_history if "grad_norm" in each]
    return np.diff(marks)[2::2].tolist(), {"norms": norms}


def trl(folder: Path, options: Namespace, rows: Rows, micro_batch: int) -> harness.Measured:
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    def rewards(**_: Any) -> list[float]:
        return [row["reward"] for row in rows]

    def rollouts(*_: Any) -> dict[str, Any]:
        prompts, responses = (
            [row[name] for row in rows] for name in ("prompt_ids", "response_ids")
        )
        return {"prompt_ids": prompts, "completion_ids": responses, "logprobs": None}

    settings = GRPOConfig(
        **trl_settings(folder, options, len(rows), micro_batch),
        num_generations=options.responses,
        mask_truncated_completions=any(row.get("finish_reason") == "length" for row in rows),
        loss_type="dapo",
        scale_rewards="none",
    )
    prompts = Dataset.from_dict({"prompt": ["unused"] * (options.repeats + 1) * len(rows)})
    model = with_pefts_adapter(options) if options.adapter else options.model
    return timed_steps(GRPOTrainer(model, rewards, settings, prompts, rollout_func=rollouts))


def with_pefts_adapter(options: Namespace) -> Any:
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype)
    return PeftModel.from_pretrained(model, options.adapter, is_trainable=True)


def save_fresh_adapter(options: Namespace) -> None:
    """Both start from it, so that their gradients can be compared."""
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    settings = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = AutoModelForCausalLM.from_pretrained(options.model)
    get_peft_model(model, settings).save_pretrained(options.adapter)


def best_matrix_product(_: Path, options: Namespace) -> harness.Measured:
    """Over sizes, and on a CPU over both of torch's libraries."""
    import torch

    from megatron_rl.parallel.cpu_tuning import tuned_for_cpu

    device, flops, seconds = "cuda" if torch.cuda.is_available() else "cpu", 0.0, []
    for size in (1024, 2048, 8192) if device == "cuda" else (1024, 2048):
        matrix = torch.randn(size, size, device=device, dtype=getattr(torch, options.dtype))
        for library in (contextlib.nullcontext, tuned_for_cpu):
            with library():
                marks = [(matrix @ matrix.T, harness.now())[1] for _ in range(12)]
            if (rate := 2 * size**3 / min(np.diff(marks))) > flops:
                flops, seconds = rate, np.diff(marks).tolist()
    return seconds, {"flops_per_second": flops}


def peers_of(own: harness.Result, options: Namespace, rows: Rows) -> list[harness.Result]:
    """Runs them, and fails unless they took the same steps as ours."""
    others = []
    if options.turns > 1 or not importlib.util.find_spec("trl"):
        peers = [harness.run("no prefix sharing", ours, options, rows, False)]
        tokens = peers[0].details["tokens"] / own.details["tokens"]
        realised = peers[0].median / own.median / tokens
        print(f"{tokens:.2f}x fewer tokens, of which {realised:.0%} is realised")
    else:
        peers = [
            harness.run(f"TRL's GRPOTrainer, micro-batch {size}", trl, options, rows, size)
            for size in options.micro_batches
        ]
        if not harness.has_gpu():
            others = [harness.run("without CPU tuning", ours, options, rows, True, False)]
            harness.attribute(own, others[0], min(peers, key=lambda peer: peer.median))

    check_same_steps([own, *peers, *others], options)
    return peers


def check_same_steps(results: list[harness.Result], options: Namespace) -> None:
    norms = [each.details["norms"] for each in results]
    gap = np.abs(np.divide(norms, norms[0]) - 1).max()
    if not gap <= (2e-3 if options.dtype == "float32" else 5e-2):
        sys.exit(f"the gradient norms differ: {norms}")
    print(f"every step's gradient norm agrees, within {gap:.0e}")


def main(options: Namespace) -> None:
    rows = rows_of_file(options) if options.rollouts else list(made_up_rows(options))
    work = f"step, {options.prompt} + {options.responses} x {options.length}"
    if options.turns > 1:
        work = f"step, {options.responses} x {options.turns} turns"
    elif options.rollouts:
        work = "step, real rollouts"
    elif options.flat:
        work += f", {options.flat:.0%} of groups flat"

    if options.adapter:
        work += ", LoRA"
        harness.in_new_process(save_fresh_adapter, options)

    own = harness.run("megatron_rl", ours, options, rows)
    print(f"{own.details['tokens']:,} positions, {own.details['backward_tokens']:,} with backward")
    if options.flat:
        varied = list(made_up_rows(Namespace(**vars(options) | {"flat": 0})))
        none_flat = harness.run("with no flat group", ours, options, varied)
        print(f"{own.median / none_flat.median:.2f} of the time with no flat group")
    if options.adapter:
        full = harness.run(
            "all weights", ours, Namespace(**vars(options) | {"adapter": None}), rows
        )
        print(f"{own.peak_gib / full.peak_gib:.0%} of the memory of training all weights")
    product = harness.run("a plain matrix product", best_matrix_product, options)
    useful, best = own.details["flops"] / own.median, product.details["flops_per_second"]
    print(f"{useful / 1e9:,.0f} useful GFLOP/s, {useful / best:.0%} of the best, {best / 1e9:,.0f}")
    if options.dtype == "bfloat16" and math.isfinite(own.details["peak_flops"]):
        print(f"MFU {useful / own.details['peak_flops']:.1%}")
    if options.micro_batches:
        peers = peers_of(own, options, rows)
        harness.conclude(work, own, min(peers, key=lambda peer: peer.median), options.results)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--prompt", type=int, default=512, help="its tokens")
    parser.add_argument("--length", type=int, default=64, help="of each response and observation")
    parser.add_argument("--responses", type=int, default=8, help="or trajectories, in a group")
    parser.add_argument("--turns", type=int, default=1)
    parser.add_argument("--rollouts", type=Path, help="a file with ids, instead of made-up tokens")
    parser.add_argument("--groups", type=int, help="in a step: by default 1, or 8 of that file")
    parser.add_argument(
        "--flat", type=float, default=0, help="the share of groups with equal rewards"
    )
    parser.add_argument("--token-budget", type=int, default=1024, help="our micro-batch")
    parser.add_argument(
        "--micro-batches", type=int, nargs="*", default=[1, 2], help="TRL's, if any"
    )
    parser.add_argument("--lora", action="store_true", help="of rank 16, and for TRL with PEFT")
    with harness.parsed(parser) as parsed, tempfile.TemporaryDirectory() as adapter:
        parsed.adapter = adapter if parsed.lora else None
        main(parsed)
