"""An SFT step on conversations: ours, ours without sharing, and TRL's SFTTrainer.

We render and tokenise within the step. TRL gets each conversation as one row of ids, ready made,
with the same targets, and its best micro-batch size counts.
"""

from argparse import Namespace
from pathlib import Path

import harness
import numpy as np
import step

WORDS = "the a of to and in is it you that he was for on are with as his they be at one".split()  # noqa: SIM905


def conversations(options: Namespace) -> step.Rows:
    rng, roles = np.random.default_rng(0), ["user", "assistant"] * options.turns
    return [
        {
            "messages": [
                {"role": r, "content": " ".join(rng.choice(WORDS, options.length))} for r in roles
            ]
        }
        for _ in range(options.conversations)
    ]


def trl(folder: Path, options: Namespace, rows: step.Rows, micro_batch: int) -> harness.Measured:
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from megatron_rl import RolloutFiles
    from megatron_rl.checkpoint.source import ModelSource
    from megatron_rl.config.prompts import GivenRows

    examples, tokenizer = [], ModelSource.find(options.model).folder
    for turns in RolloutFiles(GivenRows(rows, "rows"), tokenizer, needs_rewards=False):
        ids = np.append(turns[-1].prompt_ids, turns[-1].response_ids)
        labels = np.full_like(ids, -100)
        for turn in turns:
            labels[len(turn.prompt_ids) :][: len(turn.response_ids)] = turn.response_ids
        examples.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    settings = SFTConfig(
        **step.trl_settings(folder, options, len(rows), micro_batch), max_length=None
    )
    dataset = Dataset.from_list(examples)
    trainer = SFTTrainer(options.model, settings, train_dataset=dataset)
    # SmolLM2 pads with the id that ends its turns, whose gradient Transformers would withhold.
    trainer.model.get_input_embeddings().padding_idx = None
    return step.timed_steps(trainer)


def main(options: Namespace) -> None:
    rows, work = conversations(options), f"SFT, {options.conversations} x {options.turns} turns"
    own, unshared = (
        harness.run(name, step.ours, options, rows, share, True, "sft")
        for name, share in (("megatron_rl", True), ("no prefix sharing", False))
    )
    peers = [
        harness.run(f"TRL's SFTTrainer, micro-batch {size}", trl, options, rows, size)
        for size in options.micro_batches
    ]
    best = min(peers, key=lambda peer: peer.median)
    step.check_same_steps([own, unshared, *peers], options)
    if not harness.has_gpu():
        untuned = harness.run("without CPU tuning", step.ours, options, rows, True, False, "sft")
        harness.attribute(own, untuned, best)
    print(f"{unshared.details['tokens'] / own.details['tokens']:.1f}x fewer tokens with sharing")
    harness.conclude(work, own, unshared, None)
    harness.conclude(work, own, best, options.results)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--conversations", type=int, default=2, help="in a step")
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--length", type=int, default=32, help="words in a message")
    parser.add_argument("--token-budget", type=int, default=1024, help="our micro-batch")
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2], help="TRL's")
    with harness.parsed(parser) as parsed:
        main(parsed)
