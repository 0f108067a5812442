"""Train with an action after one step, and collect the warnings or the error of the run."""

import logging

import megatron_rl
from megatron_rl import RunError, UserError
from tests.support.ranks import reuses_ranks, run_ranks
from tests.support.steps import after_step


@reuses_ranks
def train_on_this_rank(config, step=None, action=None):
    """Train, call `action(run)` after the given step, and return our warnings as one text.

    An action that damages its process must go through `rank_errors`, which starts new ranks.
    """
    warnings = []
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("megatron_rl").addHandler(handler)
    try:
        with after_step(step, action):
            megatron_rl.train(config)
    finally:
        logging.getLogger("megatron_rl").removeHandler(handler)
    return "\n".join(warnings)


def train(config, step=None, action=None):
    """Call `train_on_this_rank` on one rank, and return its warnings."""
    return run_ranks(1, train_on_this_rank, config, step, action)[0]


def shared_errors(ranks, config, step=None, action=None):
    """Train until an error that all ranks share, and return each rank's error, or else None.

    This is cheaper than `rank_errors`, because it leaves the ranks fit for other tests.
    """
    return run_ranks(ranks, _error_of_training, config, step, action)


@reuses_ranks
def _error_of_training(*arguments):
    try:
        train_on_this_rank(*arguments)
    except (RunError, UserError) as error:
        return error
    return None
