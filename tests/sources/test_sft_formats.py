"""ShareGPT and Alpaca rows, and columns such as `system`, are read as other trainers read them."""

import json

import datasets
import pandas
import pytest

from megatron_rl import RolloutFiles, UserError
from megatron_rl.config import DataConfig
from megatron_rl.config.prompts import GivenRows
from megatron_rl.sources.prompts import Prompts
from tests.support.chats import ADD, SYSTEM, assistant, user
from tests.support.rollouts import write

CALL = {"name": "add", "arguments": {"a": 3}}
CALLS = [{"type": "function", "function": CALL}]
RESULT = {"role": "tool", "content": "3"}


@pytest.fixture(scope="module")
def tokenizer(full_size_tokenizers):
    return full_size_tokenizers("qwen3")[1]


def as_source(rows):
    return GivenRows(rows, "data") if isinstance(rows, list) else str(rows)


@pytest.fixture
def trained(tokenizer):
    """Return a function that reads SFT rows as the (prompt, response) texts of trained turns."""

    def read(rows):
        groups = RolloutFiles(as_source(rows), tokenizer, needs_rewards=False)
        samples = [sample for group in groups for sample in group]
        return [(tokenizer.decode(s.prompt_ids), tokenizer.decode(s.response_ids)) for s in samples]

    return read


@pytest.fixture
def prompts(tokenizer):
    """Return a function that reads rows as a list of prompts, with some `data` settings."""

    def read(rows, **settings):
        return list(Prompts(as_source(rows), "train", DataConfig(**settings), tokenizer, 999))

    return read


def turn(speaker, value, **fields):
    return {"from": speaker, "value": value, **fields}


EXCHANGE = [turn("human", "Hi"), turn("gpt", "Hello")]
HELLO = [user("Hi"), assistant("Hello")]
SHAREGPT = {
    "id": 7,
    "system": "Be brief.",
    "tools": json.dumps([ADD["function"]]),
    "conversations": [
        turn("human", "Add."),
        turn("function_call", json.dumps(CALL)),
        turn("observation", "3"),
        turn("gpt", "Unsure.", weight=0),
        turn("human", "Well?"),
        turn("gpt", "It is 3.", weight=1),
    ],
}
SHAREGPT_AS_MESSAGES = {
    "tools": [ADD],
    "messages": [
        *(SYSTEM, user("Add."), assistant("", tool_calls=CALLS), RESULT),
        *(assistant("Unsure.", weight=0), user("Well?"), assistant("It is 3.")),
    ],
}
ALPACA = {
    "instruction": "Add.",
    "input": "1, 2",
    "output": "3",
    "system": "Be brief.",
    "history": [["Hi", "Hello"]],
    "text": "Below is an instruction that describes a task.",
}
ALPACA_AS_MESSAGES = {"messages": [SYSTEM, *HELLO, user("Add.\n1, 2"), assistant("3")]}


@pytest.mark.parametrize(
    ("row", "equivalent"),
    [(SHAREGPT, SHAREGPT_AS_MESSAGES), (ALPACA, ALPACA_AS_MESSAGES)],
    ids=["gpt", "alpaca"],
)
def test_sharegpt_and_alpaca_in_any_file_format_train_like_their_messages(
    row, equivalent, trained, tmp_path
):
    write(tmp_path / "rows.jsonl", [row])
    (tmp_path / "rows.json").write_text(json.dumps([row], indent=2))
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "rows.parquet")
    table = pandas.DataFrame([row]).rename(columns=str.title)
    (tmp_path / "rows.csv").write_text("My examples\n" + table.to_csv(sep=";"))
    expected = trained([equivalent])
    assert len(expected) == 2
    for path in tmp_path.iterdir():
        assert trained(path) == expected, path.name


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        (
            {"conversations": [turn("human", "Hi"), turn("gpt", "No", train=False), *EXCHANGE]},
            [user("Hi"), assistant("No", weight=0), *HELLO],
        ),
        ({"conversations": HELLO, "source": "a", "metadata": "b"}, HELLO),
        ({"conversation": HELLO}, HELLO),
        ({"messages": EXCHANGE}, HELLO),
        ({"prompt": EXCHANGE[:1], "completion": EXCHANGE[1:]}, HELLO),
        ({"conversations": EXCHANGE, "instruction": "Hi", "response": "Hello"}, HELLO),
        ({"conversations": [turn("system", "Be brief."), *EXCHANGE]}, [SYSTEM, *HELLO]),
        ({"instruction": "Hi", "input": None, "output": "Hello", "prompt": "### Hi"}, HELLO),
        ({"instruction": "Hi", "input": "", "output": 0}, [user("Hi"), assistant("0")]),
        ({"messages": HELLO, "system": "Be brief."}, [SYSTEM, *HELLO]),
        ({"messages": [SYSTEM, *HELLO], "system": "Another."}, [SYSTEM, *HELLO]),
        ({"prompt": "Hi", "completion": "Hello", "system": "Be brief."}, [SYSTEM, *HELLO]),
        ({"prompt": "Hi", "response": "Hello", "System Prompt": "Be brief."}, None),
        (
            {"conversations": [*EXCHANGE, turn("function_call", json.dumps([CALL, CALL]))]},
            [user("Hi"), assistant("Hello", tool_calls=CALLS * 2)],
        ),
        (
            {"conversations": [EXCHANGE[0], turn("function_call", f"<think>Hm</think>{CALL}")]},
            [user("Hi"), assistant("<think>Hm</think>", tool_calls=CALLS)],
        ),
    ],
)
def test_variants_of_a_conversation_train_like_its_messages(row, messages, trained):
    rollout = {"prompt": [SYSTEM, user("Hi")], "response": "Hello"}
    assert trained([row]) == trained([{"messages": messages} if messages else rollout])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"conversations": [turn("narrator", "Hi")]}, "`from` 'narrator'"),
        ({"conversations": [{"from": "human", "text": "Hi"}]}, "no `value`; it has from, text"),
        ({"conversations": ["Hi", "Hello"]}, "objects with `from` and `value`"),
        ({"conversations": [turn("function_call", "add(3)")]}, "JSON with `name`"),
        ({"conversations": [turn("gpt", "a", train_detail=[{"train": 0}])]}, "`train_detail`"),
        ({"conversations": [*EXCHANGE, EXCHANGE[0]], "chosen": EXCHANGE[1]}, "preference row"),
        ({"conversations": []}, "`conversations` is empty"),
        ({"input": "", "output": "3"}, "`instruction` and `input` are both empty"),
        (ALPACA | {"kto_tag": False}, "`kto_tag`"),
        (ALPACA | {"history": ["Hi", "Hello"]}, r"`history` must be a list of \[question"),
        (ALPACA | {"images": ["cat.jpg"]}, "the column `images`"),
        ({"messages": HELLO, "audios": ["a.wav"]}, "the column `audios`"),
        ({"question": "Hi", "answer": "Hello"}, "Alpaca's `instruction` and `output`"),
    ],
)
def test_what_cannot_be_trained_as_written_is_refused_by_name(row, message, trained):
    with pytest.raises(UserError, match=f"row 1.*{message}"):
        trained([row])


def test_a_malformed_conversation_is_left_out_and_counted(trained, caplog):
    rows = [{"conversations": turns} for turns in (EXCHANGE, [turn("narrator", "Hi")], EXCHANGE)]
    assert trained(rows) == trained([{"messages": HELLO}] * 2)
    assert "leaving out 1 of 3 rows" in caplog.text
    assert "row 2: a turn is `from` 'narrator'" in caplog.text


@pytest.mark.parametrize("header", ["PROMPT,COMPLETION", "Instruction,Output"])
def test_a_total_row_of_a_spreadsheet_is_left_out_and_counted(header, trained, tmp_path, caplog):
    (tmp_path / "a.csv").write_text(f"{header}\nHi,Hello\nBye,Goodbye\nTotal,\n")
    assert len(trained(tmp_path / "a.csv")) == 2
    assert "leaving out 1 of 3 rows" in caplog.text
    assert "a.csv:4: the completion is empty" in caplog.text


@pytest.mark.parametrize(
    "cell",
    [
        "[{'role': 'user', 'content': 'a'}\n {'role': 'user'}]",
        '[{"role": "user", "content": "cut sh',
    ],
)
def test_a_damaged_chat_in_a_csv_is_not_taken_for_a_string(cell, prompts, tmp_path):
    pandas.DataFrame([{"prompt": cell}]).to_csv(tmp_path / "a.csv")
    with pytest.raises(UserError, match=r"cannot read the prompt, .* write it as JSON"):
        prompts(tmp_path / "a.csv")


def test_csv_headings_may_be_in_any_case(trained, prompts, tmp_path):
    (tmp_path / "a.csv").write_text("PROMPT,COMPLETION\nA fruit:, apple\n")
    assert trained(tmp_path / "a.csv") == [("<bos>A fruit:", " apple<|im_end|>")]
    (tmp_path / "b.csv").write_text("prompt,Answer,SYSTEM\nHi,4,Be brief.\n")
    (prompt,) = prompts(tmp_path / "b.csv")
    assert (prompt.content, prompt.columns["answer"]) == ([SYSTEM, user("Hi")], "4")


def test_only_a_csv_cell_is_parsed_as_messages(trained, prompts, tmp_path):
    text = '[{"role": "user", "content": "x"}]'
    rows = [{"prompt": text, "completion": "y"}]
    write(tmp_path / "a.jsonl", rows)
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    for path in tmp_path.iterdir():
        assert prompts(path)[0].content == text
        assert trained(path) == [(f"<bos>{text}", "y<|im_end|>")]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv")
    assert prompts(tmp_path / "a.csv")[0].content == [user("x")]
    assert trained(tmp_path / "a.csv") == trained([{"messages": [user("x"), assistant("y")]}])


@pytest.mark.parametrize(
    ("row", "key", "content"),
    [
        ({"prompt": "Hi", "system": "Be brief."}, "prompt", [SYSTEM, user("Hi")]),
        ({"prompt": "Hi", "system": "", "history": [], "images": []}, "prompt", "Hi"),
        ({"prompt": "Hi", "history": ["e4", "e5"], "image": "python:3.12"}, "prompt", "Hi"),
        (ALPACA, "instruction", ALPACA_AS_MESSAGES["messages"][:-1]),
        ({"conversations": EXCHANGE[:1]}, "conversations", [user("Hi")]),
    ],
)
def test_system_history_and_input_columns_are_added_to_the_prompt(row, key, content, prompts):
    (prompt,) = prompts([row], prompt_key=key)
    assert prompt.content == content
    assert prompt.columns == {name: cell for name, cell in row.items() if name != key}


def test_the_system_column_overrides_data_system_prompt(prompts):
    (prompt,) = prompts([{"prompt": "Hi", "system": "Be brief."}], system_prompt="Be long.")
    assert prompt.content == [SYSTEM, user("Hi")]


def test_the_enable_thinking_column_reaches_the_template(trained, prompts, tokenizer):
    row = {"prompt": [user("Hi")], "completion": "Hello", "enable_thinking": "False"}
    ((sft_prompt, _),) = trained([row])
    assert sft_prompt.endswith("<think>\n\n</think>\n\n")
    assert tokenizer.decode(prompts([row])[0].ids) == sft_prompt


@pytest.mark.parametrize(
    ("column", "cell"),
    [
        ("images", ["coco/0001"]),
        ("image", "cat.png"),
        ("image", "https://example.org/cat"),
        ("Image", {"bytes": b"\x89PNG"}),
        ("videos", ["a.mp4"]),
        ("audio", "a.wav"),
    ],
)
def test_a_text_model_refuses_media_columns_by_name(column, cell, prompts):
    with pytest.raises(UserError, match=f"row 1 has .* the column `{column.lower()}`"):
        prompts([{"prompt": "What is it?", column: cell}])


def test_a_csv_in_a_folder_of_splits_keeps_its_cells_as_strings(trained, prompts, tmp_path):
    (tmp_path / "train.csv").write_text("prompt,completion,answer\nq,007,007\nq,NA,NA\n")
    (tmp_path / "test.csv").write_text("prompt,completion,answer\nq,1,1\n")
    assert [prompt.columns["answer"] for prompt in prompts(tmp_path)] == ["007", "NA"]
    assert trained(tmp_path) == trained(tmp_path / "train.csv")


def test_a_folder_may_mix_csv_and_json_lines(trained, tmp_path):
    write(tmp_path / "a.jsonl", [{"prompt": "q", "completion": "a"}])
    (tmp_path / "b.csv").write_text("prompt,completion\nq,b\n")
    assert [response for _, response in trained(tmp_path)] == ["a<|im_end|>", "b<|im_end|>"]
