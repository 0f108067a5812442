"""Our prompts are those of a real server's chat route, and its responses end where ours do."""

import json

import httpx
import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.messages import chat_options
from tests.servers.processes import Server
from tests.servers.training import REAL, SIZES, assert_on_policy, config_for, train
from tests.support import chats, models
from tests.support.ranks import run_ranks
from tests.support.runs import assert_responses_end_in_place, saved_rows
from tests.support.stand_in import KEYS

ROWS = chats.ROWS | {name: sent for name, (sent, _) in chats.AS_SENT.items()}
del ROWS["a call"]  # the protocol takes its arguments only as text


# Each server writes a tool's keys in an order of its own. We keep the row's, as TRL does.
TOOL_KEYS = {
    "sglang": ("description", "name", "parameters", "strict"),
    "vllm": ("name", "description", "parameters"),
}


def in_order_of(kind, row):
    functions = (tool["function"] for tool in row.get("tools", ()))
    ordered = ({key: function[key] for key in TOOL_KEYS[kind]} for function in functions)
    return row | {"tools": [{"type": "function", "function": each} for each in ordered]}


def prompt_ids_at(server, row):
    body = {"messages": row["prompt"], "max_tokens": 1, "model": str(server.model)}
    body |= {name: value for name, value in row.items() if name != "prompt" and value}
    if row["prompt"][-1]["role"] == "assistant":
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if server.kind == "vllm":  # whose completions with tools need a parser for the model's calls
        route, key = "/tokenize", KEYS["VLLM_API_KEY"]
    else:
        route, key = "/v1/chat/completions", KEYS["SGLANG_API_KEY"]
        body |= {"return_prompt_token_ids": True}
    headers = {"Authorization": f"Bearer {key}"}
    reply = httpx.post(server.url + route, json=body, headers=headers, trust_env=False, timeout=60)
    assert reply.is_success, reply.text
    return reply.json().get("tokens") or reply.json()["choices"][0]["prompt_token_ids"]


@pytest.mark.parametrize("template", ["qwen3", pytest.param("llama3_1", marks=pytest.mark.extra)])
@pytest.mark.parametrize("kind", REAL)
def test_each_row_gives_the_servers_ids(kind, template, tmp_path):
    theirs = chats.tokenizer(template)
    model = models.save("llama", tmp_path / "model", **SIZES, mlp_bias=False, vocab_size=49_216)
    theirs.save_pretrained(model)
    ours, rows = Tokenizer(model), {name: in_order_of(kind, row) for name, row in ROWS.items()}
    with Server(kind, model, tmp_path / "server.log", longest=512) as server:
        served = {name: prompt_ids_at(server, row) for name, row in rows.items()}
    rendered = {
        name: ours.encode_prompt(row["prompt"], name, chat_options(row, name))
        for name, row in rows.items()
    }
    if kind == "sglang":  # which appends the text to a new turn. vLLM and TRL ask the template
        *before, last = ROWS["continued"]["prompt"]
        start = theirs.encode(last["content"], add_special_tokens=False)
        assert served.pop("continued") == ours.encode_prompt(before, "") + start
        del rendered["continued"]
    assert {name: theirs.decode(ids) for name, ids in rendered.items()} == {
        name: theirs.decode(ids) for name, ids in served.items()
    }
    assert rendered == served


@pytest.mark.parametrize("kind", REAL)
def test_a_response_ends_at_a_stop_string_and_not_at_a_stale_eos(kind, prompts, tmp_path):
    model = models.save("llama", tmp_path / "model", **SIZES, mlp_bias=False)
    stale = list(range(60, 80))
    written = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(written | {"eos_token_id": stale}))
    stop = ["<s>", "ab", "7", "\n"]
    rollout = {"stop": stop, "save": True, "max_new_tokens": 40, "group_size": 8}
    with Server(kind, model, tmp_path / "server.log") as server:
        config = config_for(server, prompts, tmp_path / "run", rollout=rollout, train={"steps": 2})
        run_ranks(1, train, config)
    assert_on_policy(config.output_dir, steps=2)
    rows = saved_rows(config, 1) + saved_rows(config, 2)
    assert any(set(row["response_ids"][:-1]) & set(stale) for row in rows)
    assert_responses_end_in_place(rows, config)
