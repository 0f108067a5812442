"""The same tools, environments and rewards give the same episodes and scores here and in TRL."""

import json

import numpy as np
import pytest
import torch
import transformers
import trl
from datasets import Dataset

from megatron_rl.chat.tokenizer import Tokenizer
from megatron_rl.rollout.metrics import episode_metrics
from tests.support import published, trl_tools
from tests.support.chats import assistant, user
from tests.support.tool_scripts import CONTEXT, ScriptedModel, calls, play, row

ITERATIONS = 3
LENGTH = 900
DONE = assistant("Done.")
ONE_CALL_AT_A_TIME = {
    "no call": ("door", [assistant("It is 3.")]),
    "a call": ("shop", [calls(("add", {"a": 1, "b": 2})), DONE]),
    "an error": ("shop", [calls(("buy", {"name": "rope"})), calls(("buy", {"name": "7"})), DONE]),
    "another's tool": ("door", [calls(("buy", {"name": "rope"})), DONE]),
    "wrong arguments": ("door", [calls(("add", {"c": 1})), calls(("fetch", {"page": "x"})), DONE]),
    "never stops": ("door", [calls(("knock", {}))] * (ITERATIONS + 1)),
    "a long result": ("shop", [calls(("run", {"code": f"print('#' * {LENGTH})"}))]),
    "a long reply": ("shop", [calls(("run", {"code": "print(6)"})), assistant("#" * LENGTH)]),
}
SEVERAL_CALLS = {
    "a result changes": ("door", [calls(("mark", {"sign": "x"}), ("mark", {"sign": "o"})), DONE]),
    "async comes last": (
        "door",
        [
            calls(
                ("fetch", {"page": "home"}),
                ("fetch", {}),
                ("knock", {}),
                ("add", {"a": 5}),
                content="Let me see.",
                reasoning_content="I need tools.",
            ),
            assistant("Done.", reasoning_content="That is all."),
        ],
    ),
}
QWEN_TEXTS = {
    "a malformed call": ("door", ['<tool_call>\n{"name": "add", "argu\n</tool_call><|im_end|>']),
    "no arguments": ("door", ['<tool_call>\n{"name": "knock"}\n</tool_call><|im_end|>', DONE]),
    "white space": ("door", ["<think>\n Well. \n</think>\n\nIt is 3. \n<|im_end|>"]),
}
A_LIST = {"a list": ("shop", [calls(("buy", {"name": "map"})), DONE])}
HEADERS = {
    "qwen3": "<|im_start|>assistant",
    "qwen3_5_think": "<|im_start|>assistant",
    "glm4moe": "<|assistant|>",
    "llama3_1": "<|start_header_id|>assistant",
    "gptoss": "<|start|>assistant",
}


def _as_written(tokenizer, family, message):
    """Return the text, with its closing token, that the template expects the model to write."""
    if isinstance(message, str):
        return message
    prompt = tokenizer.apply_chat_template([user("?")], tokenize=False, add_generation_prompt=True)
    text = tokenizer.apply_chat_template([user("?"), message], tokenize=False)
    assert text.startswith(prompt)
    closing = family.after_call if "tool_calls" in message else family.after_reply
    return text.removeprefix(prompt).rstrip("\n").removesuffix(closing) + closing


def _train_with_trl(folder, model, rows, rewards, weights, **arguments):
    """Train for a step. Return each episode's scores by function, and the step's metrics."""

    def generate(input_ids, attention_mask, generation_config, **_):
        prompts = [ids[mask.bool()] for ids, mask in zip(input_ids, attention_mask, strict=True)]
        limit = generation_config.max_new_tokens
        responses = [torch.tensor(model.respond(ids.tolist(), limit)) for ids in prompts]
        padded = trl.trainer.utils.pad(responses, model.tokenizer.pad_token_id)
        return torch.cat([input_ids, padded], dim=1)

    settings = trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
        max_steps=1,
        shuffle_dataset=False,
        num_generations=2,
        generation_batch_size=2 * len(rows),
        per_device_train_batch_size=1,  # Only the episodes matter, so the update takes just one.
        max_completion_length=LENGTH,
        max_tool_calling_iterations=ITERATIONS,
        reward_weights=weights,
    )
    network = transformers.AutoModelForCausalLM.from_pretrained(folder)
    network.generate = generate
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    rewards = list(rewards)  # TRL appends to this list.
    trainer = trl.GRPOTrainer(
        network, rewards, settings, Dataset.from_list(rows), processing_class=tokenizer, **arguments
    )
    trainer.train()
    scores = {name: list(values) for name, values in trainer._logs["rewards"].items()}
    return scores, trainer.state.log_history[0]


def _save_model(folder, name):
    family = published.FAMILIES[name]
    tokenizer = published.tokenizer(name)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer.eos_token = family.after_reply
    tokenizer.save_pretrained(folder)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=CONTEXT,
        eos_token_id=tokenizer.convert_tokens_to_ids([family.after_reply, family.after_call]),
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(name, marks=pytest.mark.slow) for name in list(HEADERS)[1:])]
)
def test_transcripts_and_scores_are_those_of_trl(name, tmp_path, monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    tokenizer = _save_model(tmp_path, name)
    cases = ONE_CALL_AT_A_TIME | ({} if name in ("llama3_1", "gptoss") else SEVERAL_CALLS)
    cases |= A_LIST if name == "llama3_1" else {}  # Other templates refuse a list, or drop it.
    cases |= QWEN_TEXTS if name == "qwen3" else {}
    scripts = {
        case: [_as_written(tokenizer, published.FAMILIES[name], message) for message in messages]
        for case, (_, messages) in cases.items()
    }
    record = tmp_path / "record.json"
    rows = [
        row(case, environment=environment, budget=1, record=str(record))
        for case, (environment, _) in cases.items()
    ]
    rewards = [trl_tools.uses_tools, trl_tools.inspects, trl_tools.counts_knocks, trl_tools.records]
    weights = [0.5, 1.0, 2.0, 1.0]
    code = {
        "tools": [trl_tools.add, trl_tools.run, trl_tools.fetch],
        "environment_factory": {"shop": trl_tools.Shop, "door": trl_tools.Door},
    }

    in_trl = ScriptedModel(tokenizer, scripts, HEADERS[name])
    trl_scores, trl_metrics = _train_with_trl(tmp_path, in_trl, rows, rewards, weights, **code)
    trl_episodes = json.loads(record.read_text())
    record.unlink()

    here = ScriptedModel(tokenizer, scripts, HEADERS[name])
    limits = {"max_turns": ITERATIONS + 1, "max_completion_tokens": LENGTH}
    weighted = [
        {reward: {"weight": weight}} for reward, weight in zip(rewards, weights, strict=True)
    ]
    groups = play(tmp_path, Tokenizer(tmp_path), here, rows, code | limits, rewards=weighted)
    episodes = [episode for group in groups for episode in group]

    for ours, theirs in zip(json.loads(record.read_text()), trl_episodes, strict=True):
        assert ours == theirs
    assert sorted(here.prompts) == sorted(in_trl.prompts)
    assert set(trl_scores) == {"uses_tools", "inspects", "counts_knocks", "records", "Shop"}
    for function, expected in trl_scores.items():
        scores = [
            episode.turns[-1].metadata["rewards"].get(function, np.nan) for episode in episodes
        ]
        np.testing.assert_array_equal(scores, expected, err_msg=function)
    assert np.nanmax(trl_scores["inspects"]) == 1.5 + 0b11011111
    metrics = episode_metrics(episodes)
    assert metrics["reward_mean"] == pytest.approx(trl_metrics["reward"])
    for metric in ("tools/call_frequency", "tools/failure_frequency"):
        assert metrics[metric] == pytest.approx(trl_metrics[metric])
    statuses = {case: group[0].exit_status for case, group in zip(cases, groups, strict=True)}
    assert {case: status for case, status in statuses.items() if status} == {
        "never stops": "MaxTurnsReached",
        "a long result": "MaxCompletionTokensReached",
        "a long reply": "MaxCompletionTokensReached",
    }
