"""Small templates as users write them, which differ from every published one."""

import pytest

from megatron_rl import RolloutFiles, UserError
from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.config.prompts import GivenRows
from megatron_rl.data.messages import ChatOptions
from megatron_rl.rollout.conversation import prepare_chat
from tests.support import published
from tests.support.chats import ADD, assistant, user

THOUGHT = "<think>six sevens</think>42"
CUT = "{{ m.content.split('</think>')[-1] }}"
CALL = assistant(None, tool_calls=[{"name": "add", "arguments": {"a": 3}}])
RESULT = {"role": "tool", "content": "RESULT"}


def template(body="{{ m.content }}", opening="assistant: "):
    turns = "{% for m in messages %}{{ m.role }}: " + body + "{{ eos_token }}{% endfor %}"
    return turns + "{% if add_generation_prompt %}" + opening + "{% endif %}"


def with_calls(text):
    return template("{{ m.content or '' }}{% for c in m.tool_calls %}" + text + "{% endfor %}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tokenizer with GLM's tokens, and no template."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = published.tokenizer("glm4moe")
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    return folder


OWN_CALLS = with_calls("{{ c.function.name }}({{ c.function.arguments }})")
TRAINED = {
    "it opens reasoning and never cuts it": (
        template(opening="assistant: <think>"),
        assistant(THOUGHT),
        "six sevens</think>42",
    ),
    "the reasoning is the answer": (
        template(CUT),
        assistant("<think>42</think>42"),
        "<think>42</think>42",
    ),
    "a space before a message": (template(CUT, "assistant:"), assistant(THOUGHT), f" {THOUGHT}"),
    "a line break before the reasoning": (
        template(CUT, "assistant:\n<think>"),
        assistant(THOUGHT),
        "six sevens</think>42",
    ),
    "a line break in place of a space": (template(opening="assistant:\n"), assistant("42"), "42"),
    "calls without `function`": (
        with_calls("{{ c.name }}{{ c.arguments | tojson }}"),
        CALL,
        'add{"a": 3}',
    ),
}


def trained(tokenizer, message, **columns):
    rows = GivenRows([{"messages": [user("Hi"), message], **columns}], "rows")
    ((sample,),) = RolloutFiles(rows, tokenizer, needs_rewards=False)
    return tokenizer.decode(sample.prompt_ids), tokenizer.decode(sample.response_ids)


@pytest.mark.parametrize(("source", "message", "expected"), TRAINED.values(), ids=TRAINED)
def test_what_is_trained(source, message, expected, folder):
    _, response = trained(Tokenizer(folder, {"chat_template": source}), message)
    assert response == expected + "<|endoftext|>"


def test_sft_lists_the_tools_and_keeps_the_templates_own_form_of_calls(folder):
    prompt, response = trained(Tokenizer(folder, {"chat_template": OWN_CALLS}), CALL, tools=[ADD])
    assert ADD["function"]["description"] in prompt
    assert response == 'add({"a": 3})<|endoftext|>'


def test_without_a_template_the_error_says_where_to_give_one(folder):
    with pytest.raises(UserError, match=r"no chat template: .*data\.chat_template_kwargs"):
        trained(Tokenizer(folder), assistant("42"))


def shown_to_an_agent(folder, source):
    tokenizer = Tokenizer(folder, {"chat_template": source})
    messages, options = prepare_chat(tokenizer, [user("Hi"), CALL, RESULT], ChatOptions([ADD]), "")
    return tokenizer.decode(tokenizer.encode_prompt(messages, "", options))


def test_a_template_that_writes_xml_calls_and_ignores_tools_lists_them(folder):
    xml = (
        "<tool_call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}"
        "<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>{% endfor %}</tool_call>"
    )
    text = shown_to_an_agent(folder, with_calls(xml))
    assert ADD["function"]["description"] in text
    assert "<tool_call>add<arg_key>a</arg_key><arg_value>3</arg_value></tool_call>" in text


def test_tools_and_results_are_not_shown_as_the_assistants_words(folder):
    source = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    text = shown_to_an_agent(folder, source)
    assert text.startswith("[INST] You can call these functions:")
    assert text.endswith("[INST] <tool_response>\nRESULT\n</tool_response> [/INST]")


def test_the_next_role_ends_a_call_that_the_template_has_no_form_for(folder):
    source = (
        "{% for m in messages %}<|{{ 'observation' if m.role == 'tool' else m.role }}|>"
        "{{ m.content }}{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )
    assert shown_to_an_agent(folder, source).endswith("}}<|observation|>RESULT<|assistant|>")
