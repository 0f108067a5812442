"""Generate the quick start's task, in which the model must name a traveler's destination.

A sentence such as "Anna flew to Rome from Oslo." has the answer "Rome". The destination comes first
in half of the sentences, and the held-out prompts use names and cities that training never sees.
"""

import random
from collections.abc import Iterator
from typing import Any

from megatron_rl.data.files.text import Row

NAME = "builtin:destinations"

NAMES = "Anna Ben Carlos Diana Emma Felix Grace Henry Ivan Julia Kevin Laura Omar Nina Paul Rosa"
CITIES = (
    "Paris London Berlin Madrid Rome Vienna Dublin Oslo Cairo Tokyo Boston Chicago Denver Miami "
    "Seattle Toronto Sydney Moscow Delhi Beijing Prague Munich Milan Houston"
)
HELD_OUT_NAMES = "Alice Bruno Clara David Elena Frank Sam Tina"
HELD_OUT_CITIES = "Lisbon Warsaw Geneva Atlanta Phoenix Montreal Mumbai Seoul Naples Detroit"
VERBS = ["flew", "drove", "moved", "traveled"]


def rows(held_out: bool) -> Iterator[Row]:
    """Return the quick start's 256 training rows, or its 64 evaluation rows if `held_out`.

    Each row has a chat `prompt` and an `answer`. The rows are the same on every call.
    """
    rng = random.Random(0)
    training = _draw_rows(NAMES, CITIES, 256, rng)
    drawn = _draw_rows(HELD_OUT_NAMES, HELD_OUT_CITIES, 64, rng) if held_out else training
    return (Row(fields, f"{NAME}, row {number}") for number, fields in enumerate(drawn, 1))


def quickstart_rows(held_out: bool = False) -> list[dict[str, Any]]:
    """Return the rows of the quick start's task, to try a loop of your own on.

    Args:
        held_out: Whether to return the 64 evaluation rows, and not the 256 training rows.

    Returns:
        A dict for each row, with a chat as its `prompt` and a city as its `answer`.

    Example:
        >>> row = quickstart_rows()[0]
        >>> row["answer"] in row["prompt"][-1]["content"]
        True
    """
    return [row.fields for row in rows(held_out)]


def _draw_rows(names: str, cities: str, count: int, rng: random.Random) -> list[dict[str, object]]:
    """Draw `count` rows with distinct sentences, from space-separated names and cities."""
    answers: dict[str, str] = {}
    while len(answers) < count:
        start, end = rng.sample(cities.split(), 2)
        route = f"to {end} from {start}" if len(answers) % 2 else f"from {start} to {end}"
        answers[f"{rng.choice(names.split())} {rng.choice(VERBS)} {route}."] = end
    return [
        {
            "prompt": [
                {"role": "system", "content": "Name the destination city. Answer with one word."},
                {"role": "user", "content": "Maria flew to Athens from Dallas."},
                {"role": "assistant", "content": "Athens"},
                {"role": "user", "content": sentence},
            ],
            "answer": answer,
        }
        for sentence, answer in answers.items()
    ]
