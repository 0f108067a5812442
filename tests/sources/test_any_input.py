"""Property tests: valid rollouts, prompts and configs are read exactly, and all else is refused.

A refusal must be a `UserError` that names the file. Reading must not hold a file in memory.
"""

import functools
import json
import tracemalloc

import pyarrow
import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_rl import AdvantageConfig, RolloutFiles, RolloutLoader, UserError, load_config
from megatron_rl.config import DataConfig
from megatron_rl.sources.prompts import Prompts
from tests.sources.test_foreign_rollouts import SKYRL, SLIME
from tests.support.commands import ROOT

RECIPE = ROOT / "configs" / "dapo.yaml"
ID_ROW = {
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
TEXT_ROW = {"prompt": [{"role": "user", "content": "a"}], "response": "b", "reward": 0}

json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=6),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=8,
)
token_ids = st.lists(st.integers(0, 100), min_size=1, max_size=5)
valid_rollouts = st.fixed_dictionaries(
    {
        "prompt_ids": token_ids,
        "response_ids": token_ids,
        "reward": st.floats(-9, 9),
        "note": json_values,
    }
)
# A config refuses \a, \b, \f and \v, which it takes for LaTeX typed within double quotes.
stop_strings = st.text(
    st.characters(codec="utf-8", exclude_characters="\r\0\ufeff\a\b\f\v"), min_size=1, max_size=12
)


@st.composite
def corrupted_rows(draw):
    """Draw a rollout of any format, with up to two of its fields replaced by arbitrary values."""
    row = draw(st.sampled_from([ID_ROW, TEXT_ROW, SLIME, SKYRL | {"trajectory_ids": list("aabc")}]))
    return row | draw(st.dictionaries(st.sampled_from(sorted(row)), json_values, max_size=2))


@st.composite
def corrupted_bytes(draw, data):
    """Draw `data` with a few bytes at one place replaced by arbitrary ones."""
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=5)) + data[start + draw(st.integers(0, 9)) :]


def to_json_bytes(value):
    return json.dumps(value).encode()


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("any_input")


def result_or_refusal(read):
    """Return `(read(), None)`, or `(None, message)` for a `UserError`. Other errors propagate."""
    try:
        return read(), None
    except UserError as refusal:
        return None, str(refusal)


@settings(max_examples=50)
@given(st.lists(valid_rollouts, min_size=1, max_size=4), st.booleans())
def test_valid_rollouts_are_read_exactly(scratch, rows, as_array):
    numbered = [row | {"group_id": number} for number, row in enumerate(rows)]
    path = scratch / "valid.json"
    path.write_text(json.dumps(numbered) if as_array else "\n".join(map(json.dumps, numbered)))
    for (sample,), row in zip(RolloutFiles(path), rows, strict=True):
        assert sample.prompt_ids.tolist() == row["prompt_ids"]
        assert sample.response_ids.tolist() == row["response_ids"]
        assert sample.reward == row["reward"]
        assert json.dumps(sample.metadata["note"]) == json.dumps(row["note"])


@settings(max_examples=50)
@given(
    st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1, max_size=20),
    json_values,
)
def test_valid_prompts_are_read_whatever_other_columns_hold(scratch, tiny_tokenizer, text, note):
    chat = [{"role": "user", "content": text}]
    path = scratch / "valid.jsonl"
    path.write_text("\n".join(json.dumps({"prompt": p, "note": note}) for p in (text, chat)))
    prompts = Prompts(str(path), "train", DataConfig(), tiny_tokenizer, 99)
    texts = ["".join(tiny_tokenizer.token_texts(prompt.ids)) for prompt in prompts]
    assert texts == [text, f"<s>u:{text}</s><s>a:"]


@settings(max_examples=50)
@given(st.integers(0, 2**31), st.floats(1e-9, 1), st.lists(stop_strings, max_size=3))
def test_valid_overrides_reach_the_config_unchanged(seed, lr, stop):
    overrides = [f"seed={seed}", f"optimizer.lr={lr}", f"rollout.stop={yaml.dump(stop)}"]
    config = load_config(RECIPE, overrides)
    assert (config.seed, config.optimizer.lr, config.rollout.stop) == (seed, lr, stop)


@given(
    st.lists(corrupted_rows(), max_size=3).map(to_json_bytes)
    | corrupted_bytes(to_json_bytes([ID_ROW, TEXT_ROW]))
    | st.binary()
)
@example(b"PAR1")
@example(b"PK\x03\x04")
@example(b"\x1f\x8b")
@example(b"\xff\xfe{")
@example(to_json_bytes(TEXT_ROW | {"response": "\ud83d"}))
def test_corrupted_rollouts_give_valid_batches_or_are_refused(scratch, tiny_tokenizer, data):
    path = scratch / "rollouts.jsonl"
    path.write_bytes(data)

    def load_steps():
        loader = RolloutLoader(
            RolloutFiles(path, tiny_tokenizer),
            vocab_size=101,
            filters=["mask_token_truncated"],
            advantage=AdvantageConfig(normalize_std=False),
        )
        return list(loader)

    steps, refusal = result_or_refusal(load_steps)
    if refusal:
        assert path.name in refusal
    else:
        batches = [batch for step in steps for batch in step.micro_batches]
        assert all(0 <= batch.tokens.min() <= batch.tokens.max() < 101 for batch in batches)


csv_prompt_files = corrupted_bytes(b'prompt;answer\r\n"a\n""b""";4\nc;5\n') | st.binary()
json_prompt_rows = st.one_of(
    json_values.map(lambda value: {"prompt": value, "reward_model": value}),
    json_values.map(lambda value: {"prompt": [{"role": value, "content": value}]}),
)


@given(
    st.tuples(st.just("csv"), csv_prompt_files)
    | st.tuples(st.just("jsonl"), json_prompt_rows.map(to_json_bytes))
)
def test_corrupted_prompts_give_tokens_or_are_refused(scratch, tiny_tokenizer, file):
    suffix, data = file
    path = scratch / f"prompts.{suffix}"
    path.write_bytes(data)
    prompts, refusal = result_or_refusal(
        lambda: list(Prompts(str(path), "train", DataConfig(), tiny_tokenizer, 99))
    )
    if refusal:
        assert path.name in refusal
    else:
        assert min(len(prompt.ids) for prompt in prompts) > 0


@settings(max_examples=75)
@given(
    corrupted_bytes(RECIPE.read_bytes()),
    st.sampled_from(["seed", "rewards", "rollout.filters", "loss"]),
    json_values,
)
@example(b"a: 2026-13-45", "seed", 0)
@example(b"a: " + b"[" * 1000, "seed", 0)
def test_corrupted_configs_and_overrides_load_or_are_refused(scratch, data, key, value):
    corrupted = scratch / "config.yaml"
    corrupted.write_bytes(data)
    for path, overrides in ((corrupted, []), (RECIPE, [f"{key}={json.dumps(value)}"])):
        config, refusal = result_or_refusal(functools.partial(load_config, path, overrides))
        if refusal:
            assert path.name in refusal or key in refusal
        else:
            assert config.rollout.temperature > 0


@pytest.mark.parametrize("as_array", [False, True])
def test_a_rollout_file_is_not_held_in_memory(as_array, tmp_path):
    row_bytes = 50_000

    def peak_bytes(count):
        rows = [
            ID_ROW | {"group_id": number % (count // 8), "note": "x" * row_bytes}
            for number in range(count)
        ]
        path = tmp_path / "a.json"
        path.write_text(json.dumps(rows) if as_array else "\n".join(map(json.dumps, rows)))
        # tracemalloc does not see Arrow's buffers, so those are counted separately.
        arrow_baseline = pyarrow.total_allocated_bytes()
        tracemalloc.start()
        files = RolloutFiles(path)
        assert sum(map(len, files)) == count
        _, python_peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return python_peak + pyarrow.total_allocated_bytes() - arrow_baseline

    assert peak_bytes(640) < 1.5 * peak_bytes(64) < 640 * row_bytes / 4
