"""Measure how much two runs on one CPU slow each other down, with different thread settings.

Each run is a few steps of the quick start. Run this on an otherwise idle machine.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

# The environment variables of each contender. GNU OpenMP's own default is 300,000 spins.
SETTINGS = {
    "default (idle threads sleep)": {},
    "idle threads spin": {"GOMP_SPINCOUNT": "300000"},
    "one thread for each run": {"OMP_NUM_THREADS": "1"},
}


def seconds_per_step(runs: int, variables: dict[str, str], overrides: list[str]) -> float:
    """Start several runs at once, and return the median time of their steps after the first.

    Args:
        runs: The number of simultaneous runs.
        variables: The OpenMP variables to set. Those of the calling shell are dropped.
        overrides: Changes to the quick start's config, as on the command line.
    """
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-m", "megatron_rl", "train", "quickstart", *overrides]
    with tempfile.TemporaryDirectory() as root:
        folders = [Path(root, str(number)) for number in range(runs)]
        processes = [
            subprocess.Popen(
                [*command, f"output_dir={folder}"],
                env=inherited | variables,
                stdout=subprocess.DEVNULL,
            )
            for folder in folders
        ]
        statuses = [process.wait() for process in processes]
        if any(statuses):
            sys.exit("a run failed, with the error above")
        steps = [
            json.loads(line)
            for folder in folders
            for line in (folder / "metrics.jsonl").read_text().splitlines()[1:]
        ]
    return statistics.median(step["time_rollout"] + step["time_train"] for step in steps)


def main() -> None:
    """Print the time of a step for each setting, in a run alone and in two runs at once."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to the config, as KEY=VALUE")
    overrides = ["train.steps=4", "data.eval_path=null", *parser.parse_args().overrides]
    print(f"{'seconds for a step':30} {'alone':>8} {'two runs':>9}")
    for name, variables in SETTINGS.items():
        alone = seconds_per_step(1, variables, overrides)
        together = seconds_per_step(2, variables, overrides)
        print(f"{name:30} {alone:8.2f} {together:9.2f}", flush=True)


if __name__ == "__main__":
    main()
