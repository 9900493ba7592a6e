import atexit
import gc
import os
import shutil
import tempfile
import uuid
from typing import NamedTuple

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"

# The ledgers' second copies stay out of the user's home, also those of fixtures and subprocesses.
STATE = os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="fastkl-state-")
atexit.register(lambda pid: pid == os.getpid() and shutil.rmtree(STATE, True), os.getpid())


class Target(NamedTuple):
    backend: str
    device: str


def pytest_addoption(parser):
    parser.addoption("--shard", default="0/1", help="i/n runs every nth test, from the ith")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    first, every = map(int, config.getoption("--shard").split("/"))
    items[:] = items[first::every]
    for item in items:
        if item.get_closest_marker("gpu") and not HAS_GPU:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    # The imports have made a million objects, which every full collection would walk again.
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _no_waiting_for_the_disk(monkeypatch):
    """Only a power cut could tell. Other processes still wait."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture(autouse=True)
def another_machine():
    """Each test starts with no second copies of ledgers. Calling this forgets them again."""

    def forget():
        os.environ["XDG_STATE_HOME"] = os.path.join(STATE, uuid.uuid4().hex)

    forget()
    yield forget
    os.environ["XDG_STATE_HOME"] = STATE


@pytest.fixture(
    params=["reference", "cpu", "interpreted", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def target(request):
    """Each back end, with the device that it runs on."""
    if request.param in ("reference", "cpu"):
        return Target(request.param, "cpu")
    pytest.importorskip("triton")
    if request.param == "interpreted" and HAS_GPU:
        pytest.skip("the Triton kernels run on the GPU instead")
    if request.param == "interpreted":
        from tests.ops import interpreter

        interpreter.speed_up()
    return Target("triton", "cuda" if request.param == "gpu" else "cpu")


@pytest.fixture
def standard_data(tmp_path_factory, monkeypatch):
    """A root with every named data set. Checksums are off, and so are downloads."""
    from torchvision.datasets import cifar, mnist

    from tests.data.formats import write_standard

    def offline(*_, **__):
        raise OSError("offline")

    monkeypatch.setattr(cifar, "check_integrity", lambda file, _: os.path.exists(file))
    for module in (cifar, mnist):
        monkeypatch.setattr(module, "download_and_extract_archive", offline)
    root = tmp_path_factory.getbasetemp() / "standard"
    if not root.exists():
        write_standard(root)
    return root
