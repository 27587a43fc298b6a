"""A fused MambaU-Lite that trains faster on a CPU: channels-last, with kernels in place of its slowest layers.

The fused network has the same module tree, so the architecture is defined once. A fused layer handles float32 images
on a CPU, and delegates other inputs to its base class.
"""

import copy
import logging
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..kernels.simd import LANES
from ..networks import mambaulite
from .autograd_functions import Depthwise, InstanceNorm, LayerNorm, Linear, MeanAndMax, SiLU
from .inspection import is_unmodified_module

logger = logging.getLogger(__name__)


def fuse_mambaulite(network: nn.Module) -> nn.Module:
    """The same function on the same parameters and buffers, with the same state-dict keys. `network` is unchanged.

    Layers that have a training mode are shared too, so `train()` and `eval()` on either apply to both.
    A block of any other type, or one with hooks, is used as it is. So is any other network.
    Fuse again after replacing a block of `network`.
    """
    name = type(network).__name__
    if type(network) is not mambaulite.MambaULite or not is_unmodified_module(network):
        logger.info("%s trains without the CPU kernels: it is not an unmodified MambaULite.", name)
        return network
    if modified := [path for path, module in network.named_modules() if not is_unmodified_module(module)]:
        logger.info(
            "These modules of %s are custom or have hooks, so they train unfused: %s", name, ", ".join(modified)
        )
    return _fuse_module(network)


def _fuse_module(module: nn.Module) -> nn.Module:
    if type(module) not in _FUSED_CLASSES or not is_unmodified_module(module):
        return module
    if getattr(module, "track_running_stats", False) or (
        type(module) is mambaulite.Axial and not _is_cross_filter(module)
    ):
        return module
    fused_module = copy.copy(module)
    if type(module) is not mambaulite.Decoder or _commutes_with_upsampling(module):
        fused_module.__class__ = _FUSED_CLASSES[type(module)]
    fused_module._modules = {
        name: None if child is None else _fuse_module(child) for name, child in module._modules.items()
    }
    return fused_module


def _is_unmodified_instance(module: nn.Module, module_class: type) -> bool:
    return type(module) is module_class and is_unmodified_module(module)


def _preserves_size(conv: nn.Conv2d) -> bool:
    """Whether `conv` has odd kernel sizes, one dilation and no stride, and is padded with zeros to keep the size."""
    padding = tuple((size - 1) / 2 * conv.dilation[0] for size in conv.kernel_size)
    odd = all(size % 2 for size in conv.kernel_size) and conv.dilation[0] == conv.dilation[1]
    return odd and conv.stride == (1, 1) and conv.padding == padding and conv.padding_mode == "zeros"


def _is_pointwise(conv: nn.Conv2d) -> bool:
    return _preserves_size(conv) and conv.groups == 1 and conv.kernel_size == (1, 1)


def _is_depthwise(conv: nn.Conv2d) -> bool:
    return _preserves_size(conv) and conv.groups == conv.in_channels == conv.out_channels and conv.groups % LANES == 0


def _is_cross_filter(axial: mambaulite.Axial) -> bool:
    convs = axial.vertical, axial.horizontal
    if any(not _is_unmodified_instance(c, nn.Conv2d) or not _is_depthwise(c) or c.bias is None for c in convs):
        return False
    size, channels = axial.vertical.kernel_size[0], axial.vertical.groups
    found = [(conv.kernel_size, conv.dilation, conv.groups) for conv in convs]
    return found == [((size, 1), (1, 1), channels), ((1, size), (1, 1), channels)]


def _commutes_with_upsampling(decoder: mambaulite.Decoder) -> bool:
    """Whether the first layers that read the upsampled input are pointwise, and so commute with the upsampling."""
    gate_x: Any = decoder.gate_x
    if not _is_unmodified_instance(gate_x, nn.Sequential) or len(gate_x) != 2:
        return False
    return all(_is_unmodified_instance(c, nn.Conv2d) and _is_pointwise(c) for c in (gate_x[0], decoder.join))


def _is_supported_input(x: Tensor, *weights: Tensor | None) -> bool:
    native = all(tensor is not None and tensor.is_cpu and tensor.dtype == torch.float32 for tensor in (x, *weights))
    return native and x.ndim == 4 and x.numel() > 0 and not torch.is_autocast_enabled("cpu")


def _to_channels_last(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def _to_channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _apply_pointwise(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _is_supported_input(x, weight):
        return _to_channels_first(Linear.apply(_to_channels_last(x), weight.flatten(1).T, bias))
    return F.conv2d(x, weight, bias)


class _Conv2d(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        if _is_supported_input(x, self.weight) and x.shape[1] == self.in_channels:
            if _is_pointwise(self):
                return _apply_pointwise(x, self.weight, self.bias)
            if _is_depthwise(self):
                weight = self.weight.squeeze(1).permute(1, 2, 0)
                return _to_channels_first(
                    Depthwise.apply(_to_channels_last(x), weight, self.bias, self.dilation[0], False)
                )
            x = x.contiguous(memory_format=torch.channels_last)
        return super().forward(x)


class _Axial(mambaulite.Axial):
    def forward(self, x: Tensor) -> Tensor:
        vertical, horizontal = self.vertical, self.horizontal
        if not _is_supported_input(x, vertical.weight, horizontal.weight) or x.shape[1] != vertical.groups:
            return super().forward(x)
        radius = vertical.kernel_size[0] // 2
        cross = (
            F.pad(vertical.weight, (radius, radius))
            + F.pad(horizontal.weight, (0, 0, radius, radius))
            + F.pad(x.new_ones(1, 1), [radius] * 4)
        )
        bias = vertical.bias + horizontal.bias  # type: ignore[operator]
        return _to_channels_first(
            Depthwise.apply(_to_channels_last(x), cross.squeeze(1).permute(1, 2, 0), bias, 1, True)
        )


class _Decoder(mambaulite.Decoder):
    """Runs the 1x1 convolutions of `x` before it is upsampled, on a quarter of the pixels."""

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        conv, norm = self.gate_x
        gate = self.gate(_run_sequential([norm], F.interpolate(conv(x), scale_factor=2.0)) + self.gate_skip(skip))
        skip_weight, x_weight = self.join.weight.split([skip.shape[1], x.shape[1]], 1)
        joined = _apply_pointwise(gate * skip, skip_weight, None)
        return self.mix(joined + F.interpolate(_apply_pointwise(x, x_weight, self.join.bias), scale_factor=2.0))


class _Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        if _is_supported_input(x, self.weight) and x.shape[3] == self.in_features:
            return Linear.apply(x, self.weight.T, self.bias)
        return super().forward(x)


class _SiLU(nn.SiLU):
    def forward(self, x: Tensor) -> Tensor:
        if _is_supported_input(x) and not self.inplace:
            if x.stride(3) == 1 and x.shape[3] % LANES == 0:
                return SiLU.apply(x)
            if x.stride(1) == 1 and x.shape[1] % LANES == 0:
                return _to_channels_first(SiLU.apply(_to_channels_last(x)))
        return super().forward(x)


class _LayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        if _is_supported_input(x, self.weight, self.bias) and x.shape[3:] == self.normalized_shape:
            return LayerNorm.apply(x, self.weight, self.bias, self.eps)
        return super().forward(x)


def _is_supported_norm(norm: nn.BatchNorm2d | nn.InstanceNorm2d, x: Tensor) -> bool:
    is_supported = (
        _is_supported_input(x, norm.weight, norm.bias)
        and x.shape[1] == norm.num_features
        and x.shape[2] * x.shape[3] > 1
    )
    return is_supported and norm.num_features % LANES == 0


class _InstanceNorm2d(nn.InstanceNorm2d):
    def forward(self, x: Tensor) -> Tensor:
        if _is_supported_norm(self, x):
            return _to_channels_first(
                InstanceNorm.apply(_to_channels_last(x), self.weight, self.bias, self.eps, False)[0]
            )
        return super().forward(x)


def _run_sequential(modules: list[Any], x: Tensor) -> Tensor:
    """Apply `modules` in order. A batch norm in training is an instance norm of the stacked batch, with its ReLU."""
    while modules:
        norm, *modules = modules
        is_training_batch_norm = (
            _is_unmodified_instance(norm, nn.BatchNorm2d)
            and norm.training
            and norm.track_running_stats
            and norm.momentum is not None
        )
        if not is_training_batch_norm or not _is_supported_norm(norm, x):
            x = norm(x)
            continue
        relu = bool(modules) and _is_unmodified_instance(modules[0], nn.ReLU)
        modules = modules[relu:]
        y, mean, variance = InstanceNorm.apply(
            _to_channels_last(x).flatten(0, 1)[None], norm.weight, norm.bias, norm.eps, relu
        )
        count = x.numel() // x.shape[1]
        norm.running_mean.lerp_(mean[0], norm.momentum)
        norm.running_var.lerp_(variance[0] * (count / (count - 1)), norm.momentum)
        norm.num_batches_tracked.add_(1)
        x = _to_channels_first(y.view_as(_to_channels_last(x)))
    return x


class _Sequential(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return _run_sequential(list(self), x)


class _Mean(mambaulite.Mean):
    def forward(self, x: Tensor) -> Tensor:
        if not _is_supported_input(x):
            return super().forward(x)
        # The gradient of a sum is a view, and that of a mean is a copy, which is not channels-last.
        total = x.sum(self.dims, self.keepdim)
        return total / (x.numel() // total.numel())


class _GlobalPool(mambaulite.GlobalPool):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return MeanAndMax.apply(_to_channels_last(x)) if _is_supported_input(x) else super().forward(x)


_BLOCKS = [
    mambaulite.MambaULite,
    mambaulite.Stem,
    mambaulite.VSS,
    mambaulite.PMamba,
    mambaulite.Encoder,
    mambaulite.CBAM,
    mambaulite.PriorityAttention,
]
_FUSED_LAYERS = [
    _Conv2d,
    _Axial,
    _Decoder,
    _Linear,
    _SiLU,
    _LayerNorm,
    _InstanceNorm2d,
    _Sequential,
    _Mean,
    _GlobalPool,
]
_FUSED_CLASSES: dict[type, type] = {block: block for block in (*_BLOCKS, mambaulite.Head, nn.ModuleList)}
_FUSED_CLASSES |= {layer.__bases__[0]: layer for layer in _FUSED_LAYERS}
