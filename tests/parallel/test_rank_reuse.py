"""The test ranks that stay alive between cases carry nothing from one case to the next."""

import os
import signal
import subprocess
import sys
import threading
import warnings

import pytest
import torch.distributed as dist

import megatron_rl
from tests.support.ranks import rank_errors, reuses_ranks, run_ranks
from tests.support.runs import file_config


@reuses_ranks
def _process_id_after(action=None, *arguments):
    if action:
        action(*arguments)
    return os.getpid()


@reuses_ranks
def _read_and_change_settings():
    settings = (os.getpid(), os.getcwd(), os.environ.get("LEFT_OVER"), len(warnings.filters))
    os.environ["LEFT_OVER"] = "1"
    warnings.filterwarnings("error", "left over")
    os.chdir("/")
    return settings


def _fail_on_rank_1():
    if os.environ["RANK"] == "1":
        raise ValueError("planted")


def _leave_a_thread():
    threading.Thread(target=threading.Event().wait, daemon=True).start()


def _leave_a_child():
    subprocess.Popen(["sleep", "60"])


def _leave_a_process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def _import_a_users_module():
    sys.modules["users_module"] = module = type(sys)("users_module")
    module.__file__ = __file__


def test_ranks_are_reused_after_a_training_run(tiny_model, rollout_file, tmp_path):
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path, train={"steps": 1})
    process_ids = run_ranks(2, _process_id_after, megatron_rl.train, config)
    assert run_ranks(2, _process_id_after) == process_ids


def test_an_unmarked_function_gets_new_ranks():
    assert run_ranks(1, os.getpid) != run_ranks(1, os.getpid)


def test_the_environment_the_warning_filters_and_the_folder_are_reset():
    (first,) = run_ranks(1, _read_and_change_settings)
    assert first[1:3] == (os.getcwd(), None)
    assert run_ranks(1, _read_and_change_settings) == [first]


@pytest.mark.parametrize(
    "action", [_leave_a_thread, _leave_a_child, _leave_a_process_group, _import_a_users_module]
)
def test_ranks_are_replaced_if_a_call_leaves_something_behind(action):
    assert run_ranks(1, _process_id_after, action) != run_ranks(1, _process_id_after)


def test_all_ranks_are_replaced_if_one_fails():
    process_ids = run_ranks(2, _process_id_after)
    with pytest.raises(pytest.fail.Exception, match=r"(?s)rank 1 failed.*planted"):
        run_ranks(2, _process_id_after, _fail_on_rank_1)
    assert set(run_ranks(2, _process_id_after)).isdisjoint(process_ids)


def test_a_rank_that_dies_or_hangs_fails_the_test():
    with pytest.raises(AssertionError, match="a rank died"):
        run_ranks(1, _process_id_after, os._exit, 3)
    with pytest.raises(AssertionError, match="still ran after"):
        run_ranks(1, _process_id_after, signal.pause, deadline=0.1)
    assert rank_errors(1, os._exit, 3) == [None]
