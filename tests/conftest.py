import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from leanlstm.runtime import instruction_sets

# The same examples on every run. The fixtures that property tests use only set the environment, so may be shared.
settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests never read or write the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LEANLSTM_CACHE", os.fspath(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=list(instruction_sets()))
def isa(request, monkeypatch):
    """Runs a test once on each instruction set that was built."""
    if not instruction_sets()[request.param].supported:
        pytest.skip(f"{request.param} is built, but not run on hardware: this machine lacks it")
    monkeypatch.setenv("LEANLSTM_ISA", request.param)
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)
