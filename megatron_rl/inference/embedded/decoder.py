"""The embedded engine's decoder: continuous batching on top of a Transformers model."""

import functools
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.sampling_mask import SamplingMask
from megatron_rl.inference.embedded.attention import PassAttention, run_indexer
from megatron_rl.inference.embedded.blocks import Piece
from megatron_rl.inference.embedded.images import (
    DecoderImages,
    PassSpan,
    PromptImages,
    inputs_with_images,
)
from megatron_rl.inference.embedded.joint_projections import join_projections
from megatron_rl.inference.embedded.kv_cache import KVCache
from megatron_rl.inference.embedded.language_model import language_model
from megatron_rl.inference.embedded.sampling import sample
from megatron_rl.inference.embedded.states import RecurrentLayerPass, StateTracker, StateTransitions
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.vision.encoder import FrozenTower
from megatron_rl.parallel.cpu_tuning import lay_out_for_decoding
from megatron_rl.runtime.errors import UserError

MAX_SEQUENCES = 512
MAX_TOKENS_PER_PASS = 1024
# `advance` returns after this many forward passes at the latest, so that new requests can join.
MAX_PASSES_PER_CALL = 8
# cuDNN is left out. It takes about 50 ms to plan for a new shape, and nearly every pass has one.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class _Sequence:
    """A request that is waiting or running, with the tokens sampled for it so far."""

    def __init__(self, number: int, request: Request, images: PromptImages | None) -> None:
        self.number = number
        self.request = request
        self.images = images
        self.prompt_keys = images.prefix_keys if images else request.ids
        """The KV cache knows the prompt by these numbers, which tell different images apart."""
        self.last_visible = images.last_visible if images else None
        self.tokens: list[int] = request.ids.tolist()
        self.logprobs: list[float] = []
        self.allowed_ids: list[np.ndarray | None] = []
        self.random = np.random.default_rng(request.seed)
        self.slots = np.zeros(0, np.int64)
        """This array gives the KV cache's slot for each position of the sequence."""
        self.cached = 0
        """The cache holds the keys and values of this many leading tokens."""
        self.track: StateTracker | None = None
        """The track locates the sequence's recurrent state, if the model has recurrent layers."""

    def is_finished(self, tokenizer: Tokenizer | None) -> bool:
        """Return whether the response has reached its length limit, a stop id or a stop string."""
        request = self.request
        response_length = len(self.logprobs)
        if response_length == request.max_new_tokens or self.tokens[-1] in request.stop_ids:
            return True
        if not request.stop:
            return False
        assert tokenizer is not None
        return tokenizer.ends_with_stop(self.tokens[-response_length:], request.stop)


class Decoder:
    """A whole model on one device that samples many requests at once, with a shared prefix cache.

    Requests join and leave between any two forward passes. The decoder starts with uninitialised
    weights, so call `load` first. Then call `advance` until every request has been returned.

    Args:
        model: The architecture of the model.
        dtype: The dtype of the weights and the KV cache.
        device: The device that holds both.
        cache_bytes: The size limit of the KV cache. One request that needs more still runs, alone.
        tokenizer: The model's tokenizer. Only requests with stop strings need it.
        tower: The vision tower of the model's folder. Only requests with images need it.
    """

    def __init__(
        self,
        model: Architecture,
        dtype: torch.dtype,
        device: torch.device,
        cache_bytes: float,
        tokenizer: Tokenizer | None = None,
        tower: FrozenTower | None = None,
    ) -> None:
        self._architecture = model
        self._cache_bytes = cache_bytes
        self._tokenizer = tokenizer
        self.model = language_model(model, dtype, device)
        layers = self.model.model.layers
        lay_out_for_decoding(layers)
        join_projections(layers)
        self._weights = model.storage.views(self.model.state_dict())
        self._images = DecoderImages(model, tower, dtype, device) if tower else None
        self._tower_weights = self._images.weights if self._images else {}
        self._weights |= self._tower_weights
        self._chosen_experts: list[Tensor] = []
        """Each MoE layer appends its routes here during a pass, with shape [tokens, choices]."""
        self.clear()
        for module in layers.modules():
            if type(module).__name__.endswith("Router"):
                module.register_forward_hook(self._record_routes)
        # Recurrent parts and indexers must keep their state in our cache, so they are replaced.
        for index, (number, part) in enumerate(self._cache.states.parts):
            module = part.hf_module(layers[number])
            module.forward = functools.partial(self._forward_recurrent_part, index, module)
        for number, attention in model.attentions.items():
            if attention.indexer and not attention.indexer.is_shared:
                module = layers[number].self_attn.indexer
                module.forward = functools.partial(run_indexer, attention.indexer, module)

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Copy tensors into the model, given as pairs of a Hugging Face name and a tensor.

        Anything in the KV cache was computed with the old weights, so call `clear` before sampling.
        """
        for name, tensor in weights:
            self._weights[name].copy_(tensor)

    def tensors(self) -> list[Tensor]:
        """Return the memory of all the model's weights as flat tensors, for a broadcast.

        Weights that are tied or joined have their memory in common, and it appears once.
        """
        weights = self.model.state_dict() | self._tower_weights
        by_address = {tensor.untyped_storage().data_ptr(): tensor for tensor in weights.values()}
        return [
            tensor.new_empty(0).set_(tensor.untyped_storage()) for tensor in by_address.values()
        ]

    def clear(self) -> None:
        """Drop every waiting and running request, and free the memory of the KV cache."""
        model = self.model
        self._cache = KVCache(self._architecture, model.dtype, model.device, self._cache_bytes)
        self._waiting: deque[_Sequence] = deque()
        self._running: list[_Sequence] = []
        if self._images:
            self._images.clear()

    @torch.inference_mode()
    @sdpa_kernel(ATTENTION_KERNELS)
    def advance(self, new: Iterable[tuple[int, Request]]) -> list[tuple[int, Completion]]:
        """Queue new requests, and decode until a request finishes or a few passes have run.

        Args:
            new: The requests to add, each with a number that the caller chooses to identify it.

        Returns:
            The number and the completion of each request that has finished. There may be none.
        """
        for number, request in new:
            self._waiting.append(_Sequence(number, request, self._images_of(request)))
        for _ in range(MAX_PASSES_PER_CALL):
            self._admit_waiting()
            if self._running and (finished := self._decode_once()):
                return [(sequence.number, self._finish(sequence)) for sequence in finished]
        return []

    def _images_of(self, request: Request) -> PromptImages | None:
        if not request.images:
            return None
        if self._images is None:
            raise UserError("cannot sample: the prompt has images, and the model has no tower")
        return self._images.of_request(request)

    def _admit_waiting(self) -> None:
        """Start waiting requests in order of arrival, for as long as the cache has room.

        A request reserves the slots for its longest possible response, so none is ever preempted.
        """
        while self._waiting and len(self._running) < MAX_SEQUENCES:
            sequence = self._waiting[0]
            prompt = sequence.prompt_keys
            # The last sampled token is never fed to the model, and so needs no slot.
            length = len(prompt) + sequence.request.max_new_tokens - 1
            reservation = self._cache.reserve(prompt, length, force=not self._running)
            if reservation is None:
                return
            sequence.slots, sequence.cached = reservation
            if self._cache.states.parts:
                sequence.track = StateTracker(self._cache.states, *reservation, len(prompt))
            self._cache.remember(prompt, sequence.slots)
            self._running.append(self._waiting.popleft())

    def _decode_once(self) -> list[_Sequence]:
        """Run one forward pass, sample the next tokens, and return the sequences that finished.

        The pass takes each running sequence's uncomputed tokens, up to `MAX_TOKENS_PER_PASS` in
        all. That is one token for a sequence in its response, and a chunk for one in its prompt.
        """
        tokens: list[int] = []
        spans: list[PassSpan] = []
        pieces: list[Piece] = []
        state_rows: list[tuple[int, int]] = []
        sequence_by_logit_index: dict[int, _Sequence] = {}
        # The order of admission ensures that a shared prefix is computed before it is read.
        for sequence in self._running:
            start = sequence.cached
            stop = min(len(sequence.tokens), start + MAX_TOKENS_PER_PASS - len(tokens))
            if sequence.track:
                stop = int(min(stop, sequence.track.limit(start)))
            if stop <= start:
                continue
            visible = sequence.last_visible
            if visible is not None:  # Tokens that attend to later ones must share their pass.
                stop = int(visible[stop - 1]) + 1
                visible = visible[start:stop]
            if sequence.track:
                state_rows.append(sequence.track.advance(stop))
            tokens += sequence.tokens[start:stop]
            spans.append(PassSpan(sequence.images, start, stop))
            pieces.append(Piece(sequence.slots[:stop], stop - start, visible))
            sequence.cached = stop
            if stop == len(sequence.tokens):
                sequence_by_logit_index[len(tokens) - 1] = sequence

        device = self.model.device
        this_pass = PassAttention(pieces, self._cache, self._architecture, self.model.dtype)
        if state_rows:
            states = self._cache.states
            sizes = np.array([piece.size for piece in pieces])
            self._moves = StateTransitions(sizes, np.array(state_rows), device)
            states.unwritten -= {written_row for _, written_row in state_rows}
        self._chosen_experts.clear()
        logit_indices = list(sequence_by_logit_index)
        logits = self.model(
            **self._inputs(tokens, spans),
            logits_to_keep=torch.tensor(logit_indices, dtype=torch.int64, device=device),
            use_cache=False,
            cached_pass=this_pass,
        ).logits[0]
        if self._chosen_experts:
            # Routes are cached beside keys and values, since a shared prefix is not recomputed.
            routes = self._cache.routes
            routes[this_pass.written] = torch.stack(self._chosen_experts, dim=1).to(routes.dtype)
        return self._append_next_tokens(list(sequence_by_logit_index.values()), logits)

    def _inputs(self, tokens: list[int], spans: list[PassSpan]) -> dict[str, Any]:
        """Return the model's inputs for a pass: its tokens or their embeddings, and positions."""
        device = self.model.device
        ids = torch.tensor([tokens], device=device)
        if self._images and any(span.images for span in spans):
            inputs = inputs_with_images(self.model.get_input_embeddings()(ids), spans, self._images)
            # Qwen4 embeds n-grams of these ids, and the other families ignore them.
            return inputs | {"ple_input_ids": ids}
        positions = [position for _, start, stop in spans for position in range(start, stop)]
        return {"input_ids": ids, "position_ids": torch.tensor([positions], device=device)}

    def _append_next_tokens(self, sequences: list[_Sequence], logits: Tensor) -> list[_Sequence]:
        """Sample a token for each sequence from its row of logits, and return the finished ones."""
        requests = [sequence.request for sequence in sequences]
        uniforms = [sequence.random.random() for sequence in sequences]
        for sequence, sampled in zip(sequences, sample(logits, requests, uniforms), strict=True):
            sequence.tokens.append(sampled.token)
            sequence.logprobs.append(sampled.logprob)
            if sequence.request.wants_mask:
                sequence.allowed_ids.append(sampled.allowed)
        return [sequence for sequence in sequences if sequence.is_finished(self._tokenizer)]

    def _record_routes(self, router: Any, inputs: Any, outputs: Any) -> None:
        """Keep the ids of the chosen experts, which are a Transformers router's third output."""
        self._chosen_experts.append(outputs[2])

    def _forward_recurrent_part(
        self, index: int, module: Any, hidden_states: Tensor, *arguments: Any, **_: Any
    ) -> Tensor:
        """Run a recurrent part, with each sequence continuing from its cached state."""
        states = self._cache.states
        _layer, part = states.parts[index]
        step = RecurrentLayerPass(self._moves, *states.tensors[index])
        return part.decode(module, step, hidden_states[0], *arguments)[None]

    def _finish(self, sequence: _Sequence) -> Completion:
        """Release a finished sequence's slots, and return its completion.

        Its tokens stay in the prefix cache, where the episode's next turn can find them.
        """
        self._running.remove(sequence)
        if sequence.track:
            sequence.track.finish(sequence.cached)
        request = sequence.request
        response = np.array(sequence.tokens[len(request.ids) : -1], np.int32)
        self._cache.remember(np.append(sequence.prompt_keys, response), sequence.slots)
        self._cache.release(sequence.slots)
        computed = sequence.slots[: len(sequence.tokens) - 1]
        return Completion(
            sequence.tokens[len(request.ids) :],
            sequence.logprobs,
            sampling_mask=SamplingMask.from_sets(sequence.allowed_ids)
            if request.wants_mask
            else None,
            routed_experts=self._cache.routes[computed].cpu().numpy() if request.routes else None,
        )
