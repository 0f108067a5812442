"""Self-play at Nim, which trains both players: python examples/own_loop/nim.py

The players take turns to remove 1 or 2 stones. Taking the last one wins, and an illegal move loses.
"""

from collections import defaultdict

from megatron_rl import Sample, Trainer

CONFIG = {
    "output_dir": "runs/nim",
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "rollout": {"max_new_tokens": 1},
    "optimizer": {"lr": 2e-5},
}
PROMPT = "Take 1 or 2 stones.\nStones left: {}. I take "


def play(trainer: Trainer, piles: list[int]) -> list[list[Sample]]:
    """Play a game from each pile. Return the moves of both players, by the pile that they saw."""
    moves_by_pile = defaultdict(list)
    games = [(pile, []) for pile in piles]
    while games:
        groups = trainer.sample([PROMPT.format(pile) for pile, _ in games])
        unfinished = []
        for (pile, moves), (move,) in zip(games, groups, strict=True):
            moves_by_pile[pile].append(move)
            left = pile - {"1": 1, "2": 2}.get(move.metadata["text"], pile + 1)
            if left > 0:
                unfinished.append((left, [*moves, move]))
                continue
            for turns_ago, earlier in enumerate(reversed([*moves, move])):
                earlier.reward = (1 if left == 0 else -1) * (-1) ** turns_ago
        games = unfinished
    return list(moves_by_pile.values())


if __name__ == "__main__":
    with Trainer(CONFIG) as trainer:
        while trainer.step < 30:
            groups = play(trainer, [1, 2, 3, 4, 5] * 16)
            for group in groups:
                for move in group:
                    move.advantages = move.reward - sum(m.reward for m in group) / len(group)
            trainer.forward_backward(groups)
            trainer.optim_step()
        best = trainer.sample([PROMPT.format(pile) for pile in (1, 2, 4, 5)], temperature=0)
        print("from 1, 2, 4 and 5 stones it takes", *(move.metadata["text"] for (move,) in best))
