"""How agents are called and scored, and what one that fails can cost."""

import contextlib

import psutil
import pytest

from megatron_rl import RunError, UserError
from megatron_rl.rollout.metrics import episode_metrics
from megatron_rl.runtime.event_loop import EventLoop
from tests.agents.conftest import Speaker
from tests.support import commands
from tests.support.rollouts import write
from tests.support.scripted import STATE

CALL = '<tool_call>{"name": "calculate", "arguments": {"expression": "6 * 7"}}</tool_call>'

AGENTS = """
import asyncio, json, os, subprocess, sys, threading, time, urllib.request

def ask(base_url, text="Hi"):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    reply = json.load(urllib.request.urlopen(base_url + "/chat/completions", body))
    return reply["choices"][0]["message"]["content"]

def troubled(base_url, folder, how):
    if ask(base_url) != "trouble":
        return 1.0
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    open(f"{folder}/{child.pid}.pid", "w").close()
    return eval(how)

async def troubled_on_the_loop(base_url, folder, how):
    result = troubled(base_url, folder, how)
    return await result if asyncio.isfuture(result) else result

def silent(base_url, folder):
    try:
        os.mkdir(f"{folder}/first")
    except FileExistsError:
        ask(base_url)
    return 1.0

def arguments(base_url, model, prompt, answer, bonus):
    assert (model, prompt, answer) == ("policy", "What is 6 times 7?", 42)
    ask(base_url, ask(base_url, prompt))
    return bonus

def turns(transcripts):
    expected = ["What is 6 times 7?", "42", "42", "42"]
    assert [message["content"] for message in transcripts[0]] == expected
    return [len(each) for each in transcripts]

def starts_a_thread_that_crashes(base_url):
    (thread := threading.Thread(target=crashes, args=[base_url])).start()
    thread.join()
    return float(ask(base_url))

def traces(base_url):
    import agents
    ask(base_url)
    return float(type(agents.trace("name")).__name__ != "NoOpTrace")

def asks_the_prompt(base_url, prompt):
    return float(ask(base_url, "word " * 2000 if prompt == "hard" else prompt))

def no_url(prompt): ...
def needs_more(base_url, solution): ...
def crashes(base_url): raise KeyError("the agent's own words")
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(AGENTS)
    return f"{tmp_path}/own.py:"


def trouble_for_one():
    """Whichever episode calls first gets "trouble", also when it is played again."""
    seeds = []

    def say(request, _):
        seeds.append(request.seed)
        return "trouble" if request.seed == seeds[0] else "fine"

    return say


@pytest.mark.parametrize("framework", ["openai", "agents_sdk", "langgraph"])
def test_the_manuals_agents_call_their_tool(framework, play):
    def say(_, prompt):
        return "42" if "<tool_response>\n42\n" in prompt else CALL

    agent = f"{commands.ROOT}/examples/agent/with_{framework}.py:solve"
    for each in play(agent, say, rewards=["exact_match"]):
        assert (each.error, each.turn_rewards[1:]) == (None, [1])
        assert [m["role"] for m in each.transcript] == ["user", "assistant", "tool", "assistant"]


def test_reward_functions_add_to_what_the_agent_returns(play, own, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    episodes = play(
        {own + "arguments": {"bonus": 0.5}}, "42", rewards=["exact_match", own + "turns"]
    )
    assert [each.reward for each in episodes] == [0.5 + 1 + 4] * 2


@pytest.mark.parametrize(
    ("agent", "how", "status", "words"),
    [
        ("troubled", "1 / 0", "ZeroDivisionError", "division by zero"),
        ("troubled", "sys.exit(0)", "SystemExit", "SystemExit: 0"),
        ("troubled", "__import__('pytest').fail('not so')", "Failed", "not so"),
        ("troubled", "'42'", "InvalidReward", "its reward or None, not '42'"),
        ("troubled", "float('nan')", "InvalidReward", "not nan"),
        ("troubled", "ask(base_url, 'word ' * 2000)", "ContextWindowExceededError", "400"),
        ("troubled", "time.sleep(600)", "Timeout", "in troubled"),
        ("troubled", "os._exit(3)", "ProcessLost", "died, with status 3"),
        ("troubled_on_the_loop", "asyncio.Future()", "Timeout", "in troubled_on_the_loop"),
        ("troubled_on_the_loop", "time.sleep(600)", "Timeout", "blocked its process"),
    ],
)
def test_a_failure_costs_one_episode_and_leaves_nothing_running(
    agent, how, status, words, play, own, tmp_path, caplog
):
    hook = {own + agent: {"folder": str(tmp_path), "how": how}}
    metrics = episode_metrics(play(hook, trouble_for_one(), group_size=3, episode_timeout=1.5))
    children = [int(path.stem) for path in tmp_path.glob("*.pid")]
    assert children
    commands.wait_until(lambda: not any(map(is_running, children)), 10)
    assert (metrics["reward_mean"], metrics["unscored_trajectories"]) == (1, 1)
    assert metrics[f"exit_status/{status}"] == 1
    assert words in caplog.text


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_thread_of_the_agents_own_may_crash(play, own):
    episodes = play(own + "starts_a_thread_that_crashes", "42")
    assert [(each.reward, each.replayed_after) for each in episodes] == [(42, None)] * 2


def test_the_agents_sdk_traces_only_when_told_to(play, own, monkeypatch):
    assert play(own + "traces", "42")[0].reward == 0
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "0")  # the trace is never started
    assert play(own + "traces", "42")[0].reward == 1


def test_held_out_rows_reach_the_template_and_a_hard_set_ends_no_run(agent_sampler, own, tmp_path):
    sets = {
        "hard": [{"prompt": "hard"}] * 4,
        "easy": [{"prompt": "easy", "chat_template_kwargs": {"enable_thinking": False}}],
    }
    files = {name: write(tmp_path / f"{name}.jsonl", rows) for name, rows in sets.items()}
    opened, tokenizer = agent_sampler(own + "asks_the_prompt", data={"eval_path": files})
    with opened as sampler:
        sampler.use(engine := Speaker(tokenizer, ["1"]))
        with contextlib.closing(EventLoop()) as loop:
            loop.wait(evaluation := loop.start(sampler.evaluate, STATE))
    scores = evaluation.result().scores()
    assert (scores["easy"]["pass@1"], scores["hard"]["pass@1"]) == (1, 0)
    assert scores["hard"]["exit_status/ContextWindowExceededError"] == 4
    assert tokenizer.decode(engine.requests[0].ids).endswith("</think>\n\n")


def test_an_agent_that_calls_no_model_is_unscored(play, own, tmp_path):
    metrics = episode_metrics(play({own + "silent": {"folder": str(tmp_path)}}, "42"))
    assert metrics["exit_status/NoModelCall"] == metrics["unscored_trajectories"] == 1


@pytest.mark.parametrize(
    ("agent", "settings", "error", "words"),
    [
        ("no_url", {}, UserError, "must take `base_url`"),
        ("needs_more", {}, UserError, "'solution'.* base_url, model, prompt, answer"),
        ("crashes", {"agent_host": "no such host"}, UserError, "rollout.agent_host"),
        ("crashes", {}, RunError, r"(?s)the agent failed on every episode.*own words"),
    ],
)
def test_an_agent_that_cannot_work_ends_the_run(agent, settings, error, words, play, own):
    with pytest.raises(error, match=words):
        play(own + agent, "42", **settings)
