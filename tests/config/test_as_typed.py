"""Check that a config's values are read as they were typed, also after a run has saved them."""

import pytest

from megatron_rl import Config, UserError, load_config
from megatron_rl.config.saved import describe_changes, settings_of
from megatron_rl.monitor.record import RunRecord

BASE = "output_dir: out\nrewards: [exact_match]\n"
MODEL = "model: {path: m}\n"
DATA = "data: {path: p}\n"
STALE = "rollout={source: vllm, max_staleness: 1}"


@pytest.fixture
def load(tmp_path):
    """Return a function that loads `BASE` followed by some YAML text, with overrides."""

    def load_text(text=MODEL + DATA, *overrides):
        (tmp_path / "c.yaml").write_text(BASE + text)
        return load_config(tmp_path / "c.yaml", [f"output_dir={tmp_path}", *overrides])

    return load_text


def saved_and_loaded(config, *overrides):
    """Save a config as a run does, and load that file again with overrides."""
    RunRecord(config, 0, finished=False).close()
    return load_config(config.output_dir / "config.yaml", overrides)


def test_lora_without_a_value_is_refused_and_both_alternatives_are_named(load):
    text = DATA + "model:\n  path: m\n  lora:\n"
    with pytest.raises(UserError, match=r"line 6: `model.lora` .*`lora: \{\}`.*`lora: null`"):
        load(text)
    assert load(text.replace("lora:", "lora: {}")).model.lora.rank == 16
    assert load(text, "model.lora.rank=8").model.lora.rank == 8
    assert load(text, "model.lora=null").model.lora is None
    assert saved_and_loaded(load(text.replace("lora:", "lora: null"))).model.lora is None


@pytest.mark.parametrize(
    ("text", "override", "error"),
    [
        ("", "model.lora=", "`lora: {}`"),
        ("", "model.lora.path=", "`model.lora.path` has no value"),
        ("", "train.steps=", "`train.steps` has no value"),
        ("rollout:\n  agent:\n", "seed=0", "line 6: `rollout.agent` has no value"),
        ("off_policy_correction: {tis_ratio_type: }", "seed=0", "tis_ratio_type` has no value"),
        ("", "rewards=[{regex: {pattern: a, weight:0.5}}]", "a space after the colon"),
        ("", "data.chat_template_kwargs={enable_thinking: }", "enable_thinking` has no value"),
        ("", r'data.system_prompt="Use \boxed{}"', r"reads `\b` as a control character"),
        ("", r'rewards=[{regex: {pattern: "\frac"}}]', r"reads `\f` as a control character"),
        ("loss: {kl_coef: yes}", "seed=0", "loss.kl_coef: must be a number, not true"),
        ("train: {max_minutes: 3:50:00}", "seed=0", "train.max_minutes: should be a valid number"),
        ("rollout: {stop: [no]}", "seed=0", "put it in quotes"),
    ],
)
def test_a_value_that_yaml_would_silently_change_is_refused(text, override, error, load):
    with pytest.raises(UserError) as raised:
        load(MODEL + DATA + text, override)
    assert error in str(raised.value)


def test_a_heading_and_a_functions_name_may_stand_alone(load):
    config = load(MODEL + DATA + "optimizer:\nrollout:\n  filters:\n    - mask_truncated:\n")
    assert config == load(MODEL + DATA + "rollout: {filters: [mask_truncated]}")


def test_text_and_numbers_are_read_as_typed(load):
    config = load(
        "model: {path: 2024_01, lora: None}\nseed: &n 010\nrollout: {stop: [1., 1e5, None, *n]}\n"
        "data: {path: 1.10, system_prompt: None, eval_path: {2.50: 2024-01-01}}"
    )
    assert (config.model.path, config.model.lora, config.seed) == ("2024_01", None, 10)
    assert config.rollout.stop == ["1.", "1e5", "None", "010"]
    assert (config.data.path, config.data.system_prompt) == ("1.10", None)
    assert config.data.eval_path == {"2.50": "2024-01-01"}
    assert saved_and_loaded(config) == config


@pytest.mark.parametrize(
    "text",
    ["Follow rule #1", "Answer: briefly", "# Role\nA poet", "a\nb", "Role: poet. Form: a sonnet"],
)
def test_a_text_override_keeps_hashes_colons_and_line_breaks(text, load):
    assert load(MODEL + DATA, f"data.system_prompt={text}").data.system_prompt == text


def test_an_override_can_hold_an_unquoted_chat_template(load):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    config = load(MODEL + DATA, f"data.chat_template_kwargs.chat_template={template}")
    assert config.data.chat_template_kwargs == {"chat_template": template}


def test_a_credential_that_was_not_saved_is_not_passed_on_as_its_placeholder(load):
    config = load(MODEL + DATA, "rewards=[{grade: {headers: {Authorization: abc}}}]")
    assert config.rewards[0].find({"grade": len}, "reward") is len
    with pytest.raises(UserError, match="the reward grade has an option that is `<hidden>`"):
        saved_and_loaded(config).rewards[0].find({"grade": len}, "reward")


def test_a_saved_config_loads_as_it_was_saved_until_it_is_edited(load):
    values = load().model_dump() | {"data": {"path": "None", "system_prompt": "\boxed"}}
    config = Config.model_validate(values)
    assert saved_and_loaded(config) == config
    path = config.output_dir / "config.yaml"
    RunRecord(load(), 0, finished=False).close()
    path.write_text(path.read_text().replace("lora: null", "lora:"))
    with pytest.raises(UserError, match=r"`model\.lora` has no value"):
        load_config(path)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([STALE], "token"),
        ([STALE, "rollout.source=sglang", "loss={policy: dppo, anchor: old}"], "token"),
        ([STALE, "off_policy_correction.tis_ratio_type=null"], None),
        ([STALE, "off_policy_correction.tis_ratio_type=sequence"], "sequence"),
        ([STALE, "off_policy_correction.token_mask_eps_high=0.3"], None),
        ([STALE, "loss.anchor=rollout"], None),
        ([STALE, "loss.policy=dppo"], None),
        ([STALE, "loss.policy=sft"], None),
        ([STALE, "rollout={source: file, path: x, max_staleness: 1}", "rewards=[]", "data="], None),
        (["rollout.source=vllm"], None),
    ],
)
def test_stale_samples_from_servers_are_corrected_by_default(overrides, expected, load):
    config = load(MODEL + DATA, *overrides)
    for version in (config, saved_and_loaded(config), Config.model_validate(dict(config))):
        assert version.off_policy_correction.tis_ratio_type == expected


def test_staleness_that_is_added_to_a_saved_config_is_corrected_too(load):
    original = load(MODEL + DATA, "rollout.source=vllm")
    resumed = saved_and_loaded(original, "rollout.max_staleness=1")
    changes = list(describe_changes(settings_of(original), settings_of(resumed)))
    assert "off_policy_correction.tis_ratio_type was None and is now token" in changes
