"""Any input gives samples or our own error, in bounded memory."""

import contextlib
import io
import json
import tracemalloc
from unittest import mock

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_rl import AdvantageConfig, RolloutFiles, RolloutLoader, UserError, load_config
from megatron_rl.data import json_values
from megatron_rl.data.prompts import load_prompts
from megatron_rl.data.tokenizer import Tokenizer
from tests.data.test_foreign import SKYRL, SLIME
from tests.support.commands import ROOT

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6)
values = st.recursive(
    scalars,
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)

OURS = {
    "prompt_ids": [1],
    "response_ids": [2, 3],
    "reward": 1,
    "loss_mask": [1, 0],
    "rollout_logprobs": [-1, -1],
    "finish_reason": "stop",
    "remove_sample": False,
    "group_id": 0,
    "trajectory_id": 0,
    "metadata": {},
    "format_version": 1,
}
TEXT = {"prompt": [{"role": "user", "content": "a"}], "response": "b", "reward": 0}


@st.composite
def spoiled_rows(draw):
    row = draw(st.sampled_from([OURS, TEXT, SLIME, SKYRL | {"trajectory_ids": list("aabc")}]))
    return row | draw(st.dictionaries(st.sampled_from(sorted(row)), values, max_size=2))


@st.composite
def spoiled_bytes(draw, data):
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=5)) + data[start + draw(st.integers(0, 9)) :]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("any_input")


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(tiny_model())


rollout_files = st.lists(spoiled_rows(), max_size=3).map(lambda rows: json.dumps(rows).encode())


@given(rollout_files | spoiled_bytes(json.dumps([OURS, TEXT]).encode()) | st.binary())
@example(b"PAR1")
@example(b"PK\x03\x04")
@example(b"\x1f\x8b")
@example(b"\xff\xfe{")
@example(json.dumps(TEXT | {"response": "\ud83d"}).encode())
def test_rollouts(scratch, tokenizer, data):
    (scratch / "rollouts.jsonl").write_bytes(data)
    with contextlib.suppress(UserError):
        groups = RolloutFiles(scratch / "rollouts.jsonl", tokenizer)
        options = {
            "filters": ["mask_token_truncated"],
            "advantage": AdvantageConfig(normalize_std=False),
        }
        for step in RolloutLoader(groups, vocab_size=101, **options):
            assert all(
                0 <= batch.tokens.min() <= batch.tokens.max() < 101 for batch in step.micro_batches
            )


@given(
    st.tuples(st.just("csv"), spoiled_bytes(b'prompt;answer\r\n"a\n""b""";4\nc;5\n') | st.binary())
    | st.tuples(
        st.just("jsonl"),
        values.map(lambda v: json.dumps({"prompt": v, "reward_model": v}).encode()),
    )
    | st.tuples(
        st.just("jsonl"),
        values.map(lambda v: json.dumps({"prompt": [{"role": v, "content": v}]}).encode()),
    )
)
def test_prompts(scratch, tokenizer, file):
    (path := scratch / f"prompts.{file[0]}").write_bytes(file[1])
    with contextlib.suppress(UserError):
        assert all(
            len(prompt.ids) for prompt in load_prompts(str(path), "prompt", tokenizer, 99, "train")
        )


@given(
    spoiled_bytes((ROOT / "configs" / "dapo.yaml").read_bytes()),
    st.sampled_from(["seed", "rewards", "rollout.filters", "loss"]),
    values,
)
@example(b"a: 2026-13-45", "seed", 0)
@example(b"a: " + b"[" * 5000, "seed", 0)
def test_configs(scratch, data, key, value):
    (scratch / "config.yaml").write_bytes(data)
    for path, overrides in (
        (scratch / "config.yaml", []),
        (ROOT / "configs" / "dapo.yaml", [f"{key}={json.dumps(value)}"]),
    ):
        with contextlib.suppress(UserError):
            assert load_config(path, overrides).rollout.temperature > 0


@given(
    st.lists(st.dictionaries(st.text(max_size=3), values, max_size=3), max_size=5),
    st.integers(1, 9),
    st.sampled_from([None, 2]),
)
def test_json_reads_the_same_wherever_the_buffer_ends(rows, size, indent):
    for text in (
        json.dumps(rows, indent=indent),
        "\n".join(json.dumps(row, indent=indent) for row in rows),
    ):
        with mock.patch.object(json_values, "READ_CHARACTERS", size):
            found = [value for value, _ in json_values.JsonValues(io.StringIO(text), "file")]
        assert json.dumps(found) == json.dumps(rows)


def test_an_array_that_was_cut_short_is_no_smaller_file():
    with pytest.raises(UserError, match="cut short"):
        list(json_values.JsonValues(io.StringIO('[{"a": 1}, {"a": 2}'), "file"))


def test_an_oversized_row_is_refused_without_reading_on():
    text = io.StringIO('{"a": 1}\n{"a": "' + "x" * 100_000)
    limits = mock.patch.multiple(json_values, MAX_ROW_CHARACTERS=1000, READ_CHARACTERS=100)
    with limits, pytest.raises(UserError, match="file:2: the row has over 1,000 characters"):
        list(json_values.JsonValues(text, "file"))
    assert text.tell() < 2000


@pytest.mark.parametrize("as_array", [False, True])
def test_a_file_is_not_held_in_memory(as_array, tmp_path):
    def peak(rows):
        lines = [
            json.dumps(OURS | {"group_id": n % (rows // 8), "note": "x" * 20_000})
            for n in range(rows)
        ]
        (tmp_path / "a.json").write_text(f"[{','.join(lines)}]" if as_array else "\n".join(lines))
        tracemalloc.start()
        assert sum(map(len, RolloutFiles(tmp_path / "a.json"))) == rows
        _, highest = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return highest

    assert peak(2400) < 1.5 * peak(240) < 2400 * 20_000 / 4
