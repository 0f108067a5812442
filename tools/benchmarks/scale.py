"""Measure how the memory of four components grows with the size of their input. No GPU is needed.

Name one part to run, or none for all of them. "GiB added" is the rise of the process's peak memory.
"""

import json
import time
from pathlib import Path

import harness
import numpy as np
from harness import peak_gib

from megatron_rl import Config

QWEN_VOCAB_SIZE = 151_936


def attention(folder: Path, tokens: int) -> harness.Measurement:
    """Measure a two-layer model's training step on one sample of `tokens` tokens."""
    from transformers import LlamaConfig

    import megatron_rl
    from megatron_rl.engine.verification.synthetic import save_random_model

    model = LlamaConfig(
        num_hidden_layers=2,
        hidden_size=64,
        intermediate_size=128,
        num_attention_heads=2,
        vocab_size=100,
        max_position_embeddings=tokens,
    )
    save_random_model(model, folder)
    rows = [{"prompt_ids": [1], "response_ids": [2] * (tokens - 1), "reward": 1}]
    (folder / "rollouts.jsonl").write_text(json.dumps(rows))
    train = megatron_rl.train  # This lookup imports the trainer, whose memory must not count.
    rollout = {"source": "file", "path": str(folder / "rollouts.jsonl")}
    initial_peak = peak_gib()
    train(
        Config(
            output_dir=folder / "run",
            model={"path": str(folder)},
            rollout=rollout,
            loss={"entropy_coef": 1},
        )
    )
    step = json.loads((folder / "run" / "metrics.jsonl").read_text())
    return [step["time_train"]], {
        "GiB added": round(peak_gib() - initial_peak, 2),
        "GiB of one dense score matrix": round(2 * 4 * tokens**2 / 2**30, 1),
    }


def output_layer(_: Path, targets: int) -> harness.Measurement:
    """Measure the forward and backward pass of `targets` logprobs over Qwen's vocabulary."""
    import torch

    from megatron_rl.config import ParallelConfig
    from megatron_rl.parallel.logprobs import Targets, vocab_parallel_scores
    from megatron_rl.parallel.world import joined_job, model_parallel

    hidden = torch.randn(targets, 64).mul_(0.3).requires_grad_()
    weight = torch.randn(QWEN_VOCAB_SIZE, 64).mul_(0.3).requires_grad_()
    with joined_job() as control, model_parallel(ParallelConfig(), control):
        initial_peak = peak_gib()
        started = time.perf_counter()
        index = np.arange(targets)
        scores = vocab_parallel_scores(
            hidden, weight, Targets(index, index, hidden.device), QWEN_VOCAB_SIZE, 1.0
        )
        scores.logprobs.sum().backward()
    details = {
        "GiB added": round(peak_gib() - initial_peak, 2),
        "GiB of full logits": round(4 * targets * QWEN_VOCAB_SIZE / 2**30, 1),
    }
    return [time.perf_counter() - started], details


def rollout_file(folder: Path, rows: int) -> harness.Measurement:
    """Measure reading a rollout file of `rows` rows, in which a group's rows lie far apart."""
    from megatron_rl import RolloutFiles

    row = {"prompt_ids": list(range(200)), "response_ids": list(range(800)), "reward": 1}
    with (folder / "rollouts.jsonl").open("w") as file:
        for number in range(rows):
            file.write(json.dumps(row | {"group_id": number % (rows // 8)}) + "\n")
    initial_peak = peak_gib()
    started = time.perf_counter()
    assert sum(map(len, RolloutFiles(folder))) == rows
    size = round((folder / "rollouts.jsonl").stat().st_size / 2**30, 2)
    return [time.perf_counter() - started], {
        "GiB added": round(peak_gib() - initial_peak, 2),
        "GiB on disk": size,
    }


def conversion(folder: Path, shard_mb: int) -> harness.Measurement:
    """Measure converting SmolLM2-135M (269 MB in bfloat16) to Megatron's format and back.

    Args:
        folder: The converted models are written here.
        shard_mb: The largest size of a file of the model that is converted back, in MB.
    """
    from megatron_rl.checkpoint.convert import convert
    from megatron_rl.checkpoint.source import ModelSource
    from megatron_rl.model.architecture import Architecture

    source = ModelSource.find(harness.MODEL).folder
    Architecture.read(source)  # This imports the model's code, whose memory must not count.
    initial_peak = peak_gib()
    started = time.perf_counter()
    convert(str(source), folder / "megatron", "megatron")
    convert(str(folder / "megatron"), folder / "hf", "hf", shard_bytes=shard_mb * 10**6)
    return [time.perf_counter() - started], {"GiB added": round(peak_gib() - initial_peak, 2)}


PARTS = {
    attention: (8000, 16_000, 32_000),
    output_layer: (1024, 4096, 16_384),
    rollout_file: (4000, 40_000),
    conversion: (20, 2000),
}

if __name__ == "__main__":
    harness.run_parts(__doc__, PARTS)
