"""The manual is current, and its commands and snippets work."""

import pkgutil
import re
import sys

import pytest
import yaml

import megatron_rl
from megatron_rl.config.loading import QUICKSTART
from tests.support import commands
from tests.support.commands import ROOT
from tests.support.models import SMOLLM
from tests.support.runs import merge
from tools import config_docs

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(*languages):
    """Each block's language, its attributes and its text, in the manual's order."""
    for page in PAGES:
        for language, attributes, text in re.findall(
            r"^```(\w+)([^\n]*)\n(.*?)^```", page.read_text(), re.M | re.S
        ):
            if language in languages:
                yield language, dict(re.findall(r'(\w+)="(.*?)"', attributes)), text


def test_the_configuration_page_is_the_schemas():
    assert config_docs.PAGE.read_text() == config_docs.page(), "run tools/config_docs.py"


def test_links_and_named_files_exist():
    for page in PAGES:
        text = page.read_text()
        for target, anchor in re.findall(r"\]\((?!https://)([^)#]+)#?([^)]*)\)", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            assert (
                not anchor
                or f"# {anchor.replace('-', ' ')}" in (page.parent / target).read_text().lower()
            )
        for path in re.findall(r"\b(?:configs|examples|launch|tests|tools)/[\w/]+\.\w+", text):
            assert (ROOT / path).exists(), f"{page.name}: {path}"


def test_the_functions_that_the_architecture_follows_exist():
    page = (ROOT / "docs" / "architecture.md").read_text()
    named = re.findall(r"`([\w.]+)` in\s+`([\w/]+)\.py`", page)
    assert len(named) > 12
    for name, path in named:
        assert pkgutil.resolve_name(f"megatron_rl.{path.replace('/', '.')}:{name}")


def test_every_public_name_is_described():
    page = (ROOT / "docs" / "library.md").read_text()
    assert not [name for name in megatron_rl.__all__ if f"`{name}" not in page]


def test_yaml_is_valid_and_excerpts_are_verbatim():
    for _, _, text in blocks("yaml"):
        megatron_rl.Config.model_validate(
            merge(yaml.safe_load(QUICKSTART.read_text()), yaml.safe_load(text))
        )
    for _, attributes, text in blocks("python"):
        if "excerpt" in attributes:
            source = {
                line.strip() for line in (ROOT / attributes["excerpt"]).read_text().splitlines()
            }
            assert {line.strip() for line in text.splitlines()} <= source


@pytest.mark.slow
def test_commands_and_snippets_run(tiny_model, tmp_path):
    """With a tiny model in SmolLM2's place. The learning tests run the real one."""
    model = f"model.path={tiny_model()} train.steps=1"
    for language, attributes, text in blocks("sh", "python", "json", "yaml"):
        text = text.replace(SMOLLM, str(tiny_model())).replace(
            "train quickstart", f"train quickstart {model}"
        )
        if "title" in attributes:
            (tmp_path / attributes["title"]).write_text(text)
        elif language == "sh":
            commands.run("bash", "-ec", f"cd {tmp_path}\n{text}")
        elif language == "python" and not attributes:
            commands.run(sys.executable, "-c", f"import os; os.chdir({str(tmp_path)!r})\n{text}")
    for made in (
        "runs/mine/report.html",
        "runs/mine/comparison.html",
        "runs/python/hf",
        "runs/twice/hf",
        "episodes.jsonl",
        "exported/tokenizer.json",
        "back/config.json",
    ):
        assert (tmp_path / made).exists()
