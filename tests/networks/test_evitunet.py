import runpy

import numpy as np
import pytest
import timm
import torch

from edgeseg.bundle.metadata import read_weights_metadata
from edgeseg.errors import InputError
from edgeseg.export.reference_checkpoint import PREFIX_MAP, rename_state_key
from edgeseg.networks import EViTUNet


@pytest.mark.parametrize(
    ("variant", "count"), [("l", 55_206_500), ("s2", 26_634_864), ("s1", 12_986_336), ("s0", 7_495_040)]
)
def test_parameter_counts(variant, count):
    assert sum(parameter.numel() for parameter in EViTUNet(1, 9, variant).parameters()) == count


def test_trains_at_batch_size_one_and_predicts_independently_of_the_batch():
    network, x = EViTUNet(3, 2, "s0", 64), torch.rand(3, 3, 64, 64)
    network(x[:1]).square().mean().backward()
    assert all(parameter.grad is not None for parameter in network.parameters())
    with torch.no_grad():
        torch.testing.assert_close(network.eval()(x)[1:2], network(x[1:2]))


def test_new_position_biases_take_effect_in_eval_mode():
    network, x = EViTUNet(1, 2, "s0", 64).eval().requires_grad_(False), torch.rand(1, 1, 64, 64)
    attention = network.stages[3].downsample.attn
    before = network(x)
    attention.attention_biases.normal_(std=5)
    assert not torch.equal(network(x), before)


def test_invalid_sizes_are_rejected():
    with pytest.raises(InputError, match="96 or 128"):
        EViTUNet(image_size=100)
    with pytest.raises(InputError, match="l, s2, s1, s0"):
        EViTUNet(variant="xl")
    with pytest.raises(ValueError, match="64x64"):
        EViTUNet(1, 2, "s0", 64)(torch.zeros(1, 1, 64, 96))


def test_imagenet_weights_reach_encoder_and_decoder(tmp_path):
    source = timm.create_model("efficientformerv2_s0")
    for parameter in source.parameters():
        parameter.data.normal_()
    torch.save(source.state_dict(), tmp_path / "timm.pth")
    network = EViTUNet(1, 9, "s0", 96)
    network.load_pretrained(tmp_path / "timm.pth")
    torch.testing.assert_close(network.stem.conv1.conv.weight, source.stem.conv1.conv.weight.sum(1, keepdim=True))
    for level in range(4):
        expected = source.stages[level].blocks[-1].mlp.fc1.conv.weight
        assert torch.equal(network.stages[level].blocks[-1].mlp.fc1.conv.weight, expected)
        assert torch.equal(network.decoder[3 - level].blocks[-1].mlp.fc1.conv.weight, expected)
    biases = network.decoder[0].blocks[-1].token_mixer.attention_biases
    assert biases.shape == (8, 9)
    assert biases.abs().mean() > 0.1


@pytest.mark.parametrize(
    ("reference_key", "expected_key"),
    [
        ("module.patch_embed.3.weight", "stem.conv2.conv.weight"),
        ("network_down_layers.4.9.token_mixer.proj.2.bias", "stages.2.blocks.9.token_mixer.proj.bn.bias"),
        ("network_down_layers.5.attn.q.proj.1.bias", "stages.3.downsample.attn.q.proj.bn.bias"),
        ("network_up_layers.1.attn.q.proj.0.bias", "decoder.0.up.attn.q.conv.bias"),
        ("network_up_layers.6.0.layer_scale_2", "decoder.3.blocks.0.ls2.gamma"),
        ("coatt.1.mlp_x.1.weight", "decoder.1.gate_skip.weight"),
    ],
)
def test_reference_state_keys_are_renamed(reference_key, expected_key):
    assert rename_state_key(reference_key) == expected_key


def test_a_checkpoint_of_another_network_is_not_imported(tmp_path, run_cli_expecting_error):
    torch.save({"stray.weight": torch.zeros(1)}, tmp_path / "other.pth")
    assert "do not fit" in run_cli_expecting_error(
        "import-weights", tmp_path / "other.pth", "--output", tmp_path / "model.pt"
    )
    assert not (tmp_path / "model.pt").exists()


def test_the_imported_checkpoint_matches_the_reference_implementation(shared_directory, tmp_path, run_cli):
    seeded = runpy.run_path(shared_directory / "reference" / "seeded_weights.py")
    torch.save(
        {f"module.{key}": value for key, value in seeded["seeded_checkpoint"]().items()}, tmp_path / "reference.pth"
    )
    run_cli("import-weights", tmp_path / "reference.pth", "--output", tmp_path / "model.pt")
    assert read_weights_metadata(tmp_path / "model.pt").settings.window == (-125, 275)
    network, found = EViTUNet().eval(), {}
    network.load_state_dict(torch.load(tmp_path / "model.pt"))
    expected = np.load(shared_directory / "reference" / "evitunet_expected.npz")
    for name in set(expected) - {"logits"}:
        part = network.get_submodule((PREFIX_MAP | {"patch_embed": "stem", "up": "decoder.3.up"})[name])
        part.register_forward_hook(lambda _, __, out, name=name: found.update({name: out[0, :8, :7, :7].clone()}))
    with torch.no_grad():
        found["logits"] = network(seeded["seeded_input"]())[0, :, ::5, ::5]
    for name, values in expected.items():
        assert np.abs(found[name].numpy() - values).max() <= 1e-4 * np.abs(values).max(), name
