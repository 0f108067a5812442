"""An agent's gradient equals the float64 reference for the calls that the agent itself recorded."""

import json

import pytest

from tests.support import models
from tests.support.compare import assert_tensors_match
from tests.support.oracle import expected_history
from tests.support.ranks import run_ranks
from tests.support.rollouts import write
from tests.support.runs import TOKEN_MASK, file_config, sampling_config, train_watched


def rollout_rows(records):
    """Yield a rollout file's row for each recorded call, with the prompt rendered by Transformers.

    The tiny model's tokens all have different texts, so the response's ids can be recovered.
    """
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


def test_gradient_of_a_branching_agent_matches_float64_at_tp_2(tiny_model, prompts, tmp_path):
    records_folder = tmp_path / "records"
    records_folder.mkdir()
    one_step = {"train": {"steps": 1}, "off_policy_correction": TOKEN_MASK}
    agent = {"tests.support.agents:branch_and_summarise": {"folder": str(records_folder)}}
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

    records = [json.loads(path.read_text()) for path in records_folder.iterdir()]
    rollouts = write(tmp_path / "calls.jsonl", list(rollout_rows(records)))
    replayed = file_config(tiny_model(), rollouts, tmp_path, rollout={"filters": []}, **one_step)
    expected = expected_history(replayed)
    (metrics,) = history.metrics
    assert_tensors_match(history.gradients[0], expected.gradients[0], "the gradient")
    assert metrics["trainable_tokens"] == expected.metrics[0]["trainable_tokens"]
    assert len(records) == 8
    assert metrics["turns_mean"] == 6
    assert metrics["grad_norm"] > 0
    assert (metrics["is_ratio_min"], metrics["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-5)
    assert metrics["tokens_saved_ratio"] > 0.4
