"""An agent's run, held to the float64 oracle on the calls as the agent itself wrote them down."""

import json

import pytest

from tests.support import models
from tests.support.compare import assert_tensors_match
from tests.support.oracle import expected_history
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import TOKEN_MASK, file_config, sampling_config, train_watched


def rows_of(records):
    """Rendered by Transformers. Each of the tiny model's tokens has a text of its own."""
    tokenizer = models.tokenizer()
    for number, record in enumerate(records):
        for call in record["calls"]:
            prompt = tokenizer.apply_chat_template(call["messages"], add_generation_prompt=True)
            yield {
                "group_id": record["prompt"][0]["content"],
                "trajectory_id": number,
                "prompt_ids": prompt["input_ids"],
                "response_ids": tokenizer.convert_tokens_to_ids(call["tokens"]),
                "rollout_logprobs": call["logprobs"],
                "reward": record["reward"] if call is record["calls"][-1] else None,
            }


def test_branches_parallel_calls_and_summaries_at_tp_2(tiny_model, prompts, tmp_path):
    (seen := tmp_path / "seen").mkdir()
    one_step = {"train": {"steps": 1}, "off_policy_correction": TOKEN_MASK}
    agent = {"tests.support.agents:branch_and_summarise": {"folder": str(seen)}}
    branching = sampling_config(
        tiny_model(),
        prompts,
        tmp_path / "branching",
        rewards=[],
        rollout={"agent": agent},
        parallel={"tensor": 2},
        **one_step,
    )
    (history,) = run_ranks(2, train_watched, branching)[0]

    records = [json.loads(path.read_text()) for path in seen.iterdir()]
    rollouts = write(tmp_path / "calls.jsonl", list(rows_of(records)))
    replayed = file_config(tiny_model(), rollouts, tmp_path, rollout={"filters": []}, **one_step)
    expected, (metrics,) = expected_history(replayed), history.metrics
    assert_tensors_match(history.gradients[0], expected.gradients[0], "the gradient")
    assert metrics["trainable_tokens"] == expected.metrics[0]["trainable_tokens"]
    assert (len(records), metrics["turns_mean"], metrics["grad_norm"] > 0) == (8, 6, True)
    assert (metrics["is_ratio_min"], metrics["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-5)
    assert metrics["tokens_saved_ratio"] > 0.4
