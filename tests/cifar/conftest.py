import pytest
import torch

from everyrank.cifar.data import download


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache. No test sees the reader's own data, or knows where to download any."""
    root = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("EVERYRANK_CACHE", str(root))
    monkeypatch.delenv("EVERYRANK_CIFAR10", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(download, "SOURCES", ())
    return root / "cifar10"


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, threads that wait for each other make tiny steps far slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
