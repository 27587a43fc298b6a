"""The scan on mamba-ssm's CUDA kernel, which takes one direction at a time and none of the projections."""

from mamba_ssm.ops.selective_scan_interface import selective_scan_fn
from torch import Tensor

from ..directions import merge_directions, stack_directions


def scan_mamba(u: Tensor, W_x: Tensor, W_dt: Tensor, b_dt: Tensor, A_log: Tensor, D: Tensor) -> Tensor:
    """`selective_scan` for float32 arguments. The directions become four groups of channels."""
    _, height, width, channels = u.shape
    rank, states = W_dt.shape[2], A_log.shape[2]
    x = stack_directions(u.permute(0, 3, 1, 2))
    r, B, C = (W_x @ x).split([rank, states, states], dim=2)
    y = selective_scan_fn(
        x.flatten(1, 2),
        (W_dt @ r).flatten(1, 2),
        -A_log.exp().flatten(0, 1),
        B,
        C,
        D.flatten(),
        delta_bias=b_dt.flatten(),
        delta_softplus=True,
    )
    return merge_directions(y.unflatten(1, (4, channels)), height, width).permute(0, 2, 3, 1)
