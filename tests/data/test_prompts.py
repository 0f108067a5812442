import json

import datasets
import pytest

from megatron_rl import UserError
from megatron_rl.data.prompts import load_prompts
from megatron_rl.data.tokenizer import Tokenizer
from tests.support.rollouts import write

ROWS = [{"prompt": 'say "1,2";\nok', "answer": "4"}, {"prompt": "two", "answer": "007"}]


@pytest.fixture
def load(tiny_model):
    tokenizer = Tokenizer(tiny_model())
    return lambda path, limit=100, split="train": load_prompts(
        str(path), "prompt", tokenizer, limit, split
    )


def test_every_form_gives_the_same_prompts(load, tmp_path):
    dataset = datasets.Dataset.from_list(ROWS)
    (tmp_path / "array.json").write_text(json.dumps(ROWS))
    dataset.to_parquet(tmp_path / "table.parquet")
    dataset.to_csv(tmp_path / "comma.csv")
    dataset.to_csv(tmp_path / "excel.csv", sep=";", lineterminator="\r\n")
    dataset.save_to_disk(tmp_path / "saved")
    datasets.DatasetDict(train=dataset, test=dataset.take(1)).save_to_disk(tmp_path / "splits")
    expected = [(p.ids.tolist(), p.columns) for p in load(write(tmp_path / "lines.jsonl", ROWS))]
    assert expected[1][1] == {"answer": "007"}
    for path in tmp_path.iterdir():
        assert [(p.ids.tolist(), p.columns) for p in load(path)] == expected, path.name
    assert len(load(tmp_path / "splits", split="eval")) == 1


def test_a_spreadsheet_with_a_title_and_capitals(load, tmp_path):
    (tmp_path / "a.csv").write_text("My prompts, 2026;\n;\nPROMPT;Answer\nq, r;4\n")
    (prompt,) = load(tmp_path / "a.csv")
    assert (prompt.content, prompt.columns["answer"], prompt.origin[-2:]) == ("q, r", "4", ":4")


def test_evaluation_never_falls_back_to_the_training_split(load, tmp_path):
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path)
    with pytest.raises(UserError, match="no split `test`"):
        load(tmp_path, split="eval")


def test_a_column_may_mix_numbers_and_strings(load, tmp_path):
    prompts = load(write(tmp_path / "a.jsonl", [ROWS[0], ROWS[1] | {"answer": 4}]))
    assert [prompt.columns["answer"] for prompt in prompts] == ["4", 4]


def test_long_prompts_are_settled_at_load(load, tmp_path, caplog):
    # The template adds 7 tokens.
    rows = [
        {"prompt": [{"role": "user", "content": "x" * (length - 7)}]} for length in (15, 16, 17)
    ]
    path = write(tmp_path / "a.jsonl", rows)
    assert [len(prompt.ids) for prompt in load(path, 16)] == [15, 16]
    assert "left out 1 of 3 prompts" in caplog.text
    with pytest.raises(UserError, match="all 3 are over 14 tokens"):
        load(path, 14)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"question": "x"}, "no `prompt` among question; data.prompt_key"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": [{"from": "human", "value": "x"}]}, "`role` and `content`"),
        ({"prompt": None}, "must be a string"),
    ],
)
def test_a_bad_row_is_named(row, words, load, tmp_path):
    with pytest.raises(UserError, match=f"a.jsonl:2: .*{words}"):
        load(write(tmp_path / "a.jsonl", [ROWS[0], row]))


def test_a_missing_file_is_not_taken_for_a_hub_name(load):
    with pytest.raises(UserError, match="no prompt file"):
        load("data/absent.jsonl")


def test_verls_parquet_and_chat_in_a_csv_cell(load, tmp_path):
    chat = [{"role": "user", "content": "2+2?"}]
    row = {
        "data_source": "gsm8k",
        "prompt": chat,
        "reward_model": {"style": "rule", "ground_truth": "4"},
    }
    datasets.Dataset.from_list([row]).to_parquet(tmp_path / "verl.parquet")
    datasets.Dataset.from_list([{"prompt": json.dumps(chat)}]).to_csv(tmp_path / "chat.csv")
    (verl,), (cell,) = load(tmp_path / "verl.parquet"), load(tmp_path / "chat.csv")
    assert verl.content == cell.content == chat
    assert (verl.columns["answer"], verl.columns["data_source"]) == ("4", "gsm8k")


def test_a_system_prompt_makes_strings_into_chats(tiny_model, tmp_path):
    path, tokenizer = write(tmp_path / "a.jsonl", ROWS[1:]), Tokenizer(tiny_model())
    (prompt,) = load_prompts(str(path), "prompt", tokenizer, 100, "train", system_prompt="Hi")
    assert prompt.ids.tolist() == tokenizer.encode_prompt("<s>s:Hi</s><s>u:two</s><s>a:", "")
