"""Which servers can be used, as they fail and return."""

import asyncio
import enum
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import tenacity

from megatron_rl.inference.engine import Request
from megatron_rl.inference.servers.dialects import Dialect
from megatron_rl.inference.servers.http import Server, ServerError
from megatron_rl.runtime.errors import UserError

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS, POLL_SECONDS = 0.5, 2.0
SIGN_OF_LIFE = Request(
    np.array([0]), max_new_tokens=1, temperature=1.0, stop_ids=(), seed=0, top_k=1
)


class State(enum.Enum):
    """Only a server that is READY gets requests."""

    READY = "has the current weights"
    UPDATING = "is getting them, and requests may wait for it"
    STALE = "works, and joins at the next update"
    SUSPECT = "has failed, and is waited for"
    GONE = "is no longer waited for, though it may still return"
    RETIRED = "could not be put to sleep, and is ended so that the trainer can have its devices"


@dataclass(eq=False)
class Member:
    """A server, and what the run knows of it."""

    server: Server
    state: State = State.STALE
    label: str | None = None
    """That of the last weights that it got whole from this run, if it still has them."""
    adapter: str | None = None
    """The name of the one that requests ask for, if the run sends only that."""
    adapter_users: Counter[str | None] = field(default_factory=Counter)
    """Running requests, by each adapter that the server may still have."""
    asleep: bool = False
    failed_updates: int = 0
    """In a row."""
    last_failure: str = ""


class Roster:
    """Takes a server out when it fails, and watches for its return."""

    def __init__(self, servers: Sequence[Server], dialect: Dialect, retries: int) -> None:
        self.members = [Member(server) for server in servers]
        self.label = ""
        """That of the current weights."""
        self.weights_wanted = asyncio.Event()
        """Requests wait, and the only servers that work are stale."""
        self._dialect, self._retries = dialect, retries
        self._changed = asyncio.Event()
        self._watchers: dict[Member, asyncio.Task[None]] = {}

    def having(self, *states: State) -> list[Member]:
        return [member for member in self.members if member.state in states]

    def set_state(self, member: Member, state: State) -> None:
        member.state = state
        self._changed.set()
        self._changed.clear()

    async def until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            await self._changed.wait()

    async def usable(self) -> list[Member]:
        """Waits for as long as there is hope of one."""
        while not (members := self.having(State.READY, State.UPDATING)):
            if self.having(State.STALE):
                self.weights_wanted.set()
            elif not self.having(State.SUSPECT):
                causes = "; ".join(member.last_failure for member in self.members)
                raise ServerError(f"no server is left: {causes}")
            await self._changed.wait()
        return members

    def take_out(self, member: Member, cause: object, state: State = State.SUSPECT) -> None:
        member.last_failure = str(cause)
        if self.takes_no_weights(member):
            log.warning(f"giving {member.server.url} up, since it takes no weights: {cause}")
            self.set_state(member, State.GONE)
            return
        log.warning(f"not using {member.server.url} until it answers again: {cause}")
        self.set_state(member, state if self._retries else State.GONE)
        self._watchers[member] = asyncio.create_task(self._watch(member))

    def takes_no_weights(self, member: Member) -> bool:
        """Return whether the server has failed in more updates in a row than are allowed."""
        return member.failed_updates > self._retries

    def stop_watching(self, member: Member) -> None:
        """Stop testing whether a server that has failed samples again."""
        if watcher := self._watchers.pop(member, None):
            watcher.cancel()

    def retire(self, member: Member, cause: object) -> None:
        """Give a server up for good, because it still holds devices that the trainer needs."""
        member.last_failure = str(cause)
        log.warning(f"ending {member.server.url} to free its devices for training: {cause}")
        self.set_state(member, State.RETIRED)

    async def close(self) -> None:
        for watcher in self._watchers.values():
            watcher.cancel()
        for member in self.members:
            await member.server.hang_up()

    async def _watch(self, member: Member) -> None:
        failures = ServerError, UserError

        async def examine() -> None:
            try:
                await self._examine(member)
            except failures as error:
                member.last_failure = str(error)
                raise

        await asyncio.sleep(FIRST_PAUSE_SECONDS)
        if member.state is not State.GONE:
            try:
                await backing_off(self._retries, *failures, first_pause=2 * FIRST_PAUSE_SECONDS)(
                    examine
                )
            except failures:
                self.set_state(member, State.GONE)
        if member.state is State.GONE:
            await tenacity.AsyncRetrying(
                wait=tenacity.wait_fixed(POLL_SECONDS),
                retry=tenacity.retry_if_exception_type(failures),
            )(examine)
            log.warning(f"{member.server.url} answers again")
        self.set_state(member, State.READY if member.label == self.label else State.STALE)

    async def _examine(self, member: Member) -> None:
        """A server whose engine has died may still answer on other routes, so it must sample."""
        if await self._dialect.label(member.server) != member.label:
            member.label = None
            await self._dialect.close_abandoned_update(member.server)
            await self._dialect.resume(member.server)
        await self._dialect.complete(member.server, SIGN_OF_LIFE)


def backing_off(
    attempts: int, *failures: type[Exception], first_pause: float = FIRST_PAUSE_SECONDS
) -> tenacity.AsyncRetrying:
    """Each pause is twice the last. The last failure is raised."""
    return tenacity.AsyncRetrying(
        stop=tenacity.stop_after_attempt(attempts),
        wait=tenacity.wait_exponential(multiplier=first_pause),
        retry=tenacity.retry_if_exception_type(failures),
        reraise=True,
    )
