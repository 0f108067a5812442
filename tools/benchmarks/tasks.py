"""Compare the start of a run that has 100 tasks with the start of a run that has one.

Each task has its own file of prompts, and gives its own options to a reward function and to an
environment. The time runs from the command's start to the line that precedes the first step.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import harness
import yaml

OWN_CODE = """
def near(completions, length):
    return [-abs(len(messages[0]["content"]) - length) for messages in completions]

class Game:
    def __init__(self, prize):
        self.prize = prize

    def reset(self, prompt):
        return prompt

    def step(self, response):
        return None, self.prize, True
"""


def write_config(folder: Path, tasks: int, rows: int) -> Path:
    """Write a config with so many tasks, and so many rows for each, and return its path."""
    (folder / "own.py").write_text(OWN_CODE)
    entries = {}
    for number in range(tasks):
        questions = [
            {"prompt": f"What is {number} + {n}?", "answer": number + n} for n in range(rows)
        ]
        path = folder / f"{number}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in questions))
        entries[f"task{number}"] = {
            "data": {"path": str(path)},
            "rewards": ["exact_match", {f"{folder}/own.py:near": {"length": number}}],
            "rollout": {"environment": {f"{folder}/own.py:Game": {"prize": number}}},
        }
    config = {
        "output_dir": str(folder / "run"),
        "model": {"path": harness.MODEL},
        "data": {"system_prompt": "Answer with a number."},
        "tasks": entries,
    }
    (folder / "mix.yaml").write_text(yaml.safe_dump(config))
    return folder / "mix.yaml"


def seconds_to_start(tasks: int, rows: int) -> float:
    """Start a run, and return the seconds until it has loaded its data and its model."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "megatron_rl", "train"]
        config = write_config(Path(folder), tasks, rows)
        started = time.perf_counter()
        with subprocess.Popen([*command, config], stdout=subprocess.PIPE, text=True) as run:
            assert run.stdout is not None
            # The run prints its summary when everything is loaded.
            has_started = any("parameters" in line for line in run.stdout)
            seconds = time.perf_counter() - started
            run.kill()
    if not has_started:
        sys.exit("the run failed, with the error above")
    return seconds


def main() -> None:
    """Print the median start of each kind of run, and their ratio."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000, help="the number of rows in each task")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    pairs = [
        (seconds_to_start(1, options.rows), seconds_to_start(100, options.rows))
        for _ in range(options.repeats)
    ]
    one, hundred = map(statistics.median, zip(*pairs, strict=True))
    print(f"1 task {one:.1f} s, 100 tasks {hundred:.1f} s, ratio {hundred / one:.2f}")


if __name__ == "__main__":
    main()
