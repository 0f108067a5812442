"""Check SFT targets and tool use with small custom templates, unlike any published one."""

import pytest

from megatron_rl import RolloutFiles, UserError
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config.prompts import GivenRows
from megatron_rl.data.messages import ChatOptions
from megatron_rl.rollout.conversation import prepare_chat
from tests.support import published
from tests.support.chats import ADD, assistant, user

THOUGHT = "<think>six sevens</think>42"
CUT_REASONING = "{{ m.content.split('</think>')[-1] }}"
CALL = assistant(None, tool_calls=[{"name": "add", "arguments": {"a": 3}}])
RESULT = {"role": "tool", "content": "RESULT"}


def make_template(body="{{ m.content }}", opening="assistant: "):
    """Return a template that writes `body` for each message, and `opening` before a response."""
    turns = "{% for m in messages %}{{ m.role }}: " + body + "{{ eos_token }}{% endfor %}"
    return turns + "{% if add_generation_prompt %}" + opening + "{% endif %}"


def make_template_with_calls(text):
    """Return a template that writes `text` for each tool call `c`."""
    return make_template("{{ m.content or '' }}{% for c in m.tool_calls %}" + text + "{% endfor %}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Save a tokenizer that has GLM's tokens and no chat template, and return its folder."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = published.tokenizer("glm4moe")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


UNPARSEABLE_CALLS = make_template_with_calls("{{ c.function.name }}({{ c.function.arguments }})")
TARGETS = {
    "it opens reasoning and never cuts it": (
        make_template(opening="assistant: <think>"),
        assistant(THOUGHT),
        "six sevens</think>42",
    ),
    "the reasoning is the answer": (
        make_template(CUT_REASONING),
        assistant("<think>42</think>42"),
        "<think>42</think>42",
    ),
    "a space before a message": (
        make_template(CUT_REASONING, "assistant:"),
        assistant(THOUGHT),
        f" {THOUGHT}",
    ),
    "a line break before the reasoning": (
        make_template(CUT_REASONING, "assistant:\n<think>"),
        assistant(THOUGHT),
        "six sevens</think>42",
    ),
    "a line break in place of a space": (
        make_template(opening="assistant:\n"),
        assistant("42"),
        "42",
    ),
    "calls without `function`": (
        make_template_with_calls("{{ c.name }}{{ c.arguments | tojson }}"),
        CALL,
        'add{"a": 3}',
    ),
}


def sft_prompt_and_target(tokenizer, message, **columns):
    """Return the texts of the prompt and the target for an SFT row with this reply."""
    rows = GivenRows([{"messages": [user("Hi"), message], **columns}], "rows")
    ((sample,),) = RolloutFiles(rows, tokenizer, needs_rewards=False)
    return tokenizer.decode(sample.prompt_ids), tokenizer.decode(sample.response_ids)


@pytest.mark.parametrize(("source", "message", "expected"), TARGETS.values(), ids=TARGETS)
def test_the_sft_target_holds_the_whole_message(source, message, expected, folder):
    _, response = sft_prompt_and_target(Tokenizer(folder, {"chat_template": source}), message)
    assert response == expected + "<|endoftext|>"


def test_sft_lists_the_tools_and_keeps_a_call_format_that_we_cannot_parse(folder):
    prompt, response = sft_prompt_and_target(
        Tokenizer(folder, {"chat_template": UNPARSEABLE_CALLS}), CALL, tools=[ADD]
    )
    assert ADD["function"]["description"] in prompt
    assert response == 'add({"a": 3})<|endoftext|>'


def test_without_a_template_the_error_says_where_to_give_one(folder):
    with pytest.raises(UserError, match=r"no chat template: .*data\.chat_template_kwargs"):
        sft_prompt_and_target(Tokenizer(folder), assistant("42"))


def agent_prompt(folder, source):
    """Return the prompt that an agent would get for a chat with a tool call and its result."""
    tokenizer = Tokenizer(folder, {"chat_template": source})
    messages, options = prepare_chat(tokenizer, [user("Hi"), CALL, RESULT], ChatOptions([ADD]), "")
    return tokenizer.decode(tokenizer.encode_prompt(messages, "", options))


def test_a_template_that_writes_xml_calls_and_ignores_tools_lists_them(folder):
    xml = (
        "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
        "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
    )
    text = agent_prompt(folder, make_template_with_calls(xml))
    assert ADD["function"]["description"] in text
    assert "<tool_call>add<arg_key>a</arg_key><arg_value>3</arg_value></tool_call>" in text


def test_tools_and_results_are_not_shown_as_the_assistants_words(folder):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    text = agent_prompt(folder, source)
    assert text.startswith("[INST] You can call these functions:")
    assert text.endswith("[INST] <tool_response>\nRESULT\n</tool_response> [/INST]")


def test_the_next_roles_token_follows_a_call_that_the_prelude_wrote(folder):
    source = (
        "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>"
        "{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    assert agent_prompt(folder, source).endswith("}}<|observation|>RESULT<|assistant|>")
