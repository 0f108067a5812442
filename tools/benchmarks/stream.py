"""Measure how well a run schedules its sampling. Name the parts to run, or none for all of them.

    python tools/benchmarks/stream.py
    python tools/benchmarks/stream.py uneven_turns overlap

Each part prints one line as soon as it ends. All parts but `quick_start` sample from the mock
servers of `timed_servers.py`, and compare the result with ideal scheduling.
"""

import argparse
import itertools
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import harness
import numpy as np
import stream_run
import timed_servers
from timed_servers import Timing

RUN_SCRIPT = Path(stream_run.__file__).resolve()
TIMEOUT_SECONDS = 300
QUICK_START_RUNS = 4


class FinishedRun(NamedTuple):
    """The metrics of a training run's steps, and the times at which its updates ended."""

    steps: list[dict[str, float]]
    update_ends: list[float]


def run_python(scratch: Path, *arguments: Any) -> str:
    """Run Python on this checkout in the folder `scratch`, and return what it printed.

    If the process fails, the benchmark exits with its error output.

    Raises:
        subprocess.TimeoutExpired: The process ran for longer than `TIMEOUT_SECONDS`.
    """
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=scratch,
        env=os.environ | {"PYTHONPATH": str(harness.ROOT)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    if process.returncode:
        sys.exit(process.stderr)
    return process.stdout


def train(
    scratch: Path,
    urls: list[str],
    rollout: dict[str, Any],
    steps: int,
    update_delay: float = 0,
    reward: dict[str, Any] | None = None,
) -> FinishedRun:
    """Train the tiny model on responses from mock servers, in a new process.

    Args:
        scratch: The folder that `save_model_and_prompts` has filled.
        urls: The addresses of the mock servers.
        rollout: Settings for the config's `rollout` section.
        steps: The number of training steps.
        update_delay: The seconds of sleep to add to each update's forward and backward pass.
        reward: The run's reward. The default is the environment's, or else a response's length.
    """
    folder = Path(tempfile.mkdtemp(dir=scratch))
    default_rewards = [] if "environment" in rollout else [f"{RUN_SCRIPT}:length"]
    config = {
        "output_dir": str(folder),
        "model": {"path": str(scratch / "model")},
        "data": {"path": "prompts.jsonl"},
        "rewards": [reward] if reward else default_rewards,
        "rollout": {"source": "vllm", "urls": urls} | rollout,
        "optimizer": {"lr": 1e-9},
        "train": {"steps": steps},
        "checkpoint": {"every": 0},
    }
    (folder / "given.yaml").write_text(json.dumps(config))
    lines = run_python(scratch, RUN_SCRIPT, folder / "given.yaml", update_delay).splitlines()
    update_ends = [float(line.split()[-1]) for line in lines if line.startswith("updated at")]
    return FinishedRun(harness.read_jsonl(folder / "metrics.jsonl"), update_ends)


def uneven_turns(scratch: Path) -> str:
    """Time eight episodes of eight turns, each of which is slow at a different turn.

    Returns:
        A line with a step's sampling time as a multiple of the ideal, which is the time that one
        episode takes alone. It gives the median and the range of three steps.
    """
    timing = Timing(token_seconds=0.01, median_tokens=5, sigma=0)
    rollout = {"groups_per_step": 1, "environment": f"{RUN_SCRIPT}:OneSlowTurn"}
    with timed_servers.serving(1, timing) as servers:
        run = train(scratch, list(servers), rollout, steps=4)
    turns = stream_run.TURNS
    environment_seconds = stream_run.SLOW_SECONDS + (turns - 1) * stream_run.QUICK_SECONDS
    generation_seconds = turns * timing.token_seconds * timing.median_tokens
    ideal_seconds = environment_seconds + generation_seconds
    ratios = [step["time_rollout"] / ideal_seconds for step in run.steps[1:]]
    return (
        f"{statistics.median(ratios):.2f} times the slowest episode "
        f"({min(ratios):.2f} to {max(ratios):.2f})"
    )


def slow_judge(scratch: Path) -> str:
    """Time steps of 32 groups of 8 responses of uneven length, with a judge that takes a second.

    Returns:
        A line with the time from one update to the next, as a multiple of the time of the step's
        slowest response plus one verdict. It gives the median and the range of five steps, and
        then how long judging went on after the last episode.
    """
    (scratch / "rubric.txt").write_text("Grade {response}.")
    rollout = {"groups_per_step": 32, "group_size": 8, "max_new_tokens": 64}
    timing = Timing(token_seconds=0.1, median_tokens=8, sigma=0.6)
    with timed_servers.serving(2, timing) as servers:
        sampler_url, judge_url = servers
        judge = {"url": f"{judge_url}/v1", "model": "mock", "prompt": "rubric.txt"}
        run = train(scratch, [sampler_url], rollout, steps=6, reward={"judge": judge})
    if any(step["unscored_trajectories"] for step in run.steps):
        sys.exit("the judge left responses unscored")

    starts, ends, _ = np.array(servers[sampler_url].served).T
    steps = list(itertools.pairwise(run.update_ends))  # The first step warms up.
    slowest = np.array(
        [(ends - starts)[(start < ends) & (ends < end)].max() for start, end in steps]
    )
    ideal = slowest + timed_servers.VERDICT_SECONDS
    whole = np.diff(run.update_ends) / ideal
    tails = [step["time_reward"] for step in run.steps[1:]]
    return (
        f"{np.median(whole):.2f} times the slowest episode plus one verdict "
        f"({whole.min():.2f} to {whole.max():.2f}). "
        f"The slowest episodes took {slowest.min():.1f} to {slowest.max():.1f} s, and the last "
        f"verdict came {min(tails):.2f} to {max(tails):.2f} s after the last episode"
    )


def overlap(scratch: Path) -> str:
    """Measure what sampling during training gains, when responses have long-tailed lengths.

    A first run finds how long sampling takes. Updates are then slowed until training takes just as
    long, so that perfect overlap would double the rate of steps.

    Returns:
        A line with the steps a minute at `rollout.max_staleness` 0 and 1, and their ratio.
    """
    rollout = {"max_new_tokens": 256}
    step_count = 32
    timing = Timing(token_seconds=0.01, median_tokens=16, sigma=1)
    with timed_servers.serving(2, timing) as servers:
        warm_steps = train(scratch, list(servers), rollout, step_count).steps[1:]
        sampling_seconds = statistics.fmean(step["time_rollout"] for step in warm_steps)
        training_seconds = statistics.fmean(step["time_train"] for step in warm_steps)
        update_delay = sampling_seconds - training_seconds
        rates = []
        for staleness in (0, 1):
            settings = rollout | {"max_staleness": staleness}
            ends = train(scratch, list(servers), settings, step_count, update_delay).update_ends
            # The first two steps warm up, and are not counted.
            rates.append(60 * (step_count - 2) / (ends[-1] - ends[1]))
    return (
        f"{rates[0]:.1f} steps a minute at staleness 0 and {rates[1]:.1f} at 1: "
        f"{rates[1] / rates[0]:.2f} times, of an ideal 2, "
        f"with {sampling_seconds:.2f} s each for sampling and training"
    )


def many_episodes(scratch: Path) -> str:
    """Time one step of 12,288 three-turn episodes, 4,096 at a time, on 16 servers of 128 slots.

    Returns:
        A line with the sampling time, also as a multiple of the ideal, in which every slot is
        always taken. It then says how busy the servers were.
    """
    server_count = 16
    timing = Timing(token_seconds=0.5, median_tokens=7, sigma=0.5, slots=128)
    rollout = {
        "groups_per_step": 1536,
        "environment": f"{RUN_SCRIPT}:Tool",
        "max_turns": 3,
        "max_new_tokens": 16,
        "max_concurrent_episodes": 4096,
        "filters": ["drop_zero_advantage"],  # All rewards are 0, so nothing is left to train on.
    }
    with timed_servers.serving(server_count, timing) as servers:
        train(scratch, list(servers), rollout, steps=1)

    # Each server's array is [3, requests]: the starts, the ends and the prompts' lengths.
    served = [np.array(server.served).T for server in servers.values()]
    starts, ends, prompt_lengths = np.concatenate(served, axis=1)
    seconds = ends.max() - starts.min()
    ideal_seconds = (ends - starts).sum() / (server_count * timing.slots)

    moments = np.linspace(starts.min(), ends.max(), 1000)[:, None]
    # This is [servers, moments]: the number of requests that hold a slot.
    running = np.array([((start <= moments) & (moments < end)).sum(1) for start, end, _ in served])
    occupancy = running.mean(axis=0) / timing.slots
    # An episode's first turn has the shortest prompt, since it has no history.
    last_episode_start = starts[prompt_lengths == prompt_lengths.min()].max()
    early_occupancy = occupancy[moments[:, 0] < last_episode_start]
    return (
        f"{seconds:.0f} s, {seconds / ideal_seconds:.2f} times the ideal, with servers busy "
        f"{(running > 0).mean():.0%} of the time. {occupancy.mean():.0%} of their slots were "
        f"taken, and {early_occupancy.mean():.0%} until the last episode began"
    )


def quick_start(scratch: Path) -> str:
    """Time the command `megatron-rl train quickstart`, which uses the embedded sampler.

    Returns:
        A line with the total time, the time spent sampling, and the final held-out reward.
    """
    folder = tempfile.mkdtemp(dir=scratch)
    started = time.perf_counter()
    run_python(scratch, "-m", "megatron_rl", "train", "quickstart", f"output_dir={folder}")
    seconds = time.perf_counter() - started
    steps = harness.read_jsonl(Path(folder, "metrics.jsonl"))
    sampling_seconds = sum(step["time_rollout"] for step in steps)
    return (
        f"{seconds:.0f} s, {sampling_seconds:.0f} of them sampling, "
        f"to a held-out reward of {steps[-1]['eval/reward_mean']:.2f}"
    )


def save_model_and_prompts(scratch: Path) -> None:
    """Write a tiny model to `scratch/model`, and 1,536 prompts to `scratch/prompts.jsonl`.

    The model's final norm is 0, so all tokens are equally likely, as the mock servers report.
    """
    import transformers
    from tokenizers import Tokenizer, models

    config = transformers.LlamaConfig(
        vocab_size=timed_servers.VOCAB_SIZE,
        eos_token_id=timed_servers.EOS,
        num_hidden_layers=1,
        hidden_size=16,
        intermediate_size=16,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.norm.weight.data.zero_()
    model.save_pretrained(scratch / "model")
    # The backtick comes just before "a", so it gets id 0 and serves as the end token.
    letters = {chr(ord("`") + token): token for token in range(timed_servers.VOCAB_SIZE)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.BPE(letters, [])), eos_token="`"
    )
    tokenizer.save_pretrained(scratch / "model")
    (scratch / "prompts.jsonl").write_text('{"prompt": "abc"}\n' * 1536)


PARTS = {
    part.__name__: part for part in (uneven_turns, slow_judge, overlap, many_episodes, quick_start)
}


def main() -> None:
    """Run the parts that the command line names, and print a line for each."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"there is no part `{unknown[0]}`. Choose from {', '.join(PARTS)}")

    # The mock servers hold a socket for each of thousands of open requests.
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        save_model_and_prompts(scratch)
        for name in names:
            # The other parts mostly sleep. Only the quick start varies with the machine's speed.
            for _ in range(QUICK_START_RUNS if name == "quick_start" else 1):
                try:
                    line = PARTS[name](scratch)
                except subprocess.TimeoutExpired:
                    line = f"did not end in {TIMEOUT_SECONDS} s"
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
