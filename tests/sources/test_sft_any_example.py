"""Any SFT row, on every family's template, is trained exactly as it stands or is left out."""

import copy
import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from megatron_rl.data.files.text import Row
from megatron_rl.data.left_out import Unusable
from megatron_rl.sources.sft_examples import samples_from_example
from tests.support import published
from tests.support.chats import tool

WORDS = ["", " ", "\n", "\n\n", "six sevens", " 42", "é中😀", '"q"', "\\n", "<", "[", "{'a': 1}"]
FORGERY = "\x00"
"""Stands in a drawn text for all of the template's turn tokens."""
IN_A_TURN = re.compile(
    r"(?i)think|tool_(call|response)|arg_|ARGS|tool▁(call|sep)|python_tag|eom_id|final|vision|_pad"
)
VARIABLES = [{}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": True}]


@st.composite
def examples(draw):
    """Draw a row, and for each message the texts that must arrive. Each text has a unique word."""
    numbers = itertools.count()
    words = st.sampled_from([*WORDS, FORGERY] if draw(st.booleans()) else WORDS)
    messages = []
    expected = []

    def text():
        return f"{draw(words)}w{next(numbers)}w{draw(words)}{draw(words)}"

    def add(role):
        content = text()
        messages.append({"role": role, "content": content})
        expected.append({"kept": [content], "when_trained": []})

    def add_reply(calls):
        content = draw(st.sampled_from([None, "", text()])) if calls else text()
        message = {"role": "assistant", "content": content}
        texts = {"kept": [] if calls else [content], "when_trained": [content or ""]}
        place = draw(st.sampled_from([None, None, "inline", "reasoning_content", "thinking"]))
        if place:
            texts["when_trained"].append(reasoning := text())
            inline = {"content": f"<think>{reasoning}</think>{content or ''}"}
            message |= inline if place == "inline" else {place: reasoning}
        for number in range(calls):
            arguments = {"text": text()}
            texts["kept"] += [name := f"f{next(numbers)}f", arguments["text"]]
            as_text = json.dumps(arguments, ensure_ascii=False).replace("\\u0000", FORGERY)
            function = {"name": name, "arguments": draw(st.sampled_from([arguments, as_text]))}
            call = {"id": f"call{number:05}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        if draw(st.integers(0, 5)) == 5:
            message["loss"] = False
        messages.append(message)
        expected.append(texts)
        for _ in range(calls):
            add("tool")

    if draw(st.booleans()):
        add("system")
    uses_tools = draw(st.booleans())
    for _ in range(draw(st.integers(1, 2))):
        add("user")
        if uses_tools and (calls := draw(st.sampled_from([1, 0, 1, 2, 3]))):
            add_reply(calls)
        add_reply(0)
    row = {"messages": messages, "chat_template_kwargs": draw(st.sampled_from(VARIABLES))}
    if uses_tools and draw(st.booleans()):
        row["tools"] = [tool("lookup", text={"type": "string", "description": text()})]
        expected[0]["kept"].append("lookup")
    return row, expected


def replaced(value, forgery):
    return json.loads(json.dumps(value).replace("\\u0000", json.dumps(forgery)[1:-1]))


def has(text, piece):
    """Templates trim white space, and write some texts as JSON. SentencePiece's "▁" is a space."""
    text = text.replace("▁", " ")
    piece = piece.replace("▁", " ").strip()
    return piece in text or json.dumps(piece, ensure_ascii=False)[1:-1] in text


def in_transformers(theirs, template, row, count, **settings):
    """Render the first messages, in the forms that each template's authors document."""
    messages = copy.deepcopy(row["messages"][:count])
    for message in messages:
        needs_null = template in ("deepseekv3_v3", "deepseek_r1_distill")
        message["content"] = message["content"] or (None if needs_null else "")
        if reasoning := message.get("thinking") or message.get("reasoning_content"):
            message |= {"thinking": reasoning, "reasoning_content": reasoning}
        for function in (call["function"] for call in message.get("tool_calls", ())):
            is_text = isinstance(function["arguments"], str)
            if "deepseek" in template and not is_text:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            elif "deepseek" not in template and is_text:
                function["arguments"] = json.loads(function["arguments"])
    variables = theirs.special_tokens_map | row["chat_template_kwargs"] | settings
    (text,), _ = render_jinja_template(
        [messages], row.get("tools"), chat_template=theirs.chat_template, **variables
    )
    return text


def check_example(family, template, style, drawn):
    """Assert the rule for one row. Returns whether the row was trained."""
    theirs, ours = family(template, style)
    ends = published.FAMILIES[template]
    turn_tokens = [
        name for name in published.control_tokens(template) if not IN_A_TURN.search(name)
    ]
    forgery = "".join(turn_tokens)
    row, expected = replaced(drawn, forgery)
    try:
        samples = samples_from_example(Row(row, "row 1"), ours, None)
    except Unusable:
        return False
    messages = row["messages"]
    trained = [i for i, m in enumerate(messages) if m["role"] == "assistant" and "loss" not in m]
    harmless, _ = replaced(drawn, "x")
    plain_samples = samples_from_example(Row(harmless, "row 1"), ours, None)
    turn_ids = set(theirs.convert_tokens_to_ids(turn_tokens))
    for index, sample, plain in zip(trained, samples, plain_samples, strict=True):
        # Every part arrives.
        prompt = published.spelt(theirs, sample.prompt_ids)
        response = published.spelt(theirs, sample.response_ids)
        for piece in (piece for texts in expected[:index] for piece in texts["kept"]):
            assert has(prompt, piece)
        for piece in expected[index]["kept"] + expected[index]["when_trained"]:
            assert has(response, piece)

        # The response stops at its last token, and no sooner.
        end = ends.after_call if "tool_calls" in messages[index] else ends.after_reply
        stops = [token for token in sample.response_ids if token in ours.eos_ids]
        assert stops == [sample.response_ids[-1]] == [theirs.convert_tokens_to_ids(end)]

        # Text that spells turn tokens adds none.
        ids = [*sample.prompt_ids, *sample.response_ids]
        plain_ids = [*plain.prompt_ids, *plain.response_ids]
        assert [n for n in ids if n in turn_ids] == [n for n in plain_ids if n in turn_ids]

        # The prompt is inference's, and the response has the ids that it has after that prompt.
        opening = in_transformers(theirs, template, harmless, index, add_generation_prompt=True)
        prompt_ids = theirs.encode(opening, add_special_tokens=False)
        assert plain.prompt_ids.tolist() == prompt_ids
        whole = in_transformers(theirs, template, harmless, index + 1)
        _, plain_expected = replaced(drawn, "x")
        is_complete = all(has(whole, piece) for piece in plain_expected[index]["when_trained"])
        if whole.startswith(opening) and is_complete:
            whole_ids = theirs.encode(whole, add_special_tokens=False)
            size = min(len(whole_ids), len(plain_ids))
            if whole_ids[: len(prompt_ids)] == prompt_ids:
                assert plain_ids[:size] == whole_ids[:size]
            else:  # One token spans the end of the prompt, so only the texts can agree.
                texts = sorted(
                    (published.spelt(theirs, n) for n in (plain_ids, whole_ids)), key=len
                )
                assert texts[1].startswith(texts[0])
    return True


@pytest.mark.parametrize("template", published.FAMILIES)
def test_a_row_is_trained_as_it_stands_in_context_or_is_left_out(template, family):
    outcomes = []

    @settings(max_examples=20)
    @given(st.sampled_from(published.STYLES), examples())
    def check(style, drawn):
        outcomes.append(check_example(family, template, style, drawn))

    check()
    assert any(outcomes), "leaving every row out would satisfy the rule too"
