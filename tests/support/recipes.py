"""Load the large recipes in `configs/` without weights, and make synthetic rollouts for them.

Each recipe's model is replaced by a folder of `tools/models`, which holds only a `config.json`.
"""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import yaml

from megatron_rl import load_config
from megatron_rl.commands.dry_run import dry_run
from megatron_rl.commands.plan import plan
from megatron_rl.engine.uniform_packing import SampleLengths, replica_micro_batches
from megatron_rl.model.architecture import Architecture
from tests.support.commands import ROOT
from tests.support.rollouts import write

SHAPES = {
    "qwen3_8b": "qwen3-8b",
    "qwen3_30b_a3b": "qwen3-30b-a3b",
    "qwen3_5_9b_lora": "qwen3.5-9b",
    "qwen3_5_35b_a3b": "qwen3.5-35b-a3b",
    "qwen3_235b_a22b": "qwen3-235b-a22b",
    "qwen3_30b_a3b_128k": "qwen3-30b-a3b-thinking-2507",
}


def header(name):
    """Return the comments at the top of a recipe, which state its hardware and its memory."""
    return (ROOT / "configs" / f"{name}.yaml").read_text().partition("output_dir")[0]


def trainer_gpus(name, *overrides):
    """Return the count of training GPUs that a recipe states, or more if `overrides` need it."""
    layout = load(name, *overrides).parallel
    stated = int(re.search(r"--world-size (\d+)", header(name))[1])
    return max(stated, layout.tensor * layout.pipeline * layout.expert)


def load(name, *overrides):
    """Return the `Config` of a large recipe, with its model's shape and `KEY=VALUE` overrides."""
    shape = ROOT / "tools" / "models" / SHAPES[name]
    return load_config(ROOT / "configs" / f"{name}.yaml", [f"model.path={shape}", *overrides])


def dry_run_gigabytes(name, folder, *overrides):
    """Return the dry run's memory estimate for a recipe, as gigabytes by the label of each line."""
    config = load(name, *overrides, f"output_dir={folder / 'run'}", "rewards=[exact_match]")
    return estimated_gigabytes(config, trainer_gpus(name, *overrides))


def estimated_gigabytes(config, world_size):
    """Return the dry run's memory estimate for a config, as gigabytes by the label of each line."""
    lines = "\n".join(dry_run(config, world_size))
    return {part: float(size) for part, size in re.findall(r"^  (\D+?) +([\d.]+)", lines, re.M)}


def first_planned_layout(name):
    """Return the first layout that `plan` reports for a recipe, on the recipe's GPUs of 80 GB."""
    return plan(load(name), trainer_gpus(name), gpu_memory=80)["layouts"][0]


def prompts_become_trunks(config, world_size):
    """Return whether the prompts of a recipe's longest samples are kept as trunks."""
    model = Architecture.read(Path(config.model.path))
    lengths = SampleLengths(config.data.max_prompt_tokens, config.rollout.max_new_tokens)
    return replica_micro_batches(config, model, lengths, world_size)[-1].are_trunks


def on_synthetic_rollouts(config, world_size, folder, with_trunks):
    """Return a copy of `config` that trains on a file of random tokens.

    The steps are a warm-up with two sizes of micro-batch, the longest samples that the config
    allows, and very short samples.

    Args:
        config: A recipe's config.
        world_size: The number of ranks, which decides how many groups a step needs.
        folder: The run's output folder, where the rollout file is also written.
        with_trunks: Whether to add a step after the warm-up with one whole group of the longest
            samples, whose prompt becomes a trunk. The other steps' groups have only two samples.
    """
    prompt = config.data.max_prompt_tokens
    response = config.rollout.max_new_tokens
    budget = config.train.micro_batch_tokens
    # Each replica gets these groups, given as prompt tokens, response tokens and samples.
    count = _groups_per_replica(config)
    short = (5, 3, 2)
    warm_up_prompt = min(prompt, budget // 8)
    warm_up = [
        (warm_up_prompt, budget // 3, 2),
        *[short] * (count - 2),
        (warm_up_prompt, budget // 4, 2),
    ]
    steps = [warm_up, [(prompt, response, 2)] * count, [short] * count]
    if with_trunks:
        warm_up += [(budget // 2, budget // 3, 3), (budget * 5 // 8, budget // 4, 3)]
        steps.insert(1, [(prompt, response, config.rollout.group_size)])
    rng = np.random.default_rng(0)
    replicas = world_size // config.parallel.ranks_per_replica
    rows = []
    group_ids = itertools.count()
    for groups in steps:
        for prompt_tokens, response_tokens, samples in groups * replicas:
            # Packing sorts by tokens, so this keeps a replica's groups together.
            group = next(group_ids)
            shared = {"group_id": group, "prompt_ids": [group] * prompt_tokens}
            rows += [
                shared
                | {
                    "response_ids": rng.integers(1000, size=response_tokens).tolist(),
                    "rollout_logprobs": [-1.0] * response_tokens,
                    "reward": number % 2,
                }
                for number in range(samples)
            ]
        # Every step must have equally many groups. Masked ones fill it up, and are not computed.
        masked = {"prompt_ids": [0], "response_ids": [0], "rollout_logprobs": [-1.0], "reward": 0}
        for _ in range((len(warm_up) - len(groups)) * replicas):
            rows.append(masked | {"group_id": next(group_ids), "loss_mask": [0]})
    settings = config.model_dump(mode="json", exclude={"data", "rewards", "server"})
    settings["rollout"] = {
        "source": "file",
        "path": str(write(folder / "rollouts.jsonl", rows)),
        "groups_per_step": len(warm_up) * replicas,
    }
    settings["train"]["preflight"] = False  # The rehearsal's stand-in GPU computes no values.
    quiet = {"output_dir": folder, "checkpoint": {"every": 0}, "report": {"every": 0}}
    return type(config).model_validate(settings | quiet)


def longest_step_repeats(config, world_size, with_trunks):
    """Return how many times a recipe's step holds the second step of `on_synthetic_rollouts`."""
    replicas = world_size // config.parallel.ranks_per_replica
    samples_per_replica = config.rollout.groups_per_step * config.rollout.group_size / replicas
    rehearsed = config.rollout.group_size if with_trunks else 2 * _groups_per_replica(config)
    return samples_per_replica / rehearsed


def _groups_per_replica(config):
    """Return how many groups of two long samples fill the pipeline, so that its memory peaks."""
    layout = config.parallel
    return max(2, layout.pipeline if layout.virtual_pipeline > 1 else (layout.pipeline + 1) // 2)


def two_equal_steps(folder, *overrides, groups, prompt_tokens, **shape):
    """Return `steps_with_prompts` for two steps, each of `groups` prompts of one length."""
    prompts = [[prompt_tokens] * groups] * 2
    return steps_with_prompts(folder, *overrides, prompts_by_step=prompts, **shape)


def steps_with_prompts(folder, *overrides, prompts_by_step, responses, response_tokens):
    """Return the config of a run on made-up rollouts.

    Args:
        folder: The run's output folder, where the rollouts and the config are also written.
        *overrides: `KEY=VALUE` settings, which must include `model.path`.
        prompts_by_step: The length of each group's prompt, in equally many groups for each step.
        responses: The number of responses in a group.
        response_tokens: The length of every response.
    """
    rng = np.random.default_rng(0)
    rows = []
    for group, prompt_tokens in enumerate(itertools.chain(*prompts_by_step)):
        prompt_ids = rng.integers(1000, size=prompt_tokens).tolist()
        for response in range(responses):
            # The first token differs, so that the responses share nothing but the prompt.
            response_ids = [response, *rng.integers(1000, size=response_tokens - 1).tolist()]
            ids = {"prompt_ids": prompt_ids, "response_ids": response_ids}
            rows.append({"group_id": group, "reward": rng.random()} | ids)
    folder.mkdir(exist_ok=True)
    settings = {
        "output_dir": str(folder),
        "model": {"dtype": "bfloat16"},
        "rollout": {
            "source": "file",
            "path": str(write(folder / "rollouts.jsonl", rows)),
            "groups_per_step": len(prompts_by_step[0]),
        },
        "train": {"preflight": False},
        "checkpoint": {"every": 0},
        "report": {"every": 0},
    }
    path = folder / "settings.yaml"
    path.write_text(yaml.safe_dump(settings))
    return load_config(path, list(overrides))


def one_moe_layer(folder, experts):
    """Write the config of a small Qwen3 MoE model with one layer, and return its folder."""
    settings = json.loads((ROOT / "tools/models/qwen3-30b-a3b/config.json").read_text())
    settings |= {
        "num_hidden_layers": 1,
        "num_experts": experts,
        "num_experts_per_tok": 2,
        "hidden_size": 128,
        "moe_intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "vocab_size": 1024,
    }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    return folder
