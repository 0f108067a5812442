"""Time the hand-written GRPO example against `train` on the quick start's task.

Both start in a new interpreter, load the model, evaluate it, train it on the same prompts with the
same seeds, evaluate it again, and export it. The script fails unless they end with equal weights.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import torch
from safetensors.torch import load_file

import megatron_rl

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "own_loop" / "grpo.py"
STEPS = 16
PROMPTS_PER_STEP = 4


def train_command(folder: Path) -> list[str]:
    """Return the command that trains on the example's prompts, in the example's order."""
    rows = megatron_rl.quickstart_rows()
    steps = (random.Random(step).sample(rows, PROMPTS_PER_STEP) for step in range(STEPS))
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps(row) + "\n" for step in steps for row in step))
    overrides = [f"data.path={prompts}", "data.shuffle=false", "off_policy_correction={}"]
    return ["-m", "megatron_rl", "train", "quickstart", *overrides]


def seconds_to_run(arguments: list[str], folder: Path) -> float:
    """Run Python with these arguments in a folder, and return the seconds until it has exited."""
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started


def main() -> None:
    """Run both in turns, and print the ratio of their median times."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    own_seconds = []
    train_seconds = []
    for _ in range(parser.parse_args().repeats):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            own_seconds.append(seconds_to_run([str(EXAMPLE)], folder))
            train_seconds.append(seconds_to_run(train_command(folder), folder))
            own = load_file(folder / "runs/own_grpo/model/model.safetensors")
            expected = load_file(folder / "runs/quickstart/hf/model.safetensors")
            torch.testing.assert_close(own, expected, rtol=0, atol=1e-7)
            reward = harness.read_jsonl(folder / "runs/quickstart/metrics.jsonl")[-1]
        print(f"own loop {own_seconds[-1]:.1f} s, train {train_seconds[-1]:.1f} s", flush=True)
    ratio = statistics.median(own_seconds) / statistics.median(train_seconds)
    print(f"the weights are equal, and their held-out reward is {reward['eval/reward_mean']:.3f}")
    print(f"the own loop takes {ratio:.2f} times as long as train")


if __name__ == "__main__":
    main()
