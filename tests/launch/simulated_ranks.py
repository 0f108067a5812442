"""Run the real control plane on many light ranks, which have no model, and print what rank 0 saw.

Usage: `python -m tests.launch.simulated_ranks RANKS`. This process plays torchrun: it hosts the
store, and the ranks are its children. They are forked, so that they share the memory of torch.
"""

import gc
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from megatron_rl.parallel import watchdog
from megatron_rl.parallel.commands import Commandable, command, scattering_command
from megatron_rl.parallel.job import running_job
from megatron_rl.parallel.signals import StopSignals
from megatron_rl.runtime.errors import RunError

RANKS_PER_REPLICA = 8


class Worker(Commandable):
    """Commands that use the ranks' connections as those of the training engine do."""

    @scattering_command
    def take_batch(self, batch):
        self.batch = batch

    @command
    def train(self):
        return sum(self.control.all_gather(self.control.on_all_ranks(lambda: self.batch)))

    @command
    def fail_on_the_last_rank(self):
        is_last = self.control.rank == self.control.size - 1
        self.control.share(RunError("its disk is full") if is_last else None)

    @command
    def pass_weights_round(self):
        rank = self.control.rank
        size = self.control.size
        group = self.control.weights_group
        received = torch.zeros(1, dtype=torch.int64)
        sending = dist.P2POp(dist.isend, torch.tensor([rank]), (rank + 1) % size, group)
        receiving = dist.P2POp(dist.irecv, received, (rank - 1) % size, group)
        for request in dist.batch_isend_irecv([sending, receiving]):
            request.wait()
        return self.control.gather(int(received))

    @command
    def open_files(self):
        return self.control.gather(psutil.Process().num_fds())


def orchestrate(job, worker, signals):
    """Take two steps on rank 0, wait for every rank's heartbeat, and print the results."""
    seen = {"totals": []}
    for step in (1, 2):
        assert signals.received() is None
        worker.take_batch([step * replica for replica in range(len(job.control.replicas))])
        seen["totals"].append(worker.train())
    try:
        worker.fail_on_the_last_rank()
    except RunError as error:
        seen["error"] = str(error)
    seen["neighbours"] = worker.pass_weights_round()
    for _ in range(240):
        heartbeats = job.watchdog._heartbeats.values()
        seen["ranks_with_heartbeats"] = sum(heartbeat.number > 0 for heartbeat in heartbeats)
        if seen["ranks_with_heartbeats"] == job.control.size:
            break
        time.sleep(0.5)
    seen["open_files"] = worker.open_files()
    print(json.dumps(seen), flush=True)


def run_rank(rank, port_pipe):
    """Join the job and serve its commands. This ends the process."""
    try:
        port = int.from_bytes(os.read(port_pipe, 2))
        os.environ.update(RANK=str(rank), MASTER_PORT=str(port))
        with running_job(stall_timeout=600) as job:
            job.control.find_replicas(rank // RANKS_PER_REPLICA)
            worker = Worker(job.commands)
            signals = StopSignals(job.commands)
            job.commands.drive(lambda: orchestrate(job, worker, signals))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def make_forks_cheap():
    """Lower the memory and the idle time that a forked rank costs."""
    # A first job makes the imports and the patches that every rank would otherwise repeat.
    with running_job(stall_timeout=600):
        pass
    "localhost".encode("idna")  # This imports a codec that connecting needs.
    gc.collect()
    gc.disable()
    watchdog.LONGEST_TICK_SECONDS = 20  # All ranks share a few cores, on which heartbeats add up.
    # Each gloo group has a thread that wakes every 10 ms. Thousands of them would fill the CPU.
    Path("/proc/self/timerslack_ns").write_text(str(10**9))


def main(size):
    """Fork the ranks, host their store, and end all of them if one fails."""
    make_forks_cheap()
    os.environ.update(
        WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        GLOO_SOCKET_IFNAME="lo",
        TORCHELASTIC_USE_AGENT_STORE="True",
    )
    port_pipe, port_writer = os.pipe()
    running = set()
    try:
        for rank in range(size):
            running.add(os.fork() or run_rank(rank, port_pipe))
        # The store has a thread, so it is only created after the last fork.
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        os.write(port_writer, store.port.to_bytes(2) * size)
        while running:
            pid, status = os.wait()
            running.remove(pid)
            assert status == 0, f"a rank has ended with the wait status {status}"
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main(int(sys.argv[1]))
