"""Rank 0's side of a weight sync by broadcast: it keeps the sending ranks and the servers in step.

`senders.py` runs on the sending ranks, and `updates.py` talks to the servers.
"""

import concurrent.futures
import itertools
import re
from collections.abc import Sequence
from concurrent.futures import Future

from megatron_rl.config import Config
from megatron_rl.engine.publishing.publisher import Format
from megatron_rl.inference.sampler import WeightSource
from megatron_rl.inference.servers.dialects import DIALECTS, Origin
from megatron_rl.inference.servers.http import ServerError
from megatron_rl.inference.servers.senders import Senders, SenderSettings
from megatron_rl.inference.servers.updates import Receiver, Updates
from megatron_rl.runtime.activity import wait_for_result, waiting
from megatron_rl.runtime.background import Handle

# While rank 0 waits for the servers, it asks the senders this often whether one has failed.
POLL_SECONDS = 1.0


class ByBroadcast:
    """Broadcasts the weights to the servers' workers, in buckets of tensors.

    Several ranks each assemble a bucket at the same time. They then broadcast in turn, each to all
    servers at once, because a server takes only one broadcast at a time. The process groups for
    that are formed again whenever a server is lost or comes back.

    Args:
        config: The run's config.
        format: The dtypes to send.
        updates: Talks to the servers.
        nccl_library: The path of the NCCL library that the servers have loaded, if it is known.
    """

    def __init__(
        self, config: Config, format: Format, updates: Handle[Updates], nccl_library: str | None
    ) -> None:
        kind = config.rollout.source
        self._dialect = DIALECTS[kind]
        self._settings = SenderSettings(kind, format, config.server.timeout, nccl_library)
        self._updates = updates
        self._senders: Senders | None = None
        self._origins: dict[int, Origin] = {}
        """This says how the servers name each sending rank. It is empty while there is no group."""
        self._receivers: list[Receiver] = []

    def send(self, version: int, source: WeightSource) -> None:
        """Pause the servers, broadcast the weights, and let the servers resume."""
        updates = self._updates
        if self._senders is None:
            self._senders = source.publisher.attach(self._settings.create_senders)
        senders = self._senders
        receivers = wait_for_result(updates.submit(Updates.begin_broadcast, version))
        if not receivers:
            return
        try:
            if not self._origins or receivers != self._receivers:
                self._form_groups(senders, receivers)
            with_frozen = senders.has_frozen_weights and wait_for_result(
                updates.submit(Updates.need_frozen_weights)
            )
            wait_for_result(updates.submit(Updates.open_broadcast))
            for number in range(senders.round_count(with_frozen)):
                self._send_round(senders, number, with_frozen)
        except ServerError as error:
            cause = error
            if "NCCL" in str(error) and re.search("invalid (usage|argument)", str(error)):
                cause = ServerError(f"{error}\n{self._dialect.nccl_remedy}")
            try:
                wait_for_result(updates.submit(Updates.abandon_broadcast, cause))
            finally:
                self._leave_groups(senders)  # This releases the servers that still wait in them.
        else:
            wait_for_result(updates.submit(Updates.end_broadcast))

    def finish(self) -> None:
        """Do nothing, since a broadcast is complete when `send` returns."""

    def _form_groups(self, senders: Senders, receivers: Sequence[Receiver]) -> None:
        self._leave_groups(senders)
        self._receivers = [receiver._replace(is_new=False) for receiver in receivers]
        ranks = senders.ranks
        groups = [ranks] if self._dialect.senders_share_a_group else [[rank] for rank in ranks]
        origins: dict[int, Origin] = {}
        for members in groups:
            workers = (receiver.workers for receiver in receivers)
            *firsts, size = itertools.accumulate(workers, initial=len(members))
            offsets = {one.url: first for one, first in zip(receivers, firsts, strict=True)}
            name, invitation = senders.open_group(members[0], size, receivers[0].url)
            senders.start_connecting(members, invitation)
            self._wait(senders, self._updates.submit(Updates.join_group, invitation, offsets))
            senders.finish()
            origins |= {rank: Origin(name, place) for place, rank in enumerate(members)}
        self._origins = origins

    def _leave_groups(self, senders: Senders) -> None:
        self._origins = {}
        senders.leave_groups()

    def _send_round(self, senders: Senders, number: int, with_frozen: bool) -> None:
        for rank, bucket in senders.assemble(number, with_frozen).items():
            senders.start_broadcasting(rank, bucket)
            self._wait(senders, self._updates.submit(Updates.receive, self._origins[rank], bucket))
        senders.finish()

    def _wait(self, senders: Senders, servers: Future[None]) -> None:
        """Wait for the servers' side of a collective, or until a sender's side has failed."""
        while not servers.done():
            with waiting():
                concurrent.futures.wait([servers], POLL_SECONDS)
            if not servers.done():
                senders.check()
        servers.result()
