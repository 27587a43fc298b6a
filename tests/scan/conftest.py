import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import pytest
import torch


def selective_scan_fn(u, delta, A, B, C, D=None, z=None, delta_bias=None, delta_softplus=False):
    """mamba-ssm's contract: u and delta (batch, dim, L), A (dim, N), B and C (batch, groups, N, L), D (dim)."""
    assert z is None and delta.shape == u.shape
    dt = delta + delta_bias[:, None]
    dt = torch.nn.functional.softplus(dt) if delta_softplus else dt
    B, C = (x.repeat_interleave(len(A) // x.shape[1], dim=1) for x in (B, C))
    h, outputs = 0, []
    for t in range(u.shape[2]):
        h = (dt[..., t, None] * A).exp() * h + (dt * u)[..., t, None] * B[..., t]
        outputs.append((h * C[..., t]).sum(2))
    return torch.stack(outputs, dim=2) + D[:, None] * u


@pytest.fixture
def mock_mamba_ssm(monkeypatch):
    """Mocks mamba-ssm, with a Python loop instead of its CUDA kernel."""
    for name in ("mamba_ssm", "mamba_ssm.ops", "mamba_ssm.ops.selective_scan_interface"):
        module = ModuleType(name)
        module.__spec__, module.selective_scan_fn = ModuleSpec(name, None), selective_scan_fn
        monkeypatch.setitem(sys.modules, name, module)
    sys.modules.pop("edgeseg.scan.backends.mamba_scan", None)
    yield
    sys.modules.pop("edgeseg.scan.backends.mamba_scan", None)
