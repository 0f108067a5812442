"""The health of a run's inference servers: which can sample, which failed, and which returned."""

import asyncio
import enum
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import tenacity

from megatron_rl.data.sample import WeightLoad
from megatron_rl.inference.engine import Request
from megatron_rl.inference.servers.dialects import Dialect
from megatron_rl.inference.servers.http import Server, ServerError

log = logging.getLogger(__name__)

# The first retry comes after this pause, and each later pause is twice as long as the one before.
FIRST_PAUSE_SECONDS = 0.5
# A server that has used up its retries is still tested this often, in case it returns.
POLL_SECONDS = 2.0
# A server that the run has started is started again at most this many times.
MAX_RESTARTS = 3
# A server that was taken out for its logprobs gets all weights again at most this many times.
MAX_RETURNS = 3
# That count starts again once the server has been right for this many syncs.
SYNCS_TO_FORGIVE = 100
HEALTH_CHECK = Request(
    np.array([0]), max_new_tokens=1, temperature=1.0, stop_ids=(), seed=0, top_k=1
)


class State(enum.Enum):
    """The state of one server in a run. Only a server that is READY samples."""

    READY = "has the current weights"
    UPDATING = "is receiving new weights, and requests may wait for it"
    STALE = "works but lacks the current weights, and gets them at the next update"
    PROBATION = "has had wrong weights and now new ones, and must pass a probe before it samples"
    SUSPECT = "has failed and is being retried, so requests wait for it if no other is left"
    GONE = "has used up its retries, so no request waits for it, though it may still return"
    DOWN = "is being restarted by the run, so requests wait for it if no other is left"
    RETIRED = "is never used again, and is ended if the trainer needs its devices"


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
    loads: int = 0
    """This many weight syncs have begun on the server."""
    needs_probe: bool = True
    """This is true until a server that is new, has restarted or was taken out passes a probe."""
    has_unprobed_samples: bool = False
    """Whether the server has answered an episode's request while it needed a probe."""
    is_taken_out: bool = False
    """Whether the server's logprobs were wrong, and it has not passed a probe since."""
    returns_left: int = MAX_RETURNS
    last_wrong_load: int = 0
    """This was the value of `loads` when the server was last taken out."""
    restarts_left: int = 0

    @property
    def weights(self) -> WeightLoad:
        """The name under which samples refer to the weights that the server holds now."""
        return WeightLoad(self.server.url, self.loads)


class Roster:
    """The states of a run's servers, with a background health check for each that has failed.

    Args:
        servers: A client for each server. All start as STALE, since none has the run's weights.
        dialect: The protocol that the servers speak.
        retries: How many health checks a failed server gets before requests stop waiting for it.
        can_restart: Whether the run has started the servers, and so can start them again.
    """

    def __init__(
        self, servers: Sequence[Server], dialect: Dialect, retries: int, can_restart: bool = False
    ) -> None:
        restarts = MAX_RESTARTS if can_restart else 0
        self.members = [Member(server, restarts_left=restarts) for server in servers]
        self.label = ""
        """This label names the run's current weights."""
        self.weights_wanted = asyncio.Event()
        """This event is set when requests are waiting, and every working server is STALE or on
        PROBATION."""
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
        # An update pauses the running requests, and that is no reason for them to time out.
        member.server.set_paused(state is State.UPDATING)
        if state is State.READY:
            self.weights_wanted.clear()
        self._changed.set()
        self._changed.clear()

    def mark_working(self, member: Member) -> None:
        """Give a server that answers the state that follows from the weights that it holds."""
        if member.label != self.label:
            self.set_state(member, State.STALE)
        else:
            self.set_state(member, State.PROBATION if member.is_taken_out else State.READY)

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait until `condition` is true. It is tested again whenever a server's state changes."""
        while not condition():
            await self._changed.wait()

    async def usable(self) -> list[Member]:
        """Return the servers that are READY or UPDATING, and wait while there is none.

        The wait lasts only while a failed server has retries left or is being restarted, or while
        a server waits for the weights and the probe that `weights_wanted` asks the trainer for.

        Raises:
            ServerError: Every server has been given up.
        """
        while not (members := self.members_in(State.READY, State.UPDATING)):
            if self.members_in(State.STALE, State.PROBATION):
                self.weights_wanted.set()
            elif not self.members_in(State.SUSPECT, State.DOWN):
                causes = "; ".join(member.last_failure for member in self.members)
                raise ServerError(f"no server is left: {causes}")
            await self._changed.wait()
        return members

    def mark_failed(self, member: Member, cause: object, state: State = State.SUSPECT) -> None:
        """Stop using a server that has failed, warn the user, and start checking its health.

        A server that has failed in too many weight updates in a row is restarted or given up.

        Args:
            member: The server that failed.
            cause: The error, which the warning quotes.
            state: SUSPECT if requests should wait for the server's retries, and otherwise GONE.
        """
        member.last_failure = str(cause)
        if self.failed_too_many_updates(member):
            if member.restarts_left:
                self._ask_for_restart(member)
            else:
                log.warning(f"giving up on {member.server.url}, since it takes no weights: {cause}")
                self.set_state(member, State.GONE)
            return
        log.warning(f"not using {member.server.url} until it answers again: {cause}")
        self.set_state(member, state if self._retries or member.restarts_left else State.GONE)
        self._watchers[member] = asyncio.create_task(self._watch(member))

    def failed_too_many_updates(self, member: Member) -> bool:
        """Return whether a server has failed in more weight updates in a row than are allowed."""
        return member.failed_updates > self._retries

    def stop_watching(self, member: Member) -> None:
        """Cancel the background health check of a server, if it has one."""
        if watcher := self._watchers.pop(member, None):
            watcher.cancel()

    def retire(self, member: Member, cause: object) -> None:
        """Stop using a server, because it still holds devices that the trainer needs.

        This only records the state and warns with `cause`. The caller must end the process. It is
        started again later if it has restarts left.
        """
        member.last_failure = str(cause)
        log.warning(f"ending {member.server.url} to free its devices for training: {cause}")
        if member.restarts_left:
            self._ask_for_restart(member)
        else:
            self.set_state(member, State.RETIRED)

    async def until_down(self, url: str) -> None:
        """Wait until the server at this URL needs to be restarted."""
        member = self._member_at(url)
        await self.wait_until(lambda: member.state is State.DOWN)

    async def finish_restart(self, url: str, failure: str | None) -> None:
        """Record that a server has been restarted, or else the reason why it did not come up."""
        member = self._member_at(url)
        if failure is None:
            log.warning(f"{url} has been restarted, and rejoins at the next weight sync")
            member.label = None
            member.asleep = False
            member.failed_updates = 0
            self.set_state(member, State.STALE)
            return
        member.last_failure = failure
        if member.restarts_left:
            self._ask_for_restart(member)
        else:
            log.warning(f"giving up on {url}, which has no restarts left: {failure}")
            self.set_state(member, State.RETIRED)

    async def take_out(self, url: str, cause: str) -> None:
        """Stop using a server whose samples cannot be trusted, and warn the user with `cause`.

        The server gets all weights at the next sync, and then waits on PROBATION for `admit`. One
        that has used up its returns is given up instead. No update may be under way.
        """
        member = self._member_at(url)
        member.last_failure = cause
        member.label = None
        member.is_taken_out = True
        member.has_unprobed_samples = False
        if member.loads > member.last_wrong_load + SYNCS_TO_FORGIVE:
            member.returns_left = MAX_RETURNS
        member.last_wrong_load = member.loads
        if member.returns_left:
            member.returns_left -= 1
            outlook = "It returns if it passes a probe after it has reloaded all weights"
            if member.state in (State.READY, State.PROBATION):
                self.set_state(member, State.STALE)
        else:
            outlook = f"It has been sent all weights again {MAX_RETURNS} times, and is given up"
            self.stop_watching(member)
            self.set_state(member, State.RETIRED)
        log.warning(f"{cause}. The server is taken out, and its samples are dropped. {outlook}")
        await member.server.disconnect()  # Its running requests start again on other servers.

    async def admit(self, url: str) -> None:
        """Record that a server has passed a probe, so that its samples may be trained on."""
        member = self._member_at(url)
        if member.is_taken_out:
            log.warning(f"{url} has passed a probe with new weights, and samples again")
        member.needs_probe = False
        member.has_unprobed_samples = False
        member.is_taken_out = False
        if member.state is State.PROBATION:
            self.set_state(member, State.READY)

    async def waits_for_probe(self) -> bool:
        """Return whether no server can sample until one on PROBATION has passed a probe."""
        return bool(self.members_in(State.PROBATION)) and not self.members_in(State.READY)

    async def close(self) -> None:
        """Cancel all health checks, and close the connections to all servers."""
        for watcher in self._watchers.values():
            watcher.cancel()
        for member in self.members:
            await member.server.disconnect()

    def _member_at(self, url: str) -> Member:
        return next(member for member in self.members if member.server.url == url)

    def _ask_for_restart(self, member: Member) -> None:
        member.restarts_left -= 1
        attempt = f"{MAX_RESTARTS - member.restarts_left} of at most {MAX_RESTARTS} times"
        log.warning(f"restarting {member.server.url} ({attempt}): {member.last_failure}")
        self.set_state(member, State.DOWN)

    async def _watch(self, member: Member) -> None:
        """Check a failed server's health until it passes, or until the run is to restart it."""
        await asyncio.sleep(FIRST_PAUSE_SECONDS)
        if member.state is not State.GONE:
            retrying = retry_with_backoff(
                self._retries, ServerError, first_pause=2 * FIRST_PAUSE_SECONDS
            )
            try:
                await retrying(self._check_health, member)
            except ServerError:
                if member.restarts_left:
                    self._ask_for_restart(member)
                    return
                self.set_state(member, State.GONE)
        if member.state is State.GONE:
            polling = tenacity.AsyncRetrying(
                wait=tenacity.wait_fixed(POLL_SECONDS),
                retry=tenacity.retry_if_exception_type(ServerError),
            )
            await polling(self._check_health, member)
            log.warning(f"{member.server.url} answers again")
        self.mark_working(member)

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
