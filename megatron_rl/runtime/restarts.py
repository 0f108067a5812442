"""Run torchrun on one node, and run it again when the job loses a rank or a node.

`launch/torchrun.sh` runs this module on every node. torchrun's own `--max-restarts` cannot do the
job. It restarts after any failure, including a mistake in the config. Each node counts its restarts
for itself. And its store, which keeps the keys of the failed start, is lost with node 0.
"""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
import tempfile
from pathlib import Path

from megatron_rl.runtime.errors import UserError
from megatron_rl.runtime.messages import escape_control_codes
from megatron_rl.runtime.nodes import Follower, Leader, Start
from megatron_rl.runtime.outcome import (
    REPORTS_VARIABLE,
    RESTART_VARIABLE,
    Ending,
    Outcome,
    decisive,
    has_stop_file,
    read_reports,
)
from megatron_rl.runtime.supervised import SupervisedProcess

# After a failure on another node, the ranks of this one get this long to end by themselves.
SECONDS_TO_END = 30
# A node that is asked to stop between two starts waits this long for a chance to tell the others.
SECONDS_TO_TELL = 5
POLL_SECONDS = 0.1

_UNREPORTED_CAUSE = "a rank or its torchrun was killed or has crashed"


class Node:
    """Starts and restarts the ranks of this node, in agreement with the job's other nodes.

    Args:
        options: The command line, as `_parse_options` returns it.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._job: Leader | Follower = (
            Follower(options.node_rank, options.master_addr, options.master_port)
            if options.node_rank
            else Leader(options.nodes, options.master_port)
        )
        self._signals = [signal.SIGTERM, signal.SIGINT, signal.SIGQUIT, signal.SIGUSR1]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it.
            self._signals.append(signal.SIGHUP)
        self._interruption: Outcome | None = None
        self._torchrun: SupervisedProcess | None = None

    async def run(self) -> Outcome:
        """Start the job as often as is needed and allowed, and return how it has ended."""
        for number in self._signals:
            asyncio.get_running_loop().add_signal_handler(number, self._on_signal, number)
        restarts = 0
        while isinstance(start := await self._meet(restarts), Start):
            outcome = await self._run_once(start)
            if outcome.ending is not Ending.LOST:
                return outcome
            cause = outcome.cause or _UNREPORTED_CAUSE
            if start.restarts >= start.max_restarts:
                if start.max_restarts:
                    _say(f"giving up after restart {start.restarts} (MAX_RESTARTS)")
                return self._interruption or Outcome(Ending.LOST, cause)
            restarts = start.restarts + 1
            if self._interruption is None:
                _say(f"restart {restarts} of {start.max_restarts}, because {cause}")
        await self._job.leave(start)
        return start

    async def _meet(self, restarts: int) -> Start | Outcome:
        """Wait for the other nodes, and return the job's next start, or why there is none."""
        meeting = asyncio.create_task(self._job.meet(restarts, self._options.max_restarts))
        seconds_left = self._options.join_seconds
        while seconds_left > 0:
            if (await asyncio.wait([meeting], timeout=POLL_SECONDS))[0]:
                return meeting.result()
            seconds_left -= POLL_SECONDS
            if self._interruption:
                seconds_left = min(seconds_left, SECONDS_TO_TELL)
        meeting.cancel()
        return self._interruption or Outcome(
            Ending.LOST,
            f"still waiting after {self._options.join_seconds:g} s (JOIN_SECONDS) for "
            f"{self._job.absent}. Run the script on every node, each with its own NODE_RANK",
        )

    async def _run_once(self, start: Start) -> Outcome:
        local = asyncio.create_task(self._run_ranks(start))

        async def end_ranks() -> None:
            await asyncio.wait([local], timeout=SECONDS_TO_END)
            if self._torchrun is not None:
                self._torchrun.kill()
            await local

        return await self._job.agree(local, end_ranks)

    async def _run_ranks(self, start: Start) -> Outcome:
        """Run torchrun to its end, and return this node's outcome.

        Every process that the ranks have started has ended too by then. So none of them still has
        a GPU, or the lock on `output_dir`.
        """
        if self._interruption:
            return self._interruption
        with tempfile.TemporaryDirectory(prefix="megatron_rl_", ignore_cleanup_errors=True) as name:
            # After a signal, the ranks finish their step and save. torchrun would give them 30 s.
            environment = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "3600", **os.environ}
            environment[REPORTS_VARIABLE] = name
            if start.restarts:
                environment[RESTART_VARIABLE] = "1"
            self._torchrun = SupervisedProcess(self._command(start), environment)
            while (status := self._torchrun.poll()) is None:
                await asyncio.sleep(POLL_SECONDS)
            self._torchrun = None
            outcomes = read_reports(Path(name))
            if status == 0:
                return decisive([*outcomes, Outcome(Ending.EXITED)])
            if has_stop_file(Path(name)):
                cause = "the run failed after its stop file had appeared, and is not restarted"
                outcomes.append(Outcome(Ending.INTERRUPTED, cause))
            return decisive([*outcomes, self._interruption or Outcome(Ending.LOST)])

    def _command(self, start: Start) -> list[str]:
        options = self._options
        job = ["--standalone", "--local-addr=127.0.0.1"]
        if options.nodes > 1:
            job = [
                f"--nnodes={options.nodes}",
                f"--node-rank={options.node_rank}",
                f"--master-addr={options.master_addr}",
                f"--master-port={start.port}",
            ]
        signals = ",".join(number.name for number in self._signals)
        return ["torchrun", *job, f"--signals-to-handle={signals}", *options.torchrun_arguments]

    def _on_signal(self, number: signal.Signals) -> None:
        """Pass the first signal on, so that the ranks save and stop. A second Ctrl-C kills them."""
        if self._interruption is None:
            cause = f"the job was ended by {number.name} on node {self._options.node_rank}"
            self._interruption = Outcome(Ending.INTERRUPTED, cause)
            if self._torchrun is not None:
                self._torchrun.send_signal(number)
        elif number == signal.SIGINT and self._torchrun is not None:
            self._torchrun.kill()


def _say(message: str) -> None:
    with contextlib.suppress(OSError):  # The terminal may have gone, or the log's disk be full.
        print(escape_control_codes(message), file=sys.stderr, flush=True)


def _parse_options() -> argparse.Namespace:
    """Parse the command line. `launch/torchrun.sh` describes the values, and has checked them."""
    parser = argparse.ArgumentParser()
    for name in ("--nodes", "--node-rank", "--master-port", "--max-restarts", "--join-seconds"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--master-addr", required=True)
    parser.add_argument("torchrun_arguments", nargs="+")
    return parser.parse_args()


def main() -> int:
    """Run this node's part of the job, print the cause of a failure, and return the exit status."""
    try:
        outcome = asyncio.run(Node(_parse_options()).run())
    except UserError as error:
        outcome = Outcome(Ending.MISTAKE, str(error))
    if outcome.ending.exit_status:
        _say(f"error: {outcome.cause}")
    return outcome.ending.exit_status


if __name__ == "__main__":
    sys.exit(main())
