"""One request to one inference server, and what its failure means."""

import asyncio
import json
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

import aiohttp

from megatron_rl.inference.servers.keys import Key, Secrets
from megatron_rl.runtime.errors import RunError, UserError


class ServerError(RunError):
    """A server did not do as it was asked."""


class TryAgain(ServerError):
    """A failure that may pass: no answer, an overload, an aborted request."""


class Refused(ServerError):
    """The server understood, and said no."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """A client of one server."""

    def __init__(self, url: str, secrets: Secrets, timeout: float) -> None:
        self.url, self._secrets, self._timeout = url, secrets, timeout
        self._session: aiohttp.ClientSession | None = None

    async def ask(
        self,
        key: Key,
        route: str,
        body: dict[str, Any] | None = None,
        read: Callable[[Any], Any] = lambda reply: reply,
    ) -> Any:
        """POST, or GET with no body. `read` takes the JSON reply, and may raise `TryAgain`."""
        place = self.url + route
        try:
            return read(await self._exchange(key, place, body))
        # A reply that states no length, and was cut short, shows it only by being no JSON.
        except (TryAgain, json.JSONDecodeError) as error:
            raise TryAgain(f"{place} failed: {error}") from None
        except UserError:
            raise
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise ServerError(f"{place} gave a reply that we cannot read: {error!r}") from error

    async def hang_up(self) -> None:
        """Open requests fail with `TryAgain`. Later ones connect anew."""
        session, self._session = self._session, None
        if session is not None:
            await session.close()

    async def _exchange(self, key: Key, place: str, body: dict[str, Any] | None) -> Any:
        if self._session is None:
            # No keep-alive: a server that closes an idle connection would seem to have failed.
            connector = aiohttp.TCPConnector(limit=0, force_close=True)
            self._session = aiohttp.ClientSession(
                connector=connector, timeout=aiohttp.ClientTimeout()
            )
        method, headers = "GET" if body is None else "POST", key.headers(self._secrets)
        try:
            async with (
                asyncio.timeout(self._timeout),
                self._session.request(method, place, json=body, headers=headers) as reply,
            ):
                text = await reply.text(errors="replace")
        except TimeoutError:
            raise TryAgain(f"no answer in {self._timeout:g} s (server.timeout)") from None
        except aiohttp.ClientError as error:
            raise TryAgain(f"{type(error).__name__}: {error}") from None
        status = reply.status
        if reply.ok:
            return json.loads(text) if "json" in reply.content_type else text
        complaint = f"HTTP {status}: {key.removed_from(text, self._secrets).strip()[:500]}"
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR or status in (408, 429, 499):
            raise TryAgain(complaint)
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise UserError(f"{place} answered HTTP {status}: {key.remedy(status, self._secrets)}")
        raise Refused(f"{place} refused: {complaint}", status)
