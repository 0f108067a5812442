"""The health of a run's inference servers: which can sample, which failed, and which returned."""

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

log = logging.getLogger(__name__)

# The first retry comes after this pause, and each later pause is twice as long as the one before.
FIRST_PAUSE_SECONDS = 0.5
# A server that has used up its retries is still tested this often, in case it returns.
POLL_SECONDS = 2.0
HEALTH_CHECK = Request(
    np.array([0]), max_new_tokens=1, temperature=1.0, stop_ids=(), seed=0, top_k=1
)


class State(enum.Enum):
    """The state of one server in a run. Only a server that is READY samples."""

    READY = "has the current weights"
    UPDATING = "is receiving new weights, and requests may wait for it"
    STALE = "works but lacks the current weights, and gets them at the next update"
    SUSPECT = "has failed and is being retried, so requests wait for it if no other is left"
    GONE = "has used up its retries, so no request waits for it, though it may still return"
    RETIRED = "could not be put to sleep, and is ended so that the trainer can have its devices"


@dataclass(eq=False)
class Member:
    """One server of a run, with its state and the weights that it is known to hold."""

    server: Server
    state: State = State.STALE
    label: str | None = None
    """The label names the last complete weights that this run gave the server. It is None if the
    server has had none, or may have lost them."""
    adapter: str | None = None
    """Requests ask for the LoRA adapter of this name. It is None if whole weights are sent."""
    adapter_users: Counter[str | None] = field(default_factory=Counter)
    """This counter has the number of running requests for each adapter that is still loaded."""
    asleep: bool = False
    failed_updates: int = 0
    """The server has failed in this many weight updates in a row."""
    last_failure: str = ""


class Roster:
    """The states of a run's servers, with a background health check for each that has failed.

    Args:
        servers: A client for each server. All start as STALE, since none has the run's weights.
        dialect: The protocol that the servers speak.
        retries: How many health checks a failed server gets before requests stop waiting for it.
    """

    def __init__(self, servers: Sequence[Server], dialect: Dialect, retries: int) -> None:
        self.members = [Member(server) for server in servers]
        self.label = ""
        """This label names the run's current weights."""
        self.weights_wanted = asyncio.Event()
        """This event is set when requests are waiting and every working server is STALE."""
        self._dialect = dialect
        self._retries = retries
        self._changed = asyncio.Event()
        self._watchers: dict[Member, asyncio.Task[None]] = {}

    def members_in(self, *states: State) -> list[Member]:
        """Return the servers that are in one of the given states."""
        return [member for member in self.members if member.state in states]

    def set_state(self, member: Member, state: State) -> None:
        """Change a server's state, and wake every task that waits for a change."""
        member.state = state
        self._changed.set()
        self._changed.clear()

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition` is true. It is tested again whenever a server's state changes."""
        while not condition():
            await self._changed.wait()

    async def usable(self) -> list[Member]:
        """Return the servers that are READY or UPDATING, and wait while there is none.

        The wait lasts only while a failed server has retries left, or while a STALE server waits
        for the weight update that `weights_wanted` asks the trainer for.

        Raises:
            ServerError: Every server has been given up.
        """
        while not (members := self.members_in(State.READY, State.UPDATING)):
            if self.members_in(State.STALE):
                self.weights_wanted.set()
            elif not self.members_in(State.SUSPECT):
                causes = "; ".join(member.last_failure for member in self.members)
                raise ServerError(f"no server is left: {causes}")
            await self._changed.wait()
        return members

    def mark_failed(self, member: Member, cause: object, state: State = State.SUSPECT) -> None:
        """Stop using a server that has failed, warn the user, and start checking its health.

        A server that has failed in too many weight updates in a row is given up instead.

        Args:
            member: The server that failed.
            cause: The error, which the warning quotes.
            state: SUSPECT if requests should wait for the server's retries, and otherwise GONE.
        """
        member.last_failure = str(cause)
        if self.failed_too_many_updates(member):
            log.warning(f"giving up on {member.server.url}, since it takes no weights: {cause}")
            self.set_state(member, State.GONE)
            return
        log.warning(f"not using {member.server.url} until it answers again: {cause}")
        self.set_state(member, state if self._retries else State.GONE)
        self._watchers[member] = asyncio.create_task(self._watch(member))

    def failed_too_many_updates(self, member: Member) -> bool:
        """Return whether a server has failed in more weight updates in a row than are allowed."""
        return member.failed_updates > self._retries

    def stop_watching(self, member: Member) -> None:
        """Cancel the background health check of a server, if it has one."""
        if watcher := self._watchers.pop(member, None):
            watcher.cancel()

    def retire(self, member: Member, cause: object) -> None:
        """Give a server up for good, because it still holds devices that the trainer needs.

        This only records the state and warns with `cause`. The caller must end the process.
        """
        member.last_failure = str(cause)
        log.warning(f"ending {member.server.url} to free its devices for training: {cause}")
        self.set_state(member, State.RETIRED)

    async def close(self) -> None:
        """Cancel all health checks, and close the connections to all servers."""
        for watcher in self._watchers.values():
            watcher.cancel()
        for member in self.members:
            await member.server.disconnect()

    async def _watch(self, member: Member) -> None:
        """Check a failed server's health until it passes, and then put it back into use."""
        await asyncio.sleep(FIRST_PAUSE_SECONDS)
        if member.state is not State.GONE:
            retrying = retry_with_backoff(
                self._retries, ServerError, first_pause=2 * FIRST_PAUSE_SECONDS
            )
            try:
                await retrying(self._check_health, member)
            except ServerError:
                self.set_state(member, State.GONE)
        if member.state is State.GONE:
            polling = tenacity.AsyncRetrying(
                wait=tenacity.wait_fixed(POLL_SECONDS),
                retry=tenacity.retry_if_exception_type(ServerError),
            )
            await polling(self._check_health, member)
            log.warning(f"{member.server.url} answers again")
        self.set_state(member, State.READY if member.label == self.label else State.STALE)

    async def _check_health(self, member: Member) -> None:
        """Have a server sample one token, and raise `ServerError` if it cannot.

        Sampling is the only proof, since a server whose engine has died may still answer on its
        other routes.
        """
        try:
            if await self._dialect.label(member.server) != member.label:
                # The server has restarted, or was left paused in the middle of an update.
                member.label = None
                await self._dialect.close_abandoned_update(member.server)
                await self._dialect.resume(member.server)
            await self._dialect.complete(member.server, HEALTH_CHECK)
        # Any error counts as a failed check. If one ended the watcher instead, the server would
        # stay SUSPECT, and requests would wait for it for ever.
        except Exception as error:
            member.last_failure = str(error)
            raise ServerError(member.last_failure) from error


def retry_with_backoff(
    attempts: int, *failures: type[Exception], first_pause: float | None = None
) -> tenacity.AsyncRetrying:
    """Return a retry policy with exponential backoff, which raises the last attempt's error.

    Args:
        attempts: The largest number of attempts, the first included.
        failures: The types of error that are retried.
        first_pause: The seconds before the second attempt. Each later pause is twice as long as
            the one before. The default is `FIRST_PAUSE_SECONDS`.
    """
    return tenacity.AsyncRetrying(
        stop=tenacity.stop_after_attempt(attempts),
        wait=tenacity.wait_exponential(multiplier=first_pause or FIRST_PAUSE_SECONDS),
        retry=tenacity.retry_if_exception_type(failures),
        reraise=True,
    )
