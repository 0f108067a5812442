"""Fixtures for the tests of the commands."""

import shutil

import pytest


@pytest.fixture
def weightless_model(tiny_model, tmp_path):
    """Return a folder with the tiny model's config and tokenizer, but without its weights."""
    return shutil.copytree(
        tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
