"""Expert iteration: sample many answers, keep the right ones, and fine-tune on those.

Run it with: python examples/own_loop/expert_iteration.py
"""

import random

from megatron_rl import Sample, Trainer, quickstart_rows

CONFIG = {
    "output_dir": "runs/expert_iteration",
    "model": {"path": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "rollout": {"max_new_tokens": 8},
    "loss": {"policy": "sft"},
    "optimizer": {"lr": 3e-5},
}


def right_answers(trainer: Trainer, rows: list[dict], **sampling: float) -> list[Sample]:
    """Return one right response for each row that gets any."""
    groups = trainer.sample([row["prompt"] for row in rows], **sampling)
    found = []
    for group, row in zip(groups, rows, strict=True):
        found += [sample for sample in group if sample.metadata["text"] == row["answer"]][:1]
    return found


if __name__ == "__main__":
    rows = quickstart_rows()
    held_out = quickstart_rows(held_out=True)
    with Trainer(CONFIG) as trainer:
        while trainer.step < 6:
            batch = random.Random(trainer.step).sample(rows, 8)
            examples = right_answers(trainer, batch, n=8)
            trainer.forward_backward(examples)
            trainer.optim_step()
            trainer.log({"solved": len(examples) / len(batch)})
            print(f"step {trainer.step}: solved {len(examples)} of {len(batch)}")
        solved = right_answers(trainer, held_out, temperature=0)
        print(f"held-out reward after: {len(solved) / len(held_out):.3f}")
        trainer.export("runs/expert_iteration/model")
