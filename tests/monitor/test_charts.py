"""Which charts the report draws, and their axes."""

import itertools
import math
import re
from decimal import Decimal

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import megatron_rl
from megatron_rl.monitor import curves
from megatron_rl.monitor.axes import format_number, step_axis, value_axis
from megatron_rl.monitor.report import write_report
from tests.support.reports import HOSTILE, browser_page, record_run
from tests.support.runs import TOKEN_MASK

FINITE = st.floats(allow_nan=False, allow_infinity=False)


def charts_of(**runs):
    """Return the charts of runs with the given rows of metrics, by their titles."""
    return {chart.title: chart for section in curves.sections(runs).values() for chart in section}


def labels_of(axis):
    """Return the labels of an axis's ticks, separated by spaces."""
    return " ".join(axis.labels.values())


@pytest.mark.parametrize(
    ("lowest", "highest", "labels"),
    [
        (0.174, 0.969, "0.2 0.4 0.6 0.8 1.0"),
        (-0.0354, 0.263, "-0.1 0 0.1 0.2 0.3"),
        (-0.01, 1.02, "0 0.5 1.0"),
        (1e-6, 3e-6, "1e-6 1.5e-6 2e-6 2.5e-6 3e-6"),
        (1e5, 2e6, "0 0.5M 1M 1.5M 2M"),
        (900, 2400, "1,000 1,500 2,000 2,500"),
        (-3, -3, "-3 -2 -1 0"),
        (0.9999999, 1.0000001, "0 0.5 1.0"),
        (0, 0, "0 0.2 0.4 0.6 0.8 1.0"),
    ],
)
def test_values_get_round_ticks(lowest, highest, labels):
    assert labels_of(value_axis(lowest, highest)) == labels


@given(FINITE, FINITE)
@example(-1.7e308, 1.7e308)
@example(0, 5e-324)
@example(-1.0002e-100, -1e-100)
def test_any_finite_values_lie_on_an_axis_with_a_few_short_and_exact_labels(first, second):
    axis = value_axis(min(first, second), max(first, second))
    assert 0 <= axis.position(first) <= 100
    assert 0 <= axis.position(second) <= 100
    assert 3 <= len(axis.labels) <= 7
    for tick, label in axis.labels.items():
        assert len(label) <= 13
        plain = label.translate(str.maketrans({",": "", "k": "e3", "M": "e6", "G": "e9"}))
        assert Decimal(plain) == tick


@pytest.mark.parametrize(
    ("first", "last", "labels"),
    [
        (0, 0, "0 1"),
        (1, 1, "0 1"),
        (1, 3, "1 2 3"),
        (1, 16, "0 5 10 15"),
        (1, 3000, "0 1k 2k 3k"),
        (1, 1_000_000, "0 500k 1,000k"),
        (100_001, 100_010, "100,000 100,005 100,010"),
    ],
)
def test_steps_get_ticks_at_whole_steps(first, last, labels):
    axis = step_axis(first, last)
    assert labels_of(axis) == labels
    assert 0 <= axis.position(first) <= axis.position(last) <= 100


def test_numbers_are_short_at_every_size():
    values = [0.0, -0.25, 1 / 3, 100, 999.9, 1234567, 1.5e-6, 2.5e9, None]
    texts = ["0", "-0.25", "0.333", "100", "1,000", "1,234,567", "1.5e-6", "2.5e9", "not finite"]
    assert list(map(format_number, values)) == texts


def test_each_reward_function_eval_set_and_exit_status_is_plotted_and_runs_share_axes():
    held_out = {"eval/aime/reward_mean": 0.5, "eval/aime/pass@1": 0.5, "eval/aime/pass@2": 0.75}
    initial = {name.replace("aime/", "aime/initial_"): 0.25 for name in held_out}
    first = {"step": 1, "reward/judge": 2, "eval/reward/reward_mean": 1, "exit_status/Timeout": 3}
    rows = [first | initial, {"step": 2, "reward/judge": 4, "tokens/sampled": 9} | held_out]

    alone = charts_of(a=rows)
    assert {title: (chart.steps, chart.values) for title, chart in alone.items()} == {
        "Reward: judge": ((1, 2), (2, 4)),
        "Held-out reward: aime": ((0, 2), (0.25, 0.5)),
        "Held-out pass@k: aime": ((0, 2), (0.25, 0.75)),
        "Exit statuses": ((1, 2), (0, 3)),
    }
    totals = {"step": 1, "eval/reward_mean": 0, "eval/pass@1": 0, "eval/passkey/prompts": 500}
    assert list(charts_of(a=[totals | {"tokens/sampled": 9}])) == ["Held-out reward"]
    both = charts_of(other=[{"step": 9, "reward/judge": -1}], a=rows)
    assert (both["Reward: judge"].steps, both["Reward: judge"].values) == ((1, 9), (-1, 4))
    assert [(line.label, line.colour) for line in both["Held-out reward: aime"].lines] == [("a", 1)]


def test_metrics_with_nothing_to_show_are_left_out_but_a_reward_of_zero_is_not():
    dull = {"staleness": 0, "token_mask_ratio": 0.0, "turns_mean": 1.0, "lr": 0.1, "kl": None}
    rows = [dull | {"step": step, "reward_mean": 0, "clip_ratio": step / 10} for step in (1, 2)]
    alone = charts_of(a=rows)
    assert list(alone) == ["Reward", "Share of tokens"]
    assert [line.label for line in alone["Share of tokens"].lines] == ["clipped"]

    both = charts_of(a=rows, b=[{"step": 1, "staleness": 2, "lr": 0.5}])
    assert list(both) == ["Reward: mean", "Share of tokens: clipped", "Staleness, in steps"]
    assert [line.last for line in both["Staleness, in steps"].lines] == [0, 2]

    rows[1] |= {"turns_mean": 1.5, "lr": 0.05}
    assert charts_of(a=rows).keys() - alone.keys() == {"Turns per episode", "Learning rate"}


def test_held_out_loss_and_dpo_metrics_are_plotted_from_before_training():
    metrics = {"dpo/accuracy": 0.5, "dpo/margin": 2, "loss": 0.6}
    held_out = {f"eval/{name}": value for name, value in metrics.items()}
    initial = {f"eval/initial_{name}": 0.1 for name in metrics}
    rows = [{"step": 1} | metrics | initial, {"step": 2, "eval/math/loss": 1} | metrics | held_out]
    assert {title: chart.steps for title, chart in charts_of(a=rows).items()} == {
        "DPO accuracy": (1, 2),
        "Held-out DPO accuracy": (0, 2),
        "DPO margin": (1, 2),
        "Held-out DPO margin": (0, 2),
        "Loss": (1, 2),
        "Held-out loss": (0, 2),
        "Held-out loss: math": (2, 2),
    }


def test_a_value_that_is_not_finite_breaks_the_line():
    losses = [4, 2, None, 1, math.inf, math.nan]
    rows = [{"step": step, "loss": loss} for step, loss in enumerate(losses, 1)]
    (line,) = charts_of(a=rows)["Loss"].lines
    assert line.segments == [[(0, 100), (20, 33.3)], [(60, 0)]]
    assert line.last is None


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "mask"), [("token", "geometric"), ("sequence", "product")])
def test_no_metric_that_a_trainer_logs_by_itself_is_taken_for_the_users(
    weights, mask, tiny_model, tmp_path
):
    correction = {"tis_ratio_type": weights, "sequence_mask_metric": mask}
    config = {
        "output_dir": tmp_path,
        "model": {"path": tiny_model()},
        "loss": {"kl_coef": 0.1},
        "off_policy_correction": TOKEN_MASK | correction | {"outlier_token_is_threshold_high": 9},
    }
    with megatron_rl.Trainer(config) as trainer:
        for loss in (None, "dpo"):
            (group,) = trainer.sample(["abc"], n=2, max_new_tokens=3)
            for reward, sample in enumerate(group):
                sample.reward = sample.advantages = float(reward)
            trainer.forward_backward([group], loss=loss)
            names = trainer.optim_step().keys() - {"step"}
            assert curves.users_metrics([[*names, "win_rate"]]) == ["win_rate"]


def test_the_report_of_a_users_loop_plots_its_metrics_and_has_no_empty_section(
    tiny_model, tmp_path
):
    config = {"output_dir": tmp_path, "model": {"path": tiny_model()}}
    with megatron_rl.Trainer(config | {"off_policy_correction": TOKEN_MASK}) as trainer:
        trainer.log({"eval/pass@1": 0})
        (group,) = trainer.sample(["abc"], n=2, max_new_tokens=3)
        trainer.forward_backward(group, loss="sft")
        trainer.optim_step()
        trainer.log({"win_rate": 0.4})
    page = write_report(tmp_path).read_text()
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert headings == ["Your metrics", "Episodes", "Training", "Time per step"]
    own_section = page.partition("<h2>Episodes")[0]
    assert re.findall('aria-label="(.*?)"', own_section) == ["eval/pass@1", "win_rate"]
    assert "your own training loop · 1 step<" in page


@pytest.mark.slow
@pytest.mark.parametrize("first_step", [1, 100_001])
def test_in_a_browser_no_label_is_cut_off_or_covers_another(tmp_path, first_step):
    metrics = {
        "tiny": [-1.0001e-12, -1.0005e-12] * 15,
        "huge": [-1e308, 1e308] * 15,
        "millions": [1e6, 2.4e6] * 15,
        "constant": [3] * 30,
        "single": [None] * 29 + [0.7],
        HOSTILE: [1, math.nan] * 15,
    }
    report = write_report(record_run(tmp_path / "run", metrics, first_step))
    with browser_page() as page:
        page.goto(report.as_uri())
        assert page.locator("script, img").count() == 0
        # At a width of 620 pixels there are two columns of the narrowest charts.
        for width in (320, 620, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            figures = page.locator("figure").evaluate_all(
                "all => all.map(figure => [figure, ...figure.querySelectorAll('text')]"
                ".map(element => element.getBoundingClientRect().toJSON()))"
            )
            assert len(figures) == len(metrics)
            for figure, *labels in figures:
                for label in labels:
                    assert figure["left"] <= label["left"] < label["right"] <= figure["right"]
                    assert figure["top"] <= label["top"] < label["bottom"] <= figure["bottom"]
                for one, other in itertools.combinations(labels, 2):
                    across = min(one["right"], other["right"]) - max(one["left"], other["left"])
                    down = min(one["bottom"], other["bottom"]) - max(one["top"], other["top"])
                    assert across <= 0 or down <= 0
