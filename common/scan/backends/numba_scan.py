"""The selective scan on a CPU: the Numba kernels as a differentiable torch function."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from ...kernels.launch import Kernel
from ...kernels.scan import CHUNK, allocate_workspace, scan_backward, scan_forward
from ...kernels.simd import LANES, LOG2_E
from ...utils.cpu_count import get_usable_cpu_count


def scan_cpu(u: Tensor, W_x: Tensor, W_dt: Tensor, b_dt: Tensor, A_log: Tensor, D: Tensor) -> Tensor:
    """`selective_scan` for float32 tensors on the CPU."""
    channels = u.shape[3]
    if channels != W_x.shape[2]:
        raise ValueError(f"W_x is for {W_x.shape[2]} channels, found {channels} in u")
    W, V = pack_scan_weights(W_x, W_dt, b_dt, A_log, D)
    if channels % LANES:
        return _ScanFunction.apply(pad(u, (0, -channels % LANES)).contiguous(), W, V)[..., :channels]
    return _ScanFunction.apply(u.contiguous(), W, V)


def pack_scan_weights(W_x: Tensor, W_dt: Tensor, b_dt: Tensor, A_log: Tensor, D: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weights in the kernels' layout, with channels and states zero-padded to a multiple of LANES."""
    _, channels, states = A_log.shape
    channel_padding, state_padding = -channels % LANES, -states % LANES
    r, B, C = W_x.split([W_dt.shape[2], states, states], 1)
    W = torch.cat([pad(part.mT, (0, state_padding, 0, channel_padding)) for part in (B, C)], 2)
    rates = pad(A_log.mT.exp() * -LOG2_E, (0, 0, 0, state_padding))
    V = torch.cat([b_dt[:, None], D[:, None], rates, r, W_dt.mT], 1)
    return W.contiguous(), pad(V, (0, channel_padding)).contiguous()


def _allocate_partial_sums(u: Tensor) -> Tensor:
    """Allocate a buffer per direction, or one for their sum if the batch divides evenly among the threads."""
    return u.new_empty(4 if len(u) % get_usable_cpu_count() else 1, *u.shape)


def _reduce_partial_sums(parts: Tensor) -> Tensor:
    """Sum in the kernels' own order, so that the result is bitwise equal for 1 or 4 parts."""
    return parts[0] if len(parts) == 1 else parts[0].add(parts[1]).add_(parts[2]).add_(parts[3])


def _run_kernel(kernel: Kernel, *tensors: Tensor, options: tuple = ()) -> None:
    arrays = [x.numpy() for x in tensors]
    task_count = tensors[0].shape[:2].numel()
    kernel(task_count, *arrays, allocate_workspace(task_count, *arrays[-2:]), *options)


class _ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, W: Tensor, V: Tensor) -> Tensor:
        batch, height, width, channels = u.shape
        y, chunks = _allocate_partial_sums(u), -(-height * width // CHUNK)
        checkpoints = u.new_empty(4 * any(ctx.needs_input_grad), batch, chunks, W.shape[2] // 2, channels)
        _run_kernel(scan_forward, y, checkpoints, u, W, V, options=(0,))
        ctx.save_for_backward(checkpoints, u, W, V)
        return _reduce_partial_sums(y).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        checkpoints, u, W, V = ctx.saved_tensors
        du, dW, dV = _allocate_partial_sums(u), u.new_zeros(len(u), *W.shape), u.new_zeros(len(u), *V.shape)
        _run_kernel(scan_backward, du, dW, dV, dy.contiguous(), checkpoints, u, W.mT.contiguous(), W, V)
        return _reduce_partial_sums(du), dW.sum(0), dV.sum(0)
