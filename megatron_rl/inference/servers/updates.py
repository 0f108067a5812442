"""Takes the servers through a weight sync: each one pauses, loads the weights, and resumes.

This runs in the background beside the `ServerPool`. `weight_sync.py` sends the tensors.
"""

import contextlib
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import Any, NamedTuple, TypeVar

from megatron_rl.inference.servers.dialects import Dialect, Origin, TensorSpec
from megatron_rl.inference.servers.http import Server, ServerError
from megatron_rl.inference.servers.roster import Member, Roster, State
from megatron_rl.model.lora.adapter import Lora
from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.event_loop import run_concurrently

Result = TypeVar("Result")

LABEL = "megatron-rl-"
ADAPTER_LABEL = "-adapter"


class Receiver(NamedTuple):
    """A server that is about to get a broadcast."""

    url: str
    workers: int
    is_new: bool
    """Whether it has restarted or failed, and so is in none of our process groups."""


class Updates:
    """Gives a pool's servers new weights, and puts them to sleep.

    A server that fails during an update is taken out of use. A failure in the run's first update
    ends the run instead, since it points to a wrong set-up. Each version of the weights has a
    label, which servers repeat in their replies until they restart.

    Args:
        roster: The servers.
        dialect: The protocol that they speak.
        check_newcomer: Raises an error if a server that is new or has restarted cannot be used.
    """

    def __init__(
        self, roster: Roster, dialect: Dialect, check_newcomer: Callable[[Server], Awaitable[None]]
    ) -> None:
        self.versions: dict[str, int] = {}
        """This maps the label of each version of the weights to its step."""
        self._roster = roster
        self._dialect = dialect
        self._check_newcomer = check_newcomer
        self._run = uuid.uuid4().hex[:8]
        self._is_first = True
        self._receivers: list[Member] = []
        self._adapter: tuple[Lora, Collection[str]] | None = None

    async def load_from_disk(self, version: int, folder: str) -> None:
        """Have the servers load the weights in a folder. Each resumes as soon as it is done."""

        async def load(member: Member) -> None:
            async with self._may_fail(member):
                await self._pause(member)
                await self._dialect.load_from_disk(member.server, folder, self._roster.label)
                await self._resume(member)

        await run_concurrently(map(load, self._begin(version)))
        self._is_first = False

    async def has_newcomers(self) -> bool:
        """Return whether a server that will get the next update has none of this run's weights.

        Such a server is new, has restarted, or was taken out because its weights were wrong.
        """
        members = self._roster.members_in(State.READY, State.STALE, State.PROBATION)
        return any(member.label is None for member in members)

    async def take_adapter(self, lora: Lora, model_paths: Collection[str]) -> bool:
        """Return whether every server can take this adapter in the place of merged weights.

        `model_paths` are the names under which a server may have loaded the adapter's base model.
        """
        self._adapter = lora, model_paths
        if not all(
            await run_concurrently(map(self._takes_adapter, self._roster.members_in(State.STALE)))
        ):
            self._adapter = None
        return self._adapter is not None

    async def load_adapter(self, version: int, folder: str) -> None:
        """Have the servers load the adapter in a folder, and use it for new requests.

        Older adapters are unloaded only once no request uses them, since a server would block.
        """

        async def load(member: Member) -> None:
            server = member.server
            users = member.adapter_users
            async with self._may_fail(member):
                await self._wake(member)
                if member.label is None and not await self._takes_adapter(member):
                    raise ServerError(f"{server.url} takes no adapter for this model, as others do")
                member.adapter = await self._dialect.load_adapter(
                    server, folder, self._roster.label
                )
                users[member.adapter] += 0
                await self._resume(member)
                for old in [name for name in users if name != member.adapter and not users[name]]:
                    del users[old]
                    await self._dialect.unload_adapter(server, str(old))

        await run_concurrently(map(load, self._begin(version, ADAPTER_LABEL)))
        self._is_first = False

    async def begin_broadcast(self, version: int) -> list[Receiver]:
        """Pause the servers, and return those that will receive the broadcast. Dead ones won't."""

        async def enlist(member: Member) -> Receiver | None:
            async with self._may_fail(member):
                workers = await self._dialect.workers(member.server)
                await self._pause(member)
                return Receiver(member.server.url, workers, member.label is None)
            return None

        receivers = await run_concurrently(map(enlist, self._begin(version)))
        self._receivers = self._roster.members_in(State.UPDATING)
        return [receiver for receiver in receivers if receiver]

    async def join_group(self, invitation: dict[str, Any], ranks: dict[str, int]) -> None:
        """Have the servers join a broadcast group. `ranks` maps each URL to its first rank."""
        join = self._dialect.join_group
        await self._all(lambda server: join(server, invitation, ranks[server.url]))

    async def need_frozen_weights(self) -> bool:
        """Return whether the broadcast must include the weights that training does not change."""
        if any(member.label is None for member in self._receivers):
            return True
        return not all(await self._all(self._dialect.keeps_unsent_weights))

    async def open_broadcast(self) -> None:
        """Tell the receivers that the tensors of one version are about to arrive."""
        await self._all(self._dialect.begin_update)

    async def receive(self, origin: Origin, bucket: list[TensorSpec]) -> None:
        """Have the receivers take the listed tensors, which `origin` broadcasts meanwhile."""
        label = self._roster.label
        await self._all(lambda server: self._dialect.receive(server, origin, bucket, label))

    async def end_broadcast(self) -> None:
        """Tell the receivers that all tensors have arrived, and let them resume."""

        async def end(member: Member) -> None:
            async with self._may_fail(member):
                await self._dialect.end_update(member.server, self._roster.label)
                await self._resume(member)

        await run_concurrently(map(end, self._receivers))
        self._is_first = False

    async def abandon_broadcast(self, cause: ServerError) -> None:
        """Take all receivers out of use after a failed broadcast, since their weights are mixed."""
        if self._is_first:
            raise cause
        others = self._roster.members_in(State.UPDATING)
        has_culprit = len(others) < len(self._receivers)
        for member in others:
            await self._fail(member, cause, is_to_blame=not has_culprit)

    async def relabel(self, version: int) -> None:
        """Count the servers' weights as those of a later step, which made no update."""
        self.versions[self._roster.label] = version

    async def until_wanted(self) -> None:
        """Wait until no request can go on unless the servers are sent weights again."""
        await self._roster.weights_wanted.wait()

    async def sleep(self) -> list[str]:
        """Have the servers free their devices until the next update.

        Servers that have failed are asked too, since they may still hold their memory.

        Returns:
            The URLs of the servers that are not asleep, because they have been given up or wait
            for a restart. The caller must end them before the trainer takes their devices.
        """
        roster = self._roster
        lost = State.DOWN, State.RETIRED

        async def sleep(member: Member) -> None:
            if member.state in lost or (member.asleep and member.state is State.STALE):
                return
            roster.stop_watching(member)  # Otherwise it would be asked to sample in its sleep.
            if roster.failed_too_many_updates(member):
                roster.retire(member, member.last_failure)
                return
            roster.set_state(member, State.STALE)
            try:
                await self._dialect.sleep(member.server, self._adapter is not None)
                member.asleep = True
            except ServerError as error:
                if self._is_first:
                    raise
                roster.retire(member, error)

        await run_concurrently(map(sleep, roster.members))
        return [member.server.url for member in roster.members_in(*lost)]

    async def _takes_adapter(self, member: Member) -> bool:
        """Return whether a server supports the adapter, and has loaded the same base model."""
        assert self._adapter is not None
        lora, model_paths = self._adapter
        dialect = self._dialect
        label = str(await dialect.label(member.server))
        if label.startswith(LABEL) and not label.endswith(ADAPTER_LABEL):
            return False
        if not await dialect.takes_adapter(member.server, lora):
            return False
        return (await dialect.model_path(member.server)).rstrip("/") in model_paths

    def _begin(self, version: int, suffix: str = "") -> list[Member]:
        """Make new requests wait for this version, and return the servers that will get it."""
        roster = self._roster
        roster.label = f"{LABEL}{self._run}-{version}{suffix}"
        self.versions[roster.label] = version
        roster.weights_wanted.clear()
        members = roster.members_in(State.READY, State.STALE, State.PROBATION)
        for member in members:
            member.loads += 1
            roster.set_state(member, State.UPDATING)
        return members

    async def _pause(self, member: Member) -> None:
        await self._wake(member)  # This comes first, since waking also ends a pause.
        await self._dialect.pause(member.server)

    async def _wake(self, member: Member) -> None:
        """Wake a server for an update, and check it again if it may have restarted."""
        if member.asleep:
            await self._dialect.wake(member.server)
            member.asleep = False
        if member.label and await self._dialect.label(member.server) != member.label:
            member.label = None
        if member.label is None:
            member.needs_probe = True
            await self._check_newcomer(member.server)
            await self._dialect.close_abandoned_update(member.server)

    async def _resume(self, member: Member) -> None:
        await self._dialect.resume(member.server)
        member.label = self._roster.label
        member.failed_updates = 0
        self._roster.mark_working(member)

    async def _all(self, ask: Callable[[Server], Awaitable[Result]]) -> list[Result]:
        """Ask every receiver. The first failure is raised, since a collective needs them all."""

        async def one(member: Member) -> Result:
            try:
                return await ask(member.server)
            except (ServerError, UserError) as error:
                if not self._is_first:
                    await self._fail(member, error)
                raise ServerError(str(error)) from None

        return await run_concurrently(map(one, self._receivers))

    @contextlib.asynccontextmanager
    async def _may_fail(self, member: Member) -> AsyncIterator[None]:
        try:
            yield
        except (ServerError, UserError) as error:
            if self._is_first:
                raise
            await self._fail(member, error)

    async def _fail(self, member: Member, cause: Exception, is_to_blame: bool = True) -> None:
        if member.state is State.UPDATING:
            member.label = None
            member.failed_updates += is_to_blame
            self._roster.mark_failed(member, cause)
            # Its running requests would go on with half of the new weights.
            await member.server.disconnect()
