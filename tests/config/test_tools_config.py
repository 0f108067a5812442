"""How `rollout.tools` and `rollout.environment_factory` are read, saved and refused."""

import pytest

from megatron_rl.config.loading import QUICKSTART, load_config
from megatron_rl.runtime.errors import UserError
from tests.support.commands import write_config


@pytest.mark.parametrize(
    ("overrides", "error"),
    [
        (["rollout={tools: ['a.py:f'], agent: 'a.py:g'}"], "rollout.tools and rollout.agent"),
        (["rollout.tools=[{'a.py:f': {k: 1}}]"], "cannot have options"),
        (["rollout.tools=a.py:f", "rewards=[]"], "at least one reward"),
        (["rollout.max_completion_tokens=9"], "max_completion_tokens needs rollout.tools"),
        (["rollout.environment_factory={}"], "names no environment"),
        (["rollout.environment_factory={a: 'a.py:A'}", "data.path=null"], "data.path must name"),
        (
            ["rollout.environment_factory=a.py:A", "data.path=null", "train.steps=null"],
            "train.steps must be set",
        ),
    ],
)
def test_conflicting_settings_are_refused(overrides, error):
    with pytest.raises(UserError, match=error):
        load_config(QUICKSTART, overrides)


@pytest.mark.parametrize(
    ("text", "factories"),
    [
        ("a.py:A", {None: ("a.py:A", {})}),
        ("{'a.py:A': {url: u}}", {None: ("a.py:A", {"url": "u"})}),
        ("{name: 'a.py:A'}", {"name": ("a.py:A", {})}),
        ("{'v:1': 'a.py:A'}", {"v:1": ("a.py:A", {})}),
        ("{a: {'a.py:A': {url: u}}, b: 'b:B'}", {"a": ("a.py:A", {"url": "u"}), "b": ("b:B", {})}),
    ],
)
def test_each_form_of_a_factory_is_read_and_saved(text, factories, tmp_path):
    config = load_config(QUICKSTART, [f"rollout.environment_factory={text}"])
    found = config.rollout.toolkit.factories
    assert {name: (hook.name, hook.options) for name, hook in found.items()} == factories
    assert load_config(write_config(config, tmp_path / "config.yaml")) == config
