"""Good input is read exactly, any other gives our own error, and both in bounded memory."""

import csv
import functools
import io
import json
import tracemalloc
from unittest import mock

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_rl import AdvantageConfig, RolloutFiles, RolloutLoader, UserError, load_config
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config import DataConfig
from megatron_rl.data.files import json_rows
from megatron_rl.data.files import text as text_module
from megatron_rl.data.files.json_rows import read_json
from megatron_rl.data.files.tables import read_rows
from megatron_rl.sources.prompts import Prompts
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


def result_or_refusal(read):
    """Any other error fails the test."""
    try:
        return read(), None
    except UserError as refusal:
        return None, str(refusal)


def rows_in(path):
    rows = []
    read_rows(path, lambda row: rows.append(row.fields), ["prompt"])
    return rows


ids = st.lists(st.integers(0, 100), min_size=1, max_size=5)
good_rollouts = st.fixed_dictionaries(
    {"prompt_ids": ids, "response_ids": ids, "reward": st.floats(-9, 9), "note": values}
)
# Line breaks within a cell are read as \n, and the mark at a line's start as a seam.
cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=12)
JSON_FORMS = [
    json.dumps,
    lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    lambda rows: "\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
]
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


@given(st.lists(good_rollouts, min_size=1, max_size=4), st.sampled_from(JSON_FORMS), encodings)
def test_good_rollouts_are_all_read(scratch, rows, form, encoding):
    rows = [row | {"group_id": number} for number, row in enumerate(rows)]
    (scratch / "good.json").write_bytes(form(rows).encode(encoding))
    assert json.dumps(rows_in(scratch / "good.json")) == json.dumps(rows)
    assert [
        (each.prompt_ids.tolist(), each.response_ids.tolist(), each.reward)
        for (each,) in RolloutFiles(scratch / "good.json")
    ] == [(row["prompt_ids"], row["response_ids"], row["reward"]) for row in rows]


@given(
    st.lists(st.tuples(cells.filter(str.strip), cells), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encodings,
)
def test_good_tables_are_read_cell_for_cell(scratch, rows, delimiter, quoting, encoding):
    with (scratch / "good.csv").open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("prompt", "a"), *rows])
    assert rows_in(scratch / "good.csv") == [{"prompt": prompt, "a": a} for prompt, a in rows]


@given(st.text(st.characters(min_codepoint=33, max_codepoint=126), min_size=1, max_size=20), values)
def test_good_prompts_are_read_whatever_stands_beside_them(scratch, tokenizer, text, beside):
    rows = [
        {"prompt": each, "note": beside} for each in (text, [{"role": "user", "content": text}])
    ]
    (scratch / "good.jsonl").write_text("\n".join(map(json.dumps, rows)))
    prompts = Prompts(str(scratch / "good.jsonl"), "train", DataConfig(), tokenizer, 99)
    assert ["".join(tokenizer.spell(each.ids)) for each in prompts] == [
        text,
        f"<s>u:{text}</s><s>a:",
    ]


# These control characters are taken for LaTeX that was typed within double quotes.
stops = cells.filter(lambda text: text and not set(text) & set("\a\b\f\v"))


@given(st.integers(0, 2**31), st.floats(1e-9, 1), st.lists(stops, max_size=3))
def test_good_settings_are_taken(seed, lr, stop):
    overrides = f"seed={seed}", f"optimizer.lr={lr}", f"rollout.stop={yaml.dump(stop)}"
    config = load_config(ROOT / "configs" / "dapo.yaml", overrides)
    assert (config.seed, config.optimizer.lr, config.rollout.stop) == (seed, lr, stop)


rollout_files = st.lists(spoiled_rows(), max_size=3).map(lambda rows: json.dumps(rows).encode())


@given(rollout_files | spoiled_bytes(json.dumps([OURS, TEXT]).encode()) | st.binary())
@example(b"PAR1")
@example(b"PK\x03\x04")
@example(b"\x1f\x8b")
@example(b"\xff\xfe{")
@example(json.dumps(TEXT | {"response": "\ud83d"}).encode())
def test_spoiled_rollouts(scratch, tokenizer, data):
    (path := scratch / "rollouts.jsonl").write_bytes(data)
    options = {
        "filters": ["mask_token_truncated"],
        "advantage": AdvantageConfig(normalize_std=False),
    }
    steps, refusal = result_or_refusal(
        lambda: list(RolloutLoader(RolloutFiles(path, tokenizer), vocab_size=101, **options))
    )
    if refusal:
        assert path.name in refusal
    else:
        batches = [batch for step in steps for batch in step.micro_batches]
        assert all(0 <= batch.tokens.min() <= batch.tokens.max() < 101 for batch in batches)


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
def test_spoiled_prompts(scratch, tokenizer, file):
    (path := scratch / f"prompts.{file[0]}").write_bytes(file[1])
    prompts, refusal = result_or_refusal(
        lambda: list(Prompts(str(path), "train", DataConfig(), tokenizer, 99))
    )
    if refusal:
        assert path.name in refusal
    else:
        assert min(len(prompt.ids) for prompt in prompts) > 0


@given(
    spoiled_bytes((ROOT / "configs" / "dapo.yaml").read_bytes()),
    st.sampled_from(["seed", "rewards", "rollout.filters", "loss"]),
    values,
)
@example(b"a: 2026-13-45", "seed", 0)
@example(b"a: " + b"[" * 5000, "seed", 0)
def test_spoiled_configs(scratch, data, key, value):
    (scratch / "config.yaml").write_bytes(data)
    for path, overrides in (
        (scratch / "config.yaml", []),
        (ROOT / "configs" / "dapo.yaml", [f"{key}={json.dumps(value)}"]),
    ):
        config, refusal = result_or_refusal(functools.partial(load_config, path, overrides))
        if refusal:
            assert path.name in refusal or key in refusal
        else:
            assert config.rollout.temperature > 0


@given(st.lists(good_rollouts, min_size=1, max_size=5), st.integers(1, 300), st.integers(0, 5))
def test_lines_keep_their_numbers_wherever_a_block_ends(rows, size, blank):
    lines, found = list(map(json.dumps, rows)), []
    lines.insert(blank, "")
    with mock.patch.object(json_rows, "BLOCK_CHARACTERS", size):
        read_json(io.StringIO("\n".join(lines)), "file", found.append, None)
    assert [(json.dumps(fields), origin) for fields, origin in found] == [
        (line, f"file:{number}") for number, line in enumerate(lines, 1) if line
    ]


@pytest.mark.parametrize("start", ['{"a": 1}\n{"a": "', '[{"a": 1}, {"a": "'])
def test_an_oversized_row_is_refused_without_reading_on(start):
    text = io.StringIO(start + "x" * 10_000_000)
    limit = mock.patch.object(text_module, "MAX_ROW_CHARACTERS", 100_000)
    with limit, pytest.raises(UserError, match="2: the row has over 100,000 characters"):
        read_json(text, "file", lambda row: None, None)
    assert text.tell() < 300_000


@pytest.mark.parametrize("form", JSON_FORMS[:3])
def test_nesting_is_read_up_to_its_limit(form, tmp_path):
    def nested(levels):
        row = {"a": json.loads("[" * (levels - 1) + "]" * (levels - 1))}
        (tmp_path / "a.json").write_text(form([row]))
        return row

    assert [nested(100)] == rows_in(tmp_path / "a.json")
    nested(101)
    with pytest.raises(UserError, match="1: the row is nested over 100 levels"):
        rows_in(tmp_path / "a.json")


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
