"""The examples of own loops are short, learn on the real SmolLM2, and agree with `train`."""

import sys

import pytest

import megatron_rl
from tests.support import commands, rollouts
from tests.support.compare import UPDATE_TOLERANCE, assert_tensors_match
from tests.support.hooks import share_of_letters
from tests.support.own_loops import EXAMPLES, example, final_reward, run_script, tiny_grpo
from tests.support.ranks import run_ranks
from tests.support.runs import OPTIMIZER, read_metrics, read_model_weights, read_weights

ROWS = [{"prompt": [{"role": "user", "content": "q" * length}]} for length in range(1, 13)]


def test_each_example_has_under_50_lines():
    lengths = {path.stem: len(path.read_text().splitlines()) for path in EXAMPLES.glob("*.py")}
    assert lengths.keys() == {"grpo", "expert_iteration", "nim"}
    assert max(lengths.values()) < 50


def _grpo_by_hand(_, settings):
    grpo = example("grpo")
    grpo.reward = lambda sample, _: share_of_letters([[{"content": sample.metadata["text"]}]])[0]
    with megatron_rl.Trainer(settings) as trainer:
        for start in range(0, len(ROWS), 4):
            grpo.grpo_step(trainer, ROWS[start : start + 4])
        trainer.export(settings["output_dir"] / "hf")


def test_grpo_by_hand_gives_the_weights_of_train(tiny_model, tmp_path):
    """The same prompts get the same seeds, so both runs also sample the same responses."""
    settings = {
        "model": {"path": tiny_model()},
        # A random model seldom ends a response by itself, and the example masks the others.
        "rollout": {"max_new_tokens": 8, "stop": list("abcdefghij")},
        "optimizer": OPTIMIZER,
    }
    run_script(2, _grpo_by_hand, settings | {"output_dir": tmp_path / "own"})
    settings["rollout"] |= {"groups_per_step": 4, "filters": ["mask_truncated"]}
    settings |= {
        "output_dir": tmp_path / "train",
        "data": {"path": rollouts.write(tmp_path / "prompts.jsonl", ROWS), "shuffle": False},
        "rewards": ["tests.support.hooks:share_of_letters"],
    }
    run_ranks(1, megatron_rl.train, settings)

    start = read_model_weights(tiny_model())
    own, expected = (
        {name: weight.double() - start[name] for name, weight in read_weights(folder).items()}
        for folder in (tmp_path / "own", tmp_path / "train")
    )
    assert_tensors_match(own, expected, "change of the weights", UPDATE_TOLERANCE)
    steps = zip(read_metrics(tmp_path / "own"), read_metrics(tmp_path / "train"), strict=True)
    for step, expected_step in steps:
        assert step["grad_norm"] > 0
        assert 0 < step["truncated_ratio"] < 1
        for name in ("reward_mean", "kept_tokens", "grad_norm", "entropy"):
            assert step[name] == pytest.approx(expected_step[name], rel=1e-5)


def run_example(name, folder):
    """Run an example as a user would, in an empty folder, and return what it printed."""
    return commands.run("env", f"--chdir={folder}", sys.executable, EXAMPLES / f"{name}.py").stdout


@pytest.mark.slow
def test_grpo_by_hand_learns_the_quick_starts_task(tmp_path):
    printed = run_example("grpo", tmp_path)
    assert "held-out reward before: 0.4" in printed
    assert final_reward(printed) > 0.9


@pytest.mark.slow
def test_expert_iteration_learns_the_quick_starts_task(tmp_path):
    assert final_reward(run_example("expert_iteration", tmp_path)) > 0.8


@pytest.mark.slow
def test_self_play_finds_the_winning_moves_of_nim(tmp_path):
    """Taking 2 of 5 stones beats taking 1 only once the other player has learnt to play too."""
    assert "from 1, 2, 4 and 5 stones it takes 1 2 1 2" in run_example("nim", tmp_path)


@pytest.mark.slow
def test_the_grpo_example_runs_in_a_notebook_on_two_ranks(tiny_model, tmp_path):
    import nbclient
    import nbformat

    cells = [
        tiny_grpo(tiny_model(), tmp_path).replace("Trainer(CONFIG)", "Trainer(CONFIG, nproc=2)"),
        "import psutil, sys; print(psutil.Process().children(), 'torch' in sys.modules)",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.NotebookClient(notebook, timeout=300).execute(env=commands.environment())
    training, afterwards = ("".join(part.text for part in cell.outputs) for cell in notebook.cells)
    assert "on DP 2" in training
    assert "step 2: reward" in training
    assert (tmp_path / "model" / "config.json").exists()
    assert afterwards == "[] False\n"


@pytest.mark.slow
def test_under_torchrun_the_script_runs_once(tiny_model, tmp_path):
    script = tmp_path / "grpo.py"
    script.write_text(tiny_grpo(tiny_model(), tmp_path / "run") + "print('the end')\n")
    printed = commands.run(*commands.TORCHRUN, "--standalone", "--nproc-per-node=2", script).stdout
    assert "on DP 2" in printed
    assert printed.count("step 2: reward") == printed.count("the end") == 1
