"""vLLM or SGLang servers as one engine, which outlives any but the last of them."""

import gc
import resource
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any, Self

from megatron_rl.config import Config
from megatron_rl.inference.engine import Completion, Request
from megatron_rl.inference.routing import Affinity, Router
from megatron_rl.inference.servers.dialects import DIALECTS
from megatron_rl.inference.servers.http import Refused, Server, ServerError, TryAgain
from megatron_rl.inference.servers.keys import Secrets
from megatron_rl.inference.servers.roster import Member, Roster, State, backing_off
from megatron_rl.inference.servers.updates import Updates
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.event_loop import together
from megatron_rl.runtime.server_keys import server_keys


class ServerPool:
    """Use `connect`. The servers sample once `update` has given them weights."""

    context: int | None = None

    def __init__(self, config: Config, urls: Sequence[str], secrets: Secrets | None) -> None:
        settings, self._dialect = config.server, DIALECTS[config.rollout.source]
        servers = [Server(url, secrets or server_keys(), settings.timeout) for url in urls]
        self._roster = Roster(servers, self._dialect, settings.retries)
        self._router: Router[Member] = Router(len(urls), settings.concurrency)
        self._retries = settings.retries
        self._updates = Updates(self._roster, self._dialect)
        _allow_sockets(len(urls) * settings.concurrency)
        # Thousands of open requests keep setting off full collections, and each stalls them all.
        self._thresholds = young, middle, old = gc.get_threshold()
        gc.set_threshold(young, middle, max(old, 500))

    @classmethod
    async def connect(
        cls, config: Config, urls: Sequence[str], secrets: Secrets | None = None
    ) -> Self:
        """Check each server's kind and keys, which by default come from the environment."""
        pool = cls(config, urls, secrets)
        try:
            await pool._meet_all(config.rollout.max_new_tokens)
        except BaseException:
            await pool.close()
            raise
        return pool

    async def generate(self, request: Request, affinity: Affinity) -> Completion:
        """If a server fails, the request starts again on another."""
        roster, failures = self._roster, 0
        while True:
            async with self._router.place(affinity, roster.usable) as member:
                await roster.until(lambda: member.state is not State.UPDATING)
                if member.state is not State.READY:
                    continue
                try:
                    return await self._complete(member, request)
                except TryAgain as error:
                    if member.state is State.READY:
                        roster.take_out(member, error)
                    failures += 1
                    if failures > (1 + self._retries) * len(roster.members):
                        raise ServerError(f"a request failed {failures} times: {error}") from None

    async def generate_on_each(self, requests: Sequence[Request]) -> dict[str, list[Completion]]:
        """By the server's URL."""

        async def ask(member: Member, request: Request) -> Completion:
            async with self._router.place(Affinity(place=member), self._roster.usable):
                return await self._complete(member, request)

        async def ask_all(member: Member) -> tuple[str, list[Completion]]:
            return member.server.url, await together(ask(member, each) for each in requests)

        return dict(await together(map(ask_all, self._roster.having(State.READY))))

    async def update(self, method: Callable[..., Awaitable[Any]], *arguments: Any) -> Any:
        """Call a method of `Updates`."""
        return await method(self._updates, *arguments)

    async def close(self) -> None:
        gc.set_threshold(*self._thresholds)
        await self._roster.close()

    async def _complete(self, member: Member, request: Request) -> Completion:
        versions, label_at_start, adapter = self._updates.versions, member.label, member.adapter
        assert label_at_start is not None
        member.adapter_users[adapter] += 1
        try:
            completion, labels = await self._dialect.complete(member.server, request, adapter)
        except Refused:  # as is an adapter's name, after a restart
            if (
                not adapter
                or (labels := {await self._dialect.label(member.server)}) <= versions.keys()
            ):
                raise
        finally:
            member.adapter_users[adapter] -= 1
        if adapter:  # a label is the whole server's, and a request may keep an older adapter
            labels |= {label_at_start}
        if not labels <= versions.keys():
            raise TryAgain(
                f"{member.server.url} no longer has this run's weights: it has restarted, "
                "or another run is using it"
            )
        oldest = min(versions[each] for each in labels or [label_at_start])
        return replace(completion, weights_version=oldest)

    async def _meet_all(self, max_new_tokens: int) -> None:
        members = self._roster.members
        found = await together(self._meet(member, max_new_tokens) for member in members)
        contexts = [each for each in found if isinstance(each, int)]
        if not contexts:
            raise ServerError("no server answers: " + "; ".join(map(str, found)))
        self.context = min(contexts)
        for member, outcome in zip(members, found, strict=True):
            if isinstance(outcome, TryAgain):
                self._roster.take_out(member, outcome, State.GONE)

    async def _meet(self, member: Member, max_new_tokens: int) -> int | TryAgain:
        """The server's context, or why it does not answer."""
        try:
            async for attempt in backing_off(1 + self._retries, TryAgain):
                with attempt:
                    await self._dialect.check(member.server)
                    context = await self._dialect.context_length(member.server, max_new_tokens)
        except TryAgain as error:
            return error
        return context


def _allow_sockets(count: int) -> None:
    """The usual limit of 1,024 open files is below a few servers' requests."""
    (soft, hard), needed = resource.getrlimit(resource.RLIMIT_NOFILE), count + 1024
    if 0 <= hard < needed:
        raise UserError(
            f"{count} requests at once exceed `ulimit -Hn`, {hard}: lower server.concurrency"
        )
    if 0 <= soft < needed:
        resource.setrlimit(resource.RLIMIT_NOFILE, (needed, hard))
