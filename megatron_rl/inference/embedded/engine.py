"""A Transformers model on the loader rank: the one place that holds a whole model."""

import copy
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from megatron_rl.inference.embedded.kv_cache import kv_cache
from megatron_rl.inference.engine import Completion, Request, Sampling
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.weights import parameter_count, stored_views
from megatron_rl.runtime.errors import UserError

# Shares of the device's memory. The rest is the trainer's.
WEIGHTS_SHARE, CACHE_SHARE = 0.3, 0.1
MAX_ROWS = 512


class EmbeddedEngine:
    """Starts without weights: the trainer sends its own."""

    context: int | None = None

    def __init__(self, model: Architecture, dtype: torch.dtype, device: torch.device) -> None:
        memory = _memory_of(device)
        if (needed := parameter_count(model) * dtype.itemsize) > WEIGHTS_SHARE * memory:
            raise UserError(
                f"the embedded engine holds the whole model, {needed / 1e9:.1f} GB, beside the "
                f"trainer, and that is over {WEIGHTS_SHARE:.0%} of the {memory / 1e9:.0f} GB here: "
                "use `rollout.source: vllm` or `sglang`"
            )
        token_bytes = 2 * model.layers * model.kv_heads * model.head_dim * dtype.itemsize
        self._cache_tokens, self._device = int(CACHE_SHARE * memory / token_bytes), device
        self._has_window = model.window is not None
        with no_init_weights(), device:
            self._model = AutoModelForCausalLM.from_config(
                copy.deepcopy(model.hf_config), dtype=dtype
            )
        self._model.tie_weights()
        self._model.eval()
        self._weights = stored_views(self._model.state_dict(), model)

    def receive_weights(self, weights: Iterator[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            self._weights[name].copy_(tensor)

    def use_weights(self) -> None:
        """They are in use once received."""

    @torch.inference_mode()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        generator = torch.Generator(self._device).manual_seed(sampling.seed)
        longest = max(len(request.ids) for request in requests) + sampling.max_new_tokens
        rows = max(min(self._cache_tokens // longest, MAX_ROWS), 1)
        # Whole groups where they fit, so that no prompt is prefilled twice.
        group_size = sum(request.group == requests[0].group for request in requests)
        rows = rows - rows % group_size or rows
        completions: list[Completion] = []
        for start in range(0, len(requests), rows):
            prompts = [tuple(request.ids.tolist()) for request in requests[start : start + rows]]
            completions += self._generate(prompts, sampling, generator)
        return completions

    def _generate(
        self, prompts: Sequence[tuple[int, ...]], sampling: Sampling, generator: torch.Generator
    ) -> list[Completion]:
        distinct = {prompt: row for row, prompt in enumerate(dict.fromkeys(prompts))}
        decoder = _Decoder(self._model, list(distinct), sampling.max_new_tokens, self._has_window)
        decoder.select(torch.tensor([distinct[prompt] for prompt in prompts]))
        completions = [Completion([], []) for _ in prompts]
        running = completions
        for length in range(1, sampling.max_new_tokens + 1):
            tokens, logprobs = _sample(decoder.logits, sampling.temperature, generator)
            for completion, token, logprob in zip(
                running, tokens.tolist(), logprobs.tolist(), strict=True
            ):
                completion.ids.append(token)
                completion.logprobs.append(logprob)
            rows = [
                row for row, each in enumerate(running) if each.ids[-1] not in sampling.stop_ids
            ]
            if not rows or length == sampling.max_new_tokens:
                break
            if len(rows) < len(running):
                decoder.select(torch.tensor(rows))
                running, tokens = [running[row] for row in rows], tokens[rows]
            decoder.feed(tokens[:, None])
        return completions


class _Decoder:
    """Rows of a KV cache, and the logits of each row's next token.

    What all prompts start with is prefilled once. Their own parts follow, padded on the left.
    """

    logits: Tensor

    def __init__(
        self, model: Any, prompts: list[tuple[int, ...]], new_tokens: int, has_window: bool
    ) -> None:
        width = max(map(len, prompts))
        self._model = model
        self._cache = kv_cache(model.config.num_hidden_layers, width + new_tokens)
        # Transformers renamed it within version 5.
        has_new_name = "cache" in inspect.signature(model.forward).parameters
        self._cache_name = "cache" if has_new_name else "past_key_values"
        # A sliding window would count padding in the middle of a row as distance.
        common = 0 if has_window or len(prompts) == 1 else _common_length(prompts)
        self._visible = torch.ones(
            1 if common else len(prompts), 0, dtype=torch.bool, device=model.device
        )
        if common:
            self.feed(torch.tensor([prompts[0][:common]]))
            self.select(torch.zeros(len(prompts), dtype=torch.int64))
        padded = torch.tensor(
            [(-1,) * (width - len(prompt)) + prompt[common:] for prompt in prompts]
        )
        self.feed(padded)

    def feed(self, tokens: Tensor) -> None:
        """-1 is padding."""
        tokens = tokens.to(self._model.device)
        self._visible = torch.cat([self._visible, tokens >= 0], dim=1)
        self._forward(tokens.clamp(min=0))

    def select(self, rows: Tensor) -> None:
        rows = rows.to(self._model.device)
        self._cache.batch_select_indices(rows)
        self._visible, self.logits = self._visible[rows], self.logits[rows]

    def _forward(self, tokens: Tensor) -> None:
        positions = (self._visible.cumsum(dim=1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._model(
            input_ids=tokens,
            attention_mask=self._visible,
            position_ids=positions,
            **{self._cache_name: self._cache},
            use_cache=True,
            logits_to_keep=1,
        )
        self.logits = output.logits[:, -1].float()


def _common_length(prompts: list[tuple[int, ...]]) -> int:
    """Leaves each prompt a token of its own, whose logits start its response."""
    columns = zip(*(prompt[:-1] for prompt in prompts), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns))


def _sample(
    logits: Tensor, temperature: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """From the whole distribution: a model's own top-k or top-p would change the ratio."""
    logprobs = (logits / (temperature or 1.0)).log_softmax(dim=-1)
    if temperature == 0:
        tokens = logprobs.argmax(dim=-1, keepdim=True)
    else:
        # One random number a row, where torch.multinomial draws one for each token.
        cumulative = logprobs.exp().cumsum(dim=-1, dtype=torch.float64)
        total = cumulative[:, -1:]
        drawn = torch.rand(total.shape, generator=generator, device=total.device, dtype=total.dtype)
        tokens = torch.searchsorted(cumulative, drawn * total, right=True).clamp(
            max=logits.shape[1] - 1
        )
    return tokens[:, 0], logprobs.gather(1, tokens)[:, 0]


def _memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total
