"""Preference rows tokenize as in TRL's `DPOTrainer`, and bad rows are named and left out."""

import json
from types import SimpleNamespace

import datasets
import pandas
import pytest
import trl
from accelerate import PartialState

from megatron_rl import RolloutFiles, UserError
from megatron_rl.config.prompts import GivenRows
from tests.support import chats
from tests.support.chats import ADD, SYSTEM, assistant, calling, user
from tests.support.rollouts import write

QUESTION = [user("A colour?")]
HISTORY = [SYSTEM, user("Hi"), assistant("Hello"), user("Again")]
TEXT_ROW = {"prompt": "The sky is", "chosen": " blue.", "rejected": " green."}
CHAT_ROW = {"prompt": QUESTION, "chosen": [assistant("Blue.")], "rejected": [assistant("No é")]}
WHOLE_CHATS = {side: QUESTION + CHAT_ROW[side] for side in ("chosen", "rejected")}
ID_ROW = {"prompt_ids": [5, 6], "chosen_ids": [7, 2], "rejected_ids": [8, 9, 2]}
TRL_ROWS = [
    TEXT_ROW,
    {"prompt": "The sky is ", "chosen": "blue.", "rejected": "7"},
    {"prompt": "The sky is bl", "chosen": "ue.<|im_end|>", "rejected": "ack."},
    {"chosen": "The sky is blue.", "rejected": "The sky is green."},
    {"chosen": "The sky is blue.", "rejected": "The sky is black."},
    {"chosen": "The sky is blue", "rejected": "The sky is blue and green."},
    {"chosen": "The sky is a", "rejected": "The sky is a mess."},
    {side: f"\n\nHuman: Hi\n\nAssistant: I am {side}." for side in ("chosen", "rejected")},
    TEXT_ROW | {"rejected": TEXT_ROW["chosen"]},
    CHAT_ROW,
    WHOLE_CHATS,
    {"chosen": [*HISTORY, assistant("Hello")], "rejected": [*HISTORY, assistant("Bye")]},
    CHAT_ROW | {"chosen": [assistant("Blue."), user("Sure?"), assistant("Yes.")]},
    CHAT_ROW | {"chosen": [assistant("<think>\nHm.\n</think>\n\nBlue.")]},
    CHAT_ROW | {"chat_template_kwargs": {"enable_thinking": False}},
]
CALL = calling({"a": 3})
TOOL_ROWS = [
    {"prompt": CALL[:1], "chosen": CALL[1:2], "rejected": [assistant("3")], "tools": [ADD]},
    CHAT_ROW | {"prompt": CALL, "tools": json.dumps([ADD])},
]


def read(rows, tokenizer, **options):
    """Open a file or a list of preference rows."""
    source = GivenRows(rows, "rows") if isinstance(rows, list | datasets.Dataset) else rows
    return RolloutFiles(source, tokenizer, pairs=True, **options)


def ids_of(pairs):
    """Return each pair in the form of a row of token ids."""
    return [
        {
            "prompt_ids": chosen.prompt_ids.tolist(),
            "chosen_ids": chosen.response_ids.tolist(),
            "rejected_ids": rejected.response_ids.tolist(),
        }
        for chosen, rejected in pairs
    ]


@pytest.mark.parametrize("template", chats.TEMPLATES)
def test_rows_get_the_ids_that_trls_dpo_trainer_gives_them(template, full_size_tokenizers):
    hf_tokenizer, tokenizer = full_size_tokenizers(template)
    PartialState(cpu=True)  # TRL's logger needs this.
    trainer = SimpleNamespace(_tokenizer=hf_tokenizer)
    arguments = SimpleNamespace(dataset_num_proc=None, max_length=None)
    # SmolLM2's template ignores tools. TRL then drops them, and we extend the template.
    rows = TRL_ROWS + TOOL_ROWS * (template != "smollm2")
    for row, ids in zip(rows, ids_of(read(rows, tokenizer)), strict=True):
        # TRL takes a data set's format from its first row, and an iterable one keeps rows as is.
        dataset = datasets.IterableDataset.from_generator(lambda row=row: iter([row]))
        (expected,) = trl.DPOTrainer._prepare_dataset(trainer, dataset, hf_tokenizer, arguments, "")
        assert ids == {name: expected[name] for name in ID_ROW}, row


def test_other_spellings_of_a_chat_pair_give_the_same_ids(tiny_tokenizer):
    rows = [
        WHOLE_CHATS | {"prompt": "A colour?", "messages": WHOLE_CHATS["chosen"], "score_chosen": 8},
        WHOLE_CHATS | {"prompt": QUESTION},
        WHOLE_CHATS | {"prompt": None},
        CHAT_ROW | {"prompt": "A colour?"},
        CHAT_ROW | {"chosen": "Blue.", "rejected": "No é"},
        {name.title(): cell for name, cell in CHAT_ROW.items()},
        {
            "prompt": [{"from": "human", "value": "A colour?"}],
            "chosen": {"from": "gpt", "value": "Blue."},
            "rejected": {"from": "gpt", "value": "No é"},
        },
    ]
    pairs = list(read(rows, tiny_tokenizer))
    assert ids_of(pairs) == ids_of(read([CHAT_ROW], tiny_tokenizer)) * len(rows)
    assert pairs[0][1].metadata["score_chosen"] == 8
    with_system = [CHAT_ROW | {"system": "Be brief."}, CHAT_ROW | {"prompt": [SYSTEM, *QUESTION]}]
    from_column, from_message = ids_of(read(with_system, tiny_tokenizer))
    assert from_column == from_message


def test_a_metadata_column_of_text_is_kept_as_any_other_column_is(tiny_tokenizer):
    rows = [TEXT_ROW | {"metadata": cell} for cell in ("gpt-4", {"judge": "Ann"}, None)]
    kept = [chosen.metadata for chosen, _ in read(rows, tiny_tokenizer)]
    assert kept == [{"metadata": "gpt-4"}, {"judge": "Ann"}, {}]


def test_texts_that_both_repeat_the_prompt_get_a_warning(tiny_tokenizer, caplog):
    read([TEXT_ROW], tiny_tokenizer)
    assert "sees it twice" not in caplog.text
    read([{"prompt": "It is", "chosen": "It is up.", "rejected": "It is down."}], tiny_tokenizer)
    assert "sees it twice" in caplog.text


@pytest.mark.parametrize("row", [TEXT_ROW, CHAT_ROW, WHOLE_CHATS, ID_ROW])
def test_every_kind_of_table_gives_the_same_pairs(row, tiny_tokenizer, tmp_path):
    rows = [row, row]
    pandas.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    pandas.DataFrame(rows).to_parquet(tmp_path / "a.parquet")
    tables = [tmp_path / "a.csv", tmp_path / "a.parquet", write(tmp_path / "a.jsonl", rows)]
    expected = ids_of(read(rows, tiny_tokenizer))
    assert len(expected) == 2
    for table in [*tables, datasets.Dataset.from_list(rows)]:
        assert ids_of(read(table, tiny_tokenizer)) == expected


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Hi", "chosen": "Hello"}, "the row has no `rejected`"),
        ({"prompt_ids": [5], "rejected_ids": [6]}, "the row has no `chosen_ids`"),
        (TEXT_ROW | {"chosen": None}, "`chosen` is empty"),
        (TEXT_ROW | {"rejected": " "}, "`rejected` is empty"),
        (CHAT_ROW | {"rejected": [assistant("")]}, "`rejected` is empty"),
        (ID_ROW | {"rejected_ids": []}, "`rejected_ids` is empty"),
        (ID_ROW | {"loss_mask": [1, 0]}, "the row has a `loss_mask`"),
        (ID_ROW | {"rejected_ids": [9] * 99}, "the row is longer than the context of 100 tokens"),
        (TEXT_ROW | {"rejected": "x" * 99}, "the row is longer than the context of 100 tokens"),
        (CHAT_ROW | {"rejected": "No"}, "`chosen` and `rejected` must both be text or both"),
        (TEXT_ROW | {"chosen": [1, 2]}, "`chosen` must be a string or a list of messages"),
        ({"prompt": None, "chosen": "A b", "rejected": "A c"}, "`prompt` is empty"),
        ({"chosen": "Yes", "rejected": "No"}, "the row has no `prompt`, and `chosen` and"),
        ({"question": "?", "chosen": "A b", "rejected": "A c"}, "the row has `question` and no"),
        ({"context": QUESTION, "chosen": "A b", "rejected": "A c"}, "the row has `context` and no"),
        (
            {"messages": QUESTION, "chosen": CALL[1:], "rejected": [*CALL[1:], assistant("3")]},
            "the row has `messages` and no `prompt`",
        ),
        (WHOLE_CHATS | {"prompt": [SYSTEM, *QUESTION]}, "a response is a whole conversation"),
        (CHAT_ROW | {"chosen": WHOLE_CHATS["chosen"]}, "a response is a whole conversation"),
        (
            WHOLE_CHATS | {"prompt": "A colour?", "rejected": [user("Hi"), assistant("No")]},
            "`chosen` and `rejected` are whole conversations with different prompts",
        ),
    ],
)
def test_a_bad_row_is_left_out_whole_and_named(row, cause, tiny_tokenizer, tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", [ID_ROW, row, ID_ROW])
    assert ids_of(read(path, tiny_tokenizer, max_tokens=100)) == [ID_ROW, ID_ROW]
    assert "leaving out 1 of 3 rows" in caplog.text
    assert f"{path}:2: {cause}" in caplog.text


def test_data_for_another_loss_is_refused_with_advice(tiny_tokenizer):
    with pytest.raises(UserError, match=r"DPO needs `chosen` and `rejected`.*has prompt, comp"):
        read([{"prompt": "A", "completion": "b"}], tiny_tokenizer)
    with pytest.raises(UserError, match=r"are read with `loss\.policy: dpo`"):
        RolloutFiles(GivenRows([TEXT_ROW], "rows"), tiny_tokenizer, needs_rewards=False)
