"""The scan on Triton kernels, as operators that autograd, `torch.compile` and CUDA graphs accept."""

from typing import Any

import torch
from torch import Tensor

from . import triton_kernels as kernels

BLOCK, STATE, SPAN, PIXELS = kernels.BLOCK.value, kernels.STATE.value, kernels.SPAN.value, kernels.PIXELS.value
# A second copy of this package would otherwise replace the first one's operators.
NAMESPACE = __name__.replace(".", "_")
WARPS_TO_FILL_GPU = 4096  # About 32 on each of an H100's multiprocessors.
MAX_CHUNK_LENGTH = 128


def scan_triton(u: Tensor, W_x: Tensor, W_dt: Tensor, b_dt: Tensor, A_log: Tensor, D: Tensor) -> Tensor:
    """`selective_scan` for float32 arguments with N and R of 16 or less."""
    return _forward(*(x.contiguous() for x in (u, W_x, W_dt, b_dt, A_log, D)))[0]


def _plan_launch(u: Tensor) -> tuple[int, int, int, int]:
    """The blocks of channels, the sequences, the chunks in a sequence and the steps in a chunk."""
    batch, height, width, channels = u.shape
    blocks = (channels + BLOCK - 1) // BLOCK
    sequences, steps = batch * 4 * blocks, BLOCK
    # Chunks are carried over one by one, so use the longest that still saturate the GPU.
    while steps < MAX_CHUNK_LENGTH and sequences * height * width > steps * WARPS_TO_FILL_GPU:
        steps *= 2
    return blocks, sequences, (height * width + steps - 1) // steps, steps


def _count_tiles(u: Tensor) -> int:
    return u.shape[0] * ((u.shape[1] * u.shape[2] + PIXELS - 1) // PIXELS)


@torch.library.custom_op(f"{NAMESPACE}::forward", mutates_args=())
def _forward(u: Tensor, W_x: Tensor, W_dt: Tensor, b_dt: Tensor, A_log: Tensor, D: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the state at the start of each chunk."""
    _, height, width, E = u.shape
    R, N = W_dt.shape[2], A_log.shape[2]
    blocks, sequences, chunks, steps = _plan_launch(u)
    warps, sizes = sequences * chunks, (height, width, chunks, steps)
    y, initial_states = torch.empty_like(u), u.new_empty(warps, STATE)
    terms, outputs = u.new_empty(warps, steps, kernels.FORWARD.value), u.new_empty(warps, steps, BLOCK)
    summaries = u.new_empty(warps, 2, STATE)
    with torch.cuda.device_of(u):
        kernels.reduce_chunks[warps,](u, W_x, W_dt, b_dt, A_log, terms, summaries, *sizes, E, R, N, num_warps=1)
        kernels.carry_over_chunks[sequences,](summaries, initial_states, chunks, False, num_warps=8)
        kernels.replay_chunks[warps,](A_log, terms, initial_states, outputs, chunks, steps, E, N, num_warps=1)
        kernels.merge_outputs[_count_tiles(u), blocks](u, D, outputs, y, *sizes, E, num_warps=4)
    return y, initial_states


@torch.library.custom_op(f"{NAMESPACE}::backward", mutates_args=())
def _backward(
    u: Tensor, W_x: Tensor, W_dt: Tensor, b_dt: Tensor, A_log: Tensor, D: Tensor, initial_states: Tensor, dy: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `u`, of `A_log` padded to whole blocks, and of the other weights as rows of one tensor."""
    batch, height, width, E = u.shape
    R, N = W_dt.shape[2], A_log.shape[2]
    blocks, sequences, chunks, steps = _plan_launch(u)
    warps, sizes = sequences * chunks, (height, width, chunks, steps)
    terms = u.new_empty(warps, steps, kernels.BACKWARD.value)
    gradients = u.new_empty(warps, steps, kernels.GRADIENTS.value)
    checkpoints = u.new_empty(warps, steps // SPAN, STATE)
    summaries, final_gradients = u.new_empty(warps, 2, STATE), torch.empty_like(initial_states)
    du, dA_log = torch.empty_like(u), u.new_empty(batch, 4, blocks, chunks, BLOCK, BLOCK)
    partial_sums = u.new_empty(_count_tiles(u), 4, 2 * R + 2 * N + 2, E)
    with torch.cuda.device_of(u):
        kernels.reduce_chunks_backward[warps,](
            u, W_x, W_dt, b_dt, A_log, dy, initial_states, terms, checkpoints, summaries, *sizes, E, R, N, num_warps=1
        )
        kernels.carry_over_chunks[sequences,](summaries, final_gradients, chunks, True, num_warps=8)
        kernels.replay_chunks_backward[warps,](
            A_log, terms, checkpoints, final_gradients, gradients, dA_log, chunks, steps, E, N, num_warps=1
        )
        kernels.merge_gradients[_count_tiles(u), blocks](
            u, W_x, W_dt, D, dy, terms, gradients, du, partial_sums, *sizes, E, R, N, num_warps=2
        )
    return du, dA_log.sum((0, 3)), partial_sums.sum(0)


@_forward.register_fake
def _infer_forward_shapes(u: Tensor, *weights: Tensor) -> tuple[Tensor, Tensor]:
    _, sequences, chunks, _ = _plan_launch(u)
    return torch.empty_like(u), u.new_empty(sequences * chunks, STATE)


@_backward.register_fake
def _infer_backward_shapes(u: Tensor, W_x: Tensor, W_dt: Tensor, *others: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    rows = W_x.shape[1] + W_dt.shape[2] + 2
    return torch.empty_like(u), u.new_empty(4, _plan_launch(u)[0], BLOCK, BLOCK), u.new_empty(4, rows, u.shape[3])


def _save_context(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _compute_gradients(ctx: Any, dy: Tensor, _: None) -> tuple[Tensor, ...]:
    u, W_x, W_dt, b_dt, A_log, D, initial_states = ctx.saved_tensors
    du, dA_log, rows = _backward(u, W_x, W_dt, b_dt, A_log, D, initial_states, dy.contiguous())
    dW_x, dW_dt, db_dt, dD = rows.split([W_x.shape[1], W_dt.shape[2], 1, 1], dim=1)
    dA_log = dA_log.flatten(1, 2)[:, : A_log.shape[1], : A_log.shape[2]]
    return du, dW_x, dW_dt.mT, db_dt[:, 0], dA_log, dD[:, 0]


_forward.register_autograd(_compute_gradients, setup_context=_save_context)
