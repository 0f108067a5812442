"""Fixtures that the tests on a GPU share."""

import pytest


@pytest.fixture
def without_tf32(monkeypatch):
    """Make the ranks that a test starts multiply in full float32, also in Transformer Engine."""
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
