"""The code that the benchmarks share: common options, process isolation and printing.

A contender is one of the things that a benchmark compares. It is a function that takes a scratch
folder and further arguments, and returns a `Measurement`. A peer is the contender that this
project is compared with, such as TRL's trainer.
"""

import argparse
import json
import logging
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROOT = Path(__file__).resolve().parents[2]

Measurement = tuple[list[float], dict[str, Any]]
"""A contender returns the seconds of each timed repeat, and any other findings by name."""

Contender = Callable[..., Measurement]


class Result(NamedTuple):
    """One contender's times, other findings and peak memory."""

    name: str
    seconds: list[float]
    details: dict[str, Any]
    peak_gib: float
    """The peak is that of allocated GPU memory if there is a GPU, and else of resident memory."""

    @property
    def median(self) -> float:
        """Return the median time of the repeats, in seconds."""
        return statistics.median(self.seconds)


@contextmanager
def cpu_tuning(enabled: bool) -> Iterator[None]:
    """Turn `parallel/cpu_tuning.py` on or off for the runs and decoders that start in the block."""
    if enabled:
        yield
        return
    with (
        mock.patch("megatron_rl.parallel.world.tuned_for_cpu", nullcontext),
        mock.patch("megatron_rl.inference.embedded.decoder.lay_out_for_decoding"),
    ):
        yield


def model_parser(description: str) -> argparse.ArgumentParser:
    """Return a parser with the options `--model`, `--dtype`, `--repeats` and `--results`."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument(
        "--model",
        default=MODEL,
        help="a hub id or a folder; a folder with only a config.json gets random weights",
    )
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument(
        "--repeats", type=int, default=3, help="the number of timed repeats, after one to warm up"
    )
    parser.add_argument("--results", type=Path, help="a JSON file to add the times to, for plot.py")
    return parser


@contextmanager
def parse_with_weights(parser: argparse.ArgumentParser) -> Iterator[argparse.Namespace]:
    """Parse the command line, and yield options whose `model` is sure to have weights.

    If `--model` is a folder with only a `config.json`, it is replaced by a temporary folder with
    random weights of that shape, which lasts until the block ends.
    """
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if [path.name for path in Path(options.model).glob("*")] == ["config.json"]:
            in_new_process(_save_random_model, options.model, folder)
            options.model = folder
        yield options


def run(name: str, contender: Contender, *arguments: Any) -> Result:
    """Run a contender in a new process, and print a line with its time and peak memory.

    The new process keeps one contender's memory from counting towards another's peak.

    Args:
        name: The label of the printed line and of the result.
        contender: The function to call, as `contender(scratch_folder, *arguments)`.
        *arguments: The contender's further arguments, which must be picklable.
    """
    result = Result(name, *in_new_process(_measure, contender, arguments))
    print_result(result)
    return result


def print_result(result: Result) -> None:
    """Print a result's median, least and greatest time, and its peak memory, on one line."""
    spread = f"({min(result.seconds):.2f} to {max(result.seconds):.2f})"
    print(
        f"{result.name:34} {result.median:7.2f} s {spread:20} {result.peak_gib:5.2f} GiB",
        flush=True,
    )


def pool_repeats(results: Sequence[Result]) -> Result:
    """Combine several runs of a contender: all of their times, and the first run's other fields."""
    seconds = [repeat for result in results for repeat in result.seconds]
    return results[0]._replace(seconds=seconds)


def run_parts(description: str, parts: dict[Contender, tuple[int, ...]]) -> None:
    """Run the part of a benchmark that the command line names, or all parts, at several sizes.

    Args:
        description: The text that `--help` shows.
        parts: Maps each part to its default sizes, which `--sizes` overrides. A part is a
            contender that takes a size, and the command line names it by its function's name.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("part", nargs="?", choices=[part.__name__ for part in parts])
    parser.add_argument("--sizes", type=int, nargs="+", help="the sizes to run the part at")
    options = parser.parse_args()
    for part, default_sizes in parts.items():
        if options.part not in (None, part.__name__):
            continue
        for size in options.sizes or default_sizes:
            result = run(f"{part.__name__}, {size:,}", part, size)
            print("   ", result.details, flush=True)


def print_speedup_factors(tuned: Result, untuned: Result, peer: Result) -> None:
    """Print how much of the speed-up over a peer is from less work, and how much from CPU tuning.

    Only the first factor can carry over to a GPU.

    Args:
        tuned: This project's result with its CPU tuning.
        untuned: This project's result without its CPU tuning.
        peer: The peer's result for the same work.
    """
    less_work = peer.median / untuned.median
    tuning = untuned.median / tuned.median
    print(f"{less_work:.1f}x from less work, times {tuning:.1f}x from CPU tuning")


def print_comparison(work: str, result: Result, peer: Result, results_file: Path | None) -> None:
    """Print this project's speed and memory as multiples of a peer's.

    Args:
        work: A short description of what was timed.
        result: This project's result.
        peer: The peer's result.
        results_file: If given, both contenders' times are added to this JSON file, for `plot.py`.
    """
    speed = peer.median / result.median
    memory = result.peak_gib / peer.peak_gib
    print(f"{work}: {speed:.1f}x the speed of {peer.name}, in {memory:.2f}x the memory")
    if results_file:
        saved = json.loads(results_file.read_text()) if results_file.exists() else {}
        saved[work] = {
            contender.name: [round(seconds, 2) for seconds in contender.seconds]
            for contender in (result, peer)
        }
        results_file.write_text(json.dumps(saved, indent=1) + "\n")


def read_jsonl(path: Path) -> list[Any]:
    """Return the value on each line of a JSON Lines file."""
    return [json.loads(line) for line in path.read_text().splitlines()]


def peak_gib() -> float:
    """Return the most resident memory that this process has used so far, in GiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def now() -> float:
    """Wait for any queued GPU work to finish, and then return `time.perf_counter()`."""
    import torch

    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def has_gpu() -> bool:
    """Return whether torch can use a CUDA device."""
    import torch

    return torch.cuda.is_available()


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, computed in a new interpreter without progress bars."""
    os.environ.update(HF_HUB_DISABLE_PROGRESS_BARS="1", TRANSFORMERS_VERBOSITY="error")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL's trainers would send some.
    # On a GPU, Transformers would download kernels from the Hub, and fail on a machine without it.
    os.environ.setdefault("USE_HUB_KERNELS", "NO")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _save_random_model(config_folder: str, folder: str) -> None:
    """Save a model with random weights and a one-token tokenizer, given only its config."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models

    torch.manual_seed(0)
    with torch.device("cuda" if has_gpu() else "cpu"):
        config = transformers.AutoConfig.from_pretrained(config_folder)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<end>": 0}, unk_token="<end>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.save_pretrained(folder)


def _measure(contender: Contender, arguments: Any) -> tuple[list[float], dict[str, Any], float]:
    """Call a contender with its output silenced, and add its peak memory to what it returns."""
    warnings.simplefilter("ignore")
    import torch

    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(None):
        seconds, details = contender(Path(folder), *arguments)
    peak = torch.cuda.max_memory_allocated() / 2**30 if has_gpu() else peak_gib()
    return seconds, details, peak
