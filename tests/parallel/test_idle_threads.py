"""torch's idle OpenMP threads sleep instead of spinning, so that two runs can share a CPU.

With `OMP_DISPLAY_ENV=VERBOSE`, GNU OpenMP prints its settings as it loads. `GOMP_SPINCOUNT` is how
many times an idle thread spins before it sleeps. The printed `OMP_WAIT_POLICY` would prove nothing,
since it reads PASSIVE by default too.
"""

import itertools
import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support.commands import ROOT, write_config
from tests.support.runs import file_config


def _spin_counts(count, *arguments, **variables):
    """Start Python, and return the spin counts of the first `count` processes that load OpenMP."""
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    with subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=inherited | {"OMP_DISPLAY_ENV": "VERBOSE"} | variables,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            found = (re.findall(r"GOMP_SPINCOUNT = '(\d+)'", line) for line in process.stderr)
            return list(map(int, itertools.islice(itertools.chain.from_iterable(found), count)))
        finally:
            process.send_signal(signal.SIGKILL)  # The ranks of a launcher end with it.


def test_threads_spin_without_the_package():
    (spin_count,) = _spin_counts(1, "-c", "import torch")
    assert spin_count > 0


def test_threads_do_not_spin_in_a_script_that_imports_the_package():
    assert _spin_counts(1, "-c", "import megatron_rl, torch") == [0]


@pytest.mark.parametrize("variables", [{"OMP_WAIT_POLICY": "ACTIVE"}, {"GOMP_SPINCOUNT": "500"}])
def test_the_users_setting_wins(variables):
    (spin_count,) = _spin_counts(1, "-c", "import megatron_rl, torch", **variables)
    assert spin_count > 0


@pytest.mark.slow
def test_threads_spin_neither_in_the_command_nor_in_its_ranks(tiny_model, rollout_file, tmp_path):
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path / "run")
    path = write_config(config, tmp_path / "config.yaml")
    assert _spin_counts(3, "-m", "megatron_rl", "train", path, "--nproc=2") == [0, 0, 0]
