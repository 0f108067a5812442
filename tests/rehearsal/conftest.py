from pathlib import Path

import pytest

from tests.rehearsal import idle_cuda


@pytest.fixture(autouse=True)
def ranks_get_the_idle_gpu(idle_environment, monkeypatch):
    for name, value in idle_environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def idle_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("idle_cuda")
    # Kernels "tuned" on this clock must not reach the cache of a real GPU.
    cache = Path(__file__).parents[2] / "build" / "rehearsal"
    return idle_cuda.build(folder) | dict.fromkeys(
        ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"), str(cache)
    )
