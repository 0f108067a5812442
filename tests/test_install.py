"""The package works when installed outside the checkout, and says which extra a feature needs."""

import shutil
import sys
from unittest import mock

import pytest

from megatron_rl import UserError
from megatron_rl.checkpoint.convert import convert
from megatron_rl.rollout.builtin_rewards import math
from megatron_rl.sources.prompt_rows import PromptRows
from tests.support import commands


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_the_quick_start_comes_with_the_package(form, tiny_model, tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    commands.run("git", "clone", "--quiet", commands.ROOT, source)
    package = f"git+file://{source}"
    if form != "git":
        commands.run(
            sys.executable, "-m", "build", f"--{form}", "--outdir", tmp_path / "dist", source
        )
        (package,) = (tmp_path / "dist").iterdir()
    commands.run(
        sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, package
    )
    shutil.rmtree(source)

    script = f"""
        cd {tmp_path}
        python -c "import megatron_rl; print(megatron_rl.__file__)"
        site/bin/megatron-rl train quickstart model.path={tiny_model()} train.steps=1
        site/bin/megatron-rl report runs/quickstart
    """
    assert commands.run("bash", "-ec", script, PYTHONPATH=str(site)).stdout.startswith(str(site))
    assert "Held-out reward" in (tmp_path / "runs/quickstart/report.html").read_text()


def test_each_optional_feature_says_what_to_install(tiny_model, tmp_path):
    (tmp_path / "latest").touch()
    features = [
        ("data", lambda: PromptRows(str(tmp_path), "train", "prompt")),
        ("math", lambda: math([], [])),
        (
            "deepspeed",
            lambda: convert(str(tmp_path), tmp_path / "out", "hf", str(tiny_model()), trust=True),
        ),
    ]
    absent = dict.fromkeys(["datasets", "math_verify", "deepspeed.utils.zero_to_fp32"])
    for extra, use in features:
        with (
            mock.patch.dict(sys.modules, absent),
            pytest.raises(UserError, match=f"install the `{extra}` extra"),
        ):
            use()
