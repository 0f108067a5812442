"""Time the quick start against TRL's `GRPOTrainer` with the same recipe.

Each side loads the model, evaluates it, trains it, evaluates it again, and saves it.
"""

import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import harness

import megatron_rl
from megatron_rl.rollout.builtin_rewards import exact_match
from megatron_rl.sources import quickstart_prompts


def time_megatron_rl(folder: Path, options: Namespace, tuned: bool) -> harness.Measurement:
    """Time this project's quick start, and report the held-out reward before and after training.

    Args:
        folder: The run's output folder.
        options: The parsed command line.
        tuned: Whether to use the project's CPU tuning.
    """
    started = time.perf_counter()
    overrides = [f"output_dir={folder}", f"model={{path: {options.model}, dtype: {options.dtype}}}"]
    with harness.cpu_tuning(enabled=tuned):
        megatron_rl.train(megatron_rl.load_config("quickstart", overrides))
    steps = harness.read_jsonl(folder / "metrics.jsonl")
    rewards = (steps[0]["eval/initial_reward_mean"], steps[-1]["eval/reward_mean"])
    return [time.perf_counter() - started], {"held-out reward": rewards}


def time_trl(folder: Path, options: Namespace) -> harness.Measurement:
    """Time the quick start's recipe in TRL, and report the held-out reward before and after."""
    started = time.perf_counter()
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    recipe = megatron_rl.load_config("quickstart")
    rollout = recipe.rollout
    samples_per_step = rollout.groups_per_step * rollout.group_size
    held_out = [row.fields for row in quickstart_prompts.rows(held_out=True)]

    def reward(completions: list[Any], answer: list[str], **_: Any) -> list[float | None]:
        return exact_match(completions, answer)

    settings = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not torch.cuda.is_available(),
        bf16=options.dtype == "bfloat16",
        activation_checkpointing=False,
        num_generations=rollout.group_size,
        max_completion_length=rollout.max_new_tokens,
        mask_truncated_completions=True,
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=samples_per_step // options.micro_batch,
        learning_rate=recipe.optimizer.lr,
        lr_scheduler_type="constant",
        max_steps=recipe.train.steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_list([row.fields for row in quickstart_prompts.rows(held_out=False)])
    trainer = GRPOTrainer(options.model, reward, settings, prompts)

    def evaluate() -> float:
        tokenizer = trainer.processing_class
        model = trainer.model.eval()
        batch = tokenizer.apply_chat_template(
            [row["prompt"] for row in held_out],
            add_generation_prompt=True,
            padding=True,
            return_tensors="pt",
        ).to(model.device)
        ids = model.generate(
            **batch, max_new_tokens=rollout.max_new_tokens, do_sample=False, use_cache=True
        )
        texts = tokenizer.batch_decode(
            ids[:, batch["input_ids"].shape[1] :], skip_special_tokens=True
        )
        return sum(exact_match(texts, [row["answer"] for row in held_out])) / len(held_out)

    initial_reward = evaluate()
    trainer.train()
    final_reward = evaluate()
    trainer.save_model()
    return [time.perf_counter() - started], {"held-out reward": (initial_reward, final_reward)}


def main() -> None:
    """Run the quick start on both trainers, and print how their times compare."""
    parser = harness.model_parser(__doc__)
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's micro-batch, in samples")
    options = parser.parse_args()
    result = harness.run("megatron_rl", time_megatron_rl, options, True)
    peer = harness.run(f"TRL's GRPOTrainer, micro-batch {options.micro_batch}", time_trl, options)
    print(f"megatron_rl: {result.details}; TRL: {peer.details}")
    if not harness.has_gpu():
        untuned = harness.run("without CPU tuning", time_megatron_rl, options, False)
        harness.print_speedup_factors(result, untuned, peer)
    harness.print_comparison("the whole quick start", result, peer, options.results)


if __name__ == "__main__":
    main()
