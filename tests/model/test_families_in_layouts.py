"""Every family in every layout, in full and with LoRA. The README's table is made from this."""

import pytest

from megatron_rl.config import ParallelConfig
from megatron_rl.model.architecture import Architecture
from megatron_rl.model.families import FAMILIES
from megatron_rl.model.layout import check_layout
from megatron_rl.parallel.world import joined_job
from megatron_rl.runtime.errors import UserError
from tests.support import faults, models
from tests.support.commands import ROOT
from tests.support.compare import assert_matches_oracle, check_runs
from tests.support.ranks import run_ranks
from tests.support.runs import file_config, train_watched

DESIGNS = [
    *("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe"),
    *("qwen3_5", "qwen3_5_moe", "glm4_moe", "deepseek_v3", "gpt_oss", "gemma3"),
]
# On four ranks. A dense model has no `expert`, and takes TP also without SP.
LAYOUTS = [
    {"tensor": 2, "context": 2, "expert": 2, "recompute": "selective"},
    {"pipeline": 2, "expert": 2, "recompute": "full"},
]
COLUMNS = {"TP, SP": "tensor", "PP": "pipeline", "CP": "context", "EP": "expert"}


def layouts_of(design):
    if Architecture.of(models.config(design)).experts:
        return LAYOUTS
    return [LAYOUTS[0] | {"expert": 1}, LAYOUTS[1] | {"expert": 1, "tensor": 2, "sequence": False}]


@pytest.mark.parametrize("design", DESIGNS)
def test_every_gradient_is_transformers(design, tiny_model, tiny_adapter, rollout_file, tmp_path):
    """The responses of a group branch from one another, and one is the start of another."""
    inputs = tiny_model(design), rollout_file("single_turn", design)
    lora = {"model": {"lora": {"path": tiny_adapter(design)}}, "loss": {"kl_coef": 0.3}}
    configs = [
        file_config(
            *inputs,
            tmp_path / f"{number}-{name}",
            parallel=layout,
            train={"steps": 2, "micro_batch_tokens": 64},
            **changes,
        )
        for number, layout in enumerate(layouts_of(design))
        for name, changes in (("full", {}), ("lora", lora))
    ]
    check_runs(4, *configs)


def test_critics_and_replayed_routes(tiny_model, tiny_adapter, rollout_file, tmp_path):
    """Under LoRA the reference has the policy's own routers, and must still route freely."""

    def config(design, is_lora, **changes):
        inputs = tiny_model(design), rollout_file("replayed", design)
        if is_lora:
            changes |= {"model": {"lora": {"path": tiny_adapter(design)}}, "loss": {"kl_coef": 0.3}}
        settings = {"parallel": layouts_of(design)[is_lora] | {"context": 1, "pipeline": 1}}
        return file_config(*inputs, tmp_path / f"{design}-{is_lora}", **settings | changes)

    ppo, replay = {"advantage": {"estimator": "gae"}}, {"rollout": {"replay_routing": True}}
    check_runs(
        2,
        config("gemma3", False, **ppo),
        config("qwen3_5", True, **ppo),
        config("deepseek_v3_small", False, **ppo, parallel={"tensor": 2}),
        config("gpt_oss", True, **ppo | replay),
        config("glm4_moe", True, **replay),
    )


def _train_with_each(planted, configs):
    with joined_job():
        histories = []
        for fault, config in zip(planted, configs, strict=True):
            with fault():
                histories += train_watched(config)
        return histories


def test_a_planted_leak_between_siblings_is_caught(tiny_model, rollout_file, tmp_path):
    inputs, planted = (
        (tiny_model("qwen3_5"), rollout_file("single_turn", "qwen3_5")),
        faults.OF_RECURRENT_LAYERS,
    )
    configs = [file_config(*inputs, tmp_path / f.__name__, train={"steps": 2}) for f in planted]
    (histories,) = run_ranks(1, _train_with_each, planted, configs)
    for history, config in zip(histories, configs, strict=True):
        with pytest.raises(AssertionError, match="gradients of update 1"):
            assert_matches_oracle(history, config)


def test_a_layout_that_cuts_within_a_head_of_deltanet_is_refused():
    model = Architecture.of(models.config("qwen3_5"))
    with pytest.raises(UserError, match=r"context 4 does not divide the 4 key heads.*context=2"):
        check_layout(ParallelConfig(tensor=2, context=4), model, 8)


def test_the_readme_has_the_table_of_what_is_tested_here():
    families = {design: FAMILIES[models.DESIGNS[design][0]] for design in DESIGNS}
    assert {each.title for each in families.values()} == {each.title for each in FAMILIES.values()}
    rows = [["family", "`model_type`", *COLUMNS, "recomputation", "LoRA"], ["---"] * 8]
    for design, family in families.items():
        tested = [
            any(each.get(key, 1) > 1 for each in layouts_of(design)) for key in COLUMNS.values()
        ]
        types = ", ".join(f"`{name}`" for name in family.model_types)
        rows.append(
            [family.title, types, *("yes" if each else "-" for each in [*tested, True, True])]
        )
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    assert table in (ROOT / "README.md").read_text(), f"README.md must have this:\n{table}"
