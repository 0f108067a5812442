"""The embedded engine against Transformers' `generate`: a 512-token prompt, 8 responses of 64."""

import contextlib
import sys
from argparse import Namespace
from pathlib import Path

import harness
import numpy as np

PROMPT, RESPONSES, LENGTH = np.random.default_rng(0).integers(20, 5000, 512), 8, 64


def ours(_: Path, options: Namespace, tuned: bool) -> harness.Measured:
    import torch
    from safetensors.torch import load_file

    from megatron_rl.checkpoint.source import ModelSource
    from megatron_rl.inference.embedded.decoder import Decoder
    from megatron_rl.inference.engine import Completion, Request
    from megatron_rl.model.architecture import Architecture
    from megatron_rl.parallel.cpu_tuning import tuned_for_cpu

    folder = ModelSource.find(options.model).folder
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with harness.cpu_tuning(allowed=tuned):
        decoder = Decoder(Architecture.read(folder), getattr(torch, options.dtype), device, 2**32)
    for file in folder.glob("*.safetensors"):
        decoder.load(load_file(file).items())

    def generate(count: int, length: int, temperature: float) -> Completion:
        decoder.clear()  # or the prompt would be in the cache already
        requests = [(n, Request(PROMPT, length, temperature, (), n)) for n in range(count)]
        finished = decoder.advance(requests)
        while len(finished) < count:
            finished += decoder.advance([])
        return finished[0][1]

    with tuned_for_cpu() if tuned else contextlib.nullcontext():
        greedy = generate(1, 8, 0.0)
        marks = [harness.now()]
        for _ in range(options.repeats):
            generate(RESPONSES, LENGTH, 1.0)
            marks.append(harness.now())
    return np.diff(marks).tolist(), {"greedy": greedy.ids}


def transformers(_: Path, options: Namespace) -> harness.Measured:
    import torch
    from transformers import AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=options.dtype).to(device)
    model.generation_config.eos_token_id = None
    prompt = torch.tensor(PROMPT, device=device)[None]
    greedy = model.generate(prompt, max_new_tokens=8, do_sample=False)[0, len(PROMPT) :]
    marks = [harness.now()]
    for _ in range(options.repeats):
        model.generate(
            prompt, max_new_tokens=LENGTH, do_sample=True, top_k=0, num_return_sequences=RESPONSES
        )
        marks.append(harness.now())
    return np.diff(marks).tolist(), {"greedy": greedy.tolist()}


def main(options: Namespace) -> None:
    own = harness.run("megatron_rl", ours, options, True)
    peer = harness.run("Transformers' generate", transformers, options)
    if options.dtype == "float32" and own.details != peer.details:
        sys.exit(f"the greedy tokens differ: {own.details} and {peer.details}")
    if not harness.has_gpu():
        harness.attribute(own, harness.run("without CPU tuning", ours, options, False), peer)
    harness.conclude("generation, 512 + 8 x 64", own, peer, options.results)


if __name__ == "__main__":
    with harness.parsed(harness.parser(__doc__)) as parsed:
        main(parsed)
