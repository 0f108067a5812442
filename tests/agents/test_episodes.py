"""How agents are called and scored, and what an agent's failure costs."""

import contextlib
import random
import socket

import pytest

from megatron_rl import RunError, UserError
from megatron_rl.rollout import episode_processes
from megatron_rl.rollout.metrics import episode_metrics
from megatron_rl.runtime.event_loop import EventLoop
from tests.agents.conftest import Speaker
from tests.support import commands
from tests.support.liveness import is_running
from tests.support.rollouts import write
from tests.support.scripted import STATE

CALL = '<tool_call>{"name": "calculate", "arguments": {"expression": "6 * 7"}}</tool_call>'

AGENTS = """
import asyncio, json, os, random, subprocess, sys, threading, time, urllib.request

# Unlike `urlopen`, this loads no certificates. It still obeys the proxy variables.
opener = urllib.request.OpenerDirector()
for handler in ("ProxyHandler", "HTTPHandler", "HTTPErrorProcessor", "HTTPDefaultErrorHandler"):
    opener.add_handler(getattr(urllib.request, handler)())

def ask(base_url, text="Hi"):
    body = json.dumps({"messages": [{"role": "user", "content": text}]}).encode()
    reply = json.load(opener.open(base_url + "/chat/completions", body))
    return reply["choices"][0]["message"]["content"]

class NotAnException(BaseException):
    pass

def throw(error):
    raise error

def troubled(base_url, folder):
    expression = ask(base_url)
    if expression == "fine":
        return 1.0
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    open(f"{folder}/{child.pid}.pid", "w").close()
    return eval(expression)

async def troubled_on_the_loop(base_url, folder):
    result = troubled(base_url, folder)
    return await result if asyncio.isfuture(result) else result

def is_first_to_claim(folder, name):
    try:
        os.mkdir(f"{folder}/{name}")
    except FileExistsError:
        return False
    return True

def silent_once(base_url, folder):
    if not is_first_to_claim(folder, "silence"):
        ask(base_url)
    return 1.0

def one_of_many_crashes(base_url, folder, count):
    # Each start leaves one byte in a file. All agents stay open until the first replay starts.
    with open(f"{folder}/starts", "a") as starts:
        starts.write(".")
    while os.path.getsize(f"{folder}/starts") < count:
        time.sleep(0.2)
    if is_first_to_claim(folder, "crash"):
        os._exit(3)
    while os.path.getsize(f"{folder}/starts") == count:
        time.sleep(0.2)
    return float(ask(base_url))

def checks_arguments(base_url, model, prompt, answer, bonus):
    assert (model, prompt, answer) == ("policy", "What is 6 times 7?", 42)
    ask(base_url, ask(base_url, prompt))
    return bonus

def transcript_length(transcripts):
    expected = ["What is 6 times 7?", "42", "42", "42"]
    assert [message["content"] for message in transcripts[0]] == expected
    return [len(transcript) for transcript in transcripts]

async def reports_its_seed(base_url, seed):
    ask(base_url, f"{seed} {random.random()}")

def starts_a_thread_that_crashes(base_url):
    thread = threading.Thread(target=crashes, args=[base_url])
    thread.start()
    thread.join()
    return float(ask(base_url))

async def sdk_example_without_tracing(base_url, model, prompt):
    import agents
    from with_agents_sdk import solve
    assert type(agents.trace("name")).__name__ == "NoOpTrace", "tracing must be off"
    return await solve(base_url, model, prompt)

def says_42(completions):
    return [float(text == "42") for text in completions]

def reads_tracing_switch(base_url):
    ask(base_url)
    return float(os.environ["OPENAI_AGENTS_DISABLE_TRACING"])

def asks_the_prompt(base_url, prompt):
    return float(ask(base_url, "word " * 2000 if prompt == "hard" else prompt))

def no_url(prompt): ...
def needs_more(base_url, solution): ...
def crashes(base_url): raise KeyError("the agent's error text")
"""


@pytest.fixture
def agents_file(tmp_path):
    """Write `AGENTS` to a file, and return the prefix that names a function in it."""
    (tmp_path / "my_agents.py").write_text(AGENTS)
    return f"{tmp_path}/my_agents.py:"


def one_expression_per_episode(expressions):
    """Return a script for `Speaker` that tells each `troubled` agent what to evaluate.

    The first episodes to call get one expression each, and the others get "fine". An episode is
    recognised by its seed, so it gets the same text when it is replayed.
    """
    remaining = iter(expressions)
    text_by_seed = {}

    def respond(request, _):
        if request.seed not in text_by_seed:
            text_by_seed[request.seed] = next(remaining, "fine")
        return text_by_seed[request.seed]

    return respond


def assert_children_are_killed(folder, count):
    """Wait until the processes that `troubled` agents have started are gone."""
    children = [int(path.stem) for path in folder.glob("*.pid")]
    assert len(children) >= count
    commands.wait_until(lambda: not any(map(is_running, children)), 30)


@pytest.mark.parametrize(
    "framework",
    [
        "openai",
        pytest.param("anthropic", marks=pytest.mark.slow),
        pytest.param("agents_sdk", marks=pytest.mark.slow),
        pytest.param("langgraph", marks=pytest.mark.slow),
    ],
)
def test_the_example_agents_call_their_tool(framework, play, agents_file, monkeypatch):
    def respond(_, prompt):
        return "42" if "<tool_response>\n42\n" in prompt else CALL

    monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
    agent = f"{commands.ROOT}/examples/agent/with_{framework}.py:solve"
    if framework == "agents_sdk":  # The SDK is slow to import, so this also checks its tracing.
        monkeypatch.syspath_prepend(commands.ROOT / "examples" / "agent")
        agent = agents_file + "sdk_example_without_tracing"
    for episode in play(agent, respond, rewards=[agents_file + "says_42"]):
        assert episode.error is None
        assert episode.turn_rewards[1:] == [1]
        roles = [message["role"] for message in episode.transcript]
        assert roles == ["user", "assistant", "tool", "assistant"]


def test_rewards_add_to_the_agents_result_and_calls_bypass_a_proxy(play, agents_file, monkeypatch):
    dead_proxy = socket.socket()  # It is bound but does not listen, so it refuses connections.
    dead_proxy.bind(("127.0.0.1", 0))
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{dead_proxy.getsockname()[1]}")
    monkeypatch.delenv("no_proxy", raising=False)
    monkeypatch.delenv("NO_PROXY", raising=False)
    # The agent's opener reads the proxy at import, and checks `no_proxy` for each request.
    agent = {agents_file + "checks_arguments": {"bonus": 0.5}}
    with dead_proxy:
        episodes = play(agent, "42", rewards=[agents_file + "transcript_length"])
    assert [episode.reward for episode in episodes] == [0.5 + 4] * 2


def test_each_kind_of_error_costs_one_episode_and_leaves_no_process(play, agents_file, tmp_path):
    expected = {
        "1 / 0": ("ZeroDivisionError", "division by zero"),
        "sys.exit(0)": ("SystemExit", "SystemExit: 0"),
        "throw(NotAnException('as pytest.fail does'))": ("NotAnException", "as pytest.fail does"),
        "'42'": ("InvalidReward", "its reward or None, not '42'"),
        "float('nan')": ("InvalidReward", "not nan"),
        "ask(base_url, 'word ' * 2000)": ("ContextWindowExceededError", "400"),
    }
    agent = {agents_file + "troubled": {"folder": str(tmp_path)}}
    episodes = play(agent, one_expression_per_episode(expected), group_size=len(expected) + 2)

    assert_children_are_killed(tmp_path, len(expected))
    failed = {episode.response: episode for episode in episodes if episode.error}
    assert failed.keys() == expected.keys()
    for expression, (status, message) in expected.items():
        assert failed[expression].exit_status == status
        assert message in failed[expression].error
    metrics = episode_metrics(episodes)
    assert metrics["reward_mean"] == 1
    assert metrics["unscored_trajectories"] == len(expected)


@pytest.mark.parametrize(
    ("function", "expression", "status", "message"),
    [
        ("troubled", "time.sleep(600)", "Timeout", "in troubled"),
        ("troubled", "os._exit(3)", "ProcessLost", "died, with status 3"),
        ("troubled_on_the_loop", "asyncio.Future()", "Timeout", "in troubled_on_the_loop"),
        ("troubled_on_the_loop", "time.sleep(600)", "Timeout", "blocked its process"),
    ],
)
def test_a_hang_or_a_crash_costs_one_episode_and_leaves_no_process(
    function, expression, status, message, play, agents_file, tmp_path, caplog, monkeypatch
):
    if message == "blocked its process":  # It never reports its stack, however long we wait.
        monkeypatch.setattr(episode_processes, "SECONDS_TO_REPORT_STACK", 0.1)
    agent = {agents_file + function: {"folder": str(tmp_path)}}
    metrics = episode_metrics(
        play(agent, one_expression_per_episode([expression]), episode_timeout=1.5)
    )
    assert_children_are_killed(tmp_path, 1)
    assert metrics["reward_mean"] == 1
    assert metrics["unscored_trajectories"] == metrics[f"exit_status/{status}"] == 1
    assert message in caplog.text


@pytest.mark.slow
def test_when_one_of_64_agents_kills_its_process_only_16_are_replayed(play, agents_file, tmp_path):
    agent = {agents_file + "one_of_many_crashes": {"folder": str(tmp_path), "count": 64}}
    episodes = play(agent, "1", group_size=64)
    assert [episode.reward for episode in episodes] == [1] * 64
    assert sum(episode.replayed_after is not None for episode in episodes) == 16
    assert (tmp_path / "starts").stat().st_size == 64 + 16


def test_beyond_the_most_processes_episodes_are_spread_evenly(
    play, agents_file, tmp_path, monkeypatch
):
    monkeypatch.setattr(episode_processes, "EPISODES_PER_PROCESS", 1)
    monkeypatch.setattr(episode_processes, "MAX_SHARED_PROCESSES", 3)
    agent = {agents_file + "one_of_many_crashes": {"folder": str(tmp_path), "count": 6}}
    episodes = play(agent, "1", group_size=6)
    assert sum(episode.replayed_after is not None for episode in episodes) == 6 // 3


def test_the_agents_of_a_group_get_one_seed_which_also_seeds_random(play, agents_file):
    episodes = play(agents_file + "reports_its_seed", "42")
    (report,) = {episode.transcript[0]["content"] for episode in episodes}
    seed, first_draw = report.split()
    assert float(first_draw) == random.Random(int(seed)).random()


def test_a_crash_in_a_thread_that_the_agent_started_does_not_end_its_process(play, agents_file):
    episodes = play(agents_file + "starts_a_thread_that_crashes", "42")
    assert [(episode.reward, episode.replayed_after) for episode in episodes] == [(42, None)] * 2


def test_the_user_can_turn_on_tracing_in_the_agents_sdk(play, agents_file, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "0")  # This agent does not use the SDK.
    assert play(agents_file + "reads_tracing_switch", "42")[0].reward == 0


def test_eval_rows_keep_their_template_options_and_a_failing_set_does_not_stop_the_run(
    agent_generator, agents_file, tmp_path
):
    sets = {
        "hard": [{"prompt": "hard"}] * 4,
        "easy": [{"prompt": "easy", "chat_template_kwargs": {"enable_thinking": False}}],
    }
    files = {name: write(tmp_path / f"{name}.jsonl", rows) for name, rows in sets.items()}
    closing_generator, tokenizer = agent_generator(
        agents_file + "asks_the_prompt", data={"eval_path": files}
    )
    engine = Speaker(tokenizer, ["1"])
    with closing_generator as generator, contextlib.closing(EventLoop()) as loop:
        generator.use(engine)
        evaluation = loop.start(generator.evaluate, STATE)
        loop.wait(evaluation)
    scores = evaluation.result().scores()
    assert scores["easy"]["pass@1"] == 1
    assert scores["hard"]["pass@1"] == 0
    assert scores["hard"]["exit_status/ContextWindowExceededError"] == 4
    assert tokenizer.decode(engine.requests[0].ids).endswith("</think>\n\n")


def test_an_agent_that_calls_no_model_is_unscored(play, agents_file, tmp_path):
    metrics = episode_metrics(play({agents_file + "silent_once": {"folder": str(tmp_path)}}, "42"))
    assert metrics["exit_status/NoModelCall"] == metrics["unscored_trajectories"] == 1


@pytest.mark.parametrize(
    ("function", "settings", "error", "message"),
    [
        ("no_url", {}, UserError, "must take `base_url`"),
        ("needs_more", {}, UserError, "'solution'.* base_url, model, prompt, answer"),
        ("crashes", {"agent_host": "192.0.2.1"}, UserError, "rollout.agent_host"),
        ("crashes", {}, RunError, r"(?s)the agent failed on every episode.*error text"),
    ],
)
def test_an_agent_that_cannot_work_stops_the_run(
    function, settings, error, message, play, agents_file
):
    with pytest.raises(error, match=message):
        play(agents_file + function, "42", **settings)
