"""How well sampling is scheduled, beside an earlier commit. Name some parts, or none for all."""

import argparse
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

HOOKS = Path(stream_run.__file__).resolve()
PATIENCE = 300


class Contender(NamedTuple):
    """A checkout, and a folder with the model and the prompts."""

    name: str
    source: Path
    scratch: Path

    def python(self, *arguments: Any) -> str:
        variables = os.environ | {"PYTHONPATH": str(self.source)}
        command = [sys.executable, *map(str, arguments)]
        ended = subprocess.run(
            command,
            cwd=self.scratch,
            env=variables,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        if ended.returncode:
            sys.exit(ended.stderr)
        return ended.stdout

    def train(
        self, urls: list[str], rollout: dict[str, Any], steps: int, update_seconds: float = 0
    ) -> tuple[list[dict[str, float]], list[float]]:
        """Each step's metrics, and when its update ended."""
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        config = {
            "output_dir": str(folder),
            "model": {"path": str(self.scratch / "model")},
            "data": {"path": "prompts.jsonl"},
            "rewards": [] if "environment" in rollout else [f"{HOOKS}:length"],
            "rollout": {"source": "vllm", "urls": urls} | rollout,
            "optimizer": {"lr": 1e-9},
            "train": {"steps": steps},
            "checkpoint": {"every": 0},
        }
        (folder / "given.yaml").write_text(json.dumps(config))
        printed = self.python(HOOKS, folder / "given.yaml", update_seconds).splitlines()
        metrics = (folder / "metrics.jsonl").read_text().splitlines()
        ends = [float(line.split()[-1]) for line in printed if line.startswith("updated at")]
        return list(map(json.loads, metrics)), ends


def uneven_turns(contender: Contender) -> str:
    """Eight episodes of eight turns, against the time that one takes by itself."""
    timing, turns = Timing(0.01, 5, sigma=0), stream_run.TURNS
    rollout = {"groups_per_step": 1, "environment": f"{HOOKS}:OneSlowTurn"}
    with timed_servers.serving(1, timing) as servers:
        steps, _ = contender.train(list(servers), rollout, steps=4)
    alone = stream_run.SLOW_SECONDS + (turns - 1) * stream_run.QUICK_SECONDS
    alone += turns * timing.token_seconds * timing.median_tokens
    ratios = sorted(step["time_rollout"] / alone for step in steps[1:])
    return f"{ratios[1]:.2f} times the slowest episode ({ratios[0]:.2f} to {ratios[-1]:.2f})"


def overlap(contender: Contender) -> str:
    """Long-tailed responses, with updates stretched until training takes as long as sampling."""
    rollout, count = {"max_new_tokens": 256}, 32
    with timed_servers.serving(2, Timing(0.01, 16, sigma=1)) as servers:
        steps, _ = contender.train(list(servers), rollout, count)
        sampling, training = (
            statistics.fmean(step[name] for step in steps[1:])
            for name in ("time_rollout", "time_train")
        )
        rates = []
        for limit in (0, 1):
            settings = rollout | {"max_staleness": limit}
            _, ends = contender.train(list(servers), settings, count, sampling - training)
            rates.append(60 * (count - 2) / (ends[-1] - ends[1]))
    return (
        f"{rates[0]:.1f} steps a minute at staleness 0 and {rates[1]:.1f} at 1: "
        f"{rates[1] / rates[0]:.2f} times, with halves of {sampling:.2f} s"
    )


def many_episodes(contender: Contender) -> str:
    """One step of 12,288 episodes of three turns, 4,096 at a time, on 16 servers of 128 slots."""
    timing = Timing(0.5, 7, sigma=0.5, slots=128)
    rollout = {
        "groups_per_step": 1536,
        "environment": f"{HOOKS}:Tool",
        "max_turns": 3,
        "max_new_tokens": 16,
        "filters": ["drop_zero_advantage"],  # which leaves nothing to train on
    }
    if contender.source == harness.ROOT:
        rollout["max_concurrent_episodes"] = 4096
    with timed_servers.serving(16, timing) as servers:
        contender.train(list(servers), rollout, steps=1)
    served = [np.array(server.served).T for server in servers.values()]
    starts, ends, prompt_lengths = np.concatenate(served, axis=1)
    moments = np.linspace(starts.min(), ends.max(), 1000)[:, None]
    # [servers, moments]
    running = np.array([((start <= moments) & (moments < end)).sum(1) for start, end, _ in served])
    taken = running.mean(axis=0) / timing.slots
    last_first_turn = starts[prompt_lengths == prompt_lengths.min()].max()
    return (
        f"{ends.max() - starts.min():.0f} s, with servers busy {(running > 0).mean():.0%} of the "
        f"time. {taken.mean():.0%} of their slots were taken, and "
        f"{taken[moments[:, 0] < last_first_turn].mean():.0%} until the last episode began"
    )


def quick_start(contender: Contender) -> str:
    """The whole command, with the embedded engine."""
    folder, started = tempfile.mkdtemp(dir=contender.scratch), time.perf_counter()
    contender.python("-m", "megatron_rl", "train", "quickstart", f"output_dir={folder}")
    seconds = time.perf_counter() - started
    steps = list(map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines()))
    sampling = sum(step["time_rollout"] for step in steps)
    return (
        f"{seconds:.0f} s, {sampling:.0f} of them sampling, to {steps[-1]['eval/reward_mean']:.2f}"
    )


def prepare(scratch: Path) -> None:
    """A tiny model whose last norm is 0, so that its logprobs are the timed servers'."""
    import transformers
    from tokenizers import Tokenizer, models

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=timed_servers.VOCAB, num_hidden_layers=1, eos_token_id=timed_servers.EOS, **sizes
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.norm.weight.data.zero_()
    model.save_pretrained(scratch / "model")
    letters = {chr(ord("`") + id_): id_ for id_ in range(timed_servers.VOCAB)}
    tokenizer = Tokenizer(models.BPE(letters, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="`").save_pretrained(
        scratch / "model"
    )
    (scratch / "prompts.jsonl").write_text('{"prompt": "abc"}\n' * 1536)


PARTS = {part.__name__: part for part in (uneven_turns, overlap, many_episodes, quick_start)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--baseline", default=harness.BASELINE, help="a commit")
    options = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory() as folder, harness.checked_out(options.baseline) as earlier:
        scratch = Path(folder)
        prepare(scratch)
        ours = Contender("this checkout", harness.ROOT, scratch)
        baseline = Contender(options.baseline, earlier, scratch)
        for name in options.parts or PARTS:
            # Only the quick start computes, so only it feels the machine's drift.
            for contender in [ours, baseline] * (4 if name == "quick_start" else 1):
                try:
                    result = PARTS[name](contender)
                except subprocess.TimeoutExpired:
                    result = f"did not end in {PATIENCE} s"
                print(f"{name}, {contender.name}: {result}", flush=True)
