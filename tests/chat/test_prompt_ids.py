"""Check that prompts tokenize exactly as in TRL, for published templates and every file format."""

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

from megatron_rl import RolloutFiles, UserError
from megatron_rl.chat.tokenizer import EncodedChat, Tokenizer, TooLong
from megatron_rl.config import DataConfig
from megatron_rl.data.messages import ChatOptions
from megatron_rl.runtime.errors import forget_warnings
from megatron_rl.sources.prompts import Prompts
from tests.support import chats, published
from tests.support.chats import ADD, AS_SENT, ROWS, SYSTEM, assistant, user
from tests.support.rollouts import write

for_every_template = pytest.mark.parametrize("template", chats.TEMPLATES)
NO_THINKING = {"enable_thinking": False}


@pytest.fixture(scope="module")
def real_tokenizers(tmp_path_factory):
    """Return a function that loads a template on SmolLM2's real vocabulary.

    That function returns Transformers' tokenizer, and a `Tokenizer` loaded from the same files.
    Loading is slow, so both are shared between tests.
    """

    @functools.cache
    def save(template):
        hf_tokenizer = chats.tokenizer(template)
        folder = tmp_path_factory.mktemp(template)
        hf_tokenizer.save_pretrained(folder)
        return hf_tokenizer, folder

    @functools.cache
    def load(template, variables_as_json):
        hf_tokenizer, folder = save(template)
        return hf_tokenizer, Tokenizer(folder, json.loads(variables_as_json))

    return lambda template, variables=None: load(template, json.dumps(variables or {}))


@pytest.fixture
def prompt_ids(real_tokenizers, tmp_path):
    """Return a function that gives the prompt ids of each row in a list or in a file."""
    forget_warnings()

    def load(template, rows, **settings):
        path = write(tmp_path / "rows.jsonl", rows) if isinstance(rows, list) else rows
        config = DataConfig(**settings)
        _, tokenizer = real_tokenizers(template, config.chat_template_kwargs)
        prompts = Prompts(str(path), "train", config, tokenizer, 999)
        return [prompt.ids.tolist() for prompt in prompts]

    return load


def ids_in_trl(hf_tokenizer, row):
    """Return a row's ids by `trl.apply_chat_template`, which also reads the row's other columns."""
    text = trl.apply_chat_template(row, hf_tokenizer, tools=row.get("tools"))["prompt"]
    return hf_tokenizer(text, add_special_tokens=False)["input_ids"]


@pytest.fixture(scope="module")
def files_in_every_format(tmp_path_factory):
    """Write `ROWS` in each format that prompts can have, and return the paths."""
    folder = tmp_path_factory.mktemp("formats")
    rows = list(ROWS.values())
    columns = ("prompt", "tools", "chat_template_kwargs")
    padded_rows = [{name: row.get(name) for name in columns} for row in rows]
    json_cells = pandas.DataFrame(
        [{name: json.dumps(value) for name, value in row.items()} for row in rows]
    )
    (folder / "array.json").write_text(json.dumps(rows, indent=2))
    json_cells.to_csv(folder / "json_cells.csv", index=False)
    json_cells.to_csv(folder / "json_cells.tsv", index=False, sep="\t")
    pandas.DataFrame(padded_rows).to_csv(folder / "python_cells.csv", index=False)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(padded_rows), folder / "structs.parquet")
    lines = str(write(folder / "lines.jsonl", rows))
    dataset = datasets.Dataset.from_json(lines, cache_dir=str(folder / ".cache"))
    dataset.to_parquet(folder / "from_datasets.parquet")
    dataset.save_to_disk(folder / "saved")
    return list(folder.glob("[!.]*"))


@for_every_template
def test_rows_in_every_file_format_tokenize_as_in_trl(
    template, files_in_every_format, real_tokenizers, prompt_ids
):
    hf_tokenizer, _ = real_tokenizers(template)
    expected = {name: ids_in_trl(hf_tokenizer, row) for name, row in ROWS.items()}
    for path in files_in_every_format:
        found = dict(zip(ROWS, prompt_ids(template, path), strict=True))
        assert found == expected, path.name


@for_every_template
def test_run_wide_template_variables_give_the_ids_of_trls_trainer(
    template, real_tokenizers, prompt_ids
):
    hf_tokenizer, _ = real_tokenizers(template)
    trainer = SimpleNamespace(
        processing_class=hf_tokenizer,
        tools=[ADD],
        chat_template_kwargs=NO_THINKING,
        **dict.fromkeys(["_is_vlm", "environment_factories", "chat_template"]),
    )
    for prompts in ([ROWS[name]["prompt"] for name in ("plain", "history", "a call")], ["1 + 1 ="]):
        expected, *_ = trl.GRPOTrainer._tokenize_prompts(trainer, prompts)
        rows = [{"prompt": prompt, "tools": [ADD]} for prompt in prompts]
        assert prompt_ids(template, rows, chat_template_kwargs=NO_THINKING) == expected


@for_every_template
def test_messages_in_the_forms_that_api_clients_send_are_normalized(
    template, real_tokenizers, prompt_ids
):
    sent_rows, plain_rows = zip(*AS_SENT.values(), strict=True)
    assert prompt_ids(template, list(sent_rows)) == prompt_ids(template, list(plain_rows))

    two_parts = [user([{"type": "text", "text": text} for text in "ab"])]
    untidy = [
        user("Hi") | {"role": "User "},
        assistant("Yes", tool_calls=[]),
        user("Hm") | {"tool_calls": None},
    ]
    reads_parts = "mistral" in template
    equivalents = [
        two_parts if reads_parts else [user("a\nb")],
        [user("Hi"), assistant("Yes"), user("Hm")],
    ]
    hf_tokenizer, _ = real_tokenizers(template)
    expected = [ids_in_trl(hf_tokenizer, {"prompt": prompt}) for prompt in equivalents]
    assert prompt_ids(template, [{"prompt": two_parts}, {"prompt": untidy}]) == expected


def test_malformed_arguments_in_an_earlier_call_stay_as_written(real_tokenizers, prompt_ids):
    hf_tokenizer, _ = real_tokenizers("qwen3")
    row = {"prompt": chats.calling("{a: 1")}
    assert prompt_ids("qwen3", [row]) == [ids_in_trl(hf_tokenizer, row)]


def test_null_content_renders_as_an_empty_string(prompt_ids):
    question, call, result = chats.calling({})
    rows = [{"prompt": [question, call | {"content": content}, result]} for content in ("", None)]
    with_empty_content, with_null_content = prompt_ids("smollm2", rows)
    assert with_null_content == with_empty_content


def test_a_rows_template_variables_override_the_runs(prompt_ids):
    def row(value):
        return {"prompt": [user("Hi")], "chat_template_kwargs": {"enable_thinking": value}}

    on, off = prompt_ids("qwen3", [row(True), row(False)])
    assert on != off
    rows = [row(True), row(None), row("false")]
    assert prompt_ids("qwen3", rows, chat_template_kwargs=NO_THINKING) == [on, off, off]


def test_the_system_prompt_is_added_unless_a_chat_has_a_system_message(prompt_ids):
    with_system_message = {"prompt": [{"role": "system", "content": "Mine."}, user("Hi")]}
    rows = [{"prompt": "Hi"}, {"prompt": [user("Hi")]}, with_system_message]
    extended = {"prompt": [SYSTEM, user("Hi")]}
    expected = prompt_ids("qwen3", [extended, extended, with_system_message])
    assert prompt_ids("qwen3", rows, system_prompt=SYSTEM["content"]) == expected


@pytest.mark.parametrize(
    ("row", "error"),
    [
        ({"prompt": [{"role": "human", "content": "Hi"}]}, "leaves out the `human` message: 'Hi'"),
        ({"prompt": [{"role": "developer", "content": "a"}, user("b")]}, "`developer` message"),
        ({"prompt": [user([{"type": "image", "url": "a.png"}])]}, "part of type `image`"),
        ({"prompt": [user({"text": "Hi"})]}, "must be a string or text parts"),
        ({"prompt": [user("a")], "tools": '[{"type": '}, "cannot read tools"),
        ({"prompt": [user("a")], "chat_template_kwargs": "off"}, "must be an object"),
    ],
)
def test_a_row_with_content_that_the_model_would_not_see_is_refused(row, error, prompt_ids):
    with pytest.raises(UserError, match=f"rows.jsonl:1: .*{error}"):
        prompt_ids("qwen3", [row])


@pytest.mark.parametrize(
    ("template", "row", "warning"),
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
def test_a_likely_mistake_in_two_rows_gets_one_warning(template, row, warning, prompt_ids, caplog):
    with caplog.at_level(logging.WARNING, "megatron_rl"):
        prompt_ids(template, [row, row])
    assert caplog.text.count(warning) == 1


@for_every_template
def test_a_text_rollout_has_trls_prompt_and_ends_with_the_templates_token(
    template, small_tokenizers, tmp_path
):
    """These tokenizers have a base model's EOS, which only Mistral's template ends turns with."""
    hf_tokenizer, tokenizer = small_tokenizers(template, "byte_level_with_bos")
    rows = [row | {"response": "k", "reward": 1} for row in ROWS.values()]
    samples = [sample for (sample,) in RolloutFiles(write(tmp_path / "a.jsonl", rows), tokenizer)]
    end_of_turn = published.FAMILIES[template].after_reply
    assert hf_tokenizer.convert_ids_to_tokens(samples[0].response_ids) == ["k", end_of_turn]
    expected = [ids_in_trl(hf_tokenizer, row) for row in ROWS.values()]
    assert [sample.prompt_ids.tolist() for sample in samples] == expected


@pytest.mark.parametrize("template", ["qwen2_5", "llama3_1", "smollm2"])
@pytest.mark.parametrize("observation", [user("More."), {"role": "tool", "content": "3"}])
def test_encoding_turn_by_turn_gives_the_text_of_the_whole_conversation(
    template, observation, real_tokenizers
):
    hf_tokenizer, tokenizer = real_tokenizers(template)
    options = ChatOptions([ADD])
    ids = tokenizer.encode_prompt([user("Hi")], "", options)
    ids += tokenizer.encode_response("Hello", chat=True, finished=False, origin="")
    ids += tokenizer.encode_observation([observation], options, "", limit=99)
    row = {"prompt": [user("Hi"), assistant("Hello"), observation], "tools": [ADD]}
    # Texts are compared, since tokenizing all at once may merge across the response's start.
    assert hf_tokenizer.decode(ids) == hf_tokenizer.decode(ids_in_trl(hf_tokenizer, row))


def test_thinking_stays_off_in_later_turns(real_tokenizers):
    hf_tokenizer, tokenizer = real_tokenizers("qwen3", NO_THINKING)
    ids = tokenizer.encode_observation("More.", ChatOptions(), "", 99)
    assert hf_tokenizer.decode(ids) == (
        "<|im_end|>\n<|im_start|>user\nMore.<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def test_decoding_a_response_drops_only_its_closing_eos(real_tokenizers):
    hf_tokenizer, tokenizer = real_tokenizers("qwen3")
    text = "<think>a</think> <tool_call>{}</tool_call>"
    ids = hf_tokenizer.encode(text + "<|im_end|>", add_special_tokens=False)
    assert tokenizer.decode_response(ids) == text


@pytest.mark.parametrize("style", ["byte_level_with_bos", "metaspace"])
@for_every_template
def test_reusing_an_earlier_chats_ids_gives_the_same_ids(template, style, small_tokenizers):
    """The `metaspace` style, like SentencePiece, treats the start of a text differently."""
    _, tokenizer = small_tokenizers(template, style)
    exchange = [user("Hi "), assistant("<think>\nHm\n</think>\n\n Hello")]
    quoting_a_turn_token = assistant(f"and {published.FAMILIES[template].after_reply} in a message")
    successive_chats = [
        exchange[:1],
        [*exchange, user("Again")],
        [*exchange, user("Again"), quoting_a_turn_token, user("More")],
        [*exchange, user("Again"), quoting_a_turn_token, user("More")],
        [*exchange, user("Again?")],
        [SYSTEM, user("A summary")],
    ]
    previous = EncodedChat()
    reused_tokens = []
    for messages in successive_chats:
        expected = tokenizer.encode_prompt(messages, "")
        encoded = tokenizer.encode_next_chat(messages, "", ChatOptions(), len(expected), previous)
        assert encoded.ids.tolist() == expected
        reused_tokens.append(tokenizer._shared_turns(encoded.text, previous)[1])
        with pytest.raises(TooLong):
            tokenizer.encode_next_chat(messages, "", ChatOptions(), len(expected) - 1, previous)
        previous = encoded
    assert all(reused_tokens[2:5])
