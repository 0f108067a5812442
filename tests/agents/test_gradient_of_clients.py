"""Four real clients train in one run, with the float64 gradient of the calls that they recorded.

A random model would never write a valid tool call, so the run's sampler follows a script. The
endpoint, the agents' processes, the packing and the trainer are real.
"""

import importlib.metadata
import json
import math
from unittest import mock

import pytest

from megatron_rl.inference.embedded.engine import EmbeddedEngine
from megatron_rl.inference.engine import Completion
from tests.support import models, published
from tests.support.clients import CLIENTS
from tests.support.compare import assert_tensors_match
from tests.support.oracle import expected_history
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import file_config, sampling_config, train_watched

LOGPROB = -math.log(400)


def build_tokenizer():
    """Return a tokenizer with Qwen3's template, and a token for each long line of smolagents.

    Without those tokens, that agent's system prompt alone would take thousands.
    """
    tokenizer = published.tokenizer("qwen3")
    package = importlib.metadata.distribution("smolagents")
    prompts = package.locate_file("smolagents/prompts/toolcalling_agent.yaml").read_text("utf-8")
    lines = map(str.strip, prompts.splitlines())
    tokenizer.add_tokens([line for line in lines if len(line) > 20])
    return tokenizer


def written(reply):
    """Return the text with which a Qwen3 model writes a message, including its stop token."""
    text = reply.get("content", "")
    if reply.get("reasoning_content"):
        text = f"<think>\n{reply['reasoning_content']}\n</think>\n\n{text}"
    for call in reply.get("tool_calls", []):
        text += f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>"
    return text + "<|im_end|>"


def scripted_response(prompt, seed):
    """Call `double` with a number that depends on the seed, and answer once it has returned."""
    opening = prompt.rpartition("<|im_start|>assistant\n")[2]
    reply = {} if opening else {"reasoning_content": f"Think of {seed % 89}."}
    if prompt.count("<|im_start|>assistant") == 1:
        function = {"name": "double", "arguments": {"number": seed % 97}}
        reply["tool_calls"] = [{"function": function}]
    elif opening:
        function = {"name": "final_answer", "arguments": {"answer": str(seed % 83)}}
        reply["tool_calls"] = [{"function": function}]
    else:
        reply["content"] = f"It is {seed % 83}."
    return written(reply).removeprefix(opening)


def train_on_the_script(config):
    """Train with a sampler that follows the script, and return the run's `History`."""
    tokenizer = build_tokenizer()

    async def generate(self, request, affinity):
        text = scripted_response(tokenizer.decode(request.ids.tolist()), request.seed)
        ids = tokenizer.encode(text)
        return Completion(ids, [LOGPROB] * len(ids))

    with mock.patch.object(EmbeddedEngine, "generate", generate):
        return train_watched(config)[0]


def rollout_rows(records, tokenizer):
    """Yield a rollout file's row for each recorded call, rendered by Transformers."""
    for number, record in enumerate(records):
        for call in record["calls"]:
            prompt = tokenizer.apply_chat_template(
                call["messages"], call["tools"], add_generation_prompt=True, tokenize=False
            )
            response_ids = tokenizer.encode(written(call["reply"]).removeprefix(call["opening"]))
            yield {
                "group_id": record["prompt"],
                "trajectory_id": number,
                "prompt_ids": tokenizer.encode(prompt + call["opening"]),
                "response_ids": response_ids,
                "rollout_logprobs": [LOGPROB] * len(response_ids),
                "reward": record["reward"] if call is record["calls"][-1] else None,
            }


@pytest.mark.slow
def test_the_gradient_of_four_clients_calls_matches_float64(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    tokenizer = build_tokenizer()
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 4096}
    model = models.save("qwen3", tmp_path / "model", eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.save_pretrained(model)
    records_folder = tmp_path / "records"
    records_folder.mkdir()

    step = {"groups_per_step": len(CLIENTS), "max_new_tokens": 100, "filters": []}
    shared = {"train": {"steps": 1}, "off_policy_correction": {}}
    agent = {"tests.support.clients:use_a_client": {"folder": str(records_folder)}}
    prompts = write(tmp_path / "prompts.jsonl", [{"prompt": name} for name in CLIENTS])
    rollout = step | {"agent": agent, "group_size": 2}
    config = sampling_config(
        model, prompts, tmp_path / "run", rewards=[], rollout=rollout, **shared
    )
    (history,) = run_ranks(1, train_on_the_script, config)

    records = [json.loads(path.read_text()) for path in records_folder.iterdir()]
    records.sort(key=lambda record: record["prompt"])
    # Every client's episodes have different rewards, so each client adds to the gradient.
    assert len({(record["prompt"], record["reward"]) for record in records}) == 2 * len(CLIENTS)
    rollouts = write(tmp_path / "calls.jsonl", list(rollout_rows(records, tokenizer)))
    expected = expected_history(file_config(model, rollouts, tmp_path, rollout=step, **shared))
    (metrics,) = history.metrics
    assert_tensors_match(history.gradients[0], expected.gradients[0], "the gradient")
    assert metrics["trainable_tokens"] == expected.metrics[0]["trainable_tokens"]
    assert metrics["turns_mean"] == 2
    assert metrics["grad_norm"] > 0
    assert metrics["tokens_saved_ratio"] > 0.5
