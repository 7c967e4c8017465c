"""What every test shares: a private cache, a fresh Dynamo, a fixed seed and the GPU marker."""

import gc

import pytest
import torch
from recording_driver import driver  # noqa: F401

from warpsmith.base import nvrtc
from warpsmith.base.errors import Unsupported


def pytest_configure(config):
    # Threads that wait for each other crawl when the other workers hold the cores.
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)


def pytest_collection_finish():
    # What the imports made lives to the end, and each full collection would walk it again.
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WARPSMITH_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_torch():
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def needs_nvrtc():
    try:
        nvrtc.version()
    except Unsupported as why:
        pytest.skip(str(why))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The name of each device in turn."""
    return request.param


@pytest.fixture
def graph_device(device, monkeypatch):
    """Each device in turn, with CUDA graphs and streams imitated on the CPU."""
    if device == "cpu":
        from runtime import capture_on_cpu

        capture_on_cpu.install(monkeypatch)
    return torch.empty(0, device=device).device
