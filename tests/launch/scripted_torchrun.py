"""A stand-in for torchrun and its ranks, which ends each start as the variable PLANS tells it to.

It reports its ending with the code that real ranks use, and needs no torch.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from megatron_rl.runtime import outcome
from megatron_rl.runtime.ending import end_process
from megatron_rl.runtime.errors import ProcessLost, RunError, UserError


def act(action, folder):
    """Do what a rank would do in one kind of ending."""
    match action:
        case "finish":
            sys.exit(0)
        case "die":
            os.kill(os.getpid(), signal.SIGKILL)
        case "stall":
            end_process("rank 0 was last at:\n  a stack\nerror: no rank has moved", 1)
        case "lose the loader":
            raise ProcessLost("the loader died")
        case "lose the servers":
            from megatron_rl.inference.servers.http import ServerError

            raise ServerError("no server is left")
        case "fill the disk":
            raise RunError("the disk is full")
        case "mistake":
            raise UserError("a row has no prompt")
        case "bad option":
            sys.exit(2)
        case "die after STOP":
            (folder / "STOP").touch()
            act("die", folder)
        case "die at a signal":
            time.sleep(600)
        case "stop at a signal":
            signal.sigwait([signal.SIGTERM])
            sys.exit(0)
        case "die when told":
            while not (folder / "die").exists():
                time.sleep(0.05)
            act("die", folder)
    raise AssertionError(action)


def main():
    """Record this start, leave a process behind as a rank might, and carry out the plan."""
    folder = Path(os.environ["FOLDER"])
    node = int(os.environ.get("NODE_RANK", 0))
    os.environ["RANK"] = str(node)
    record = folder / f"starts_{node}.jsonl"
    earlier_starts = len(record.read_text().splitlines()) if record.exists() else 0
    action = json.loads(os.environ["PLANS"])[node][earlier_starts]
    leftover = subprocess.Popen(["sleep", "600"], start_new_session=True)
    if action == "stop at a signal":
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    start = {
        "arguments": sys.argv[1:],
        "job_start": os.environ.get("MEGATRON_RL_JOB_START"),
        "leftover": leftover.pid,
        "is_restart": outcome.RESTART_VARIABLE in os.environ,
    }
    with record.open("a") as file:
        print(json.dumps(start), file=file)
    with outcome.reporting_to_the_launch_script():
        outcome.report_stop_file(folder / "STOP")
        try:
            with outcome.reporting_run_errors():
                act(action, folder)
        except (UserError, RunError) as error:
            end_process(f"error: {error}", error.exit_status)


if __name__ == "__main__":
    main()
