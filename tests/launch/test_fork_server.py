"""A process that the tests' fork server starts behaves as a new interpreter's process does."""

import os
import signal
import sys

import psutil

from tests.support import commands

REPORT = """
import os, sys
print(os.getcwd(), os.getsid(0) == os.getpid(), os.environ["COLOUR"], sys.argv, __name__)
print("a warning", file=sys.stderr)
sys.exit(3)
"""


def test_output_environment_and_exit_status_match_a_new_interpreter():
    command = sys.executable, "-c", REPORT, "an argument"
    forked = commands.run(*command, status=3, forked=True, COLOUR="blue")
    fresh = commands.run(*command, status=3, forked=False, COLOUR="blue")
    assert (forked.stdout, forked.stderr) == (fresh.stdout, fresh.stderr)


def test_a_forked_process_shows_its_environment_and_dies_of_a_signal():
    command = sys.executable, "-u", "-c", "import time; print('ready'); time.sleep(600)"
    with commands.started(*command, forked=True, COLOUR="blue") as process:
        assert process.stdout.readline() == "ready\n"
        assert psutil.Process(process.pid).environ()["COLOUR"] == "blue"
        os.killpg(process.pid, signal.SIGKILL)
        assert process.wait(60) == -signal.SIGKILL


def test_a_variable_that_is_read_at_import_gets_a_new_interpreter():
    command = sys.executable, "-c", "import sys; print('torch' in sys.modules)"
    assert commands.run(*command, forked=True).stdout == "True\n"
    assert commands.run(*command, forked=True, OMP_NUM_THREADS="37").stdout == "False\n"
