"""Make the launch scripts of a job's nodes agree on when to start, and on how each start ended.

Node 0 listens on MASTER_PORT. For each start, every other node opens one connection to it, over
which these lines of JSON pass:

1. The node sends its number, and how many restarts it has seen.
2. When all nodes are there, node 0 sends the `Start`. If it gives up, it sends an `Outcome`.
3. The node sends its `Outcome` when its ranks have ended. Node 0 sends an empty message when any
   node has failed, which tells the node to end its ranks. These two come in either order.
4. Node 0 sends the `Outcome` of the whole job.

A connection that breaks stands for a lost node. The kernel's keepalive probes find a host that has
lost its power or its network, and do not mistake a suspended process for one.
"""

import asyncio
import contextlib
import json
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.outcome import Ending, Outcome, decisive

# A host that answers no keepalive probe for this long is lost.
SILENT_SECONDS = 120
# After a failure, node 0 waits this long for the other nodes to end their ranks and answer.
ANSWER_SECONDS = 120
RETRY_SECONDS = 0.5

EndRanks = Callable[[], Awaitable[None]]
"""This ends the ranks of this node, and returns once their outcome is known."""


class Start(NamedTuple):
    """What all nodes use for one start of the job."""

    restarts: int
    """The job has been restarted this many times, including this start."""
    max_restarts: int
    port: int
    """torchrun listens on this port of node 0. It is new for each start, so no leftover has it."""


class Leader:
    """Node 0's side of the agreement. With only one node, it listens on no port.

    Args:
        nodes: The number of nodes in the job.
        port: The port on which the other nodes look for this one.
    """

    def __init__(self, nodes: int, port: int) -> None:
        self._others = range(1, nodes)
        self._port = port
        self._server: asyncio.Server | None = None
        self._reserved_port: socket.socket | None = None
        self._waiting: dict[int, tuple[_Connection, int]] = {}
        self._running: dict[int, _Connection] = {}

    @property
    def absent(self) -> str:
        """The names of the nodes for which `meet` is still waiting."""
        return ", ".join(f"node {node}" for node in self._others if not self._is_waiting(node))

    async def meet(self, restarts: int, max_restarts: int) -> Start | Outcome:
        """Wait until every node is there, and start them.

        A node that has come back has forgotten the earlier restarts, so the highest count is used.

        Raises:
            UserError: The port cannot be used.
        """
        if not self._others:
            return Start(restarts, max_restarts, 0)
        self._server = self._server or await self._listen()
        while self.absent:
            await asyncio.sleep(RETRY_SECONDS)
        restarts = max(restarts, *(count for _, count in self._waiting.values()))
        start = Start(restarts, max_restarts, self._reserve_port())
        self._running = {node: connection for node, (connection, _) in self._waiting.items()}
        self._waiting = {}
        for connection in self._running.values():
            connection.send(start._asdict())
        return start

    async def agree(self, local: asyncio.Task[Outcome], end_ranks: EndRanks) -> Outcome:
        """Collect the outcomes of all nodes, and tell them the one that counts.

        Args:
            local: The task that gives this node's outcome.
            end_ranks: This is called if another node fails first.
        """
        answers = {
            node: asyncio.create_task(connection.receive_outcome(node))
            for node, connection in self._running.items()
        }
        outcomes: list[Outcome] = []
        pending = {local, *answers.values()}
        while pending and all(outcome.ending is Ending.EXITED for outcome in outcomes):
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            outcomes += [task.result() for task in done]
        for connection in self._running.values():
            connection.send({})
        await end_ranks()
        outcomes.append(local.result())
        if answers:
            await asyncio.wait(answers.values(), timeout=ANSWER_SECONDS)
        for node, answer in answers.items():
            outcomes.append(answer.result() if answer.done() else _lost(node))
            answer.cancel()
        outcome = decisive(outcomes)
        for connection in self._running.values():
            connection.send(outcome._asdict())
            await connection.close()
        return outcome

    async def leave(self, outcome: Outcome) -> None:
        """Tell the nodes that wait for another start why there is none."""
        for connection, _ in list(self._waiting.values()):
            connection.send(outcome._asdict())
            await connection.close()

    def _is_waiting(self, node: int) -> bool:
        return node in self._waiting and self._waiting[node][0].is_open

    async def _listen(self) -> asyncio.Server:
        try:
            # Like torchrun's store, this listens on all interfaces.
            return await asyncio.start_server(self._welcome, port=self._port, backlog=4096)
        except OSError as error:
            raise UserError(
                f"cannot listen on port {self._port} ({error.strerror}): set another MASTER_PORT"
            ) from error

    async def _welcome(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection = _Connection(reader, writer)
        match await connection.receive():
            case {"node": int(node), "restarts": int(restarts)} if node in self._others:
                self._waiting[node] = (connection, restarts)
            case _:
                await connection.close()

    def _reserve_port(self) -> int:
        """Return a free port, which the kernel gives to nobody else but torchrun may listen on."""
        reserved = socket.socket()
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("", 0))
        if self._reserved_port is not None:
            self._reserved_port.close()
        self._reserved_port = reserved
        return reserved.getsockname()[1]


class Follower:
    """The side of the agreement of every node but node 0. Its methods match those of `Leader`.

    Args:
        node: This node's number.
        address: The name or address of node 0.
        port: The port on which node 0 listens.
    """

    def __init__(self, node: int, address: str, port: int) -> None:
        self.absent = f"node 0 at {address}:{port}, or a node that it waits for"
        self._node = node
        self._address = address
        self._port = port

    async def meet(self, restarts: int, max_restarts: int) -> Start | Outcome:
        """Return node 0's start, or its reason for making none. Node 0's `max_restarts` counts."""
        while True:
            with contextlib.suppress(OSError):  # Node 0 is not there yet.
                streams = await asyncio.open_connection(self._address, self._port)
                self._connection = _Connection(*streams)
                self._connection.send({"node": self._node, "restarts": restarts})
                match await self._connection.receive():
                    case {"restarts": count, "max_restarts": limit, "port": port}:
                        return Start(count, limit, port)
                    case {"ending": ending, "cause": cause}:
                        return Outcome(Ending(ending), cause)
                await self._connection.close()
            await asyncio.sleep(RETRY_SECONDS)

    async def agree(self, local: asyncio.Task[Outcome], end_ranks: EndRanks) -> Outcome:
        """Send this node's outcome to node 0, and return the outcome of the whole job."""
        connection = self._connection
        told_to_end = asyncio.create_task(connection.receive())
        await asyncio.wait([local, told_to_end], return_when=asyncio.FIRST_COMPLETED)
        await end_ranks()
        connection.send(local.result()._asdict())
        await told_to_end
        # This node's own outcome only adds something if node 0 has been lost.
        outcome = decisive([await connection.receive_outcome(0), local.result()])
        await connection.close()
        return outcome

    async def leave(self, outcome: Outcome) -> None:
        """Do nothing, since no other node waits for an answer from this one."""


class _Connection:
    """A TCP connection that carries lines of JSON, and that raises no error when it breaks."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        transport = writer.get_extra_info("socket")
        probe_seconds = max(SILENT_SECONDS // 10, 1)
        transport.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        transport.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, probe_seconds)
        transport.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, probe_seconds)
        transport.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, SILENT_SECONDS * 1000)

    @property
    def is_open(self) -> bool:
        return not (self._reader.at_eof() or self._writer.is_closing())

    def send(self, message: dict[str, Any]) -> None:
        if self.is_open:
            self._writer.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Any:
        """Return the next message, or None if the connection has broken or carries no JSON."""
        try:
            return json.loads(await self._reader.readline())
        except (OSError, ValueError):
            return None

    async def receive_outcome(self, sender: int) -> Outcome:
        message = await self.receive()
        return Outcome(Ending(message["ending"]), message["cause"]) if message else _lost(sender)

    async def close(self) -> None:
        self._writer.close()
        with contextlib.suppress(OSError):
            await self._writer.wait_closed()


def _lost(node: int) -> Outcome:
    return Outcome(Ending.LOST, f"node {node} was lost")
