"""Each task's number of groups stays within one of its weight's share."""

import json
from collections import Counter
from fractions import Fraction

from hypothesis import example, given
from hypothesis import strategies as st

from megatron_rl.orchestrator.task_schedule import ScheduleState, TaskSchedule

WEIGHTS = st.lists(st.integers(1, 50) | st.floats(0.001, 10), min_size=1, max_size=8)


def take(schedule, count):
    order = []
    for _ in range(count):
        order.append(schedule.next_task())
        schedule.count(order[-1])
    return order


def named(weights):
    return {f"task{number}": weight for number, weight in enumerate(weights)}


@given(WEIGHTS)
# Giving each group to the task that is furthest behind would fail on these weights.
@example([1, 1, 1, 6, 6])
@example([0.1, 0.2, 0.7])
def test_every_count_differs_from_its_share_by_less_than_one(weights):
    exact = {name: Fraction(str(weight)) for name, weight in named(weights).items()}
    shares = {name: weight / sum(exact.values()) for name, weight in exact.items()}
    counts = Counter()
    for total, task in enumerate(take(TaskSchedule(named(weights)), 120), 1):
        counts[task] += 1
        assert all(counts[name] - 1 < total * shares[name] < counts[name] + 1 for name in shares)


@given(WEIGHTS, st.integers(0, 30))
def test_a_saved_schedule_goes_on_as_it_would_have(weights, taken):
    schedule = TaskSchedule(named(weights))
    take(schedule, taken)
    saved = ScheduleState(**json.loads(json.dumps(schedule.state._asdict())))
    assert take(TaskSchedule(named(weights), saved), 30) == take(schedule, 30)


def test_a_task_that_joins_later_gets_its_share_and_does_not_catch_up():
    schedule = TaskSchedule({"old": 1})
    take(schedule, 100)
    resumed = TaskSchedule({"old": 1, "new": 1}, schedule.state)
    assert take(resumed, 4) == ["old", "new", "old", "new"]


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 6)), min_size=1, max_size=4))
def test_the_planned_number_of_groups_is_enough_for_every_task(tasks):
    weights, wanted = map(named, zip(*tasks, strict=True))
    schedule = TaskSchedule(weights)
    take(schedule, 5)
    planned = schedule.groups_until(wanted)
    assert Counter(take(schedule, planned)) >= Counter(wanted)
    assert (planned == 0) == (not any(wanted.values()))
