"""A site that is installed from the wheel may have a GPU and no compiler."""

from types import SimpleNamespace

import pytest
import torch

from fastkl import ops


def test_triton_is_refused_with_the_cause_before_any_step(monkeypatch, tmp_path):
    memory = pytest.importorskip("fastkl_kernels.memory")
    pytest.importorskip("fastkl.ops.step.triton")
    monkeypatch.setattr(memory, "INTERPRETED", SimpleNamespace(value=False))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(RuntimeError, match="needs gcc or clang"):
        ops.select_backend("triton", torch.device("cuda", 7))
