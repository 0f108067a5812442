"""Whole runs that sample: masks and routes replayed, teachers, recipes, and what is refused."""

import functools

import pytest

import megatron_rl
from megatron_rl import RunError, UserError, load_config
from megatron_rl.batching.rules import packing_rules
from megatron_rl.commands.dry_run import dry_run
from megatron_rl.config import Reward
from megatron_rl.model.architecture import Architecture
from megatron_rl.orchestrator.stream import Stream
from megatron_rl.runtime.worker import InProcess
from tests.support import models, rollouts, stand_in
from tests.support.commands import ROOT
from tests.support.compare import assert_tensors_match, check_runs
from tests.support.ranks import rank_errors, run_ranks
from tests.support.replay import without_masks
from tests.support.runs import file_config, read_metrics, sampling_config, train_watched

OWN = "tests.support.algorithms:"


def _train_with_and_without_masks(config, unmasked):
    megatron_rl.train(config)
    with without_masks():
        megatron_rl.train(unmasked)


def test_with_top_p_rho_is_1_and_without_replay_it_is_not(tiny_model, prompts, tmp_path):
    settings = functools.partial(sampling_config, tiny_model(), prompts, rollout={"top_p": 0.9})
    run_ranks(1, _train_with_and_without_masks, settings(tmp_path / "a"), settings(tmp_path / "b"))
    for step, biased in zip(*(read_metrics(tmp_path / name) for name in "ab"), strict=True):
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-5)
        assert biased["is_ratio_min"] > 0.9 - 1e-5
        assert biased["is_ratio_mean"] < 0.92


def test_saved_masks_and_routes_train_as_they_did_live(tiny_model, prompts, tmp_path):
    """On two replicas, over turns whose history comes from the engine's cache."""
    model = tiny_model("qwen3_moe")
    replay = {"top_p": 0.8, "top_k": 20, "replay_routing": True, "groups_per_step": 2}
    turns = {"environment": "tests.support.hooks:Echo", "max_turns": 3, "save": True}
    common = {"train": {"steps": 2}, "parallel": {"expert": 2}}
    live = sampling_config(model, prompts, tmp_path / "live", rollout=replay | turns, **common)
    saved = file_config(
        model,
        tmp_path / "live" / "rollouts",
        tmp_path / "saved",
        rollout=replay | {"filters": []},
        off_policy_correction={},
        **common,
    )
    sampled, read = run_ranks(2, train_watched, live, saved)[0]
    assert_tensors_match(read.weights, sampled.weights, "weights")
    for step in sampled.metrics:
        assert (step["is_ratio_min"], step["is_ratio_max"]) == pytest.approx((1, 1), abs=1e-4)
        assert (step["routing_mismatch_ratio"], step["turns_mean"]) == (0, 3)


@pytest.mark.parametrize(("experts", "size"), [(256, 1), (257, 2)])
def test_routes_travel_as_the_smallest_integers(experts, size, tiny_model, tmp_path):
    model = Architecture.of(models.config("qwen3_moe", num_local_experts=experts))
    row = {"prompt_ids": [5], "response_ids": [6, 7], "reward": 1}
    file = rollouts.write(
        tmp_path / "rows.jsonl", [row | {"routed_experts": [[[0, 1], [2, experts - 1]]] * 2}]
    )
    config = file_config(
        "unused", file, tmp_path, rollout={"replay_routing": True}, off_policy_correction={}
    )
    rules = packing_rules(config, model, 1, gpu=False)
    stream = InProcess(lambda: Stream(config, tiny_model(), model.vocab, model.context, rules))
    (((pack,), *_),) = stream.call(Stream.prepare, 1).replica_batches[0]
    assert (pack.routes.itemsize, pack.routes.max()) == (size, experts - 1)


ROUTES = [[[0, 1], [2, 3]]] * 2


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"sampling_mask": [[6], [8]]}, {}, r"response_ids\[1\] is 7, which sampling_mask\[1\]"),
        ({"sampling_mask": [[6]]}, {}, "1 entries for 2"),
        ({"sampling_mask": [[6], []]}, {}, "not a list of ids or null"),
        ({"sampling_mask": [6, 7]}, {"rollout": {"top_k": 5}}, "need a sampling_mask"),
        ({"sampling_mask": [[6, 101], None]}, {}, "holds 101"),
        ({}, {"rollout": {"top_p": 0.9}}, "need a sampling_mask"),
        ({}, {"rollout": {"replay_routing": True}}, "needs routed_experts"),
        (
            {"routed_experts": ROUTES[:1]},
            {"rollout": {"replay_routing": True}},
            r"\[2 or 3 positions",
        ),
        (
            {"routed_experts": [[[0, 1], [2, 4]]] * 2},
            {"rollout": {"replay_routing": True}},
            r"\[0\]\[1\] is \[2, 4\]",
        ),
        (
            {"routed_experts": [[[0, 0], [2, 3]]] * 2},
            {"rollout": {"replay_routing": True}},
            "not different experts",
        ),
        (
            {"routed_experts": [[[0], [2, 3]]] * 2},
            {"rollout": {"replay_routing": True}},
            "whole numbers",
        ),
        ({}, {"advantage": {"estimator": "given"}}, "needs `advantages`"),
        ({"advantages": [1]}, {"advantage": {"estimator": "given"}}, "1 entries for 2"),
        (
            {"advantages": [1, None]},
            {"advantage": {"estimator": "given"}},
            "token 1 is not a finite",
        ),
        ({"advantages": "high"}, {"advantage": {"estimator": "given"}}, "'high', not a number"),
    ],
)
def test_a_bad_row_is_named_by_the_dry_run_and_by_the_step(
    fields, settings, message, tiny_model, tmp_path
):
    row = {"prompt_ids": [5], "response_ids": [6, 7], "reward": 1} | fields
    folder, file = tiny_model("qwen3_moe"), rollouts.write(tmp_path / "rows.jsonl", [row])
    config = file_config(folder, file, tmp_path / "run", off_policy_correction={}, **settings)
    model = Architecture.read(folder)
    rules = packing_rules(config, model, 1, gpu=False)
    stream = InProcess(lambda: Stream(config, folder, model.vocab, model.context, rules))
    for find in (lambda: list(dry_run(config, 1)), lambda: stream.call(Stream.prepare, 1)):
        with pytest.raises(UserError, match=f"rows.jsonl:1: .*{message}"):
            find()


def test_columns_of_these_names_that_nothing_reads_stay_the_users_own(tmp_path):
    fields = {"advantages": "high", "routed_experts": [1, [2]], "sampling_mask": [1]}
    row = {"prompt_ids": [5], "response_ids": [6], "reward": 1} | fields
    (step,) = megatron_rl.RolloutLoader(
        megatron_rl.RolloutFiles(rollouts.write(tmp_path / "a.jsonl", [row]))
    )
    assert step.micro_batches[0].samples[0].metadata == fields


@pytest.mark.parametrize("function", ["nan_value", "nan_gradient"])
def test_a_nan_names_the_loss_on_every_rank(function, tiny_model, rollout_file, tmp_path):
    settings = {"loss": {"policy": OWN + function}, "parallel": {"pipeline": 2}}
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path, **settings)
    for error in rank_errors(2, megatron_rl.train, config):
        assert isinstance(error, RunError)
        assert f"the loss `{OWN}{function}` gave NaN or infinity" in str(error)


def test_a_sum_that_one_rank_skips_is_named_and_hangs_nobody(tiny_model, rollout_file, tmp_path):
    settings = {"loss": {"policy": f"{OWN}skips_a_sum"}, "parallel": {"tensor": 2}}
    config = file_config(tiny_model(), rollout_file("single_turn"), tmp_path, **settings)
    for error in rank_errors(2, megatron_rl.train, config):
        assert "skips_a_sum` called sample_mean or sample_sum more often" in str(error)


def test_a_teacher_is_refused_before_training(tiny_model, prompts, tmp_path):
    other = models.save("llama3", tmp_path / "other")
    tokenizer = (other / "tokenizer.json").read_text()
    (other / "tokenizer.json").write_text(tokenizer.replace('"~"', '"é"'))
    config = sampling_config(
        tiny_model(), prompts, tmp_path / "run", distillation={"teacher": str(other)}
    )
    (error,) = rank_errors(1, megatron_rl.train, config)
    assert "the policy's tokens" in str(error)
    assert "'é' there and '~' here" in str(error)
    assert not config.output_dir.exists()

    narrow = models.save("llama", tmp_path / "narrow", num_attention_heads=3, num_key_value_heads=3)
    config = sampling_config(
        tiny_model(),
        prompts,
        tmp_path / "run",
        distillation={"teacher": str(narrow)},
        parallel={"tensor": 2},
    )
    with pytest.raises(UserError, match=r"the teacher .*narrow: impossible layout"):
        list(dry_run(config, 2))


def test_the_dry_run_counts_the_teacher(tiny_model, prompts, tmp_path):
    padded = models.save("llama3", tmp_path / "padded", vocab_size=128)
    config = sampling_config(
        tiny_model(), prompts, tmp_path / "run", distillation={"teacher": str(padded)}
    )
    assert any(line.startswith("  teacher") for line in dry_run(config, 1))


def test_the_recipes_of_own_functions_train(tiny_model, tmp_path):
    shown = {"gdpo": "reward/regex", "icepop": "loss/popped", "overlong": "reward/overlong"}
    tiny = f"model.path={tiny_model()}", "data.eval_path=null", "train.steps=1"
    configs = []
    for name in shown:
        # A tiny model gets nothing right, so a further reward gives it something to learn.
        config = load_config(
            ROOT / "configs" / f"{name}.yaml", [*tiny, f"output_dir={tmp_path / name}"]
        )
        rewards = [*config.rewards, Reward(name="tests.support.hooks:noisy")]
        configs.append(config.model_copy(update={"rewards": rewards}))
    for history, metric in zip(
        run_ranks(1, train_watched, *configs)[0], shown.values(), strict=True
    ):
        assert metric in history.metrics[0]
        assert history.metrics[0]["grad_norm"] > 0


def test_routes_in_vllms_encoding(tiny_model, prompts, tmp_path):
    with stand_in.serving("vllm", tiny_model("mixtral")) as url:
        rollout = {"source": "vllm", "urls": [url], "replay_routing": True}
        config = sampling_config(tiny_model("mixtral"), prompts, tmp_path, rollout=rollout)
        (steps,) = run_ranks(1, megatron_rl.train, config)
    assert [step["routing_mismatch_ratio"] for step in steps] == [0] * 3


def test_a_sum_that_an_empty_rank_leaves_unused_hangs_nobody(tiny_model, rollout_file, tmp_path):
    settings = {"loss": {"policy": f"{OWN}leaves_a_sum_unused"}, "parallel": {"tensor": 2}}
    check_runs(
        2, file_config(tiny_model(), rollout_file("sparse"), tmp_path, **settings), deadline=60
    )


def _trained_tokens(*configs):
    return [[step["trainable_tokens"] for step in megatron_rl.train(each)] for each in configs]


def test_what_a_teacher_trains_does_not_depend_on_the_step(tiny_model, tmp_path):
    """Of a file with rewards, not what is unscored, and never an id that only pads the policy."""
    student = models.save("llama", tmp_path / "student", vocab_size=128)
    rows = [
        {"group_id": group, "prompt_ids": [5], "response_ids": [token], "reward": reward}
        for group, token, reward in [(0, 6, 1), (0, 7, 0), (0, 120, 0), (1, 6, None), (1, 7, None)]
    ]
    configs = [
        file_config(
            student,
            rollouts.write(tmp_path / "rows.jsonl", rows),
            tmp_path / str(size),
            rollout={"groups_per_step": size},
            off_policy_correction={},
            distillation={"teacher": str(tiny_model())},
        )
        for size in (1, 2)
    ]
    assert run_ranks(1, _trained_tokens, *configs)[0] == [[2, 0], [2]]


def test_an_own_advantage_sees_an_environments_reward(tiny_model, prompts, tmp_path):
    def names(rewards, scores):
        assert set(scores) == {"share_of_letters", "episode"}
        assert (scores["episode"] + scores["share_of_letters"] == rewards).all()
        return rewards

    rollout = {"environment": "tests.support.hooks:Echo", "max_turns": 1}
    config = sampling_config(
        tiny_model(),
        prompts,
        tmp_path,
        rollout=rollout,
        advantage={"estimator": names},
        train={"steps": 1},
    )
    assert run_ranks(1, megatron_rl.train, config)[0][0]["grad_norm"] > 0
