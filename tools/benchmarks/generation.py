"""Time the embedded sampler against Transformers' `generate`.

Both sample 8 responses of 64 tokens to one prompt of 512 tokens.
"""

import contextlib
import sys
from argparse import Namespace
from pathlib import Path

import harness
import numpy as np

PROMPT = np.random.default_rng(0).integers(20, 5000, 512)
RESPONSE_COUNT = 8
RESPONSE_TOKENS = 64
CACHE_BYTES = 2**32


def time_megatron_rl(_: Path, options: Namespace, tuned: bool) -> harness.Measurement:
    """Time the embedded sampler's decoder, with the project's CPU tuning if `tuned` is set.

    Returns:
        The times, and eight greedily decoded tokens to compare with the peer's.
    """
    import torch
    from safetensors.torch import load_file

    from megatron_rl.checkpoint.source import ModelSource
    from megatron_rl.inference.embedded.decoder import Decoder
    from megatron_rl.inference.engine import Completion, Request
    from megatron_rl.model.architecture import Architecture
    from megatron_rl.parallel.cpu_tuning import tuned_for_cpu

    folder = ModelSource.find(options.model).folder
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with harness.cpu_tuning(enabled=tuned):
        decoder = Decoder(
            Architecture.read(folder), getattr(torch, options.dtype), device, CACHE_BYTES
        )
    for file in folder.glob("*.safetensors"):
        decoder.load(load_file(file).items())

    def generate(count: int, length: int, temperature: float) -> Completion:
        decoder.clear()  # Otherwise a repeat would find the prompt in the prefix cache.
        requests = [
            (number, Request(PROMPT, length, temperature, (), number)) for number in range(count)
        ]
        finished = decoder.advance(requests)
        while len(finished) < count:
            finished += decoder.advance([])
        return finished[0][1]

    with tuned_for_cpu() if tuned else contextlib.nullcontext():
        greedy = generate(1, 8, 0.0)
        timestamps = [harness.now()]
        for _ in range(options.repeats):
            generate(RESPONSE_COUNT, RESPONSE_TOKENS, 1.0)
            timestamps.append(harness.now())
    return np.diff(timestamps).tolist(), {"greedy": greedy.ids}


def time_transformers(_: Path, options: Namespace) -> harness.Measurement:
    """Time Transformers' `generate`, and also report eight greedily decoded tokens."""
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)
    model.generation_config.eos_token_id = None
    prompt = torch.tensor(PROMPT, device=device)[None]
    greedy = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, len(PROMPT) :]
    timestamps = [harness.now()]
    for _ in range(options.repeats):
        model.generate(
            prompt,
            max_new_tokens=RESPONSE_TOKENS,
            do_sample=True,
            top_k=0,
            num_return_sequences=RESPONSE_COUNT,
        )
        timestamps.append(harness.now())
    return np.diff(timestamps).tolist(), {"greedy": greedy.tolist()}


def main() -> None:
    """Time both samplers and print the ratio. In float32, fail if their greedy tokens differ."""
    with harness.parse_with_weights(harness.model_parser(__doc__)) as options:
        result = harness.run("megatron_rl", time_megatron_rl, options, True)
        peer = harness.run("Transformers' generate", time_transformers, options)
        if options.dtype == "float32" and result.details != peer.details:
            sys.exit(f"the samplers' greedy tokens differ: {result.details} and {peer.details}")
        if not harness.has_gpu():
            untuned = harness.run("without CPU tuning", time_megatron_rl, options, False)
            harness.print_speedup_factors(result, untuned, peer)
        harness.print_comparison("generation, 512 + 8 x 64", result, peer, options.results)


if __name__ == "__main__":
    main()
