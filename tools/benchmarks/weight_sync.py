"""Measure how the ranks share a weight sync by disk and an export, for a random model of 1.1 GB.

    python tools/benchmarks/weight_sync.py --server-command '...' parallel.tensor=8

Eight ranks train for two steps on samples from SGLang. The peer is an export in which rank 0
gathers and writes every weight. The script then estimates a sync of the large recipes' models.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import harness
import psutil

RANKS = 8
VOCAB = 16384
# The estimate assumes that one rank writes this fast, and that the file system keeps up.
BYTES_PER_SECOND = 1e9
RANKS_BY_MODEL = {"qwen3-30b-a3b": 16, "qwen3-235b-a22b": 128}


def save_model_and_prompts(scratch: Path) -> int:
    """Write a random Qwen3 in float32 and a file of prompts, and return the model's size."""
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    config = transformers.Qwen3Config(
        vocab_size=VOCAB,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=20,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=64,
        eos_token_id=0,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(scratch / "model")
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCAB)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
    tokenizer.save_pretrained(scratch / "model")
    (scratch / "prompts.jsonl").write_text('{"prompt": "5 6 7"}\n{"prompt": "8 9"}\n')
    return 4 * model.num_parameters()


def digit_sum(completions: list[str], **_: Any) -> list[float]:
    """Reward each completion with the sum of its digits, which differs within a group."""
    return [sum(int(digit) for digit in text if digit.isdigit()) for text in completions]


@contextlib.contextmanager
def measuring(kind: str, log: Path) -> Iterator[None]:
    """Append the block's time and traffic on this rank to a file.

    The kernel counts the bytes that the process writes to files and sockets together.
    """
    import torch.distributed as dist

    received = 0

    def count_one(tensor: Any, *arguments: Any) -> Any:
        nonlocal received
        received += tensor.nbytes
        return receive(tensor, *arguments)

    def count_batch(messages: list[Any]) -> Any:
        nonlocal received
        received += sum(message.tensor.nbytes for message in messages if message.op is dist.irecv)
        return exchange(messages)

    receive = dist.recv
    exchange = dist.batch_isend_irecv
    process = psutil.Process()
    written_before = process.io_counters().write_chars
    started = time.perf_counter()
    with mock.patch.multiple(dist, recv=count_one, batch_isend_irecv=count_batch):
        yield
    line = {
        "kind": kind,
        "seconds": time.perf_counter() - started,
        "out": process.io_counters().write_chars - written_before,
        "in": received,
    }
    with log.open("a") as file:
        file.write(json.dumps(line) + "\n")


def train_on_this_rank(scratch: Path, overrides: list[str]) -> None:
    """Train under torchrun, and measure every sync and export, and the peer's export."""
    import megatron_rl
    from megatron_rl.checkpoint import atomic
    from megatron_rl.checkpoint.hf import write_model
    from megatron_rl.config.loading import load_config
    from megatron_rl.engine.publishing.publisher import Publisher
    from megatron_rl.orchestrator.exporter import Exporter

    log = scratch / f"rank_{os.environ['RANK']}.jsonl"
    write = Publisher._write
    export = Exporter.export

    def measured_write(publisher: Any, *arguments: Any, **options: Any) -> Any:
        # The optimizer's all-gather belongs to training, whose next pass would otherwise do it.
        publisher._reader._finish_update()
        with measuring("export" if options.get("is_durable") else "disk sync", log):
            return write(publisher, *arguments, **options)

    def export_both_ways(exporter: Exporter, *arguments: Any) -> None:
        export(exporter, *arguments)
        with (
            measuring("export by rank 0 alone", log),
            atomic.new_folder(scratch / "peer") as folder,
            exporter._engine.weights() as tensors,
        ):
            write_model(folder, tensors, exporter._side_files)

    with (
        mock.patch.object(Publisher, "_write", measured_write),
        mock.patch.object(Exporter, "export", export_both_ways),
    ):
        megatron_rl.train(load_config(str(scratch / "config.yaml"), overrides))


def print_measurements(scratch: Path, model_bytes: int) -> None:
    """Print the busiest rank's traffic as a share of the model, and how well SGLang agrees."""
    lines = [line for log in scratch.glob("rank_*.jsonl") for line in harness.read_jsonl(log)]
    print(f"the busiest of {RANKS} ranks, in shares of the model's {model_bytes / 1e9:.2f} GB:")
    for kind in dict.fromkeys(line["kind"] for line in lines):
        seconds, sent, received = (
            max(line[field] for line in lines if line["kind"] == kind)
            for field in ("seconds", "out", "in")
        )
        print(
            f"{kind:24} {sent / model_bytes:.3f} written and sent, "
            f"{received / model_bytes:.3f} received, {seconds:.1f} s"
        )
    for step in harness.read_jsonl(scratch / "run" / "metrics.jsonl"):
        print(
            f"step {step['step']}: gradient norm {step['grad_norm']:.2f}, importance ratios from "
            f"{step['is_ratio_min']:.5f} to {step['is_ratio_max']:.5f}"
        )


def print_estimates() -> None:
    """Print how long the busiest rank would write in a disk sync of each large model."""
    import torch

    from megatron_rl.engine.publishing import parts
    from megatron_rl.model.architecture import Architecture

    for name, ranks in RANKS_BY_MODEL.items():
        model = Architecture.read(harness.ROOT / "tools" / "models" / name)
        files = parts.cut_into_files(
            parts.model_parts(model, model.storage, torch.bfloat16, [], {}), ranks
        )
        written = Counter[int]()
        writers = parts.choose_writers(files, ranks, lambda _: Counter())
        for file, writer in zip(files, writers, strict=True):
            written[writer] += parts.total_bytes(file)
        print(
            f"estimate for {name} on {ranks} ranks: {max(written.values()) / BYTES_PER_SECOND:.1f} "
            f"s, against {written.total() / BYTES_PER_SECOND:.0f} s for rank 0 alone"
        )


def main() -> None:
    """Start the ranks and print what they measured, or be one of those ranks."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--server-command", help="the command that starts SGLang")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("overrides", nargs="*", help="changes to the config, as KEY=VALUE")
    options = parser.parse_args()
    if options.scratch:
        train_on_this_rank(options.scratch, options.overrides)
        return
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        model_bytes = harness.in_new_process(save_model_and_prompts, scratch)
        config = {
            "output_dir": str(scratch / "run"),
            "model": {"path": str(scratch / "model"), "dtype": "float32"},
            "data": {"path": str(scratch / "prompts.jsonl")},
            "rewards": [f"{Path(__file__).resolve()}:digit_sum"],
            "rollout": {
                "source": "sglang",
                "groups_per_step": 1,
                "group_size": 4,
                "max_new_tokens": 8,
            },
            "server": {"command": options.server_command},
            "optimizer": {"lr": 1e-3},  # One update then changes every logprob visibly.
            "train": {"steps": 2},
            "checkpoint": {"every": 0},
        }
        (scratch / "config.yaml").write_text(json.dumps(config))
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        torchrun += ["--local-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
        subprocess.run([*torchrun, __file__, "--scratch", folder, *options.overrides], check=True)
        print_measurements(scratch, model_bytes)
    print_estimates()


if __name__ == "__main__":
    main()
