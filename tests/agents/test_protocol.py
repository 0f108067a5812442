"""What a real OpenAI client sees of the endpoint, and what is then trained."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openai
import pytest
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from openai.lib.streaming.chat import ChatCompletionStreamState

from megatron_rl import RunError
from tests.support.chats import ADD, assistant, tool, user

FIND = tool("find", text={"type": "string"}, limit={"type": "integer"}, exact={"type": "boolean"})
ARGUMENTS = {"text": "7", "limit": 7, "exact": True}
WRITTEN = json.dumps(ARGUMENTS)
HERMES = f'<tool_call>\n{{"name": "find", "arguments": {WRITTEN}}}\n</tool_call>'
XML = (
    "<tool_call>\n<function=find>\n<parameter=text>\n7\n</parameter>\n<parameter=limit>\n7\n"
    "</parameter>\n<parameter=exact>\nTrue\n</parameter>\n</function>\n</tool_call>"
)
# What each family's models write, and the reasoning, the content and the number of calls in it.
REPLIES = {
    "qwen2_5": (f"Let me see.\n{HERMES}\n{HERMES}", None, "Let me see.", 2),
    "qwen3": (f"<think>\nHm.\n</think>\n\n{HERMES}", "Hm.", None, 1),
    "qwen3_thinking_2507": (f"Hm.\n</think>\n\n{HERMES}", "Hm.", None, 1),
    "qwen3_coder": (XML, None, None, 1),
    "llama3_1": (f'{{"name": "find", "parameters": {WRITTEN}}}', None, None, 1),
    "mistral_medium_3_5": (f"[THINK]Hm.[/THINK][TOOL_CALLS]find[ARGS]{WRITTEN}", "Hm.", None, 1),
}


def streamed(client, **request):
    """Put together by the SDK itself."""
    state = ChatCompletionStreamState()
    for chunk in client(stream=True, stream_options={"include_usage": True}, **request):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


@pytest.mark.parametrize("template", REPLIES)
def test_calls_and_reasoning_come_back_parsed_and_go_back_as_they_were_written(template, episode):
    text, reasoning, content, count = REPLIES[template]
    with episode(text, text, "Done", template=template) as e:
        for completion in (streamed(e.ask, tools=[FIND]), e.ask(tools=[FIND])):
            (choice,) = completion.choices
            reply = choice.message
            assert getattr(reply, "reasoning_content", None) == reasoning
            assert (reply.content, choice.finish_reason) == (content, "tool_calls")
            calls = [(c.function.name, json.loads(c.function.arguments)) for c in reply.tool_calls]
            assert calls == [("find", ARGUMENTS)] * count
            assert len({call.id for call in reply.tool_calls}) == count
            assert completion.usage.completion_tokens == len(e.engine.said[0])
        results = [{"role": "tool", "tool_call_id": c.id, "content": "3"} for c in reply.tool_calls]
        e.ask(tools=[FIND], messages=[user("Hi"), reply, *results])

    _, call, after = e.trajectory.turns
    sampled = [*call.prompt_ids, *call.response_ids[:-1]]
    assert e.tokenizer.decode(after.prompt_ids).startswith(e.tokenizer.decode(sampled))
    roles = [message["role"] for message in e.trajectory.transcript]
    assert roles == ["user", "assistant", "assistant", *["tool"] * count, "assistant"]


@pytest.mark.parametrize(
    ("text", "request_", "expected"),
    [
        (HERMES, {}, (HERMES, 0)),
        (HERMES, {"tools": [FIND], "tool_choice": "none"}, (HERMES, 0)),
        (HERMES * 2, {"tools": [FIND], "parallel_tool_calls": False}, (None, 1)),
        ('<tool_call>{"name": "find", </tool_call>', {"tools": [FIND]}, None),
        ('<tool_call>{"name": 3}</tool_call>', {"tools": [FIND]}, None),
        ("<think>\nA call: " + HERMES, {"tools": [FIND]}, ("", 0)),
    ],
)
def test_what_is_no_call_stays_text(text, request_, expected, episode):
    with episode(text) as e:
        reply = e.ask(**request_).choices[0].message
    assert (reply.content, len(reply.tool_calls or ())) == (expected or (text, 0))


def test_an_agent_may_send_back_its_last_exchange_alone_with_words_beside_the_call(episode):
    """Llama 3's template leaves those words out."""
    with episode(f"Let me look. {REPLIES['llama3_1'][0]}", template="llama3_1") as e:
        exchange = []
        for _ in range(3):
            reply = e.ask(tools=[FIND], messages=[user("Hi"), *exchange]).choices[0].message
            assert reply.content == "Let me look."
            result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "ok"}
            exchange = [reply, result]
    roles = [message["role"] for message in e.trajectory.transcript]
    assert roles == ["user", "assistant", "tool", "assistant", "tool", "assistant"]


def test_the_sampled_ids_are_trained_and_not_their_text_encoded_again(episode):
    with episode("") as e:
        spelt = [id_ for letter in "hello" for id_ in e.tokenizer.encode_response(letter, 0, 0, "")]
        e.engine.texts = [[*spelt, e.tokenizer.eos_ids[0]]]
        reply = e.ask(temperature=0, top_p=0.1, seed=1, logprobs=True).choices[0]
        e.ask(messages=[user("Hi"), reply.message, user("Again")], seed=1)
    first, second = e.trajectory.turns
    assert (reply.message.content, first.response_ids.tolist()) == ("hello", e.engine.said[0])
    assert [each.logprob for each in reply.logprobs.content] == first.rollout_logprobs.tolist()
    assert second.prompt_ids.tolist() == e.tokenizer.encode_prompt(
        [user("Hi"), assistant("hello"), user("Again")], ""
    )
    assert (first.reward, second.reward) == (None, 1)
    assert {each.temperature for each in e.engine.requests} == {0.7}
    assert len({each.seed for each in e.engine.requests}) == 2


def test_limits_stop_strings_and_several_choices(episode):
    with episode("one two three four") as e:
        short = e.ask(max_completion_tokens=2, n=3, frequency_penalty=0, logit_bias=None)
        stopped = e.ask(stop=" three", max_tokens=10**6).choices[0]
        e.ask(messages=[{"role": "developer", "content": "Be brief."}, user("Hi")])
    assert [(c.index, c.message.content, c.finish_reason) for c in short.choices] == [
        (index, "one two", "length") for index in range(3)
    ]
    assert len({each.seed for each in e.engine.requests[:3]}) == 3
    assert (stopped.message.content, stopped.finish_reason) == ("one two", "stop")
    assert (e.engine.requests[3].stop, e.engine.requests[3].max_new_tokens) == ([" three"], 200)
    assert "system\nBe brief." in e.tokenizer.decode(e.trajectory.turns[4].prompt_ids)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
REFUSED = {
    "logit_bias": {"logit_bias": {"5": 100}},
    "frequency_penalty": {"frequency_penalty": 0.5},
    "presence_penalty": {"presence_penalty": -1},
    "repetition_penalty": {"extra_body": {"repetition_penalty": 1.1}},
    "guided_regex": {"extra_body": {"guided_regex": "a+"}},
    "tool_choice": {"tools": [ADD], "tool_choice": "required"},
    "response_format": {"response_format": {"type": "json_object"}},
    "chat_template": {"extra_body": {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}},
    "max_tokens": {"max_tokens": 0},
    "messages": {"messages": []},
    "role": {"messages": [{"content": "Hi"}]},
    "image_url": {"messages": [user([IMAGE])]},
    "use `tools`": {"functions": [ADD["function"]]},
    "custom": {"tools": [{"type": "custom", "custom": {"name": "run"}}]},
    "refusal": {"messages": [user("Hi"), assistant(None, refusal="No."), user("Why?")]},
    "continue_final_message": {"extra_body": {"continue_final_message": True}},
}


def test_what_would_change_the_distribution_is_refused_by_name(episode):
    with episode("Hello") as e:
        for name, request in REFUSED.items():
            with pytest.raises(openai.BadRequestError, match=name) as refused:
                e.ask(**request)
            assert refused.value.type == "invalid_request_error"
        for body in (b"{", b"[]", b"\xff", b'{"messages": [{"role": ["user"]}]}'):
            answer = httpx.post(f"{e.url}/chat/completions", content=body)
            assert (answer.status_code, list(answer.json())) == (400, ["error"])
        e.ask()
    assert len(e.trajectory.turns) == len(e.engine.requests) == 1


def test_fields_that_do_not_reach_the_model_are_ignored(episode):
    part = {"type": "text", "text": "Hi", "prompt_cache_breakpoint": {"mode": "explicit"}}
    cache = {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}, "prompt_cache_key": "a"}
    with episode("Hello") as e:
        e.ask()
        e.ask(messages=[user([part])], verbosity="medium", extra_body=cache)
    plain, cached = e.trajectory.turns
    assert cached.prompt_ids.tolist() == plain.prompt_ids.tolist()


def test_a_full_context_looks_as_it_does_elsewhere(episode):
    long = [user("word " * 1900)]
    with episode("Hello") as e:
        with pytest.raises(openai.BadRequestError, match="context length is 2000") as refused:
            e.ask(messages=long, stream=True)
        with pytest.raises(ContextOverflowError):
            ChatOpenAI(base_url=e.url, model="policy", api_key="any").invoke(long)
        e.ask(messages=long, max_tokens=10)
    assert refused.value.code == "context_length_exceeded"
    assert (e.trajectory.reward, e.trajectory.exit_status) == (1, None)


def test_a_url_is_one_episodes_own_and_on_loopback(episode):
    with episode("Hello") as earlier:
        earlier.ask()
    with episode("Hello") as e:
        (listed,) = e.client.models.list()
        assert listed == e.client.models.retrieve("policy")
        with pytest.raises(openai.NotFoundError, match="OpenAIChatCompletionsModel"):
            e.client.responses.create(model="policy", input="Hi")
        url, earlier_path = urlsplit(e.url), urlsplit(earlier.url).path
        assert (url.hostname, len(url.path) > 32) == ("127.0.0.1", True)
        stranger = e.client.with_options(base_url=url._replace(path=earlier_path).geturl())
        with pytest.raises(openai.NotFoundError, match="no open episode"):
            stranger.chat.completions.create(model="policy", messages=[user("Hi")])
        with pytest.raises(openai.NotFoundError, match="no open episode"):
            stranger.models.list()
        e.ask()


def test_a_request_that_is_repeated_after_a_lost_reply_is_trained_once(episode):
    with episode("one", "two", "three", "four", seconds=0.5) as e:
        impatient = e.client.with_options(timeout=0.3, max_retries=5).chat.completions
        replies = [impatient.create(model="policy", messages=[user("Retried by the SDK")])]
        with pytest.raises(openai.APITimeoutError):
            e.ask(timeout=0.1)
        httpx.get(f"{e.url}/models")  # by when the server has seen the client leave
        replies += [e.ask(), e.ask(extra_headers={"x-stainless-retry-count": "1"}), e.ask()]
        with pytest.raises(openai.APITimeoutError):
            e.ask(messages=[user("Given up")], timeout=0.1)
    assert [each.choices[0].message.content for each in replies] == ["one", "two", "two", "three"]
    assert [turn.response_ids.tolist() for turn in e.trajectory.turns] == e.engine.said[:3]


def test_equal_requests_at_once_are_samples_of_their_own(episode):
    with episode("Hello", seconds=0.3) as e, ThreadPoolExecutor() as threads:
        list(threads.map(lambda _: e.ask(), range(4)))
    assert len(e.trajectory.turns) == len({each.seed for each in e.engine.requests}) == 4


def test_an_engines_failure_ends_the_run_whatever_the_agent_makes_of_it(episode):
    with (
        pytest.raises(RunError, match="no server is left"),
        episode("Hello", RunError("no server is left")) as e,
        contextlib.suppress(openai.APIError),
    ):
        [e.ask(), e.ask()]


def test_a_template_without_tools_is_given_them(episode, caplog):
    with episode(REPLIES["llama3_1"][0], template="smollm2") as e:
        (call,) = e.ask(tools=[FIND]).choices[0].message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("find", ARGUMENTS)
    assert "Does it." in e.tokenizer.decode(e.trajectory.turns[0].prompt_ids)
    assert "tools" not in caplog.text
