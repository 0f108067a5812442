"""What the benchmarks share: a process for each contender, and one way to report."""

import argparse
import json
import logging
import multiprocessing
import os
import resource
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT, BASELINE = Path(__file__).resolve().parents[2], "bf2819d"

Measured = tuple[list[float], dict[str, Any]]
"""The seconds of each repeat, and whatever else the contender has to say."""


class Result(NamedTuple):
    name: str
    seconds: list[float]
    details: dict[str, Any]
    peak_gib: float

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@contextmanager
def cpu_tuning(allowed: bool) -> Iterator[None]:
    """Unless it is allowed, runs and decoders that start within get none."""
    if allowed:
        yield
        return
    with (
        mock.patch("megatron_rl.parallel.world.tuned_for_cpu", nullcontext),
        mock.patch("megatron_rl.inference.embedded.decoder.lay_out_for_decoding"),
    ):
        yield


def parser(description: str) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    options.add_argument(
        "--model", default=MODEL, help="a folder with only a config.json gets random weights"
    )
    options.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options.add_argument("--repeats", type=int, default=3, help="timed, after one to warm up")
    options.add_argument(
        "--results", type=Path, help="a JSON file to put the figures in, for plot.py"
    )
    return options


@contextmanager
def parsed(options: argparse.ArgumentParser) -> Iterator[argparse.Namespace]:
    """The options, in which `model` names a model with weights."""
    values = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if [path.name for path in Path(values.model).glob("*")] == ["config.json"]:
            in_new_process(_save_random_model, values.model, folder)
            values.model = folder
        yield values


def run(name: str, contender: Callable[..., Measured], *arguments: Any) -> Result:
    """Calls `contender(scratch folder, *arguments)` in a new process, so that memory is its own."""
    result = Result(name, *in_new_process(_measure, contender, arguments))
    spread = f"({min(result.seconds):.2f} to {max(result.seconds):.2f})"
    print(f"{name:34} {result.median:7.2f} s {spread:20} {result.peak_gib:5.2f} GiB", flush=True)
    return result


def run_parts(
    options: argparse.ArgumentParser, parts: dict[Callable[..., Measured], tuple[int, ...]]
) -> None:
    """Each at each of its sizes, or just what the command line names."""
    options.add_argument("part", nargs="?", choices=[part.__name__ for part in parts])
    options.add_argument("--sizes", type=int, nargs="+")
    chosen = options.parse_args()
    for part, sizes in parts.items():
        for size in (chosen.sizes or sizes) if chosen.part in (None, part.__name__) else ():
            print("   ", run(f"{part.__name__}, {size:,}", part, size).details, flush=True)


def attribute(ours: Result, untuned: Result, peer: Result) -> None:
    """Less work carries over to GPUs. Tuning for CPUs does not."""
    less_work, tuning = peer.median / untuned.median, untuned.median / ours.median
    print(f"{less_work:.1f}x from less work, times {tuning:.1f}x from CPU tuning")


def conclude(work: str, ours: Result, peer: Result, results: Path | None) -> None:
    speed, memory = peer.median / ours.median, ours.peak_gib / peer.peak_gib
    print(f"{work}: {speed:.1f}x the speed of {peer.name}, in {memory:.2f}x the memory")
    if results:
        known = json.loads(results.read_text()) if results.exists() else {}
        known[work] = {each.name: [round(s, 2) for s in each.seconds] for each in (ours, peer)}
        results.write_text(json.dumps(known, indent=1) + "\n")


@contextmanager
def checked_out(commit: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
        yield Path(folder)


def peak_gib() -> float:
    """Of this process's memory so far."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def now() -> float:
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _save_random_model(shape: str, folder: str) -> None:
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    with torch.device("cuda" if has_gpu() else "cpu"):
        config = transformers.AutoConfig.from_pretrained(shape)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)


def _measure(
    contender: Callable[..., Measured], arguments: Any
) -> tuple[list[float], dict[str, Any], float]:
    warnings.simplefilter("ignore")
    import torch

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        seconds, details = contender(Path(folder), *arguments)
    peak = torch.cuda.max_memory_allocated() / 2**30 if has_gpu() else peak_gib()
    return seconds, details, peak
