"""The model contract and the acceleration table, over every network."""

import copy

import pytest
import torch
from monai.networks.nets import BasicUNet

from edgeseg import networks
from edgeseg.acceleration.lowering import lower_network
from edgeseg.acceleration.registry import ACCELERATIONS, Acceleration, get_acceleration
from edgeseg.networks.contract import (
    SupportsClassifier,
    SupportsDistillation,
    SupportsNoWeightDecay,
    SupportsPretrained,
)

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
FACTORIES = {
    "EViTUNet": lambda class_count: networks.EViTUNet(3, class_count, "s0", 64),
    "MambaULite": lambda class_count: networks.MambaULite(3, class_count),
    "ViTSegmenter": lambda class_count: networks.ViTSegmenter(class_count, "test_vit", 96),
    "BasicUNet": lambda class_count: BasicUNet(2, 3, class_count, features=[4] * 6),
}
PROTOCOLS = {
    SupportsClassifier: {"EViTUNet", "MambaULite", "ViTSegmenter"},
    SupportsDistillation: {"ViTSegmenter"},
    SupportsNoWeightDecay: {"MambaULite"},
    SupportsPretrained: {"EViTUNet", "ViTSegmenter"},
}


@pytest.fixture(scope="module", params=FACTORIES)
def network(request):
    torch.manual_seed(0)
    return FACTORIES[request.param](2).eval().requires_grad_(False)


def assert_same_logits(found, expected, tolerance=1e-4):
    assert found.shape == expected.shape
    assert (found - expected).abs().max() <= tolerance * expected.abs().max()


def test_every_network_is_covered():
    assert {*networks.__all__, *(network_class.__name__ for network_class in ACCELERATIONS)} <= set(FACTORIES)


def test_logits_have_the_size_of_the_images(network):
    assert network(IMAGES).shape == (2, 2, 64, 64)


def test_optional_protocols(network):
    name = type(network).__name__
    for protocol, names in PROTOCOLS.items():
        assert isinstance(network, protocol) == (name in names)
    if isinstance(network, SupportsClassifier):
        other_state = FACTORIES[name](5).state_dict()
        resized = {id(value) for key, value in network.named_parameters() if value.shape != other_state[key].shape}
        assert resized and resized <= set(map(id, network.get_classifier().parameters()))
    if isinstance(network, SupportsNoWeightDecay):
        assert network.no_weight_decay() <= set(dict(network.named_parameters()))
    if isinstance(network, SupportsDistillation):
        assert torch.equal(network.decode(network.encode(IMAGES), (64, 64)), network(IMAGES))


def test_the_training_implementation_shares_the_parameters(network):
    accelerated = get_acceleration(network).for_cpu_training(network)
    assert list(map(id, accelerated.parameters())) == list(map(id, network.parameters()))
    assert_same_logits(accelerated(IMAGES), network(IMAGES))


def test_the_inference_implementation_matches(network):
    acceleration, expected = get_acceleration(network), network(IMAGES)
    accelerated = acceleration.for_inference(copy.deepcopy(network), torch.device("cpu"))
    assert_same_logits(accelerated(IMAGES), expected, tolerance=0.03)  # it may use bfloat16
    if acceleration.lowers_to_program:
        logits = lower_network(network, 64)(IMAGES.permute(0, 2, 3, 1).numpy())
        assert_same_logits(torch.from_numpy(logits).permute(0, 3, 1, 2), expected)


def test_the_onnx_implementation_matches(network):
    assert_same_logits(get_acceleration(network).for_onnx(copy.deepcopy(network))(IMAGES), network(IMAGES))


def test_the_table_is_keyed_by_class_and_not_by_name(network):
    subclass_instance = copy.copy(network)
    subclass_instance.__class__ = type("Renamed", (type(network),), {})
    assert get_acceleration(subclass_instance) == get_acceleration(network)
    assert get_acceleration(type(type(network).__name__, (torch.nn.Module,), {})()) == Acceleration()
