"""The manual's links, names and configs are valid, and its commands and snippets run.

Blocks marked `sh`, and `python` blocks with no attribute, are run in order in one folder. A block
with `title="NAME"` is written to that file, and one with `excerpt="PATH"` must quote that file.
`yaml` blocks are validated as configs. `bash` blocks are not run.
"""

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
    """Yield the language, attributes and text of each code block in these languages, in order."""
    for page in PAGES:
        for language, attributes, text in re.findall(
            r"^```(\w+)([^\n]*)\n(.*?)^```", page.read_text(), re.M | re.S
        ):
            if language in languages:
                yield language, dict(re.findall(r'(\w+)="(.*?)"', attributes)), text


def test_the_configuration_page_matches_the_schema():
    assert config_docs.PAGE.read_text() == config_docs.page(), "run tools/config_docs.py"


def test_links_and_named_files_exist():
    for page in PAGES:
        text = page.read_text()
        for target, anchor in re.findall(r"\]\((?!https://)([^)#]+)#?([^)]*)\)", text):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            if anchor:
                heading = f"# {anchor.replace('-', ' ')}"
                target_text = (page.parent / target).read_text().lower().replace("-", " ")
                assert heading in target_text, f"{page.name}: {target}#{anchor}"
        for path in re.findall(r"\b(?:configs|examples|launch|tests|tools)/[\w/]+\.\w+", text):
            assert (ROOT / path).exists(), f"{page.name}: {path}"


def test_the_functions_that_the_architecture_page_names_exist():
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
        settings = yaml.safe_load(text)
        is_complete = {"output_dir", "model", "data"} <= settings.keys()
        base = {} if is_complete else yaml.safe_load(QUICKSTART.read_text())
        megatron_rl.Config.model_validate(merge(base, settings))
    for _, attributes, text in blocks("python"):
        if "excerpt" in attributes:
            source = {
                line.strip() for line in (ROOT / attributes["excerpt"]).read_text().splitlines()
            }
            assert {line.strip() for line in text.splitlines()} <= source


@pytest.mark.slow
def test_commands_and_snippets_run(tiny_model, tmp_path):
    """Run the manual with a tiny model in SmolLM2's place. The learning tests use the real one."""
    model = f"model.path={tiny_model()} train.steps=1"
    path = commands.path_with_forked_programs()
    for language, attributes, text in blocks("sh", "python", "json", "yaml"):
        text = text.replace(SMOLLM, str(tiny_model()))
        text = text.replace("train quickstart", f"train quickstart {model}")
        if "title" in attributes:
            (tmp_path / attributes["title"]).write_text(text)
        elif language == "sh":
            commands.run("bash", "-ec", f"cd {tmp_path}\n{text}", PATH=path)
        elif language == "python" and not attributes:
            program = f"import os; os.chdir({str(tmp_path)!r})\n{text}"
            commands.run(sys.executable, "-c", program, forked=True)
    for output in (
        "runs/mine/report.html",
        "runs/mine/comparison.html",
        "runs/python/hf",
        "runs/twice/hf",
        "brief_model/config.json",
        "episodes.jsonl",
        "exported/tokenizer.json",
        "back/config.json",
    ):
        assert (tmp_path / output).exists()
