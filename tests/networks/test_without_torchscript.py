"""The networks and the scan on torch 2.16, which has no TorchScript entry points and cannot import MONAI."""

import pytest

SCRIPT = """
import io, sys
import torch

for name in ("fork", "freeze", "interface", "load", "optimize_for_inference", "save", "script", "script_method",
             "set_fusion_strategy", "trace", "trace_module", "wait"):
    vars(torch.jit).pop(name, None)
sys.modules["monai"] = sys.modules["ignite"] = None

from edgeseg.networks import EViTUNet, MambaULite
from edgeseg.scan import use_backend

network, (example, images) = {network}, torch.rand(2, 2, 3, {size}, {size})
network(images).square().mean().backward()
with use_backend("chunked"):
    network(images).square().mean().backward()
assert all(parameter.grad.isfinite().all() for parameter in network.parameters())

with torch.no_grad():
    file = io.BytesIO()
    torch.export.save(torch.export.export(network.eval(), (example,)), file)
    file.seek(0)
    torch.testing.assert_close(torch.export.load(file).module()(images), network(images), rtol=1e-4, atol=1e-4)
"""


@pytest.mark.parametrize(("network", "size"), [("MambaULite(3, 1)", 16), ("EViTUNet(3, 2, 's0', 64)", 64)])
def test_a_network_trains_and_exports(run_python, network, size):
    run_python("-c", SCRIPT.format(network=network, size=size))
