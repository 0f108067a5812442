"""The HTTP client of a judge's server, with its API key, its limit on requests and its retries."""

import asyncio
import contextlib
import functools
import json
import os
import re
import urllib.request
from http import HTTPStatus
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
import tenacity

from megatron_rl.config.model_rewards import JudgeOptions
from megatron_rl.runtime.errors import CallFailed, UserError
from megatron_rl.runtime.event_loop import async_deadline
from megatron_rl.runtime.server_keys import server_keys

# The wait before a retry is random up to a limit, which starts at the first of these and doubles.
FIRST_WAIT_SECONDS = 2.0
LONGEST_WAIT_SECONDS = 60.0
# The check at the start of a run is retried less often, so that a wrong URL shows in seconds.
START_UP_RETRIES = 1
# After this many requests in a row have used up their retries, a server counts as down. Until it
# answers again, each request gets one attempt, so that a long queue does not take hours to fail.
FAILURES_TO_STOP_RETRYING = 3

_TRANSIENT_STATUSES = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)
_CUT_OFF = ("length", "model_length", "abort", "content_filter", "error")
_QUOTED_CHARACTERS = 500


class Reply(NamedTuple):
    """The text that a judge wrote, and whether the server cut it off."""

    text: str
    is_truncated: bool


class _RequestFailed(CallFailed):
    """A request that got no chat completion. It has no `status` if there was no HTTP reply."""

    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after
        self.is_transient = status is None or status >= 500 or status in _TRANSIENT_STATUSES


class JudgeServer:
    """The server at one URL. All of a run's judges with that URL share this object.

    Args:
        concurrency: The most requests that may be open at once.
    """

    def __init__(self, concurrency: int) -> None:
        # A semaphore belongs to one event loop, and a script may call a judge from several in turn.
        self._slots_of = functools.lru_cache(maxsize=1)(lambda _: asyncio.Semaphore(concurrency))
        self._failures_in_a_row = 0
        self._checked: set[str] = set()

    async def ask(self, options: JudgeOptions, text: str) -> Reply:
        """Wait for a free slot, send a user's message to the judge, and return its reply.

        A request keeps its slot between attempts, so an overloaded server gets fewer requests.

        Raises:
            CallFailed: The server refused this request, or failed on every attempt.
            UserError: The server refused the API key.
        """
        async with self._slots_of(asyncio.get_running_loop()):
            is_down = self._failures_in_a_row >= FAILURES_TO_STOP_RETRYING
            try:
                reply = await _post_with_retries(options, text, 0 if is_down else options.retries)
            except _RequestFailed as failure:
                self._failures_in_a_row += failure.is_transient
                raise
            self._failures_in_a_row = 0
            return reply

    async def check(self, options: JudgeOptions) -> None:
        """Send one short request, unless these settings have been checked already.

        Raises:
            UserError: The URL, the model, the key or the option `request` does not work.
        """
        settings = options.model_dump_json(include={"model", "api_key_env", "request"})
        if settings in self._checked:
            return
        retries = min(options.retries, START_UP_RETRIES)
        try:
            await _post_with_retries(options, "Reply with the word OK.", retries)
        except _RequestFailed as failure:
            raise UserError(f"{failure}. {_advice(options, failure.status)}") from None
        self._checked.add(settings)


def api_key(options: JudgeOptions) -> str:
    """Return the judge's API key, or "" if it has none.

    Raises:
        UserError: The variable that the config names is not set, or cannot be sent in a header.
    """
    variable = options.api_key_env
    if variable is None:
        return ""
    key = server_keys().get(variable, os.environ.get(variable, "")).strip()
    if not key and options.names_key:
        raise UserError(f"the judge's `api_key_env` names {variable}, which is not set")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"{variable} holds a character that an HTTP header cannot carry")
    return key


async def _post_with_retries(options: JudgeOptions, text: str, retries: int) -> Reply:
    backoff = tenacity.wait_random_exponential(FIRST_WAIT_SECONDS, LONGEST_WAIT_SECONDS)

    def seconds_to_wait(state: tenacity.RetryCallState) -> float:
        failure = state.outcome and state.outcome.exception()
        assert isinstance(failure, _RequestFailed)
        return min(failure.retry_after, LONGEST_WAIT_SECONDS) + backoff(state)

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception(lambda error: getattr(error, "is_transient", False)),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=seconds_to_wait,
        reraise=True,
    )
    return await retrying(_post, options, text)


async def _post(options: JudgeOptions, text: str) -> Reply:
    """Make one attempt at a chat completion."""
    url = f"{options.url}/chat/completions"
    key = api_key(options)
    fields = {"temperature": 0} | options.request
    body = {name: value for name, value in fields.items() if value is not None}
    body |= {"model": options.model, "messages": [{"role": "user", "content": text}]}

    def redacted(quoted: str) -> str:
        # In JSON, a server may have put a backslash before any character of the key.
        escaped_key = r"\\?".join(map(re.escape, key))
        return re.sub(escaped_key, lambda _: f"${options.api_key_env}", quoted) if key else quoted

    try:
        async with (
            async_deadline(options.timeout),
            aiohttp.request(
                "POST",
                url,
                json=body,
                headers={"Authorization": f"Bearer {key}"} if key else {},
                allow_redirects=False,  # The key and the episodes go to the configured URL only.
                proxy=_proxy_for(url),
                timeout=aiohttp.ClientTimeout(),  # This turns off aiohttp's limit of five minutes.
            ) as response,
        ):
            content = await response.text(errors="replace")
    except TimeoutError:
        message = f"the judge at {url} gave no answer in {options.timeout:g} s (its `timeout`)"
        raise _RequestFailed(message) from None
    except aiohttp.ClientError as error:
        cause = redacted(f"{type(error).__name__}: {error}")
        raise _RequestFailed(f"the judge at {url} cannot be reached: {cause}") from None

    status = response.status
    answered = f"the judge at {url} answered HTTP {status}"
    if status == HTTPStatus.UNAUTHORIZED:  # The reply is not shown, as it may quote part of a key.
        raise UserError(f"{answered}. {_advice(options, status)}")
    if status == HTTPStatus.OK:
        if reply := _parse(content):
            return reply._replace(text=redacted(reply.text))
        answered += ", but not with a chat completion"
    retry_after = response.headers.get("Retry-After", "")
    explanation = redacted(content).strip()[:_QUOTED_CHARACTERS]
    seconds = float(retry_after) if re.fullmatch(r"\d+(\.\d+)?", retry_after) else 0
    raise _RequestFailed(f"{answered}: {explanation}", status, seconds)


def _parse(content: str) -> Reply | None:
    """Return the reply in the body of a chat completion, or None for any other body."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        choice = json.loads(content)["choices"][0]
        text = choice["message"].get("content") or ""
        if isinstance(text, list):  # Mistral's reasoning models answer with parts.
            text = "".join(part.get("text", "") for part in text)
        return Reply(text.strip(), choice.get("finish_reason") in _CUT_OFF)
    return None


def _proxy_for(url: str) -> str | None:
    """Return the environment's proxy for an HTTPS URL. With plain HTTP it could read the key."""
    parts = urlsplit(url)
    if parts.scheme != "https" or urllib.request.proxy_bypass(parts.netloc):
        return None
    return urllib.request.getproxies().get("https")


def _advice(options: JudgeOptions, status: int | None) -> str:
    """Return what a user should check after a request has failed with this HTTP status."""
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        if api_key(options):
            return f"The server refused the key in {options.api_key_env}"
        return (
            "No key was sent: set JUDGE_API_KEY, or name the variable that holds the key in the "
            "judge's option `api_key_env`"
        )
    if status in (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY):
        return (
            "Check the judge's options `model` and `request`. For a model that takes no "
            "temperature, write `request: {temperature: null}`"
        )
    return (
        "Check that the server is running, that `url` is its base URL, which usually ends in /v1, "
        "and that it serves this `model`"
    )
