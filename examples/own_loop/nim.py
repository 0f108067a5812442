"""Train both players of Nim. Taking the last stone wins, and an illegal move loses."""

from collections import defaultdict
from statistics import fmean

from megatron_rl import Sample, Trainer

CONFIG = {"output_dir": "runs/nim", "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"}}
PROMPT = "Take 1 or 2 stones.\nStones left: {}. I take "
OPENINGS = [(pile, take) for pile in range(1, 6) for take in "12"]


def play(trainer: Trainer) -> list[list[Sample]]:
    """Play from every opening move, so that none goes untried. Return all moves, by their pile."""
    moves_by_pile = defaultdict(list)
    games = [(pile, [trainer.encode(PROMPT.format(pile), take)]) for pile, take in OPENINGS * 8]
    while games:
        unfinished = []
        for pile, moves in games:
            moves_by_pile[pile].append(moves[-1])
            left = pile - {"1": 1, "2": 2}.get(moves[-1].metadata["text"], pile + 1)
            if left > 0:
                unfinished.append((left, moves))
                continue
            for turns_ago, move in enumerate(reversed(moves)):  # The players' rewards are opposite.
                move.reward = (1 if left == 0 else -1) * (-1) ** turns_ago
                move.response_ids = move.response_ids[:1]  # `encode` has added an end token.
        prompts = [PROMPT.format(pile) for pile, _ in unfinished]
        replies = zip(unfinished, trainer.sample(prompts, max_new_tokens=1), strict=True)
        games = [(pile, moves + reply) for (pile, moves), reply in replies]
    return list(moves_by_pile.values())


if __name__ == "__main__":
    with Trainer(CONFIG) as trainer:
        while trainer.step < 16:
            groups = play(trainer)
            for group in groups:
                for move in group:  # Punishing a legal move would make illegal ones likelier.
                    move.advantages = max(0, move.reward - fmean(other.reward for other in group))
            trainer.forward_backward(groups)
            trainer.optim_step(lr=4e-5)
        prompts = [PROMPT.format(pile) for pile in (1, 2, 4, 5)]
        best = trainer.sample(prompts, max_new_tokens=1, temperature=0)
        print("from 1, 2, 4 and 5 stones it takes", *(move.metadata["text"] for (move,) in best))
        trainer.export("runs/nim/model")
