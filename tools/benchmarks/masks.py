"""Measure the time and memory that replaying sampling masks adds to a training step.

A sampling mask is the set of tokens that top-p allowed at one position. The model first samples
8 stories. Runs that train on them with and without their masks then take turns, so that any drift
in the machine's speed affects both.
"""

from argparse import Namespace
from pathlib import Path

import harness
import numpy as np
from trainers import step_parser, time_megatron_rl

PROMPT = [{"role": "user", "content": "Write a long story about a lighthouse."}]


def sample_stories(folder: Path, options: Namespace) -> harness.Measurement:
    """Sample one group with top-p, and return the time and, under "rows", the saved rollouts."""
    import megatron_rl

    settings = {
        "output_dir": folder,
        "model": {"path": options.model, "dtype": options.dtype},
        "rollout": {"top_p": options.top_p, "max_new_tokens": options.length, "save": True},
        "checkpoint": {"every": 0},
    }
    (metrics,) = megatron_rl.train(settings, data=[{"prompt": PROMPT}], rewards=[index_reward])
    saved = harness.read_jsonl(folder / "rollouts" / "step_1.jsonl")
    # The timed runs mask truncated responses, so all responses are marked as complete.
    rows = [row | {"finish_reason": "stop"} for row in saved]
    return [metrics["time_rollout"]], {"rows": rows}


def index_reward(completions: list[str]) -> list[int]:
    """Reward each response with its index in the batch, so that no two rewards are equal."""
    return list(range(len(completions)))


def compare(options: Namespace) -> None:
    """Print the masks' sizes, and how much time and memory they add to a step."""
    rows = harness.run("sampling", sample_stories, options).details["rows"]
    sizes = [len(ids) for row in rows for ids in row["sampling_mask"]]
    spread = f"median {np.median(sizes):.0f}, mean {np.mean(sizes):.0f}, largest {max(sizes):,}"
    print(f"the ids in {len(sizes):,} masks: {spread}")

    unmasked_rows = [row | {"sampling_mask": None} for row in rows]
    masked_runs = []
    unmasked_runs = []
    for _ in range(options.rounds):
        masked_runs.append(harness.run("with masks", time_megatron_rl, options, rows))
        unmasked_runs.append(harness.run("without masks", time_megatron_rl, options, unmasked_rows))
    masked = harness.pool_repeats(masked_runs)
    unmasked = harness.pool_repeats(unmasked_runs)
    added_time = masked.median / unmasked.median - 1
    added_memory = masked.peak_gib / unmasked.peak_gib - 1
    print(f"masks add {added_time:.1%} to a step's time, and {added_memory:.1%} to its memory")


def main() -> None:
    """Parse the command line, and run the benchmark."""
    parser = step_parser(__doc__)
    add = parser.add_argument
    add("--top-p", type=float, default=0.9, help="the value of rollout.top_p")
    add("--length", type=int, default=128, help="the most tokens in each of the 8 responses")
    add("--rounds", type=int, default=3, help="the runs with masks, and also without them")
    with harness.parse_with_weights(parser) as options:
        compare(options)


if __name__ == "__main__":
    main()
