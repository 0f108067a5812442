"""Fixtures that give the rehearsal's ranks the stand-in GPU of `idle_cuda.c`."""

from pathlib import Path

import pytest

from tests.rehearsal import idle_cuda

pytest.register_assert_rewrite("tests.rehearsal.stalls")


@pytest.fixture(autouse=True)
def ranks_get_the_idle_gpu(idle_environment, monkeypatch):
    """Make every process that the test starts load the stand-in CUDA driver."""
    for name, value in idle_environment.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def idle_environment(tmp_path_factory):
    """Build the stand-in CUDA driver, and return the environment variables for ranks to use it."""
    folder = tmp_path_factory.mktemp("idle_cuda")
    # All cases share this cache. It is not torch's usual one, because kernels that were "tuned"
    # on the stand-in must never be used on a real GPU.
    cache = str(Path(__file__).parents[2] / "build" / "rehearsal")
    return idle_cuda.build(folder) | {
        "TORCHINDUCTOR_CACHE_DIR": cache,
        "TRITON_CACHE_DIR": cache,
        # The cases already keep all cores busy, and each compile worker would import torch.
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TRITON_DISABLE_LINE_INFO": "1",
    }
