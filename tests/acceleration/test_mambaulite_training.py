import copy

import pytest
import torch
from torch import nn

from edgeseg.acceleration.autograd_functions import Depthwise, InstanceNorm, LayerNorm, Linear, MeanAndMax, SiLU
from edgeseg.acceleration.mambaulite_training import fuse_mambaulite
from edgeseg.networks.mambaulite import Axial, MambaULite, create_depthwise_conv


@pytest.fixture
def network():
    torch.manual_seed(0)
    return MambaULite(3, 2)


def compute_gradients(output, inputs):
    weights = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, *torch.autograd.grad((output * weights).sum(), list(inputs))


def assert_same_function(kernel_function, reference_function, *shapes):
    torch.manual_seed(0)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    float64_inputs = [x.double() for x in inputs]
    for found, expected in zip(
        compute_gradients(kernel_function(*inputs), inputs),
        compute_gradients(reference_function(*float64_inputs), float64_inputs),
        strict=True,
    ):
        assert (found - expected).abs().max() <= 2e-6 * expected.abs().max()


@pytest.mark.parametrize(
    ("size", "in_features", "out_features"),
    [((1, 1, 1), 3, 16), ((2, 23, 13), 16, 1), ((1, 3, 9), 8, 48), ((2, 5, 8), 5, 19)],
)
def test_linear(size, in_features, out_features):
    assert_same_function(
        Linear.apply, lambda x, w, b: x @ w + b, (*size, in_features), (in_features, out_features), (out_features,)
    )


@pytest.mark.parametrize("size", [(1, 1, 1, 16), (2, 9, 37, 32)])
@pytest.mark.parametrize(("rows", "columns", "dilation"), [(3, 3, 1), (7, 7, 2), (9, 9, 1), (1, 7, 1), (5, 1, 3)])
def test_depthwise(size, rows, columns, dilation):
    def reference_function(x, w, b):
        padding = rows // 2 * dilation, columns // 2 * dilation
        y = torch.conv2d(x.permute(0, 3, 1, 2), w.permute(2, 0, 1)[:, None], b, 1, padding, dilation, len(b))
        return y.permute(0, 2, 3, 1)

    shapes = size, (rows, columns, size[3]), size[3:]
    assert_same_function(lambda *inputs: Depthwise.apply(*inputs, dilation, False), reference_function, *shapes)


def test_silu():
    assert_same_function(lambda x: SiLU.apply(x * 8), lambda x: nn.functional.silu(x * 8), (2, 3, 5, 32))


@pytest.mark.parametrize("channels", [5, 8, 16, 40])
def test_layer_norm(channels):
    assert_same_function(
        lambda *inputs: LayerNorm.apply(*inputs, 0.1),
        lambda x, w, b: torch.layer_norm(x, [channels], w, b, 0.1),
        *[(2, 3, 11, channels), (channels,), (channels,)],
    )


@pytest.mark.parametrize("relu", [False, True])
def test_instance_norm(relu):
    def reference_function(x, w, b):
        y = nn.functional.instance_norm(x.permute(0, 3, 1, 2), weight=w, bias=b, eps=0.1).permute(0, 2, 3, 1)
        return y.relu() if relu else y

    assert_same_function(
        lambda *inputs: InstanceNorm.apply(*inputs, 0.1, relu)[0], reference_function, (2, 3, 11, 32), (32,), (32,)
    )


def test_the_variance_of_a_flat_image_does_not_cancel():
    x = 1000 + torch.randn(1, 64, 64, 16, generator=torch.Generator().manual_seed(0))
    _, _, variance = InstanceNorm.apply(x, torch.ones(16), torch.zeros(16), 1e-5, False)
    torch.testing.assert_close(variance, x.double().var((1, 2), correction=0).float(), rtol=1e-4, atol=0)


def test_mean_and_max():
    assert_same_function(
        lambda x: torch.cat(MeanAndMax.apply(x)), lambda x: torch.cat([x.mean((1, 2)), x.amax((1, 2))]), (2, 3, 5, 7)
    )


def test_a_training_step_matches_the_unfused_network(network, monkeypatch):
    # At 0, rounding decides a ReLU's gradient, so keep every ReLU's input away from 0.
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d | nn.InstanceNorm2d) and module.num_features > 1:
            module.weight.data.uniform_(0.05, 0.1)
            module.bias.data.copy_(torch.where(torch.arange(module.num_features) % 4 > 0, 1, -3))
    monkeypatch.setattr(nn.MaxPool2d, "forward", lambda self, x: nn.functional.avg_pool2d(x, 2))
    x, reference = torch.rand(2, 3, 32, 48), copy.deepcopy(network)
    logits, *found = compute_gradients(fuse_mambaulite(network)(x), network.parameters())
    expected_logits, *expected = compute_gradients(reference(x), reference.parameters())
    torch.testing.assert_close(logits, expected_logits, rtol=0, atol=1e-4)
    # A bias before a norm has a gradient of 0, so all that it holds is rounding.
    rounding = 1e-5 * max(gradient.abs().max() for gradient in expected)
    for (name, _), a, b in zip(network.named_parameters(), found, expected, strict=True):
        assert (a - b).abs().max() <= 1e-3 * b.abs().max() + rounding, name
    torch.testing.assert_close(network.state_dict(), reference.state_dict())


def test_a_step_is_bit_reproducible(network):
    x = torch.rand(3, 3, 32, 16)
    first, second = (compute_gradients(fuse_mambaulite(network)(x), network.parameters()) for _ in range(2))
    assert all(map(torch.equal, first, second))


@torch.no_grad()
def test_the_fused_network_shares_state_and_mode_and_preserves_the_original(network):
    modules = [(module, type(module)) for module in network.modules()]
    fused_network, x = fuse_mambaulite(network), torch.rand(2, 3, 16, 16)
    assert [(module, type(module)) for module in network.modules()] == modules
    fused_state, original_state = fused_network.state_dict(keep_vars=True), network.state_dict(keep_vars=True)
    assert list(fused_state) == list(original_state) and all(
        fused_state[key] is original_state[key] for key in fused_state
    )

    network.load_state_dict(MambaULite(3, 2).state_dict(), assign=True)
    for switched in network, fused_network:
        for mode in False, True:
            switched.train(mode)
            expected = copy.deepcopy(network).train(mode)(x)
            torch.testing.assert_close(fused_network(x), expected, rtol=0, atol=1e-4)


class DoubledAxial(Axial):
    def forward(self, x):
        return 2 * super().forward(x)


@torch.no_grad()
def test_custom_modules_are_kept(network):
    network.decoders[3].mix[3] = DoubledAxial(16, 3)
    network.decoders[2].mix[3].vertical = create_depthwise_conv(32, 5, 3)
    network.decoders[1].mix[3].horizontal.register_forward_hook(lambda module, inputs, output: output + 1)
    network.stem.near[0] = nn.Conv2d(16, 16, 3, padding=1, groups=16, padding_mode="reflect")
    network.stem.project = nn.Conv2d(3, 16, 3, padding=1)
    fused_network, x = fuse_mambaulite(network.eval()), torch.rand(1, 3, 16, 32)
    assert fused_network.decoders[3].mix[3] is network.decoders[3].mix[3]
    torch.testing.assert_close(fused_network(x), network(x))


def test_unfused_modules_are_logged(network, caplog):
    caplog.set_level("INFO")
    fuse_mambaulite(network)
    assert not caplog.records
    network.decoders[3].mix[3] = DoubledAxial(16, 3)
    fuse_mambaulite(network)
    assert "decoders.3.mix.3" in caplog.text
    fuse_mambaulite(nn.Identity())
    assert "Identity trains without the CPU kernels" in caplog.text


def test_another_network_is_returned_unchanged():
    network = nn.Sequential(nn.Conv2d(3, 16, 1))
    assert fuse_mambaulite(network) is network


@torch.no_grad()
def test_mixed_precision_runs_on_the_unfused_layers(network):
    x = torch.rand(1, 3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fuse_mambaulite(network.eval())(x), network(x))


def test_the_wrong_number_of_channels_is_rejected(network):
    with pytest.raises(RuntimeError, match="channels"):
        fuse_mambaulite(network)(torch.rand(1, 4, 16, 16))
