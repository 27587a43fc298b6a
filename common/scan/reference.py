"""The reference implementation of the four-direction selective scan, which defines every backend's result."""

import torch
from torch import Tensor
from torch.nn.functional import softplus


def scan_reference(u: Tensor, W_x: Tensor, W_dt: Tensor, b_dt: Tensor, A_log: Tensor, D: Tensor) -> Tensor:
    """`selective_scan`, one pixel at a time, in the type of its arguments."""
    batch, height, width, channels = u.shape
    rank, states = W_dt.shape[2], A_log.shape[2]
    by_row = torch.arange(height * width)
    by_column = by_row.view(height, width).T.flatten()
    pixels = u.flatten(1, 2)
    y = torch.zeros_like(pixels)
    for k, order in enumerate([by_row, by_column, by_row.flip(0), by_column.flip(0)]):
        h = u.new_zeros(batch, channels, states)
        outputs = []
        for u_t in pixels[:, order].unbind(1):
            r, B, C = (u_t @ W_x[k].T).split([rank, states, states], dim=1)
            dt = softplus(r @ W_dt[k].T + b_dt[k])
            h = torch.exp(-dt[:, :, None] * A_log[k].exp()) * h + (dt * u_t)[:, :, None] * B[:, None]
            outputs.append((h * C[:, None]).sum(2) + D[k] * u_t)
        y = y + torch.stack(outputs, dim=1)[:, order.argsort()]
    return y.reshape(u.shape)
