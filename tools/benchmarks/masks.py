"""What replaying sampling masks adds to a step, on a story that the model itself sampled.

The two take turns, so that a machine which drifts slows both.
"""

import json
from argparse import Namespace
from pathlib import Path

import harness
import numpy as np
import step

PROMPT = [{"role": "user", "content": "Write a long story about a lighthouse."}]


def sampled(folder: Path, options: Namespace) -> harness.Measured:
    import megatron_rl

    rollout = {"top_p": options.top_p, "max_new_tokens": options.length, "save": True}
    settings = {
        "output_dir": folder,
        "model": {"path": options.model, "dtype": options.dtype},
        "rollout": rollout,
        "checkpoint": {"every": 0},
    }
    (metrics,) = megatron_rl.train(settings, data=[{"prompt": PROMPT}], rewards=[by_place])
    lines = (folder / "rollouts" / "step_1.jsonl").read_text().splitlines()
    # Ended by the limit or not, each is to be trained on.
    rows = [json.loads(line) | {"finish_reason": "stop"} for line in lines]
    return [metrics["time_rollout"]], {"rows": rows}


def by_place(completions: list[str]) -> list[int]:
    return list(range(len(completions)))


def main(options: Namespace) -> None:
    rows = harness.run("sampling", sampled, options).details["rows"]
    sizes = [len(ids) for row in rows for ids in row["sampling_mask"]]
    spread = f"median {np.median(sizes):.0f}, mean {np.mean(sizes):.0f}, most {max(sizes):,}"
    print(f"{len(sizes):,} sets: {spread}")
    bare = [row | {"sampling_mask": None} for row in rows]
    rounds = [
        [
            harness.run(name, step.ours, options, own)
            for name, own in (("masks", rows), ("none", bare))
        ]
        for _ in range(options.rounds)
    ]
    masks, none = (
        results[0]._replace(seconds=[second for each in results for second in each.seconds])
        for results in zip(*rounds, strict=True)
    )
    time, memory = masks.median / none.median - 1, masks.peak_gib / none.peak_gib - 1
    print(f"masks add {time:.1%} to a step's time, and {memory:.1%} to its memory")


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--top-p", type=float, default=0.9)
    parser.add_argument("--length", type=int, default=128, help="of each of 8 responses")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--token-budget", type=int, default=1024, help="our micro-batch")
    with harness.parsed(parser) as parsed:
        main(parsed)
