# ruff: noqa: RUF001
"""SFT rows that a chat template would mangle are trained in full, or left out and counted."""

import numpy as np
import pytest
from transformers import AutoTokenizer

import megatron_rl
from megatron_rl import RolloutFiles, UserError
from megatron_rl.commands.dry_run import dry_run
from megatron_rl.config.prompts import GivenRows
from megatron_rl.monitor.report import write_report
from megatron_rl.runtime.errors import forget_warnings
from megatron_rl.sources import sft_trial
from tests.support import published
from tests.support.chats import ADD, SYSTEM, assistant, user
from tests.support.rollouts import write
from tests.support.runs import file_config, read_metrics

END = "<｜end▁of▁sentence｜>"
VALID_ROW = {"messages": [user("Hi"), assistant("Hello")]}
THOUGHT = "<think>six sevens</think>42"
GEMMA = published.template_source("gemma3")


def call(arguments='{"a":3}'):
    function = {"name": "add", "arguments": arguments}
    return {"id": "call00001", "type": "function", "function": function}


def row_with_reply(message, **columns):
    """Return an SFT row in which the assistant answers "Hi" with `message`."""
    return {"messages": [user("Hi"), message], **columns}


def read(rows, tokenizer, **settings):
    return RolloutFiles(GivenRows(rows, "rows"), tokenizer, needs_rewards=False, **settings)


@pytest.fixture
def responses(small_tokenizers):
    """Return a function that gives the trained responses of one row, as text."""

    def read_responses(template, row, style="byte_level"):
        hf_tokenizer, tokenizer = small_tokenizers(template, style)
        (group,) = read([row], tokenizer)
        return [published.decode_exactly(hf_tokenizer, sample.response_ids) for sample in group]

    return read_responses


@pytest.mark.parametrize("flag", ["loss", "loss_mask", "step_loss_mask", "train"])
def test_a_message_whose_flag_is_off_is_context_only(flag, small_tokenizers):
    _, tokenizer = small_tokenizers("qwen2")
    for off, on in [(0, 1), (False, True), ("false", None), (0.0, "1")]:
        chat = [
            user("a"),
            assistant("no", **{flag: off}),
            user("b"),
            assistant("yes", **{flag: on}),
        ]
        ((sample,),) = read([{"messages": chat}], tokenizer)
        assert tokenizer.decode(sample.response_ids) == "yes<|im_end|>"
        assert "assistant\nno<|im_end|>" in tokenizer.decode(sample.prompt_ids)


def test_a_loss_flag_given_as_a_column_is_refused(small_tokenizers):
    rows = [row_with_reply(assistant("no")) | {"step_loss_mask": [0]}]
    with pytest.raises(UserError, match="`step_loss_mask` is a column of the row: put it in each"):
        read(rows, small_tokenizers("qwen2")[1])


THINKING_ON = {"chat_template_kwargs": {"thinking": True}}
DEEPSEEK_CALL = (
    "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>add\n```json\n"
    f'{{"a":3}}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>{END}'
)
QWEN_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 3}}\n</tool_call><|im_end|>'
TRAINED = {
    "R1 cuts reasoning": (
        "deepseekv3",
        row_with_reply(assistant(THOUGHT)),
        f"six sevens</think>42{END}",
    ),
    "R1-0528 cuts reasoning": ("deepseekv3_v2", row_with_reply(assistant(THOUGHT)), THOUGHT + END),
    "V3.1 cuts reasoning": (
        "deepseekv3_v5",
        row_with_reply(assistant(THOUGHT), **THINKING_ON),
        f"six sevens</think>42{END}",
    ),
    "R1 reads no reasoning field": (
        "deepseek_r1_distill",
        row_with_reply(assistant("42", reasoning_content="six sevens")),
        f"six sevens\n</think>\n\n42{END}",
    ),
    "R1 always opens reasoning": ("deepseekv3", VALID_ROW, f"\n</think>\n\nHello{END}"),
    "Qwen3 cuts text before a tag": (
        "qwen3",
        row_with_reply(assistant(f"So {THOUGHT}")),
        f"So {THOUGHT}<|im_end|>",
    ),
    "reasoning as a part": (
        "mistral_medium_3_5",
        row_with_reply(
            assistant([{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "4"}])
        ),
        "[THINK]Hm[/THINK]4</s>",
    ),
    "calls only beside null": (
        "deepseekv3_v3",
        row_with_reply(assistant(None, tool_calls=[call()])),
        DEEPSEEK_CALL,
    ),
    "calls beside null and reasoning": (
        "deepseek_r1_distill",
        row_with_reply(assistant("<think>Hm</think>", tool_calls=[call()])),
        "Hm</think>" + DEEPSEEK_CALL,
    ),
    "arguments as text": (
        "deepseekv3_v4",
        row_with_reply(assistant("", tool_calls=[call()])),
        DEEPSEEK_CALL,
    ),
    "an object for a template that wants text": (
        "deepseekv3_v4",
        row_with_reply(assistant("", tool_calls=[call({"a": 3})])),
        DEEPSEEK_CALL.replace(":3", ": 3"),
    ),
    "OpenAI's older call": (
        "qwen2_5",
        row_with_reply(assistant(None, function_call=call()["function"])),
        QWEN_CALL,
    ),
    "GLM's reply": ("glm4moe", VALID_ROW, "\n<think></think>\nHello<|user|>"),
    "GLM's call": (
        "glm4moe",
        row_with_reply(assistant(None, tool_calls=[call("{}")])),
        "\n<think></think>\n<tool_call>add\n</tool_call><|observation|>",
    ),
    "gpt-oss's call": (
        "gptoss",
        row_with_reply(assistant(None, tool_calls=[call()])),
        ' to=functions.add<|channel|>commentary json<|message|>{"a": 3}<|call|>',
    ),
    "a number": ("qwen2", {"prompt": "6 * 7 = ", "completion": 42}, "42<|endoftext|>"),
    "a completion beside messages": (
        "qwen2",
        {"messages": [*VALID_ROW["messages"][:1]], "completion": "Hello"},
        "Hello<|im_end|>",
    ),
}


@pytest.mark.parametrize(("template", "row", "expected"), TRAINED.values(), ids=TRAINED)
def test_reasoning_and_calls_are_trained_despite_the_template(template, row, expected, responses):
    assert responses(template, row) == [expected]


def test_a_response_that_merges_with_its_prompt_gets_no_leading_space(responses):
    expected = "\n</think>\n\nHello<|im_end|>"
    assert responses("qwen3_5_think", VALID_ROW, "metaspace") == [expected]


def test_a_tool_result_that_is_a_dict_reaches_a_text_only_template_as_json(small_tokenizers):
    _, tokenizer = small_tokenizers("qwen3")
    result = {"role": "tool", "content": {"sum": 3}}
    chat = [user("Add."), assistant("", tool_calls=[call()]), result, assistant("3")]
    ((_, last),) = read([{"messages": chat}], tokenizer)
    assert '<tool_response>\n{"sum": 3}\n</tool_response>' in tokenizer.decode(last.prompt_ids)


LEFT_OUT = [
    ("qwen2", {"prompt": "Total", "completion": ""}, "the completion is empty"),
    ("qwen2", {"prompt": "Total", "completion": None}, "the completion is empty"),
    ("qwen2", {"prompt": "Total", "response": " "}, "the completion is empty"),
    ("qwen2", row_with_reply(assistant(None)), "the completion is empty"),
    ("qwen2", {"messages": "Hi"}, "cannot be read"),
    ("qwen2", row_with_reply(assistant(" ")), "the completion is empty"),
    ("qwen2", row_with_reply(assistant("a", weight=0.5)), "`weight` must be 0, 1"),
    ("qwen2", row_with_reply(assistant("a", loss=0)), "each is marked as not trained"),
    ("qwen2", row_with_reply(assistant("a " * 300)), "longer than the context of 200"),
    ("qwen2", {"prompt_ids": [5] * 200, "response_ids": [6]}, "longer than the context of 200"),
    ("qwen2", {"prompt": "a", "completion": "b", "tools": [ADD]}, "no place for `tools`"),
    ("qwen2_5", VALID_ROW | {"tools": ["add"]}, "not a list of JSON schemas"),
    (
        "qwen2_5",
        row_with_reply(assistant("a", reasoning="Hm")),
        "leaves out the assistant's reasoning",
    ),
    ("gemma3", VALID_ROW | {"tools": [ADD], "chat_template": GEMMA}, "does not use `tools`"),
    (
        "smollm2",
        row_with_reply(assistant("add a", tool_calls=[call()])),
        "the assistant's tool call",
    ),
    ("llama3_1", row_with_reply(assistant("a", tool_calls=[call()])), "text beside a call"),
    ("llama3_1", row_with_reply(assistant("", tool_calls=[call()] * 2)), "template failed"),
    ("gptoss", row_with_reply(assistant("", tool_calls=[call()] * 2)), "the assistant's tool call"),
    (
        "deepseekv3_v3",
        row_with_reply(assistant("", tool_calls=[call()] * 3)),
        "assistant's tool call",
    ),
    (
        "deepseek_r1_distill",
        {"messages": [SYSTEM, SYSTEM, *VALID_ROW["messages"]]},
        "`system` message",
    ),
    ("qwen3_5_nothink", row_with_reply(assistant(THOUGHT)), "turns reasoning off"),
    ("deepseekv3_v5", row_with_reply(assistant(THOUGHT)), "turns reasoning off"),
]


@pytest.mark.parametrize(("template", "row", "expected_reason"), LEFT_OUT)
def test_an_unusable_row_is_left_out_and_counted_by_reason(
    template, row, expected_reason, small_tokenizers, caplog
):
    limit = 200 if "context" in expected_reason else None
    files = read([VALID_ROW, row, VALID_ROW], small_tokenizers(template)[1], max_tokens=limit)
    assert [group[0].origin for group in files] == ["<rows>, row 1", "<rows>, row 3"]
    ((reason, entry),) = files.left_out.by_reason.items()
    assert expected_reason in reason
    assert (len(files), entry["rows"]) == (2, 1)
    assert "leaving out 1 of 3 rows of <rows>:\n  1 like <rows>, row 2: " in caplog.text


def test_an_unknown_message_field_gets_a_warning(small_tokenizers, caplog):
    forget_warnings()
    read([row_with_reply(assistant("a", masked=True))], small_tokenizers("qwen2")[1])
    assert "does not use a message's `masked`" in caplog.text


def sft_config(model, rows, folder):
    rollout = {"groups_per_step": 2, "filters": []}
    path = write(folder / "rows.jsonl", rows)
    settings = {"rollout": rollout, "loss": {"policy": "sft"}, "off_policy_correction": None}
    return file_config(model, path, folder / "run", **settings)


def numbered_rows(count, too_long):
    """Return rows numbered from 1. Those in `too_long` exceed the tiny model's context."""
    return [
        {"prompt": f"{number}:", "completion": "x" * (600 if number in too_long else 1)}
        for number in range(1, count + 1)
    ]


def test_data_that_is_mostly_left_out_is_refused_before_the_model_loads(tiny_model, tmp_path):
    config = sft_config(tiny_model(), numbered_rows(3, too_long={1, 3}), tmp_path)
    with pytest.raises(UserError, match=r"most of .* 2 of 3 rows:\n  2 like .*:1: .* longer than"):
        list(dry_run(config, 1))


def test_training_skips_a_row_that_is_too_long(tiny_model, tmp_path):
    config = sft_config(tiny_model(), numbered_rows(12, too_long={9}), tmp_path)
    planned = "\n".join(dry_run(config, 1))
    assert "are left out: 1\n  1 like" in planned
    assert "rows.jsonl:9: the row is longer than the context of 512 tokens" in planned
    assert "11 groups, 6 steps" in planned

    megatron_rl.train(config)
    steps = read_metrics(config.output_dir)
    assert [step["trainable_tokens"] for step in steps] == [4, 4, 4, 4, 4, 2]
    assert [step["rows_left_out"] for step in steps] == [1] * 6
    report = write_report(config.output_dir).read_text()
    assert "sft loss" in report
    assert "grpo advantages" not in report


def test_an_export_shows_tools_as_the_rows_were_trained_with_them(tiny_model, tmp_path):
    tools = [{"type": "function", "function": {"name": "add"}}]
    row = row_with_reply(assistant(None, tool_calls=[call()]), tools=tools)
    config = sft_config(tiny_model(), [row], tmp_path)
    megatron_rl.train(config)
    ((sample,),) = read([row], tiny_model())
    exported = AutoTokenizer.from_pretrained(config.output_dir / "hf")
    ids = exported.apply_chat_template(row["messages"][:1], tools, add_generation_prompt=True)
    assert ids["input_ids"] == sample.prompt_ids.tolist()
    assert '{"name": "add"}' in exported.decode(sample.prompt_ids)


def test_shorten_to_leaves_out_rows_over_the_new_limit(tiny_model):
    files = read(numbered_rows(3, too_long={2}), tiny_model(), max_tokens=999)
    assert len(files) == 3
    files.shorten_to(99)
    assert (len(files), len(files.left_out)) == (2, 1)


def test_fewer_rows_are_tried_at_start_up_if_they_are_long():
    long_group = [megatron_rl.Sample(np.zeros(99_999, np.int32), [1])]

    def load(index):
        return ([], [UserError()]) if index < 100 else (long_group, [])

    # The first 100 rows have no tokens, so all are tried. They must still count as only a tenth.
    trial = sft_trial.try_groups(1000, load)
    assert (trial.rows_left_out, trial.rows - trial.rows_left_out) == (100, 36)
    assert not trial.is_complete
    assert not trial.is_mostly_left_out
