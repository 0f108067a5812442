"""A vLLM or SGLang server that scores given tokens, and is never sent weights."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config import ServerConfig
from megatron_rl.data.sample import common_length
from megatron_rl.inference.servers.http import Refused, Server, ServerError, TryAgain
from megatron_rl.inference.servers.keys import Key
from megatron_rl.inference.servers.roster import backing_off
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.event_loop import together
from megatron_rl.runtime.server_keys import server_keys

log = logging.getLogger(__name__)

# Its own, so that the samplers' keys never go to another host.
KEY = Key("TEACHER_API_KEY", "--api-key")
PROBE_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
PROBED_TOKENS = 32
# A vLLM that is too old to score named tokens ignores them, and gives this many of the likeliest.
LIKELIEST_TOKENS = 20
# vLLM would otherwise take these from the teacher's generation config.
PLAIN_SAMPLING = {"temperature": 1, "top_p": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1}

Scored = tuple[list[float], list[dict[int, float]]]
"""The logprob of each given token from a position on, and the logprobs by token at each end."""


class TeacherServer:
    """Call `check` first."""

    def __init__(self, url: str, settings: ServerConfig) -> None:
        self._server = Server(url, server_keys(), settings.timeout)
        self._attempts, self._room = 1 + settings.retries, asyncio.Semaphore(settings.concurrency)
        self._is_sglang = False
        self._model_name = ""

    async def check(self, tokenizer: Tokenizer) -> int | None:
        """Refuse a server with other tokens. Returns the longest sample that it can score."""
        url = self._server.url
        listed = await self._ask("/v1/models", None, lambda reply: reply["data"][0])
        self._is_sglang = listed.get("owned_by") == "sglang"
        self._model_name = listed["id"]
        if not tokenizer.has_files:
            raise UserError(f"the policy has no tokenizer, to compare with that of {url}")
        ids = sorted(tokenizer.vocabulary())
        body = {"tokens": ids} | ({"skip_special_tokens": False} if self._is_sglang else {})
        try:
            theirs = await self._ask("/detokenize", body, lambda r: r.get("text", r.get("prompt")))
        except Refused as error:
            raise UserError(
                f"cannot see that the teacher has the policy's tokens: {error}"
            ) from None
        # Versions of Transformers differ in the spaces that they put between tokens.
        theirs, ours = (text.replace(" ", "") for text in (theirs, tokenizer.decode(ids)))
        if theirs != ours:
            at = common_length(np.array(list(theirs)), np.array(list(ours)))
            raise UserError(
                f"the teacher {url} must have the policy's tokens, and its tokenizer differs: "
                f"the same ids give {theirs[at : at + 20]!r} there and {ours[at : at + 20]!r} here"
            )
        if self._is_sglang:
            return await self._ask("/server_info", None, lambda info: info["max_req_input_len"] - 1)
        return listed.get("max_model_len") and listed["max_model_len"] - 1

    async def end_ids(self) -> list[int]:
        """Find the tokens with which the teacher ends a turn.

        No route reports them. So the server renders a short chat with its own template, and is
        then made to write each of that chat's last tokens, to see whether it stops there.
        """
        try:
            chat = await self._ask("/tokenize", {"messages": PROBE_CHAT}, lambda r: r["tokens"])
            candidates = sorted(set(chat[-PROBED_TOKENS:]))
            stops = await together(self._stops_at(token, chat[:1]) for token in candidates)
        except Refused as error:
            log.warning(
                "cannot learn which token ends the teacher's turns, so only the policy's own end "
                f"tokens count as the end of a response: {error}"
            )
            return []
        return list(itertools.compress(candidates, stops))

    async def logprobs(
        self, ids: np.ndarray, positions: np.ndarray, end_ids: Sequence[int]
    ) -> np.ndarray:
        """Return the logprob of the token at each of these rising positions of `ids`.

        A token of `end_ids` gets the logprob of all of them together.
        """
        tokens = ids.tolist()
        start = int(positions[0])
        ends = [int(at) for at in positions if len(end_ids) > 1 and tokens[at] in end_ids]
        score = self._score_on_sglang if self._is_sglang else self._score_on_vllm
        found, alternatives = await score(tokens, start, ends, end_ids)
        logprobs = np.array(found, np.float32)
        if len(logprobs) != len(ids) - start or not np.isfinite(logprobs).all():
            raise ServerError(
                f"the teacher {self._server.url} gave {np.isfinite(logprobs).sum()} finite "
                f"logprobs for {len(ids) - start} tokens"
            )
        for position, by_token in zip(ends, alternatives, strict=True):
            by_token = by_token | {tokens[position]: logprobs[position - start]}
            of_ends = [by_token[token] for token in end_ids if token in by_token]
            logprobs[position - start] = np.logaddexp.reduce(of_ends)
        return logprobs[positions - start]

    async def close(self) -> None:
        await self._server.hang_up()

    async def _stops_at(self, token: int, prompt: list[int]) -> bool:
        """Force the server to write a token, and return whether its response ends there."""
        body = {"model": self._model_name, "prompt": prompt, "max_tokens": 2, "temperature": 0}
        body |= {"logit_bias": {str(token): 100}}

        def has_stopped(reply: Any) -> bool:
            is_one_token = reply["usage"]["completion_tokens"] == 1
            return is_one_token and reply["choices"][0]["finish_reason"] == "stop"

        return await self._ask("/v1/completions", body, has_stopped)

    async def _score_on_sglang(
        self, tokens: list[int], start: int, ends: list[int], end_ids: Sequence[int]
    ) -> Scored:
        """Score the tokens and the end tokens in one request."""

        def read(reply: Any) -> Scored:
            # Each list begins with an empty entry, for the token before `start`.
            given = reply["meta_info"]["input_token_logprobs"][1:]
            named = reply["meta_info"]["input_token_ids_logprobs"][1:] if ends else []
            at_ends = [{token: value for value, token, _ in named[at - start]} for at in ends]
            return [row[0] for row in given], at_ends

        body: dict[str, Any] = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 0}}
        body |= {"return_logprob": True, "logprob_start_len": start - 1}
        if ends:
            body["token_ids_logprob"] = list(end_ids)
        return await self._ask("/generate", body, read)

    async def _score_on_vllm(
        self, tokens: list[int], start: int, ends: list[int], end_ids: Sequence[int]
    ) -> Scored:
        """Score the tokens. Each end takes one more request, for the token after its prefix."""

        def read_given(reply: Any) -> list[float]:
            rows = reply["choices"][0]["prompt_logprobs"][start:]
            return [row[str(id_)]["logprob"] for row, id_ in zip(rows, tokens[start:], strict=True)]

        def read_named(reply: Any) -> dict[int, float]:
            (named,) = reply["choices"][0]["logprobs"]["top_logprobs"]
            return {int(name.removeprefix("token_id:")): value for name, value in named.items()}

        body: dict[str, Any] = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
        given = await self._ask("/v1/completions", body, read_given)
        body = {
            "max_tokens": 1,
            "logprobs": LIKELIEST_TOKENS,
            "logprob_token_ids": list(end_ids),
            "return_tokens_as_token_ids": True,
            **PLAIN_SAMPLING,
        }
        at_ends = await together(
            self._ask("/v1/completions", body | {"prompt": tokens[:at]}, read_named) for at in ends
        )
        return given, at_ends

    async def _ask(self, route: str, body: Any, read: Callable[[Any], Any]) -> Any:
        async with self._room:
            try:
                retrying = backing_off(self._attempts, TryAgain)
                return await retrying(self._server.ask, KEY, route, body, read)
            except TryAgain as error:
                raise ServerError(f"the teacher does not answer: {error}") from None
