"""How the parts grow with size, without GPUs. Give the name of one part, or none for all."""

import argparse
import json
import time
from pathlib import Path

import harness
import numpy as np
from harness import peak_gib

from megatron_rl import Config


def attention(folder: Path, tokens: int) -> harness.Measured:
    """A training step of a two-layer model on one sample."""
    from transformers import LlamaConfig

    import megatron_rl
    from megatron_rl.engine.verification.synthetic import save_random_model

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_attention_heads": 2,
        "vocab_size": 100,
    }
    save_random_model(
        LlamaConfig(num_hidden_layers=2, max_position_embeddings=tokens, **sizes), folder
    )
    rows = [{"prompt_ids": [1], "response_ids": [2] * (tokens - 1), "reward": 1}]
    (folder / "rollouts.jsonl").write_text(json.dumps(rows))
    train, rollout = megatron_rl.train, {"source": "file", "path": str(folder / "rollouts.jsonl")}
    before = peak_gib()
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
        "GiB added": round(peak_gib() - before, 2),
        "GiB of one dense score matrix": round(2 * 4 * tokens**2 / 2**30, 1),
    }


def output_layer(_: Path, targets: int) -> harness.Measured:
    """Forward and backward over a vocabulary of 151,936, with a hidden size of 64."""
    import torch

    from megatron_rl.config import ParallelConfig
    from megatron_rl.parallel.logprobs import Targets, vocab_parallel_scores
    from megatron_rl.parallel.world import joined_job, model_parallel

    hidden, weight = (
        torch.randn(rows, 64).mul_(0.3).requires_grad_() for rows in (targets, 151_936)
    )
    with joined_job() as control, model_parallel(ParallelConfig(), control):
        before, started = peak_gib(), time.perf_counter()
        index = np.arange(targets)
        vocab_parallel_scores(
            hidden, weight, Targets(index, index, hidden.device), 151_936, 1.0
        ).logprobs.sum().backward()
    added = {
        "GiB added": round(peak_gib() - before, 2),
        "GiB of full logits": round(4 * targets * 151_936 / 2**30, 1),
    }
    return [time.perf_counter() - started], added


def rollout_file(folder: Path, rows: int) -> harness.Measured:
    """Check, index and read a file whose groups are scattered all over it."""
    from megatron_rl import RolloutFiles

    row = {"prompt_ids": list(range(200)), "response_ids": list(range(800)), "reward": 1}
    with (folder / "rollouts.jsonl").open("w") as file:
        file.writelines(json.dumps(row | {"group_id": n % (rows // 8)}) + "\n" for n in range(rows))
    before, started = peak_gib(), time.perf_counter()
    assert sum(map(len, RolloutFiles(folder))) == rows
    size = round((folder / "rollouts.jsonl").stat().st_size / 2**30, 2)
    return [time.perf_counter() - started], {
        "GiB added": round(peak_gib() - before, 2),
        "GiB on disk": size,
    }


def conversion(folder: Path, shard_mb: int) -> harness.Measured:
    """SmolLM2-135M, 269 MB in bfloat16, to Megatron and back."""
    from megatron_rl.checkpoint.convert import convert
    from megatron_rl.checkpoint.source import ModelSource
    from megatron_rl.model.architecture import Architecture

    source = ModelSource.find(harness.MODEL).folder
    Architecture.read(source)
    before, started = peak_gib(), time.perf_counter()
    convert(str(source), folder / "megatron", "megatron")
    convert(str(folder / "megatron"), folder / "hf", "hf", shard_bytes=shard_mb * 10**6)
    return [time.perf_counter() - started], {"GiB added": round(peak_gib() - before, 2)}


PARTS = {
    attention: (8000, 16_000, 32_000),
    output_layer: (1024, 4096, 16_384),
    rollout_file: (4000, 40_000),
    conversion: (20, 2000),
}

if __name__ == "__main__":
    harness.run_parts(argparse.ArgumentParser(description=__doc__), PARTS)
