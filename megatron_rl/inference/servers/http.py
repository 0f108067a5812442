"""Requests to inference servers, with time limits and retries."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from http import HTTPStatus
from typing import Any, TypeVar

import httpx

from megatron_rl.config import ServerConfig
from megatron_rl.inference.servers.keys import Key
from megatron_rl.runtime.errors import RunError, UserError

Result = TypeVar("Result")

FIRST_PAUSE_SECONDS = 0.5


class ServerError(RunError):
    pass


class TryAgain(ServerError):
    """A failure that may pass: no answer, an overload, an aborted request."""


class Refused(ServerError):
    """The server understood, and said no."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """One server, for the length of one `on_servers`."""

    def __init__(self, url: str, client: httpx.AsyncClient, config: ServerConfig) -> None:
        self.url, self._client, self._config = url, client, config
        self._slots = asyncio.Semaphore(config.concurrency)

    async def ask(
        self,
        key: Key,
        route: str,
        body: dict[str, Any] | None = None,
        read: Callable[[Any], Any] = lambda reply: reply,
        retry: bool = True,
    ) -> Any:
        """POST, or GET with no body. `read` takes the JSON reply, and may raise `TryAgain`."""
        attempts = 1 + self._config.retries * retry
        async with self._slots:
            for attempt in range(attempts):
                await asyncio.sleep(attempt and FIRST_PAUSE_SECONDS * 2 ** (attempt - 1))
                try:
                    return read(await self._request(key, route, body))
                except TryAgain as error:
                    cause = error
                except UserError:
                    raise
                except (KeyError, IndexError, TypeError, ValueError) as error:
                    raise ServerError(
                        f"{self.url}{route} gave a reply that we cannot read: {error!r}"
                    ) from error
        raise ServerError(
            f"{self.url}{route} failed {attempts} time{'s' * (attempts > 1)}: {cause}"
        )

    async def _request(self, key: Key, route: str, body: dict[str, Any] | None) -> Any:
        try:
            # One limit for the whole exchange: httpx's own restarts with each byte.
            async with asyncio.timeout(self._config.timeout):
                reply = await self._client.request(
                    "GET" if body is None else "POST",
                    self.url + route,
                    json=body,
                    headers=key.headers(),
                )
        except TimeoutError:
            raise TryAgain(f"no answer in {self._config.timeout:g} s (server.timeout)") from None
        except httpx.TransportError as error:
            raise TryAgain(f"{type(error).__name__}: {error}") from error
        if reply.is_success:
            return reply.json() if "json" in reply.headers.get("content-type", "") else reply.text
        status = reply.status_code
        complaint = f"HTTP {status}: {key.removed_from(reply.text).strip()[:500]}"
        if reply.is_server_error or status in (408, 429, 499):
            raise TryAgain(complaint)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise UserError(f"{self.url}{route} answered HTTP {status}: {key.remedy(status)}")
        raise Refused(f"{self.url}{route} refused: {complaint}", status)


def on_servers(
    urls: Sequence[str],
    config: ServerConfig,
    work: Callable[[list[Server]], Sequence[Awaitable[Result]]],
) -> list[Result]:
    """Run the calls that `work` lists, all at once. The first failure cancels the rest."""

    async def run_all() -> list[Result]:
        # No keep-alive: httpx's pool is quadratic in idle connections. No proxy: these are local.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(timeout=None, limits=limits, trust_env=False) as client:
            tasks = [
                asyncio.ensure_future(call)
                for call in work([Server(url, client, config) for url in urls])
            ]
            try:
                return await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

    return asyncio.run(run_all())
