"""The whole quick start against TRL with the same recipe: load, evaluate, train, evaluate, save."""

import json
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import harness

import megatron_rl
from megatron_rl.rollout.builtin_rewards import exact_match
from megatron_rl.sources import quickstart_prompts as destinations


def ours(folder: Path, options: Namespace, tuned: bool) -> harness.Measured:
    started = time.perf_counter()
    overrides = [f"output_dir={folder}", f"model={{path: {options.model}, dtype: {options.dtype}}}"]
    with harness.cpu_tuning(allowed=tuned):
        megatron_rl.train(megatron_rl.load_config("quickstart", overrides))
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    rewards = steps[0]["eval/initial_reward_mean"], steps[-1]["eval/reward_mean"]
    return [time.perf_counter() - started], {"held-out reward": rewards}


def trl(folder: Path, options: Namespace) -> harness.Measured:
    started = time.perf_counter()
    import torch
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    recipe = megatron_rl.load_config("quickstart")
    rollout, held_out = recipe.rollout, [row.fields for row in destinations.rows(held_out=True)]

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
        gradient_accumulation_steps=rollout.groups_per_step
        * rollout.group_size
        // options.micro_batch,
        learning_rate=recipe.optimizer.lr,
        lr_scheduler_type="constant",
        max_steps=recipe.train.steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    prompts = Dataset.from_list([row.fields for row in destinations.rows(held_out=False)])
    trainer = GRPOTrainer(options.model, reward, settings, prompts)

    def evaluate() -> float:
        tokenizer, model = trainer.processing_class, trainer.model.eval()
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

    before = evaluate()
    trainer.train()
    after = evaluate()
    trainer.save_model()
    return [time.perf_counter() - started], {"held-out reward": (before, after)}


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--micro-batch", type=int, default=8, help="TRL's")
    options = parser.parse_args()
    own = harness.run("megatron_rl", ours, options, True)
    peer = harness.run(f"TRL's GRPOTrainer, micro-batch {options.micro_batch}", trl, options)
    print(f"ours: {own.details}; TRL: {peer.details}")
    if not harness.has_gpu():
        harness.attribute(own, harness.run("without CPU tuning", ours, options, False), peer)
    harness.conclude("the whole quick start", own, peer, options.results)
