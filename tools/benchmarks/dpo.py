"""Time a DPO step against TRL's `DPOTrainer`, on the same pairs of texts.

This project's step includes tokenizing, which TRL does before its first step. Both run the
reference model in every step. TRL runs at each of --micro-batches, and its fastest run counts.
"""

from argparse import Namespace
from pathlib import Path

import harness
import numpy as np
import trainers
from sft import WORDS
from trainers import Rows, time_megatron_rl


def random_pairs(options: Namespace) -> Rows:
    """Return pairs of texts made of common words, each of which is one token."""
    rng = np.random.default_rng(0)

    def text(tokens: int) -> str:
        return "".join(f" {word}" for word in rng.choice(WORDS, tokens))

    response = options.length - 1  # Both trainers add an EOS.
    return [
        {"prompt": text(options.prompt), "chosen": text(response), "rejected": text(response)}
        for _ in range(options.pairs)
    ]


def time_dpo_trainer(
    folder: Path, options: Namespace, rows: Rows, micro_batch: int
) -> harness.Measurement:
    """Time steps of TRL's `DPOTrainer`.

    Args:
        folder: The trainer's output folder.
        options: The parsed command line.
        rows: The pairs of one step.
        micro_batch: The number of pairs in a micro-batch.
    """
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    settings = DPOConfig(
        **trainers.trl_settings(folder, options, len(rows), micro_batch), max_length=None
    )
    trainer = DPOTrainer(options.model, args=settings, train_dataset=Dataset.from_list(rows))
    return trainers.time_trl_steps(trainer)


def compare(options: Namespace) -> None:
    """Time all contenders, check that their gradient norms agree, and print the ratios."""
    rows = random_pairs(options)

    def run_dpo(name: str, tuned: bool) -> harness.Result:
        return harness.run(name, time_megatron_rl, options, rows, True, tuned, "dpo")

    result = run_dpo("megatron_rl", tuned=True)
    untuned = None if harness.has_gpu() else run_dpo("without CPU tuning", tuned=False)
    fastest, peers = trainers.run_at_each_micro_batch("DPOTrainer", time_dpo_trainer, options, rows)
    trainers.check_gradient_norms([result, untuned or result, *peers], options)
    work = f"DPO, {options.pairs} pairs of {options.prompt} + 2 x {options.length}"
    if untuned:
        harness.print_speedup_factors(result, untuned, fastest)
        harness.print_comparison(f"{work}, without CPU tuning", untuned, fastest, None)
    harness.print_comparison(work, result, fastest, options.results)


def main() -> None:
    """Parse the command line, and run the benchmark."""
    parser = trainers.step_parser(__doc__)
    add = parser.add_argument
    add("--pairs", type=int, default=4, help="the pairs in a step")
    add("--prompt", type=int, default=512, help="the tokens in a prompt")
    add("--length", type=int, default=64, help="the tokens in a response")
    add("--micro-batches", type=int, nargs="+", default=[1, 2], help="TRL's micro-batch sizes")
    with harness.parse_with_weights(parser) as options:
        compare(options)


if __name__ == "__main__":
    main()
