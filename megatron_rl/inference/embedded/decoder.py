"""A Transformers model that samples many requests at once, which come and go as they please."""

import functools
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.inference.embedded.attention import IMPLEMENTATION, Pass
from megatron_rl.inference.embedded.blocks import Piece
from megatron_rl.inference.embedded.kv_cache import KVCache
from megatron_rl.inference.embedded.sampling import sample
from megatron_rl.inference.embedded.states import Continuation, Moves, Track
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.model.architecture import Architecture
from megatron_rl.parallel.cpu_tuning import lay_out_for_decoding

MAX_SEQUENCES, MAX_TOKENS_A_PASS = 512, 1024
# How long a new request waits at most, when no running one ends.
PASSES_A_CALL = 8


class _Sequence:
    def __init__(self, number: int, request: Request) -> None:
        self.number, self.request = number, request
        self.tokens: list[int] = request.ids.tolist()
        self.logprobs: list[float] = []
        self.allowed: list[np.ndarray | None] = []
        self.random = np.random.default_rng(request.seed)
        self.slots, self.cached = np.zeros(0, np.int64), 0
        self.track: Track | None = None
        """If the model has recurrent layers."""

    def is_finished(self, tokenizer: Tokenizer | None) -> bool:
        request, length = self.request, len(self.logprobs)
        if length == request.max_new_tokens or self.tokens[-1] in request.stop_ids:
            return True
        if not request.stop:
            return False
        assert tokenizer is not None
        return tokenizer.ends_with_stop(self.tokens[-length:], request.stop)


class Decoder:
    """Starts without weights: the trainer sends its own. Only stop strings need the tokenizer."""

    def __init__(
        self,
        model: Architecture,
        dtype: torch.dtype,
        device: torch.device,
        cache_bytes: float,
        tokenizer: Tokenizer | None = None,
    ) -> None:
        self._architecture, self._cache_bytes, self._tokenizer = model, cache_bytes, tokenizer
        with no_init_weights(), device:
            self.model = AutoModelForCausalLM.from_config(
                model.config_for_logits(), dtype=dtype, attn_implementation=IMPLEMENTATION
            )
        self.model.tie_weights()
        self.model.eval()
        layers = self.model.model.layers
        lay_out_for_decoding(layers)
        self._weights = model.storage.views(self.model.state_dict())
        self._chosen: list[Tensor] = []
        """For each MoE layer so far in this pass, [tokens, choices]."""
        self.clear()
        if experts := model.experts:
            for layer in layers[model.route_shape.dense_layers :]:
                router = layer.mlp.get_submodule(experts.router_name)
                router.register_forward_hook(lambda _, __, gated: self._chosen.append(gated[2]))
        for number, mixer in self._cache.states.mixers.items():
            module = mixer.module_in(layers[number])
            module.forward = functools.partial(self._recur, number, module)

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Under Hugging Face's names. What the cache holds is then stale, until `clear`."""
        for name, tensor in weights:
            self._weights[name].copy_(tensor)

    def tensors(self) -> list[Tensor]:
        """All that `load` fills, each once, and contiguous for a collective."""
        distinct = {each.data_ptr(): each for each in self.model.state_dict().values()}
        return [each if each.is_contiguous() else each.t() for each in distinct.values()]

    def clear(self) -> None:
        """Drop every request, and give the cache's memory back."""
        model = self.model
        self._cache = KVCache(self._architecture, model.dtype, model.device, self._cache_bytes)
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []

    @torch.inference_mode()
    def advance(self, new: Iterable[tuple[int, Request]]) -> list[tuple[int, Completion]]:
        """Take these numbered requests in, sample a few tokens, and return those that ended."""
        self._waiting.extend(_Sequence(number, request) for number, request in new)
        for _ in range(PASSES_A_CALL):
            self._admit()
            if self._running and (finished := self._pass()):
                return [(sequence.number, self._finish(sequence)) for sequence in finished]
        return []

    def _admit(self) -> None:
        """A sequence gets room for its longest response at once, so none is ever put out."""
        while self._waiting and len(self._running) < MAX_SEQUENCES:
            sequence = self._waiting[0]
            prompt = sequence.request.ids
            length = len(prompt) + sequence.request.max_new_tokens - 1
            if (room := self._cache.reserve(prompt, length, must=not self._running)) is None:
                return
            sequence.slots, sequence.cached = room
            if self._cache.states.mixers:
                sequence.track = Track(self._cache.states, *room, len(prompt))
            self._cache.remember(prompt, sequence.slots)
            self._running.append(self._waiting.popleft())

    def _pass(self) -> list[_Sequence]:
        """One forward pass, over a token of each response and the prompts that wait longest."""
        tokens: list[int] = []
        depths: list[int] = []
        pieces, rows, sampling = [], [], {}
        # In the order of admission, so a shared prefix is computed before any sharer reads it.
        for sequence in self._running:
            start = sequence.cached
            stop = min(len(sequence.tokens), start + MAX_TOKENS_A_PASS - len(tokens))
            if sequence.track:
                stop = int(min(stop, sequence.track.limit(start)))
            if stop == start:
                continue
            if sequence.track:
                rows.append(sequence.track.advance(stop))
            tokens += sequence.tokens[start:stop]
            depths += range(start, stop)
            pieces.append(Piece(sequence.slots[:stop], stop - start))
            sequence.cached = stop
            if stop == len(sequence.tokens):
                sampling[len(tokens) - 1] = sequence

        device = self.model.device
        this_pass = Pass(pieces, self._cache, self._architecture, self.model.dtype)
        if rows:
            states, sizes = self._cache.states, np.array([piece.size for piece in pieces])
            self._moves = Moves(sizes, np.array(rows), states.taps, device)
            states.awaited -= {target for _, target in rows}
        self._chosen.clear()
        logits = self.model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([depths], device=device),
            logits_to_keep=torch.tensor(list(sampling), dtype=torch.int64, device=device),
            use_cache=False,
            cached_pass=this_pass,
        ).logits[0]
        if self._chosen:
            routes = self._cache.routes
            routes[this_pass.written] = torch.stack(self._chosen, dim=1).to(routes.dtype)

        sequences = list(sampling.values())
        requests, uniforms = [s.request for s in sequences], [s.random.random() for s in sequences]
        for sequence, drawn in zip(sequences, sample(logits, requests, uniforms), strict=True):
            sequence.tokens.append(drawn.token)
            sequence.logprobs.append(drawn.logprob)
            if sequence.request.wants_mask:
                sequence.allowed.append(drawn.allowed)
        return [sequence for sequence in sequences if sequence.is_finished(self._tokenizer)]

    def _recur(self, layer: int, module: Any, hidden_states: Tensor, **_: Any) -> Tensor:
        states = self._cache.states
        going_on = Continuation(self._moves, *states.layers[layer])
        return states.mixers[layer].decode(module, hidden_states[0], going_on)[None]

    def _finish(self, sequence: _Sequence) -> Completion:
        self._running.remove(sequence)
        if sequence.track:
            sequence.track.finish(sequence.cached)
        self._cache.remember(np.array(sequence.tokens[:-1]), sequence.slots)
        self._cache.release(sequence.slots)
        request, computed = sequence.request, sequence.slots[: len(sequence.tokens) - 1]
        return Completion(
            sequence.tokens[len(request.ids) :],
            sequence.logprobs,
            sampling_mask=SamplingMask.of(sequence.allowed) if request.wants_mask else None,
            routed_experts=self._cache.routes[computed].cpu().numpy() if request.routes else None,
        )
