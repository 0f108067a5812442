"""A chat renders to the same token ids here as on a real server's chat route."""

import httpx
import pytest

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.data.messages import chat_options
from tests.servers.processes import Server
from tests.servers.training import REAL, SIZES
from tests.support import chats, models
from tests.support.stand_in import KEYS

ROWS = chats.ROWS | {name: sent for name, (sent, _) in chats.AS_SENT.items()}
del ROWS["a call"]  # The OpenAI protocol takes a call's arguments only as text.


# Each server writes a tool's keys in an order of its own. We keep the row's, as TRL does.
TOOL_KEYS = {
    "sglang": ("description", "name", "parameters", "strict"),
    "vllm": ("name", "description", "parameters"),
}


def in_order_of(kind, row):
    """Return a row with its tools' keys in the order in which this kind of server writes them."""
    functions = (tool["function"] for tool in row.get("tools", ()))
    ordered = ({key: function[key] for key in TOOL_KEYS[kind]} for function in functions)
    return row | {"tools": [{"type": "function", "function": function} for function in ordered]}


def prompt_ids_at(server, row):
    """Return the token ids into which a server's own chat template turns a row's prompt."""
    body = {"messages": row["prompt"], "max_tokens": 1, "model": str(server.model)}
    body |= {name: value for name, value in row.items() if name != "prompt" and value}
    if row["prompt"][-1]["role"] == "assistant":
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if server.kind == "vllm":
        # vLLM's chat route accepts tools only if it has a parser for the model's calls.
        route = "/tokenize"
        key = KEYS["VLLM_API_KEY"]
    else:
        route = "/v1/chat/completions"
        key = KEYS["SGLANG_API_KEY"]
        body |= {"return_prompt_token_ids": True}
    headers = {"Authorization": f"Bearer {key}"}
    reply = httpx.post(server.url + route, json=body, headers=headers, trust_env=False, timeout=60)
    assert reply.is_success, reply.text
    return reply.json().get("tokens") or reply.json()["choices"][0]["prompt_token_ids"]


@pytest.mark.parametrize("template", ["qwen3", pytest.param("llama3_1", marks=pytest.mark.extra)])
@pytest.mark.parametrize("kind", REAL)
def test_each_chat_renders_to_the_same_ids_as_on_the_server(kind, template, tmp_path):
    hf_tokenizer = chats.tokenizer(template)
    model = models.save("llama", tmp_path / "model", **SIZES, mlp_bias=False, vocab_size=49_216)
    hf_tokenizer.save_pretrained(model)
    tokenizer = Tokenizer(model)
    rows = {name: in_order_of(kind, row) for name, row in ROWS.items()}
    with Server(kind, model, tmp_path / "server.log", longest=512) as server:
        served = {name: prompt_ids_at(server, row) for name, row in rows.items()}
    rendered = {
        name: tokenizer.encode_prompt(row["prompt"], name, chat_options(row, name))
        for name, row in rows.items()
    }
    if kind == "sglang":
        # To continue a message, SGLang appends its text to a new turn. vLLM and TRL leave that to
        # the template, as we do.
        *history, last = ROWS["continued"]["prompt"]
        start = hf_tokenizer.encode(last["content"], add_special_tokens=False)
        assert served.pop("continued") == tokenizer.encode_prompt(history, "") + start
        del rendered["continued"]
    assert {name: hf_tokenizer.decode(ids) for name, ids in rendered.items()} == {
        name: hf_tokenizer.decode(ids) for name, ids in served.items()
    }
    assert rendered == served
