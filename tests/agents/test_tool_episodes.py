"""In whole episodes, users' code gets parsed tool calls and the model sees their results."""

import asyncio
import contextlib
import json

import pytest

from megatron_rl.rollout.generator import RolloutGenerator
from tests.agents.conftest import Speaker
from tests.support import published
from tests.support.chats import user
from tests.support.rollouts import write
from tests.support.runs import sampling_config
from tests.support.scripted import STATE, first_prompts
from tests.support.tool_use import FIND, tokenizer_of

CODE = """
import json, urllib.request

class Finder:
    def reset(self, prompt):
        return prompt

    def step(self, response, message):
        if "tool_calls" not in message:
            return None, float(message["content"] == "Done"), True
        (call,) = message["tool_calls"]
        seen = f"{message.get('reasoning_content')} {call['function']}"
        return [{"role": "tool", "tool_call_id": call["id"], "content": seen}], 0.0, False

class Plain(Finder):
    def step(self, message, **others):
        return None, float(message == "<think>Hm.</think>Done" and not others), True

class Instructed(Plain):
    def reset(self, prompt, system):
        return [{"role": "system", "content": system}, *prompt]

def instructed(base_url, prompt, system):
    return agent(base_url, Instructed().reset(prompt, system), None)

def agent(base_url, prompt, tools):
    body = json.dumps({"messages": prompt, "tools": tools}).encode()
    urllib.request.urlopen(base_url + "/chat/completions", body).close()
    return 1.0
"""
GLM_CALL = "<tool_call>find\n<arg_key>limit</arg_key>\n<arg_value>7</arg_value>\n</tool_call>"
# For each family: a turn with a tool call, the reasoning in that turn, and a turn with the final
# answer. Both turns include their closing token.
TURNS = {
    "gptoss": (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.find <|constrain|>json<|message|>{"limit":7}<|call|>',
        "Hm.",
        "<|channel|>final<|message|>Done<|return|>",
    ),
    "glm4moe": (
        f"\n<think>Hm.</think>\n{GLM_CALL}<|observation|>",
        "Hm.",
        "\n<think></think>\nDone<|user|>",
    ),
    "gemma3": (
        '{"name": "find", "parameters": {"limit": 7}}<end_of_turn>',
        None,
        "Done<end_of_turn>",
    ),
}


@pytest.fixture
def play_one(tmp_path):
    """Return a function that plays scripted turns, and returns the episode and the engine."""
    (tmp_path / "hooks.py").write_text(CODE)

    def play_one(family, texts, columns=None, **hook):
        row = {"prompt": [user("Find.")], "tools": [FIND]} | (columns or {})
        rollout = {kind: f"{tmp_path}/hooks.py:{name}" for kind, name in hook.items()}
        rollout |= {"group_size": 2, "max_new_tokens": 200}
        prompts = write(tmp_path / "prompts.jsonl", [row])
        config = sampling_config(tmp_path, prompts, tmp_path, rewards=[], rollout=rollout)
        tokenizer = tokenizer_of(family)
        first_ids = tokenizer.encode_response(texts[0], True, False, "")
        last_ids = tokenizer.encode_response(texts[-1], True, False, "")

        def respond(_, prompt):
            has_tool_result = "'limit'" in prompt
            return last_ids if has_tool_result else first_ids

        engine = Speaker(tokenizer, [respond])
        with contextlib.closing(RolloutGenerator(config, tokenizer, 4000)) as generator:
            generator.use(engine)
            rollouts = asyncio.run(generator.sample(first_prompts(generator), STATE))
        return rollouts.episodes[0][0], engine

    return play_one


@pytest.mark.parametrize("family", TURNS)
def test_an_environment_gets_the_call_and_the_model_gets_the_result(family, play_one, caplog):
    call, reasoning, answer = TURNS[family]
    episode, engine = play_one(family, [call, answer], environment="Finder")
    assert (episode.error, episode.turn_rewards) == (None, [0, 1])
    assert [turn.finish_reason for turn in episode.turns] == ["stop", "stop"]
    assert episode.turns[0].response_ids[-1] in engine.requests[0].stop_ids
    prompt = tokenizer_of(family).decode(episode.turns[1].prompt_ids)
    text_before_call, _, text_after_call = prompt.partition(call)
    assert "Does it." in text_before_call
    assert f"{reasoning} { ({'name': 'find', 'arguments': {'limit': 7}}) }" in text_after_call
    assert "tools" not in caplog.text


def test_the_first_parameter_of_step_gets_the_text_whatever_its_name(play_one):
    episode, _ = play_one("qwen3", ["<think>Hm.</think>Done<|im_end|>"], environment="Plain")
    assert (episode.error, episode.reward) == (None, 1)


@pytest.mark.parametrize(
    "hook", [{"environment": "Plain"}, {"environment": "Instructed"}, {"agent": "instructed"}]
)
def test_the_system_column_reaches_the_model_once_whoever_puts_it_there(hook, play_one):
    episode, _ = play_one("qwen3", ["Done<|im_end|>"], {"system": "Be brief."}, **hook)
    assert tokenizer_of("qwen3").decode(episode.turns[0].prompt_ids).count("Be brief.") == 1


def test_the_template_of_a_row_both_renders_an_agents_prompt_and_parses_its_reply(play_one):
    columns = {"chat_template_kwargs": {"chat_template": published.template_source("qwen3_coder")}}
    call = "<function=find>\n<parameter=limit>\n7\n</parameter>\n</function>"
    text = f"<tool_call>\n{call}\n</tool_call><|im_end|>"
    episode, _ = play_one("qwen2_5", [text], columns, agent="agent")
    assert "<function>\n<name>find" in tokenizer_of("qwen2_5").decode(episode.turns[0].prompt_ids)
    (call,) = episode.transcript[-1]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == {"limit": 7}
