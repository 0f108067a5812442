"""Time an SFT step on conversations, with and without prefix sharing, against TRL's `SFTTrainer`.

This project's step includes rendering and tokenizing. TRL gets each conversation ready made, as one
row of ids with the same targets. It runs at each of --micro-batches, and its fastest run counts.
"""

from argparse import Namespace
from pathlib import Path

import harness
import numpy as np
import trainers
from trainers import Rows, time_megatron_rl

WORDS = "the a of to and in is it you that he was for on are with as his they be at one".split()  # noqa: SIM905
IGNORED_LABEL = -100


def random_conversations(options: Namespace) -> Rows:
    """Return conversations of random common words, in the shape that the command line asks for."""
    rng = np.random.default_rng(0)
    roles = ["user", "assistant"] * options.turns
    rows = []
    for _ in range(options.conversations):
        messages = [
            {"role": role, "content": " ".join(rng.choice(WORDS, options.length))} for role in roles
        ]
        rows.append({"messages": messages})
    return rows


def time_sft_trainer(
    folder: Path, options: Namespace, rows: Rows, micro_batch: int
) -> harness.Measurement:
    """Time steps of TRL's `SFTTrainer` on the ids and targets that this project would train on.

    Args:
        folder: The trainer's output folder.
        options: The parsed command line.
        rows: The conversations of one step.
        micro_batch: The number of conversations in a micro-batch.
    """
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from megatron_rl import RolloutFiles
    from megatron_rl.checkpoint.source import ModelSource
    from megatron_rl.config.prompts import GivenRows

    tokenizer_folder = ModelSource.find(options.model).folder
    examples = []
    for turns in RolloutFiles(GivenRows(rows, "rows"), tokenizer_folder, needs_rewards=False):
        ids = np.append(turns[-1].prompt_ids, turns[-1].response_ids)
        labels = np.full_like(ids, IGNORED_LABEL)
        for turn in turns:
            start = len(turn.prompt_ids)
            labels[start : start + len(turn.response_ids)] = turn.response_ids
        examples.append({"input_ids": ids.tolist(), "labels": labels.tolist()})
    settings = SFTConfig(
        **trainers.trl_settings(folder, options, len(rows), micro_batch), max_length=None
    )
    trainer = SFTTrainer(options.model, settings, train_dataset=Dataset.from_list(examples))
    # Transformers gives the padding token's embedding no gradient. SmolLM2 also ends each turn with
    # that token, and this project trains it, so the gradients would differ.
    trainer.model.get_input_embeddings().padding_idx = None
    return trainers.time_trl_steps(trainer)


def compare(options: Namespace) -> None:
    """Time all contenders, check that their gradient norms agree, and print the ratios."""
    rows = random_conversations(options)

    def run_sft(name: str, share_prefixes: bool = True, tuned: bool = True) -> harness.Result:
        return harness.run(name, time_megatron_rl, options, rows, share_prefixes, tuned, "sft")

    result = run_sft("megatron_rl")
    unshared = run_sft("no prefix sharing", share_prefixes=False)
    fastest, peers = trainers.run_at_each_micro_batch("SFTTrainer", time_sft_trainer, options, rows)
    trainers.check_gradient_norms([result, unshared, *peers], options)
    if not harness.has_gpu():
        harness.print_speedup_factors(result, run_sft("without CPU tuning", tuned=False), fastest)
    print(f"{unshared.details['tokens'] / result.details['tokens']:.1f}x fewer tokens with sharing")
    work = f"SFT, {options.conversations} x {options.turns} turns"
    harness.print_comparison(work, result, unshared, None)
    harness.print_comparison(work, result, fastest, options.results)


def main() -> None:
    """Parse the command line, and run the benchmark."""
    parser = trainers.step_parser(__doc__)
    add = parser.add_argument
    add("--conversations", type=int, default=2, help="the conversations in a step")
    add("--turns", type=int, default=8, help="the assistant's turns in a conversation")
    add("--length", type=int, default=32, help="the words in a message")
    add("--micro-batches", type=int, nargs="+", default=[1, 2], help="TRL's micro-batch sizes")
    with harness.parse_with_weights(parser) as options:
        compare(options)


if __name__ == "__main__":
    main()
