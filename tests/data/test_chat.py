"""The ids that the model sees, against TRL, over published templates and every kind of file."""

import functools
import json
import logging
from types import SimpleNamespace

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import trl
from tokenizers.pre_tokenizers import Metaspace

from megatron_rl import RolloutFiles, UserError
from megatron_rl.chat.tokenizer import EncodedChat, Tokenizer, TooLong
from megatron_rl.config import DataConfig
from megatron_rl.data.messages import ChatOptions
from megatron_rl.runtime.errors import forget_warnings
from megatron_rl.sources.prompts import Prompts
from tests.support import chats
from tests.support.chats import ADD, AS_SENT, ROWS, SYSTEM, assistant, user
from tests.support.rollouts import write

each_template = pytest.mark.parametrize("template", chats.TEMPLATES)
NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Transformers' tokenizer and its folder."""

    @functools.cache
    def save(template, eos=None):
        theirs, folder = chats.tokenizer(template, eos), tmp_path_factory.mktemp(template)
        theirs.save_pretrained(folder)
        return theirs, folder

    return save


@pytest.fixture
def ours(saved, tmp_path):
    """The ids of each row, or of a file."""
    forget_warnings()

    def load(template, rows, **settings):
        path = write(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        config = DataConfig(**settings)
        tokenizer = Tokenizer(saved(template)[1], config.chat_template_kwargs)
        return [each.ids.tolist() for each in Prompts(str(path), "train", config, tokenizer, 999)]

    return load


def in_trl(tokenizer, row):
    """`apply_chat_template` is what reads a row's own columns, and continues a last message."""
    text = trl.apply_chat_template(row, tokenizer, tools=row.get("tools"))["prompt"]
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def files_of(rows, folder):
    columns = ("prompt", "tools", "chat_template_kwargs")
    whole = [{name: row.get(name) for name in columns} for row in rows]
    as_json = pandas.DataFrame([{k: json.dumps(v) for k, v in row.items()} for row in rows])
    (folder / "array.json").write_text(json.dumps(rows, indent=2))
    as_json.to_csv(folder / "json_cells.csv", index=False)
    as_json.to_csv(folder / "json_cells.tsv", index=False, sep="\t")
    pandas.DataFrame(whole).to_csv(folder / "python_cells.csv", index=False)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(whole), folder / "structs.parquet")
    lines = str(write(folder / "lines.jsonl", rows))
    dataset = datasets.Dataset.from_json(lines, cache_dir=str(folder / ".cache"))
    dataset.to_parquet(folder / "from_datasets.parquet")
    dataset.save_to_disk(folder / "saved")
    return list(folder.glob("[!.]*"))


@each_template
def test_every_row_from_every_file_is_trls(template, saved, ours, tmp_path):
    (tmp_path / "files").mkdir()
    expected = {name: in_trl(saved(template)[0], row) for name, row in ROWS.items()}
    for path in files_of(list(ROWS.values()), tmp_path / "files"):
        found = dict(zip(ROWS, ours(template, path), strict=True))
        assert found == expected, path.name


@each_template
def test_a_runs_settings_give_what_trls_trainer_feeds_its_model(template, saved, ours):
    trainer = SimpleNamespace(
        processing_class=saved(template)[0],
        tools=[ADD],
        chat_template_kwargs=NO_THINKING,
        **dict.fromkeys(["_is_vlm", "environment_factories", "chat_template"]),
    )
    for prompts in ([ROWS[name]["prompt"] for name in ("plain", "history", "a call")], ["1 + 1 ="]):
        expected, *_ = trl.GRPOTrainer._tokenize_prompts(trainer, prompts)
        rows = [{"prompt": prompt, "tools": [ADD]} for prompt in prompts]
        assert ours(template, rows, chat_template_kwargs=NO_THINKING) == expected


@each_template
def test_what_a_servers_clients_send_is_read_as_a_server_reads_it(template, saved, ours):
    sent, meant = zip(*AS_SENT.values(), strict=True)
    assert ours(template, list(sent)) == ours(template, list(meant))
    two_parts = [user([{"type": "text", "text": text} for text in "ab"])]
    nulls = [
        user("Hi") | {"role": "User "},
        assistant("Yes", tool_calls=[]),
        user("Hm") | {"tool_calls": None},
    ]
    reads_parts = "mistral" in template
    meant = [
        two_parts if reads_parts else [user("a\nb")],
        [user("Hi"), assistant("Yes"), user("Hm")],
    ]
    assert ours(template, [{"prompt": two_parts}, {"prompt": nulls}]) == [
        in_trl(saved(template)[0], {"prompt": prompt}) for prompt in meant
    ]


def test_a_malformed_call_in_a_history_stays_as_it_was_written(saved, ours):
    row = {"prompt": chats.calling("{a: 1")}
    assert ours("qwen3", [row]) == [in_trl(saved("qwen3")[0], row)]


def test_no_content_is_an_empty_string(ours):
    first, call, result = chats.calling({})
    rows = [{"prompt": [first, each, result]} for each in (call, call | {"content": None})]
    empty, null = ours("smollm2", rows)
    assert null == empty


def test_a_rows_variables_overrule_the_runs(ours):
    def row(value):
        return {"prompt": [user("Hi")], "chat_template_kwargs": {"enable_thinking": value}}

    on, off = ours("qwen3", [row(True), row(False)])
    assert on != off
    rows = [row(True), row(None), row("false")]
    assert ours("qwen3", rows, chat_template_kwargs=NO_THINKING) == [on, off, off]


def test_the_system_prompt_goes_before_all_but_a_chats_own(ours):
    own = [{"role": "system", "content": "Mine."}, user("Hi")]
    rows = [{"prompt": prompt} for prompt in ("Hi", [user("Hi")], own)]
    expected = [{"prompt": prompt} for prompt in ([SYSTEM, user("Hi")],) * 2 + (own,)]
    assert ours("qwen3", rows, system_prompt=SYSTEM["content"]) == ours("qwen3", expected)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": [{"role": "human", "content": "Hi"}]}, "leaves out the `human` message: 'Hi'"),
        ({"prompt": [{"role": "developer", "content": "a"}, user("b")]}, "`developer` message"),
        ({"prompt": [user([{"type": "image", "url": "a.png"}])]}, "part of type `image`"),
        ({"prompt": [user({"text": "Hi"})]}, "must be a string or text parts"),
        ({"prompt": [user("a")], "tools": '[{"type": '}, "cannot read tools"),
        ({"prompt": [user("a")], "chat_template_kwargs": "off"}, "must be an object"),
    ],
)
def test_what_the_model_would_not_see_is_refused(row, words, ours):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{words}"):
        ours("qwen3", [row])


@pytest.mark.parametrize(
    ("template", "row", "words"),
    [
        ("smollm2", ROWS["a tool"], "does not use `tools`"),
        ("qwen3", {"prompt": [user("a")], "chat_template_kwargs": {"think": 0}}, "use `think`"),
        ("qwen3", {"prompt": [user("a")], "tools": ["add"]}, "not a list of JSON schemas"),
        ("qwen3", {"prompt": "a", "tools": "[add, find]"}, "not a list of JSON schemas"),
        ("qwen3", {"prompt": "a", "tools": [ADD]}, "nothing for a string prompt"),
        ("smollm2", {"prompt": [{"role": "human", "content": "a"}]}, "has the role `human`"),
        ("smollm2", {"prompt": [user(" ")]}, "is blank"),
        ("qwen3", {"prompt": [user("a") | {"name": "Ann"}]}, "does not use a message's `name`"),
        ("qwen3", {"prompt": [user("a")], "reasoning_effort": "low"}, "column `reasoning_effort`"),
        ("smollm2", {"prompt": chats.calling({})}, "leaves out a tool call"),
    ],
)
def test_what_looks_like_a_mistake_gets_one_warning(template, row, words, ours, caplog):
    with caplog.at_level(logging.WARNING, "megatron_rl"):
        ours(template, [row, row])
    assert caplog.text.count(words) == 1


@each_template
def test_a_text_rollout_is_rendered_as_a_prompt_and_ends_its_turn(template, saved, tmp_path):
    """For a base model too, whose EOS is not the template's."""
    theirs, folder = saved(template, "<|endoftext|>")
    rows = [row | {"response": "ok", "reward": 1} for row in ROWS.values()]
    samples = [sample for (sample,) in RolloutFiles(write(tmp_path / "a.jsonl", rows), folder)]
    # Mistral's template writes whichever EOS the tokenizer has.
    end = theirs.eos_token if "mistral" in template else chats.TEMPLATES[template][1]
    assert samples[0].response_ids.tolist() == theirs.convert_tokens_to_ids(["ok", end])
    assert set(theirs.convert_ids_to_tokens(Tokenizer(folder).eos_ids)) == {theirs.eos_token, end}
    assert [each.prompt_ids.tolist() for each in samples] == [
        in_trl(theirs, row) for row in ROWS.values()
    ]


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "smollm2"])
@pytest.mark.parametrize("seen", [user("More."), {"role": "tool", "content": "3"}])
def test_a_later_turn_is_what_the_whole_conversation_renders_to(template, seen, saved):
    theirs, folder = saved(template)
    tokenizer, options = Tokenizer(folder), ChatOptions([ADD])
    ids = tokenizer.encode_prompt([user("Hi")], "", options)
    ids += tokenizer.encode_response("Hello", chat=True, finished=False, origin="")
    ids += tokenizer.encode_observation([seen], options, "", limit=99)
    whole = {"prompt": [user("Hi"), assistant("Hello"), seen], "tools": [ADD]}
    # As text, since tokenising it whole may merge across the start of the response.
    assert theirs.decode(ids) == theirs.decode(in_trl(theirs, whole))


def test_thinking_stays_off_in_later_turns(saved):
    theirs, folder = saved("qwen3")
    ids = Tokenizer(folder, NO_THINKING).encode_observation("More.", ChatOptions(), "", 99)
    assert theirs.decode(ids) == (
        "<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def test_only_the_closing_eos_is_left_out_of_a_response(saved):
    theirs, folder = saved("qwen3")
    text = "<think>a</think> <tool_call>{}</tool_call>"
    ids = theirs.encode(text + "<|im_end|>", add_special_tokens=False)
    assert Tokenizer(folder).decode_response(ids) == text


@pytest.mark.parametrize("marks_the_start", [False, True])
@each_template
def test_taking_over_an_earlier_chats_ids_changes_none(template, marks_the_start, saved, tmp_path):
    """SentencePiece's kind of tokenizer treats the start of a text apart."""
    folder = saved(template)[1]
    if marks_the_start:
        theirs = chats.tokenizer(template)
        theirs.backend_tokenizer.pre_tokenizer = Metaspace("Ġ", prepend_scheme="first")
        theirs.save_pretrained(folder := tmp_path)
    tokenizer, last, taken_over = Tokenizer(folder), EncodedChat(), []
    start = [user("Hi "), assistant("<think>\nHm\n</think>\n\n Hello")]
    spoken = f"and {chats.TEMPLATES[template][1]} in a message"
    for messages in [
        start[:1],
        [*start, user("Again")],
        [*start, user("Again"), assistant(spoken), user("More")],
        [*start, user("Again"), assistant(spoken), user("More")],
        [*start, user("Again?")],
        [SYSTEM, user("A summary")],
    ]:
        whole, before = tokenizer.encode_prompt(messages, ""), last
        last = tokenizer.encode_next_chat(messages, "", ChatOptions(), len(whole), before)
        assert last.ids.tolist() == whole
        taken_over.append(tokenizer._shared_turns(last.text, before)[1])
        with pytest.raises(TooLong):
            tokenizer.encode_next_chat(messages, "", ChatOptions(), len(whole) - 1, before)
    assert all(taken_over[2:5])
