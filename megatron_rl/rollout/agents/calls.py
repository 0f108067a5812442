"""One episode's model calls. Each becomes a sample, in the context that it really saw."""

import asyncio
import hashlib
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from megatron_rl.chat.tokenizer import EncodedChat, Tokenizer, TooLong
from megatron_rl.data.messages import Messages, for_template
from megatron_rl.data.sample import Sample, Trajectory
from megatron_rl.rollout.agents.requests import MODEL, ChatRequest, Refusal
from megatron_rl.rollout.agents.responses import ChatResponse, choice_of
from megatron_rl.rollout.conversation import prepare_chat
from megatron_rl.runtime.errors import UserError, warn_once
from megatron_rl.runtime.event_loop import together
from megatron_rl.runtime.seeds import Seeds

_ORIGIN = "an agent's request"

Generate = Callable[[np.ndarray, int, int, Sequence[str]], Coroutine[Any, Any, Sample]]
"""From a prompt's ids, a seed, the most new tokens and further stop strings."""


@dataclass(frozen=True)
class Policy:
    """What an episode's calls are sampled from, and within which limits."""

    generate: Generate
    tokenizer: Tokenizer
    context: int
    max_new_tokens: int
    variables: Mapping[str, Any]
    """The row's `chat_template_kwargs`, which a request's overrule."""


@dataclass
class _Call:
    sampling: asyncio.Task[tuple[list[Sample], ChatResponse]]
    clients: int = 0
    """How many wait for it now."""
    is_delivered: bool = False


class Calls:
    """A call joins the trajectory when its reply goes out, so one that nobody read is left out.

    Sampling runs in the episode's task group: an engine's failure is then the run's, and never
    something that the agent could catch and go on from.
    """

    def __init__(
        self, policy: Policy, seeds: Seeds, trajectory: Trajectory, tasks: asyncio.TaskGroup
    ) -> None:
        self.policy, self._seeds, self._trajectory, self._tasks = policy, seeds, trajectory, tasks
        self._by_body: dict[bytes, list[_Call]] = defaultdict(list)
        self._times_sampled: Counter[int] = Counter()
        self._transcribed: Counter[Hashable] = Counter()
        self._last_chat = EncodedChat()
        self._sampled_texts: list[str] = []
        """The responses in which the model wrote a turn token, for `ChatOptions.sampled`."""
        self.context_is_full = False
        """Whether the last request was refused for its length."""

    async def answer(self, request: ChatRequest, body: bytes, is_retry: bool) -> ChatResponse:
        """A request whose reply was lost gets that reply again, and is trained once."""
        alike = self._by_body[hashlib.blake2b(body).digest()]
        undelivered = [each for each in alike if not each.is_delivered]
        abandoned = [each for each in undelivered if not each.clients]
        if repeated := abandoned or (is_retry and (undelivered or alike)):
            call = repeated[-1]
        else:
            call = self._start(request)
            alike.append(call)

        call.clients += 1
        try:
            samples, response = await asyncio.shield(call.sampling)
        finally:
            call.clients -= 1
        if not call.is_delivered:
            call.is_delivered = True
            self._trajectory.turns += samples
            self._transcribe(request.messages, [each["message"] for each in response.choices])
        return response

    def cancel(self) -> None:
        """What is still being sampled when the agent ends."""
        for calls in self._by_body.values():
            for call in calls:
                call.sampling.cancel()

    def _start(self, request: ChatRequest) -> _Call:
        ids = self._encode(request)
        # Not by the call's number, since calls that run at once may arrive in any order.
        checksum = zlib.crc32(ids.data)
        first = self._times_sampled[checksum]
        self._times_sampled[checksum] += request.n
        seeds = [self._seeds.of(checksum, first + index) for index in range(request.n)]
        return _Call(self._tasks.create_task(self._sample(request, ids, seeds)))

    def _encode(self, request: ChatRequest) -> np.ndarray:
        policy = self.policy
        budget = request.budget(policy.max_new_tokens)
        options = request.options_over(policy.variables)
        self.context_is_full = False
        options = options._replace(sampled=self._sampled_texts)
        try:
            has_developer_role = policy.tokenizer.template.tool_support(options).has_developer_role
            messages = request.messages_for(has_developer_role)
            messages, options = prepare_chat(policy.tokenizer, messages, options, _ORIGIN)
            self._last_chat = policy.tokenizer.encode_next_chat(
                messages, _ORIGIN, options, policy.context - budget, self._last_chat
            )
        except TooLong:
            self.context_is_full = True
            # Frameworks know a full context by the code, in the text too, or by the first words.
            raise Refusal(
                f"This model's maximum context length is {policy.context} tokens. The messages "
                f"have over {policy.context - budget}, and {budget} are kept for the completion "
                "(context_length_exceeded).",
                "messages",
                "context_length_exceeded",
            ) from None
        except UserError as error:
            raise Refusal(str(error), "messages", "invalid_value") from None
        if request.model != MODEL:
            warn_once("every call is answered by the policy, whatever its `model`", _ORIGIN)
        return self._last_chat.ids

    async def _sample(
        self, request: ChatRequest, ids: np.ndarray, seeds: list[int]
    ) -> tuple[list[Sample], ChatResponse]:
        policy, budget = self.policy, request.budget(self.policy.max_new_tokens)
        samples = await together(
            policy.generate(ids, seed, budget, request.stop_strings) for seed in seeds
        )
        options = request.options_over(policy.variables)
        choices = [
            {"index": index} | choice_of(sample, request, options, policy.tokenizer, seed)
            for index, (sample, seed) in enumerate(zip(samples, seeds, strict=True))
        ]
        for sample in samples:
            self._sampled_texts += policy.tokenizer.text_with_turn_tokens(
                sample.response_ids.tolist(), options
            )
        sampled = sum(len(sample.response_ids) for sample in samples)
        return samples, ChatResponse(request.model, choices, len(ids), sampled)

    def _transcribe(self, messages: Messages, replies: Messages) -> None:
        """Each message stands where it first appeared, however often it is sent again."""
        in_this_call: Counter[Hashable] = Counter()
        new = []
        for message in messages:
            key = _identity(message)
            in_this_call[key] += 1
            if in_this_call[key] > self._transcribed[key]:
                new.append(message)
        self._trajectory.transcript += new + replies
        self._transcribed.update(map(_identity, new + replies))


def _identity(message: dict[str, Any]) -> Hashable:
    """Clients drop a reply's reasoning, and write its arguments anew, when they send it back."""
    plain = for_template(message, False, _ORIGIN)
    functions = [call.get("function") for call in plain.get("tool_calls", ())]
    said = str(plain["content"]).strip(), json.dumps(functions, sort_keys=True)
    return plain["role"], str(plain.get("tool_call_id")), *said
