"""The real model behind a stand-in server, and the requests that it refuses."""

import base64
import io
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from megatron_rl.checkpoint.peft import read_adapter
from megatron_rl.inference.embedded.decoder import Decoder
from megatron_rl.inference.engine import Request
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.lora.adapter import merged

# What a model's generation config may set, and a real server then applies unless told otherwise.
MODEL_DEFAULTS = {"top_p": 0.95, "top_k": 20, "repetition_penalty": 1.05}
# The servers' own limit on a sample, which is below a tiny model's.
LONGEST = 256


class Refusal(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message


class Model:
    """Samples a token at a time, so that a pause can come between any two."""

    def __init__(self, folder):
        self.folder, self.architecture = folder, Architecture.read(folder)
        self.decoder = Decoder(self.architecture, torch.float32, torch.device("cpu"), 1e8)
        self.load(folder)

    def load(self, folder):
        files = list(Path(folder).glob("*.safetensors"))
        if not files:
            raise Refusal(400, f"Cannot find any model weights with `{folder}`")
        for file in files:
            self.take(load_file(file).items())

    def load_adapter(self, folder):
        adapter, model = read_adapter(folder, self.architecture), self.architecture
        base = load_file(self.folder / "model.safetensors").items()
        self.take(merged(base, adapter.lora.table(model), adapter.factors(model)))

    def take(self, weights):
        try:
            self.decoder.load(weights)
        except (KeyError, RuntimeError) as error:
            raise Refusal(400, f"Failed to load weights: {error}") from error

    def check(self, ids, limit, settings):
        if not ids or not all(
            type(id_) is int and 0 <= id_ < self.architecture.vocab for id_ in ids
        ):
            raise Refusal(400, "the prompt is empty or out of vocabulary")
        if len(ids) + limit > LONGEST:
            raise Refusal(400, "the request exceeds the model's maximum context length")
        given = MODEL_DEFAULTS | settings
        assert given["top_p"] == given["repetition_penalty"] == 1
        assert given["top_k"] in (-1, 0) or (given["top_k"], limit) == (1, 1)  # a sign of life

    def next_token(self, ids, temperature, seed, untempered):
        request = Request(np.array(ids), 1, temperature, (), seed * LONGEST + len(ids))
        logits = []
        with self.decoder.model.lm_head.register_forward_hook(lambda *io: logits.append(io[2])):
            ((_, completion),) = self.decoder.advance([(0, request)])
        (token,), (logprob,) = completion.ids, completion.logprobs
        return token, logits[0].flatten().log_softmax(0)[token].item() if untempered else logprob

    def routes_as_npy(self, ids):
        """As vLLM sends them, which it cannot on a CPU."""
        request = Request(np.array(ids[:-1]), 1, 0.0, (), 0, routes=self.architecture.route_shape)
        ((_, completion),) = self.decoder.advance([(0, request)])
        np.save(file := io.BytesIO(), completion.routed_experts)
        return base64.b64encode(file.getvalue()).decode()
