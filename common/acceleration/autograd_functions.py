"""The layer kernels as differentiable torch functions, on float32 (B, H, W, C) tensors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import adaptive_max_pool2d

from ..kernels import layers
from ..kernels.launch import Kernel, pad_to_vector_width
from ..kernels.simd import LANES


def _to_numpy(x: Tensor) -> np.ndarray:
    return (x if x.stride(-1) == 1 else x.contiguous()).numpy()


def _run_layer_kernel(
    kernel: Kernel, channels: int, x: Tensor, weight: np.ndarray, bias: Tensor | None, *options: int
) -> Tensor:
    out = x.new_empty(*x.shape[:3], channels)
    arguments = (
        _to_numpy(x),
        pad_to_vector_width(weight),
        *options,
        _pad_bias(bias, channels),
        layers.EMPTY_ARRAY,
        layers.IDENTITY,
    )
    kernel(len(x) * x.shape[1], out.numpy(), *arguments)
    return out


def _pad_bias(bias: Tensor | None, channels: int) -> np.ndarray:
    return pad_to_vector_width(np.zeros((1, channels), np.float32) if bias is None else bias.numpy()[None])


class Linear(torch.autograd.Function):
    """x @ weight + bias."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _run_layer_kernel(layers.linear, weight.shape[1], x, weight.numpy(), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        dx = (
            _run_layer_kernel(layers.linear, len(weight), dy, weight.numpy().T, None)
            if ctx.needs_input_grad[0]
            else None
        )
        x, dy = x.flatten(0, 2), dy.flatten(0, 2)
        dweight = _sum_outer_products(dy, x).T if dy.shape[1] % LANES else _sum_outer_products(x, dy)
        return dx, dweight, dy.sum(0) if ctx.needs_input_grad[2] else None


def _sum_outer_products(a: Tensor, b: Tensor) -> Tensor:
    """a.T @ b, for tall matrices."""
    if b.shape[1] % LANES:
        return a.T @ b
    out = a.new_empty(min(16, -(-len(a) // 256)), a.shape[1], b.shape[1])
    layers.linear_gradient(len(out), out.numpy(), _to_numpy(a), _to_numpy(b.contiguous()))
    return out.sum(0)


class Depthwise(torch.autograd.Function):
    """`layers.depthwise`, where C is a multiple of LANES."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, cross: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = dilation, int(cross)
        return _run_layer_kernel(layers.depthwise, x.shape[3], x, weight.numpy(), bias, *ctx.options)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        batch, channels = len(x), x.shape[3]
        dy = torch.from_numpy(_to_numpy(dy))
        dx = _run_layer_kernel(layers.depthwise, channels, dy, weight.numpy()[::-1, ::-1], None, *ctx.options)
        dweight, dbias = x.new_zeros(*weight.shape[:2], batch, channels), x.new_zeros(batch, channels)
        layers.depthwise_gradient(batch * channels // LANES, *map(_to_numpy, (dweight, dbias, x, dy)), *ctx.options)
        return dx, dweight.sum(2), dbias.sum(0) if ctx.needs_input_grad[2] else None, None, None


class SiLU(torch.autograd.Function):
    """SiLU, where C is a multiple of LANES."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        y = x.new_empty(x.shape)
        layers.silu(len(x) * x.shape[1], y.numpy(), _to_numpy(x), layers.EMPTY_ARRAY)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        dx = dy.new_empty(dy.shape)
        layers.silu(len(dy) * dy.shape[1], dx.numpy(), _to_numpy(ctx.saved_tensors[0]), _to_numpy(dy))
        return dx


class LayerNorm(torch.autograd.Function):
    """Layer norm over the channels. Torch's own forward pass is slow for few channels."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        y, moments = x.new_empty(x.shape), x.new_empty(2, *x.shape[:3])
        epilogue = _pad_bias(bias, len(bias)), layers.EMPTY_ARRAY, layers.IDENTITY
        arguments = _to_numpy(x)[None], pad_to_vector_width(weight.numpy()[None]), eps, moments.numpy()
        layers.layer_norm(len(x) * x.shape[1], y.numpy(), *arguments, *epilogue)
        ctx.save_for_backward(x, moments, weight, bias)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, moments, weight, bias = ctx.saved_tensors
        return *torch.ops.aten.native_layer_norm_backward(dy, x, weight.shape, *moments, weight, bias, [True] * 3), None


class InstanceNorm(torch.autograd.Function):
    """Affine instance norm with optional ReLU. Also returns means and variances (B, C). C is a multiple of LANES."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, relu: bool) -> tuple[Tensor, ...]:
        batch, height, _, channels = x.shape
        y, by_row, by_image = (
            x.new_empty(x.shape),
            x.new_empty(batch, height, 3, channels),
            x.new_empty(batch, 1, 3, channels),
        )
        layers.row_statistics(batch * height, by_row.numpy(), _to_numpy(x))
        layers.image_statistics(batch, by_image.numpy(), by_row.numpy(), eps)
        mean, inverse_std, _ = by_image[:, 0].unbind(1)
        scale = inverse_std * weight
        factor, add = (v[:, None, None].expand_as(x).numpy() for v in (scale, bias - mean * scale))
        act = layers.RELU if relu else layers.IDENTITY
        layers.multiply(batch * height, y.numpy(), _to_numpy(x), factor, _pad_bias(None, channels), add, act)
        ctx.save_for_backward(x, torch.stack([mean, scale, bias.expand_as(mean), mean, mean], 1), inverse_std)
        ctx.relu = int(relu)
        variance = inverse_std**-2 - eps
        ctx.mark_non_differentiable(mean, variance)
        return y, mean, variance

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        x, coefficients, inverse_std = ctx.saved_tensors
        batch, height, width, channels = x.shape
        dx, by_row, coefficients = x.new_empty(x.shape), x.new_empty(batch, height, 2, channels), coefficients.clone()
        arguments = _to_numpy(x), _to_numpy(dy), coefficients.numpy(), ctx.relu
        layers.norm_gradient(batch * height, by_row.numpy(), *arguments, 1)
        total, product = by_row.sum(1).unbind(1)
        coefficients[:, 3:] = torch.stack([total, product * inverse_std**2], 1) / (height * width)
        layers.norm_gradient(batch * height, dx.numpy(), *arguments, 0)
        return dx, (product * inverse_std).sum(0), total.sum(0), None, None


class MeanAndMax(torch.autograd.Function):
    """Each channel's mean and maximum, with one pass over the image for both gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        max_value, max_indices = adaptive_max_pool2d(x.permute(0, 3, 1, 2), 1, return_indices=True)
        ctx.save_for_backward(max_indices.flatten(1))
        ctx.shape = x.shape
        return x.mean((1, 2)), max_value.flatten(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dmean: Tensor, dmax: Tensor) -> Tensor:
        pixels = ctx.shape[1] * ctx.shape[2]
        dx = (dmean[:, None] / pixels).repeat(1, pixels, 1)
        return dx.scatter_add_(1, ctx.saved_tensors[0][:, None], dmax[:, None]).view(ctx.shape)
