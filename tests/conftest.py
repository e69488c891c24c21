import os
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests import gpus, simulated
from tests.support import BACKENDS

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("MERLIN_ARROW_EXAMPLES", 100)),
)
settings.load_profile("seeded")


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Each framework's name, with JAX's 64-bit types on."""
    if request.param != "jax":
        yield request.param
        return
    import jax

    with jax.enable_x64(True):
        yield request.param


def pytest_sessionstart():
    if os.environ.get("MERLIN_ARROW_NEEDS_GPU") and all(map(gpus.why_not, gpus.FRAMEWORKS)):
        reasons = "; ".join(map(gpus.why_not, gpus.FRAMEWORKS))
        pytest.exit(f"Every GPU test would be skipped: {reasons}", returncode=1)


def pytest_runtest_setup(item):
    for mark in item.iter_markers("gpu"):
        if reason := next(filter(None, map(gpus.why_not, mark.args)), None):
            pytest.skip(reason)


@pytest.fixture
def simulation(monkeypatch):
    """A stand-in for CuPy, over pages that the host cannot read."""
    with simulated.installed(monkeypatch) as memory:
        yield memory


@pytest.fixture
def x64():
    """JAX's 64-bit types on, if it is installed."""
    if find_spec("jax") is None:
        yield
        return
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture
def corpus():
    if "MERLIN_ARROW_CORPUS" not in os.environ:
        pytest.skip("MERLIN_ARROW_CORPUS is not set")
    return Path(os.environ["MERLIN_ARROW_CORPUS"])


@pytest.fixture
def polars_reads(monkeypatch):
    """Offers even tiny reads to polars, and lists the files that it decoded."""
    from merlin_arrow.io import polars_decoder

    decoded, decode = [], polars_decoder.decode

    def recording(file, *args):
        table = decode(file, *args)
        if table is not None:
            decoded.append(file.path)
        return table

    monkeypatch.setattr(polars_decoder, "MIN_DATASET_BYTES", 0)
    monkeypatch.setattr(polars_decoder, "worthwhile", lambda *_: True)
    monkeypatch.setattr(polars_decoder, "decode", recording)
    return decoded
