"""The data cursor takes every item once in each pass, also when the data grows before a resume."""

import json

from hypothesis import given
from hypothesis import strategies as st

from megatron_rl.orchestrator.cursor import DataCursor, state_from_checkpoint
from megatron_rl.runtime.seeds import shuffled_order


def shuffle(size, pass_number, file):
    return shuffled_order(size, 0, pass_number, file)


def rows_of(sizes):
    return [(name, row) for name, size in sizes.items() for row in range(size)]


def take(cursor, sizes, count):
    return list(cursor.take(count, rows_of(sizes).__getitem__).values())


def resumed(cursor, sizes, order=shuffle):
    """Return the cursor that a resume would make, after its state has been through JSON."""
    progress = json.loads(json.dumps({"data_cursor": cursor.state._asdict()}))
    return DataCursor(sizes, order, state_from_checkpoint(progress, sizes))


@given(
    first_sizes=st.lists(st.integers(1, 9), min_size=1, max_size=3),
    changes=st.lists(st.tuples(st.integers(1, 6), st.sampled_from("abcde"), st.integers(0, 5))),
    earlier_passes=st.integers(0, 2),
    order=st.sampled_from([shuffle, None]),
)
def test_each_row_is_taken_once_however_files_grow_or_are_added(
    first_sizes, changes, earlier_passes, order
):
    sizes = dict(zip("bdf", first_sizes, strict=False))
    cursor = DataCursor(sizes, order, None)
    for _ in range(earlier_passes):
        take(cursor, sizes, 99)
    taken = take(cursor, sizes, 1)
    for count, name, added in changes:
        if cursor.left_in_pass:
            taken += take(cursor, sizes, count)
        if added:
            sizes = dict(sorted((sizes | {name: sizes.get(name, 0) + added}).items()))
        cursor = resumed(cursor, sizes, order)
    if cursor.left_in_pass:
        taken += take(cursor, sizes, 999)
    assert sorted(taken) == rows_of(sizes)
    assert (cursor.epoch, cursor.left_in_first_pass) == (earlier_passes + 1, 0)
    assert sorted(take(cursor, sizes, 999)) == rows_of(sizes)


def test_a_resume_on_the_same_data_keeps_the_order():
    sizes = {"a": 7, "b": 4}
    unbroken = DataCursor(sizes, shuffle, None)
    broken = DataCursor(sizes, shuffle, None)
    for _ in range(9):
        assert take(broken, sizes, 3) == take(unbroken, sizes, 3)
        broken = resumed(broken, sizes)


def test_rows_that_were_removed_are_not_asked_for():
    cursor = DataCursor({"a": 20}, shuffle, None)
    taken = take(cursor, {"a": 20}, 8)
    rest = take(resumed(cursor, {"a": 10}), {"a": 10}, 99)
    assert sorted(rest) == sorted(set(rows_of({"a": 10})) - set(taken))


def test_a_released_checkpoint_with_only_a_position_also_takes_appended_rows_once():
    cursor = DataCursor({"a": 96}, shuffle, None)
    take(cursor, {"a": 96}, 96)
    taken = take(cursor, {"a": 96}, 48)
    grown = {"a": 104}
    state = state_from_checkpoint({"data_position": 144, "data": {"groups": 96}}, grown)
    assert sorted(taken + take(DataCursor(grown, shuffle, state), grown, 999)) == rows_of(grown)


def test_skipped_items_are_replaced_and_those_that_follow_are_passed_over():
    items = ["a", None, "b", None, None, "c"]
    cursor = DataCursor({"file": len(items)}, None, None)
    assert cursor.take(2, items.__getitem__) == {0: "a", 2: "b"}
    assert cursor.left_in_pass == 1
