import copy
import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edgeseg.acceleration.lowering import lower_network
from edgeseg.kernels.program import UnsupportedOperationError
from edgeseg.networks.mambaulite import Axial, MambaULite, SelectiveScan2d, create_depthwise_conv


def create_perturbed_network(in_channels=3, out_channels=1):
    """A network in which no norm, bias or scale has its initial value."""
    torch.manual_seed(0)
    network = MambaULite(in_channels, out_channels)
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        for parameter in network.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
        network(torch.rand(4, in_channels, 32, 32))
    return network


def assert_same_logits(network, program, images):
    with torch.no_grad():
        expected = network.eval()(torch.from_numpy(images).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).numpy()
    found = program(images)
    assert found.dtype == np.float32 and found.shape == expected.shape
    assert np.abs(found - expected).max() <= 1e-4 * np.abs(expected).max()


def generate_noise(*shape):
    return np.random.default_rng(1).random(shape, np.float32)


@pytest.mark.parametrize(("channels", "size"), [((3, 1), (64, 64)), ((1, 3), (16, 16)), ((4, 19), (48, 80))])
def test_the_program_gives_the_networks_logits(channels, size):
    network = create_perturbed_network(*channels)
    assert_same_logits(network, lower_network(network, size), generate_noise(3, *size, channels[0]))


def test_flat_images():
    network = create_perturbed_network()
    assert_same_logits(
        network,
        lower_network(network, 32),
        np.float32([0, 0.5, 1])[:, None, None, None].repeat(32, 1).repeat(32, 2).repeat(3, 3),
    )


def test_lowering_preserves_the_network_and_the_random_state():
    network = create_perturbed_network()
    before, state = copy.deepcopy(network.state_dict()), torch.get_rng_state()
    program = lower_network(network, 16)
    assert network.training and torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    logits = program(generate_noise(1, 16, 16, 3))
    network.head.merge.bias.data += 1
    assert np.array_equal(program(generate_noise(1, 16, 16, 3)), logits)


def test_custom_modules_are_followed():
    network = create_perturbed_network()
    network.decoders[3].mix[3] = nn.Sequential(Axial(16, 5), nn.SiLU(), create_depthwise_conv(16, 3, 5, dilation=2))
    network.skips[1] = nn.Identity()
    network.stem.register_forward_hook(lambda module, inputs, output: 2 * output - 1)
    assert_same_logits(network, lower_network(network, 32), generate_noise(1, 32, 32, 3))


class FunctionNetwork(nn.Module):
    """Applies `function` to 16 channels."""

    def __init__(self, function):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.scan, self.function = nn.Conv2d(3, 16, 1), SelectiveScan2d(16, 1), function

    def forward(self, x):
        return self.function(self, self.conv(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda self, x: x + x + x + 1,
        lambda self, x: x.relu() * 3 + x.sigmoid() + x,
        lambda self, x: F.interpolate(F.interpolate(x, scale_factor=2), scale_factor=2).relu(),
        lambda self, x: F.interpolate(F.max_pool2d(x, 2), scale_factor=2) + x,
        lambda self, x: F.interpolate(x, (7, 23), mode="bilinear"),
        lambda self, x: torch.cat([x, x - x.mean((2, 3), keepdim=True)], 1),
        lambda self, x: self.scan(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2),
    ],
)
def test_other_compositions(function):
    network = FunctionNetwork(function)
    assert_same_logits(network, lower_network(network, (6, 10)), generate_noise(2, 6, 10, 3))


def apply_relu_to_view(self, x):
    F.relu(x.chunk(2, 1)[0], inplace=True)
    return x


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda self, x: F.gelu(x), "gelu"),
        (lambda self, x: x if x.mean((2, 3)).tolist()[0][0] > 0 else -x, "tolist"),
        (lambda self, x: F.conv2d(x, torch.ones(16, 16, 3, 3), None, 1, 1, 1, 1), "dense convolution"),
        (lambda self, x: F.max_pool2d(x, 3), "pooling"),
        (lambda self, x: torch.add(x, x, alpha=2), "form of add"),
        (lambda self, x: (x, x), "not one tensor"),
        (apply_relu_to_view, "logits differ"),
    ],
)
def test_an_unsupported_operation_is_rejected(function, reason):
    with pytest.raises(UnsupportedOperationError, match=reason):
        lower_network(FunctionNetwork(function), 6)


def test_a_network_that_cannot_be_copied_is_rejected():
    network = FunctionNetwork(lambda self, x: x)
    network.lock = threading.Lock()
    with pytest.raises(UnsupportedOperationError, match="copied"):
        lower_network(network, 6)
