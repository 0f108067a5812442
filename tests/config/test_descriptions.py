"""Check that each config key's description stands alone, and that docstring examples are true."""

import doctest
import re

import pytest

from megatron_rl import AdvantageConfig, Config, LossConfig, OffPolicyCorrection, load_config
from megatron_rl.config.section import types_in
from megatron_rl.config.settings import SETTINGS, is_section

# These sections have the keys of a top-level section.
REPEATED_SECTIONS = ("critic.optimizer.", "tasks.NAME.data.", "tasks.NAME.rollout.")


def descriptions(section=Config, prefix=""):
    """Yield the dotted name and the description of every key and section."""
    for name, field in section.model_fields.items():
        yield prefix + name, " ".join((field.description or "").split())
        inner_prefix = "tasks.NAME." if name == "tasks" else f"{prefix}{name}."
        if inner_prefix not in REPEATED_SECTIONS:
            for subsection in filter(is_section, types_in(field.annotation)):
                yield from descriptions(subsection, inner_prefix)


def faults_of(key, description):
    """Yield the reasons why a description would not make sense to someone who reads only it."""
    # The key is the subject, and a verb such as "is", "sets" or "chooses" follows it.
    if not re.match(rf"`{re.escape(key)}` [a-z]+s ", description):
        yield "does not open with the key and a verb"
    if not description.endswith("."):
        yield "does not end a sentence"
    section = key.rpartition(".")[0]
    for name in re.findall(r"`([a-z_.]+)(?:: [^`]*)?`", description):
        if name in SETTINGS:
            continue
        if f"{section}.{name}" in SETTINGS and f"`{name}`" not in choices_of(key):
            yield f"does not name `{name}` in full"
        if "." in name and name.partition(".")[0] in SETTINGS:
            yield f"names the unknown key `{name}`"


def choices_of(key):
    """Return the text of a key's type, with its named values in backticks."""
    section = Config
    *parents, name = key.split(".")
    for parent in parents:
        (section,) = filter(is_section, types_in(section.model_fields[parent].annotation))
    return str(section.model_fields[name].annotation).replace("'", "`")


def test_every_key_and_section_is_described_in_whole_sentences():
    described = dict(descriptions())
    assert set(described) == {key for key in SETTINGS if not key.startswith(REPEATED_SECTIONS)}
    faults = [(key, fault) for key, text in described.items() for fault in faults_of(key, text)]
    assert faults == []


@pytest.mark.parametrize(
    ("description", "fault"),
    [
        ("", "does not open"),
        ("Likewise, for the others.", "does not open"),
        ("Of each matrix's update.", "does not open"),
        ("`optimizer.min_lr` for the schedule.", "does not open"),
        ("`optimizer.min_lr` is the last rate", "does not end"),
        ("`optimizer.min_lr` is at most `lr`.", "does not name `lr` in full"),
        ("`optimizer.min_lr` is at most `optimizer.rate`.", "names the unknown key"),
    ],
)
def test_a_description_that_does_not_stand_alone_is_caught(description, fault):
    assert any(found.startswith(fault) for found in faults_of("optimizer.min_lr", description))


@pytest.mark.parametrize(
    "public", [Config, load_config, LossConfig, AdvantageConfig, OffPolicyCorrection]
)
def test_the_example_in_a_public_docstring_gives_what_it_shows(public):
    name = public.__name__
    example = doctest.DocTestParser().get_doctest(public.__doc__, {name: public}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted
    assert not failed
