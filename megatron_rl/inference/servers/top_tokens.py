"""The requests that ask vLLM and SGLang for the likeliest tokens at each position of a prompt."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from megatron_rl.data.top_tokens import TopTokens


class TopTokensRequest(NamedTuple):
    """An HTTP request to a server, with the function that reads `TopTokens` from its reply."""

    route: str
    body: dict[str, Any]
    parse: Callable[[Any], TopTokens]


def sglang_request(tokens: list[int], positions: list[int], k: int) -> TopTokensRequest:
    """Ask SGLang for the k likeliest alternatives to the tokens at these ascending positions."""
    first = positions[0] - 1

    def parse(reply: Any) -> TopTokens:
        # The list begins with an empty entry, for the token at `logprob_start_len`.
        rows = reply["meta_info"]["input_top_logprobs"]
        pairs = [
            [(token, logprob) for logprob, token, _ in rows[position - first]]
            for position in positions
        ]
        return _likeliest(pairs, k)

    body = {
        "input_ids": tokens,
        "sampling_params": {"max_new_tokens": 0},
        "return_logprob": True,
        "logprob_start_len": first,
        "top_logprobs_num": k,
    }
    return TopTokensRequest("/generate", body, parse)


def vllm_request(tokens: list[int], positions: list[int], k: int) -> TopTokensRequest:
    """Ask vLLM for the k likeliest alternatives to the tokens at these positions."""

    def parse(reply: Any) -> TopTokens:
        # Each row also has the prompt's own token, even if that is not among the top k.
        rows = reply["choices"][0]["prompt_logprobs"]
        pairs = [
            [(int(token), entry["logprob"]) for token, entry in rows[position].items()]
            for position in positions
        ]
        return _likeliest(pairs, k)

    body = {"prompt": tokens, "max_tokens": 1, "prompt_logprobs": k}
    return TopTokensRequest("/v1/completions", body, parse)


def _likeliest(rows: list[list[tuple[int, float]]], k: int) -> TopTokens:
    """Keep the k likeliest of each position's pairs of a token id and its logprob.

    Raises:
        ValueError: A position has too few pairs, or a logprob is not finite.
    """
    if (fewest := min(map(len, rows))) < k:
        raise ValueError(f"a position has {fewest} of the {k} logprobs that were asked for")
    pairs = np.array([sorted(row, key=itemgetter(1), reverse=True)[:k] for row in rows], float)
    if not np.isfinite(pairs).all():
        raise ValueError("a logprob is not finite")
    return TopTokens(pairs[..., 0].astype(np.int32), pairs[..., 1].astype(np.float32))
