"""Train on a mix of reasoning-gym's generated puzzles, each graded by its own verifier.

pip install reasoning-gym
python examples/reasoning_gym_mix.py Qwen/Qwen3-0.6B
"""

import sys
from typing import Any

import reasoning_gym
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

import megatron_rl

WEIGHTS = {"chain_sum": 2, "leg_counting": 1, "spell_backward": 1}


def rows(name: str, count: int, seed: int) -> list[dict[str, Any]]:
    """Generate puzzles. Each row keeps its whole entry, which the verifier needs."""
    entries = reasoning_gym.create_dataset(name, size=count, seed=seed)
    return [{"prompt": entry["question"], "entry": entry} for entry in entries]


def verified(completions: list[Any], entry: list[dict[str, Any]], puzzle: str) -> list[float]:
    """Grade the text within each response's `<answer>` tags, from 0 to 1."""
    score = reasoning_gym.get_score_answer_fn(puzzle)
    answers = [extract_answer(messages[0]["content"]) for messages in completions]
    return list(map(score, answers, entry))


def make_config(model: str, puzzles: int = 1000) -> dict[str, Any]:
    """Return a config with one task for each kind of puzzle, and a tenth as many held out."""
    # A puzzle follows from the seed plus its index, so the held-out seeds start after the others.
    tasks = {
        name: {
            "weight": weight,
            "data": {
                "path": rows(name, puzzles, 0),
                "eval_path": rows(name, puzzles // 10, puzzles),
            },
            "rewards": [{verified: {"puzzle": name}}],
        }
        for name, weight in WEIGHTS.items()
    }
    return {
        "output_dir": "runs/reasoning_gym",
        "model": {"path": model},
        "data": {"system_prompt": SYSTEM_PROMPTS["simple"], "skip_flat_passes": 1},
        "tasks": tasks,
        "rollout": {"max_new_tokens": 1024},
    }


if __name__ == "__main__":
    megatron_rl.train(make_config(sys.argv[1]))
