"""EViT-UNet rewritten for inference. Only exact types are replaced, so custom blocks are unchanged."""

import logging
from typing import Any, cast

import torch
from timm.layers import GELU, ConvNormAct, LayerScale2d
from timm.models.efficientformer_v2 import Attention2d, ConvMlpWithNorm, ConvNorm, Downsample, EfficientFormerV2Block
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from ..networks.evitunet import DecoderLevel, UpNorm, Upsample
from ..utils.devices import has_bfloat16

logger = logging.getLogger(__name__)

GELU_POST_OP: tuple = ("gelu", [], "none")  # no tanh approximation
BRANCHES = {
    EfficientFormerV2Block: ("mlp", "token_mixer"),
    Downsample: ("attn",),
    Upsample: ("attn",),
    DecoderLevel: ("join",),
}


@torch.no_grad()
def fuse_batch_norms(module: Any) -> nn.Module:
    """Fold batch norms and layer scales into their convolutions, in place."""
    if (type(module), type(getattr(module, "mlp", None))) == (EfficientFormerV2Block, ConvMlpWithNorm):
        if type(module.ls2) is LayerScale2d and type(module.mlp.fc2) is ConvNorm:
            module.mlp.fc2.bn.weight *= module.ls2.gamma
            module.mlp.fc2.bn.bias *= module.ls2.gamma
            module.ls2 = nn.Identity()
    elif type(module) in (ConvNorm, ConvNormAct, UpNorm) and isinstance(module.bn, nn.BatchNorm2d):
        conv, bn = module.conv, cast(Any, module.bn)
        statistics = (bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias)
        transposed = conv.transposed and conv.groups == 1
        conv.weight, conv.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *statistics, transposed)
        return nn.Sequential(conv, bn.act) if hasattr(bn, "act") else conv
    for name, child in module.named_children():
        setattr(module, name, fuse_batch_norms(child))
    return module


class Bfloat16Branch(nn.Module):
    def __init__(self, branch: nn.Module, in_trunk: bool) -> None:
        super().__init__()
        self.in_trunk = in_trunk
        self.branch = branch.to(torch.bfloat16)

    def forward(self, x: Tensor) -> Tensor:
        out = self.branch(x.to(torch.bfloat16))
        return out.float() if self.in_trunk else out  # adding it to the trunk promotes it to float32


def convert_branches_to_bfloat16(network: nn.Module) -> None:
    """Convert the residual branches and `join` layers only: converting the trunk too changes over 0.1% of pixels."""
    for module in list(network.modules()):
        for name in BRANCHES.get(type(module), ()):
            if getattr(module, name) is not None:
                setattr(module, name, Bfloat16Branch(getattr(module, name), in_trunk=name == "join"))


class PackedConv(nn.Module):
    """A convolution whose weights are reordered for oneDNN once, with an optional fused GELU."""

    def __init__(self, weight: Any, conv: Any, stride: Any, gelu: bool = False) -> None:
        super().__init__()
        self.weight, self.bias = weight.detach(), conv.bias
        self.geometry = (conv.padding, stride, conv.dilation, conv.groups)
        self.post_op = GELU_POST_OP if gelu else ("none", [], "")
        self.packed: tuple[torch.Size, Tensor] | None = None

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is None or self.packed[0] != x.shape:  # the best layout depends on the shape
            self.packed = x.shape, torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.geometry, x.shape)
        x = x.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, self.packed[1], self.bias, *self.geometry, *self.post_op)


class DepthwiseTransposedConv(PackedConv):
    """A depthwise transposed convolution as a convolution of the zero-interleaved input, which oneDNN optimizes."""

    def forward(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        interleaved = x.new_zeros(batch, 2 * height, 2 * width, channels).permute(0, 3, 1, 2)
        interleaved[:, :, ::2, ::2] = x
        return super().forward(interleaved)


class TransposedConvGelu(nn.Module):
    """A transposed convolution with a fused GELU, which saves a pass over the network's largest tensor."""

    def __init__(self, conv: Any) -> None:
        super().__init__()
        self.weight, self.bias = conv.weight, conv.bias
        self.geometry = (conv.padding, conv.output_padding, conv.stride, conv.dilation, conv.groups)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_transpose_pointwise(
            x, self.weight, self.bias, *self.geometry, *GELU_POST_OP
        )


class ChannelsLastAttention(nn.Module):
    """timm's `Attention2d` with heads split from the last axis, so that its values never change their layout."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        self.attention, self.biases = attention, attention.get_attention_biases()

    def split_heads(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1).flatten(1, 2).unflatten(2, (self.attention.num_heads, -1)).transpose(1, 2)

    def forward(self, x: Tensor) -> Tensor:
        layers = self.attention
        x = x if layers.stride_conv is None else layers.stride_conv(x)
        v = layers.v(x)
        scores = torch.add(
            self.biases, self.split_heads(layers.q(x)) @ self.split_heads(layers.k(x)).mT, alpha=layers.scale
        )
        attention = layers.talking_head2(layers.talking_head1(scores).contiguous().softmax(-1))
        out = layers.v_local(v)
        self.split_heads(out).add_(attention @ self.split_heads(v))
        return layers.proj(layers.act(out if layers.upsample is None else layers.upsample(out)))


def prepack_convolutions(module: Any) -> nn.Module:
    """Replace a fused network's convolutions with prepacked ones, in place. For a CPU with oneDNN."""
    if type(module) is nn.Sequential and [type(step) for step in module] == [nn.Conv2d, GELU]:
        return PackedConv(module[0].weight, module[0], module[0].stride, gelu=True)
    if type(module) is nn.Conv2d and module.padding_mode == "zeros" and not isinstance(module.padding, str):
        return PackedConv(module.weight, module, module.stride)
    if type(module) is nn.ConvTranspose2d and module.in_channels == module.groups == module.out_channels:
        shape = (module.kernel_size, module.stride, module.padding, module.output_padding, module.dilation)
        if shape == ((3, 3), (2, 2), (1, 1), (1, 1), (1, 1)):
            return DepthwiseTransposedConv(module.weight.flip(2, 3), module, (1, 1))
    if type(module) is nn.Sequential and [type(step) for step in module] == [nn.ConvTranspose2d, GELU] * 2:
        return nn.Sequential(TransposedConvGelu(module[0]), TransposedConvGelu(module[2]))
    for name, child in module.named_children():
        setattr(module, name, prepack_convolutions(child))
    return ChannelsLastAttention(module) if type(module) is Attention2d else module


def optimize_evitunet(network: nn.Module, device: torch.device) -> nn.Module:
    """Apply every rewrite that `device` supports, in place."""
    network = fuse_batch_norms(network)
    if has_bfloat16(device):
        convert_branches_to_bfloat16(network)
    else:
        logger.info("EViT-UNet runs in float32: device %s has no native bfloat16.", device)
    if device.type != "cpu":
        return network
    if not torch.backends.mkldnn.is_available():
        logger.info("EViT-UNet runs without prepacked convolutions: this build of torch has no oneDNN.")
        return network
    return prepack_convolutions(network)
