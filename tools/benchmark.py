"""Time a training step of ours and of TRL's GRPOTrainer, on the same tokens, in one run.

    python tools/benchmark.py --prompt 512 --responses 8 --length 64

Each trainer runs in a process of its own, one after the other, in the same precision and with
the same threads. TRL is tried at each micro-batch size, and its best one counts.
"""

import argparse
import json
import multiprocessing
import resource
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

LEARNING_RATE = 1e-6


class Work(NamedTuple):
    model: str
    prompt: list[int]
    responses: list[list[int]]
    rewards: list[float]
    steps: int
    dtype: str


class Result(NamedTuple):
    seconds: list[float]
    gradient_norms: list[float]
    peak_gib: float


def run_ours(work: Work, folder: Path, token_budget: int) -> tuple[list[float], list[float]]:
    import megatron_rl

    rows = (
        {"prompt_ids": work.prompt, "response_ids": response, "reward": reward}
        for response, reward in zip(work.responses, work.rewards, strict=True)
    )
    (folder / "rollouts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "output_dir": folder,
        "model": {"path": work.model, "dtype": work.dtype},
        "rollout": {"source": "file", "path": str(folder / "rollouts.jsonl")},
        "advantage": {"normalize_std": False},  # TRL's epsilon differs
        "optimizer": {"lr": LEARNING_RATE},
        "train": {"steps": work.steps, "micro_batch_tokens": token_budget},
        "checkpoint": {"every": 0},
    }
    megatron_rl.train(megatron_rl.Config.model_validate(settings))
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    seconds = [step["time_rollout"] + step["time_train"] for step in steps]
    return seconds, [step["grad_norm"] for step in steps]


def run_trl(work: Work, folder: Path, micro_batch: int) -> tuple[list[float], list[float]]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    size, marks = len(work.responses), []

    class Clock(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            marks.append(time.perf_counter())

        on_step_end = on_step_begin

    def rewards(**_: Any) -> list[float]:
        return work.rewards

    def rollouts(*_: Any) -> dict[str, Any]:
        return {
            "prompt_ids": [work.prompt] * size,
            "completion_ids": work.responses,
            "logprobs": None,
        }

    settings = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not torch.cuda.is_available(),
        bf16=work.dtype == "bfloat16",
        activation_checkpointing=False,
        num_generations=size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=size // micro_batch,
        loss_type="dapo",
        scale_rewards="none",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        max_steps=work.steps,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_dict({"prompt": ["unused"] * work.steps})
    trainer = GRPOTrainer(
        work.model, rewards, settings, prompts, callbacks=[Clock()], rollout_func=rollouts
    )
    trainer.train()
    norms = [
        float(entry["grad_norm"]) for entry in trainer.state.log_history if "grad_norm" in entry
    ]
    return np.diff(marks)[::2].tolist(), norms


def measure(runner: Callable[..., Any], work: Work, size: int) -> Result:
    warnings.simplefilter("ignore")
    import torch

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        seconds, norms = runner(work, Path(folder), size)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if torch.cuda.is_available():
        peak = torch.cuda.max_memory_allocated()
    # The first step also pays for fresh memory and for compilation.
    return Result(seconds[1:], norms, peak / 2**30)


def in_own_process(name: str, runner: Callable[..., Any], work: Work, size: int) -> Result:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        result = pool.submit(measure, runner, work, size).result()
    print(
        f"{name:28} {statistics.median(result.seconds):6.2f} s a step "
        f"({min(result.seconds):.2f} to {max(result.seconds):.2f})  {result.peak_gib:4.1f} GiB  "
        f"gradient norm {result.gradient_norms[0]:.6f}",
        flush=True,
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--prompt", type=int, default=512, help="its tokens")
    parser.add_argument("--responses", type=int, default=8)
    parser.add_argument("--length", type=int, default=64, help="of each response")
    parser.add_argument("--repeats", type=int, default=3, help="timed steps, after one to warm up")
    parser.add_argument("--token-budget", type=int, default=4096, help="our micro-batch")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4], help="TRL's")
    options = parser.parse_args()

    rng = np.random.default_rng(0)
    work = Work(
        model=options.model,
        prompt=rng.integers(20, 100, options.prompt).tolist(),
        responses=rng.integers(20, 100, (options.responses, options.length)).tolist(),
        rewards=rng.random(options.responses).tolist(),
        steps=options.repeats + 1,
        dtype=options.dtype,
    )
    ours = in_own_process("megatron_rl", run_ours, work, options.token_budget)
    peers = [
        in_own_process(f"TRL, micro-batch {n}", run_trl, work, n) for n in options.micro_batches
    ]
    tolerance = 2e-3 if options.dtype == "float32" else 5e-2
    for peer in peers:
        if not np.allclose(ours.gradient_norms, peer.gradient_norms, rtol=tolerance, atol=0):
            sys.exit(f"the gradient norms differ: {ours.gradient_norms} and {peer.gradient_norms}")
    best = min(peers, key=lambda peer: statistics.median(peer.seconds))
    speed = statistics.median(best.seconds) / statistics.median(ours.seconds)
    memory = ours.peak_gib / best.peak_gib
    print(f"gradient norms agree; {speed:.1f}x TRL's speed, {memory:.2f}x its memory")


if __name__ == "__main__":
    main()
