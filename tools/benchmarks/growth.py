"""Measure long episodes and large data sets, each at one size and at ten times that size.

Name one part to run, or none for all of them.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import harness
import numpy as np

from megatron_rl import RolloutFiles, Sample

PROMPT_TOKENS = 10
RESPONSE_TOKENS = 10
TURN_TOKENS = 100  # A turn is an observation and then a response.
# This question is about as long as one of the DAPO-Math data set.
QUESTION = "Solve the problem step by step, and put the answer last. " * 9 + "What is {} + 1?"


def random_episode(turns: int) -> list[Sample]:
    """Return one sample for each turn of an episode, whose prompt is the whole history so far."""
    ids = np.random.default_rng(0).integers(100, size=PROMPT_TOKENS + turns * TURN_TOKENS)
    ids = ids.astype(np.int32)
    ends = range(PROMPT_TOKENS + TURN_TOKENS, len(ids) + 1, TURN_TOKENS)
    return [
        Sample(ids[: end - RESPONSE_TOKENS], ids[end - RESPONSE_TOKENS : end], 0.0, trajectory_id=0)
        for end in ends
    ]


def packing(_: Path, turns: int) -> harness.Measurement:
    """Time packing one episode into micro-batches of the default size, and count its positions."""
    from megatron_rl.batching.batch import Batch
    from megatron_rl.batching.rules import PackingRules
    from megatron_rl.batching.step_plan import StepPlan

    samples = random_episode(turns)
    started = time.perf_counter()
    cost = StepPlan(Batch([samples]), 1, PackingRules(4096), "token_mean").cost()
    distinct = PROMPT_TOKENS + turns * TURN_TOKENS - 1
    return [time.perf_counter() - started], {"computed": cost.computed_tokens, "distinct": distinct}


def saving(folder: Path, turns: int) -> harness.Measurement:
    """Time writing one episode to a rollout file and reading it back."""
    from megatron_rl.sources.saved_rows import serialize_group

    samples = random_episode(turns)
    path = folder / "step_1.jsonl"
    started = time.perf_counter()
    for sample in samples:
        sample.group_id = "prompt"
    path.write_text("".join(serialize_group(samples, 1)))
    (group,) = RolloutFiles(path)
    assert np.array_equal(group[-1].prompt_ids, samples[-1].prompt_ids)
    return [time.perf_counter() - started], {"kB": path.stat().st_size // 1000}


def sampling(_: Path, turns: int) -> harness.Measurement:
    """Time one episode in the embedded sampler, and count the positions that it computes.

    The prefix cache should compute each position once, so that only attention grows quadratically.
    """
    import torch

    from megatron_rl.inference.embedded.decoder import Decoder
    from megatron_rl.inference.engine import Request
    from megatron_rl.model.architecture import Architecture

    decoder = Decoder(Architecture.of(tiny_config(100)), torch.float32, torch.device("cpu"), 1e9)
    for parameter in decoder.model.parameters():
        parameter.data.normal_(std=0.1)
    computed: list[int] = []
    embedding = decoder.model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, inputs, __: computed.append(inputs[0].numel()))
    ids = np.arange(PROMPT_TOKENS)
    started = time.perf_counter()
    for turn in range(turns):
        ids = np.append(ids, np.arange(TURN_TOKENS - RESPONSE_TOKENS))
        finished = decoder.advance([(turn, Request(ids, RESPONSE_TOKENS, 1.0, (), turn))])
        while not finished:
            finished = decoder.advance([])
        ids = np.append(ids, finished[0][1].ids)
    return [time.perf_counter() - started], {"computed": sum(computed), "distinct": len(ids) - 1}


def huge_prompt(folder: Path, megabytes: int) -> harness.Measurement:
    """Time a one-step run whose data has one prompt of this size among 1,000 ordinary ones."""
    huge = {"prompt": "word " * (megabytes * 200_000), "answer": "1"}
    with (folder / "prompts.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in [*prompt_rows(range(1000)), huge])
    return time_one_step_run(folder, folder / "prompts.jsonl")


def many_lines(folder: Path, count: int) -> harness.Measurement:
    """Time a one-step run on a JSON Lines file of `count` prompts."""
    with (folder / "prompts.jsonl").open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in prompt_rows(range(count)))
    return time_one_step_run(folder, folder / "prompts.jsonl")


def many_in_parquet(folder: Path, count: int) -> harness.Measurement:
    """Time a one-step run on a Parquet file of `count` prompts, in row groups of a million."""
    import pyarrow
    import pyarrow.parquet

    path = folder / "prompts.parquet"
    schema = pyarrow.Table.from_pylist([*prompt_rows(range(1))]).schema
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for start in range(0, count, 10**6):
            numbers = range(start, min(start + 10**6, count))
            writer.write_table(pyarrow.Table.from_pylist(list(prompt_rows(numbers))))
    return time_one_step_run(folder, path)


def prompt_rows(numbers: range) -> Iterator[dict[str, Any]]:
    """Yield one arithmetic question for each number, with the columns of verl's prompt files."""
    for number in numbers:
        yield {
            "data_source": "math",
            "prompt": [{"content": QUESTION.format(number), "role": "user"}],
            "ability": "MATH",
            "reward_model": {"ground_truth": str(number + 1), "style": "rule"},
            "extra_info": {"index": f"{number:036}"},
        }


def time_one_step_run(folder: Path, prompts: Path) -> harness.Measurement:
    """Time `megatron-rl train` for one step of a tiny model with SmolLM2's tokenizer.

    Args:
        folder: The model, the config and the run are written here.
        prompts: The file of training prompts.

    Returns:
        The time of the whole command, and the peak resident memory of its main process.
    """
    import psutil
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(harness.MODEL)
    tokenizer.save_pretrained(folder / "model")
    transformers.LlamaForCausalLM(tiny_config(len(tokenizer))).save_pretrained(folder / "model")
    settings = {
        "output_dir": str(folder / "run"),
        "model": {"path": str(folder / "model")},
        "data": {"path": str(prompts), "max_prompt_tokens": 2048},
        "rewards": ["exact_match"],
        "rollout": {"max_new_tokens": 4},
        "train": {"steps": 1},
    }
    (folder / "config.yaml").write_text(json.dumps(settings))
    os.sync()  # Otherwise the run would share the disk with the writing of its prompts.
    command = [sys.executable, "-m", "megatron_rl", "train", folder / "config.yaml"]
    started = time.perf_counter()
    peak = 0
    run = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while run.poll() is None:
        peak = max(peak, run.memory_info().rss)
        time.sleep(0.02)
    assert run.returncode == 0
    return [time.perf_counter() - started], {"GiB of the run": round(peak / 2**30, 2)}


def tiny_config(vocab_size: int) -> Any:
    """Return the `LlamaConfig` of a one-layer model with a context of 262,144 tokens."""
    from transformers import LlamaConfig

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaConfig(
        vocab_size=vocab_size, num_hidden_layers=1, max_position_embeddings=2**18, **sizes
    )


PARTS = {
    packing: (200, 2000),
    sampling: (20, 200, 2000),
    saving: (200, 2000),
    huge_prompt: (20, 200),
    many_lines: (1000, 1_800_000, 18_000_000),
    many_in_parquet: (1000, 1_800_000, 18_000_000),
}

if __name__ == "__main__":
    harness.run_parts(__doc__, PARTS)
