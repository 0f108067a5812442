"""Sampling masks, experts' routes and a teacher's logprobs, from real servers."""

import os

import pytest
from transformers import GenerationConfig

from megatron_rl.inference.servers.dialects import ROUTES_FLAG, Vllm
from tests.servers.processes import Server
from tests.servers.training import REAL, SIZES, assert_on_policy, config_for, train
from tests.support import models, rollouts
from tests.support.compare import assert_tensors_match
from tests.support.ranks import rank_errors, run_ranks
from tests.support.replay import without_masks
from tests.support.runs import file_config, read_metrics, train_watched
from tests.support.stand_in import KEYS

EXPERTS = {"moe_intermediate_size": 64, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return models.save("qwen3_moe_normed", tmp_path_factory.mktemp("model"), **SIZES | EXPERTS)


@pytest.fixture(scope="module", params=REAL)
def plain(request, model, tmp_path_factory):
    """Started with no flag for replay."""
    with Server(request.param, model, tmp_path_factory.mktemp("plain") / "server.log") as server:
        yield server


def _with_the_teachers_key(kind, function, *arguments):
    os.environ["TEACHER_API_KEY"] = KEYS[f"{kind.upper()}_API_KEY"]
    return function(*arguments)


def test_as_a_teacher_it_gives_what_its_model_does(plain, tiny_model, rollout_file, tmp_path):
    """First, while it has that model's weights."""
    configs = [
        file_config(
            tiny_model(),
            rollout_file("unrewarded"),
            tmp_path / name,
            rollout={"temperature": 1.0},
            off_policy_correction={},
            distillation={"teacher": str(teacher)},
        )
        for name, teacher in (("server", plain.url), ("local", plain.model))
    ]
    served, local = run_ranks(1, _with_the_teachers_key, plain.kind, train_watched, *configs)[0]
    for actual, expected in zip(served.gradients, local.gradients, strict=True):
        assert_tensors_match(actual, expected, "gradients")


@pytest.mark.extra
@pytest.mark.parametrize("kind", REAL)
def test_as_a_teacher_its_end_token_counts_as_the_students(kind, tmp_path):
    student = models.save_chat_model("qwen2", tmp_path / "base", "</s>", "</s>")
    teacher = models.save_chat_model(
        "llama", tmp_path / "instruct", "<end>", "<end>", **SIZES, mlp_bias=False
    )
    responses = [20, models.EOS], [21, models.OTHER_EOS, 22, models.EOS], [23, 24]
    rows = [{"group_id": 0, "prompt_ids": [9, 8, 7], "response_ids": ids} for ids in responses]
    with Server(kind, teacher, tmp_path / "server.log") as server:
        configs = [
            file_config(
                student,
                rollouts.write(tmp_path / "rows.jsonl", rows),
                tmp_path / name,
                rollout={"temperature": 1.0, "filters": []},
                off_policy_correction={},
                distillation={"teacher": str(place)},
            )
            for name, place in (("server", server.url), ("local", teacher))
        ]
        served, local = run_ranks(1, _with_the_teachers_key, kind, train_watched, *configs)[0]
    assert_tensors_match(served.gradients[0], local.gradients[0], "gradients")
    exported = GenerationConfig.from_pretrained(tmp_path / "server/hf")
    assert exported.eos_token_id == [models.EOS, models.OTHER_EOS]


def test_as_a_teacher_with_other_tokens_it_is_refused(plain, rollout_file, tmp_path):
    student = models.save("llama", tmp_path / "student")
    tokenizer = student / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"~"', '"é"'))
    settings = {"rollout": {"temperature": 1.0}, "distillation": {"teacher": plain.url}}
    config = file_config(student, rollout_file("unrewarded"), tmp_path / "run", **settings)
    (error,) = rank_errors(1, _with_the_teachers_key, plain.kind, train, config)
    assert "the same ids give '~ab' there and 'éab' here" in str(error)


def test_what_it_cannot_report_is_refused_with_its_flag(plain, prompts, tmp_path):
    needs = {ROUTES_FLAG: {"replay_routing": True}}
    needs |= {Vllm.MASK_FLAG: {"top_p": 0.9}} if plain.kind == "vllm" else {}
    for flag, rollout in needs.items():
        (error,) = rank_errors(1, train, config_for(plain, prompts, tmp_path, rollout=rollout))
        assert f"start it with {flag}" in str(error)


def _train_without_masks(config):
    with without_masks():
        train(config)


@pytest.mark.parametrize("kind", REAL)
def test_with_top_p_and_routes_rho_is_1_and_without_masks_it_is_not(kind, model, prompts, tmp_path):
    """vLLM reports no routes on a CPU. Its held-out episodes are greedy, which it would refuse."""
    flag = {"sglang": ROUTES_FLAG, "vllm": Vllm.MASK_FLAG}[kind]
    with Server(kind, model, tmp_path / "server.log", flags=[flag]) as server:
        rollout = {"top_p": 0.9, "replay_routing": flag == ROUTES_FLAG}
        changes = {"parallel": {"expert": 2}, "data": {"eval_path": str(prompts)}}
        config = config_for(server, prompts, tmp_path / "run", rollout=rollout, **changes)
        run_ranks(2, train, config)
        assert_on_policy(config.output_dir)
        for step in read_metrics(config.output_dir) if flag == ROUTES_FLAG else ():
            assert step["routing_mismatch_ratio"] == 0

        config = config_for(server, prompts, tmp_path / "biased", rollout={"top_p": 0.9})
        run_ranks(1, _train_without_masks, config)
        assert all(step["is_ratio_mean"] < 0.93 for step in read_metrics(config.output_dir))
