"""A vLLM or SGLang server that scores given tokens, and is never sent weights."""

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np

from megatron_rl.config import ServerConfig
from megatron_rl.data.sample import common_length
from megatron_rl.data.tokenizer import Tokenizer
from megatron_rl.inference.servers.http import Refused, Server, ServerError, TryAgain
from megatron_rl.inference.servers.keys import Key
from megatron_rl.inference.servers.roster import backing_off
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.server_keys import server_keys

# Its own, so that the samplers' keys never go to another host.
KEY = Key("TEACHER_API_KEY", "--api-key")


class TeacherServer:
    """Call `check` first."""

    def __init__(self, url: str, settings: ServerConfig) -> None:
        self._server = Server(url, server_keys(), settings.timeout)
        self._attempts, self._room = 1 + settings.retries, asyncio.Semaphore(settings.concurrency)
        self._is_sglang = False

    async def check(self, tokenizer: Tokenizer) -> int | None:
        """Refuse a server with other tokens. Returns the longest sample that it can score."""
        url = self._server.url
        listed = await self._ask("/v1/models", None, lambda reply: reply["data"][0])
        self._is_sglang = listed.get("owned_by") == "sglang"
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

    async def logprobs(self, ids: np.ndarray, start: int) -> np.ndarray:
        """Of `ids[start:]`, each given all before it."""
        tokens = ids.tolist()

        def from_sglang(reply: Any) -> list[float]:
            return [row[0] for row in reply["meta_info"]["input_token_logprobs"][1:]]

        def from_vllm(reply: Any) -> list[float]:
            rows = reply["choices"][0]["prompt_logprobs"][start:]
            return [row[str(id_)]["logprob"] for row, id_ in zip(rows, tokens[start:], strict=True)]

        if self._is_sglang:
            body = {"input_ids": tokens, "sampling_params": {"max_new_tokens": 0}}
            body |= {"return_logprob": True, "logprob_start_len": start - 1}
            found = await self._ask("/generate", body, from_sglang)
        else:
            body = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
            found = await self._ask("/v1/completions", body, from_vllm)
        logprobs = np.array(found, np.float32)
        if len(logprobs) != len(ids) - start or not np.isfinite(logprobs).all():
            raise ServerError(
                f"the teacher {self._server.url} gave {np.isfinite(logprobs).sum()} finite "
                f"logprobs for {len(ids) - start} tokens"
            )
        return logprobs

    async def close(self) -> None:
        await self._server.hang_up()

    async def _ask(self, route: str, body: Any, read: Callable[[Any], Any]) -> Any:
        async with self._room:
            try:
                retrying = backing_off(self._attempts, TryAgain)
                return await retrying(self._server.ask, KEY, route, body, read)
            except TryAgain as error:
                raise ServerError(f"the teacher does not answer: {error}") from None
