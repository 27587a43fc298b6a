import copy
import io

import numpy as np
import pytest
import torch

from edgeseg.errors import InputError
from edgeseg.networks.mambaulite import VSS, MambaULite, SelectiveScan2d


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.fixture
def network():
    torch.manual_seed(0)
    return MambaULite(3, 1)


def test_parameter_counts(network):
    assert count_parameters(network) == 398_776
    assert {name: count_parameters(part) for name, part in network.named_children() if name != "decoders"} == {
        "stem": 3_328,
        "pe1": 9_265,
        "pe2": 22_113,
        "pe3": 22_113,
        "ae3": 2_688,
        "pe4": 59_585,
        "ae4": 9_472,
        "bottleneck": 107_776,
        "skips": 3_375,
        "head": 249,
    }
    assert [count_parameters(decoder) for decoder in network.decoders] == [118_147, 30_403, 8_035, 2_227]


def test_vss_block_matches_the_reference(shared_directory):
    expected = {
        key: torch.from_numpy(a) for key, a in np.load(shared_directory / "reference/vss_block_expected.npz").items()
    }
    names = {"expand.weight": "W_in", "project.weight": "W_out"}
    block = VSS(32)
    keys = {name: names.get(name, name.removeprefix("scan.").replace(".", "_")) for name in block.state_dict()}
    block.load_state_dict({name: expected[key] for name, key in keys.items()})
    x = expected["input"].requires_grad_()
    output = block(x)
    output.backward(expected["grad_output"])
    found = {"output": output, "grad_input": x.grad} | {f"grad_{keys[n]}": p.grad for n, p in block.named_parameters()}
    for key, value in found.items():
        assert (value - expected[key]).abs().max() <= 1e-4 * expected[key].abs().max(), key


def test_scan_initialization_matches_mamba():
    scan = SelectiveScan2d(64, rank=4)
    dt = torch.nn.functional.softplus(scan.b_dt)
    assert 0.00099 < dt.min() < 0.002 and 0.05 < dt.max() < 0.1001
    assert 0.45 < scan.W_dt.abs().max() <= 0.5
    torch.testing.assert_close(scan.A_log.exp(), torch.arange(1.0, 17).expand(4, 64, 16))
    assert (scan.D == 1).all()


def test_only_the_scans_rates_and_skips_are_excluded_from_weight_decay(network):
    blocks = [f"pe{stage}.skip.0.{half}.scan" for stage in "1234" for half in ("first", "second")]
    assert network.no_weight_decay() == {f"{block}.{name}" for block in blocks for name in ("A_log", "D")}


def test_trains_on_one_image_of_the_smallest_size():
    network = MambaULite(1, 3)
    logits = network(torch.rand(1, 1, 16, 16))
    assert logits.shape == (1, 3, 16, 16)
    logits.square().mean().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@torch.no_grad()
def test_an_image_does_not_depend_on_its_batch(network):
    x = torch.rand(3, 3, 32, 48)
    torch.testing.assert_close(network.eval()(x)[1:2], network(x[1:2]))


@pytest.mark.parametrize(
    ("size", "advice"), [((40, 32), "height of 32 or 48 and a width of 32"), ((16, 5), "of 16 and a width of 16")]
)
def test_other_sizes_are_rejected_with_the_nearest(network, size, advice):
    with pytest.raises(InputError, match=advice):
        network(torch.rand(1, 3, *size))


@torch.no_grad()
def test_copies_and_scripts_give_the_same_logits(network):
    x = torch.rand(1, 3, 16, 32)
    expected = network.eval()(x)
    assert torch.equal(copy.deepcopy(network)(x), expected)
    saved = io.BytesIO(torch.jit.script(network).save_to_buffer())
    torch.testing.assert_close(torch.jit.load(saved)(x), expected)


@torch.no_grad()
def test_exports(network):
    x = torch.rand(1, 3, 16, 16)
    exported = torch.export.export(network.eval(), (torch.zeros_like(x),))
    torch.testing.assert_close(exported.module()(x), network(x))
