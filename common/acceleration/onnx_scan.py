"""The chunked scan, arranged for ONNX Runtime's memory.

ONNX Runtime holds a buffer for as long as any later node has its shape, and by default allocates them all twice. With
the projections outside the loops, as `scan_chunked` has them, MambaU-Lite takes 590 MB. Here they are inside.
"""

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan_op

from ..networks.mambaulite import VSS, SelectiveScan2d
from ..scan.backends.chunked import advance_state, compute_initial_states, merge_chunks, softplus, split_into_chunks


def replace_scans_for_onnx(network: nn.Module) -> None:
    for block in list(network.modules()):
        if isinstance(block, VSS) and type(block.scan) is SelectiveScan2d:
            block.add_module("scan", OnnxScan(block.scan))


class OnnxScan(nn.Module):
    @torch.no_grad()
    def __init__(self, scan: SelectiveScan2d) -> None:
        super().__init__()
        rank, states = scan.W_dt.shape[2], scan.A_log.shape[2]
        self.W_r, self.W_B, self.W_C = (nn.Buffer(part.clone()) for part in scan.W_x.split([rank, states, states], 1))
        self.W_dt, self.b_dt = scan.W_dt, nn.Buffer(scan.b_dt[..., None].clone())
        self.A, self.D = nn.Buffer(-scan.A_log.exp()[..., None]), nn.Buffer(scan.D.sum(0))

    def forward(self, u: Tensor) -> Tensor:
        x = split_into_chunks(u)
        _, batch, _, channels, chunks = x.shape
        zero_state = x.new_zeros(batch, 4, channels, self.A.shape[2], chunks)
        final_states, dt = scan_op(
            step_from_zero_state, [zero_state], [x], (self.A, self.W_B, self.W_r, self.W_dt, self.b_dt)
        )
        initial_states = compute_initial_states(final_states, self.A, dt.sum(0).unsqueeze(3))
        _, y = scan_op(step_from_initial_state, [initial_states], [x, dt], (self.A, self.W_B, self.W_C))
        return u * self.D + merge_chunks(y, u.shape[1], u.shape[2])


def step_from_zero_state(
    h: Tensor, x: Tensor, A: Tensor, W_B: Tensor, W_r: Tensor, W_dt: Tensor, b_dt: Tensor
) -> list[Tensor]:
    dt = softplus(W_dt @ (W_r @ x) + b_dt)
    return [advance_state(h, A, [dt.unsqueeze(3), (dt * x).unsqueeze(3), (W_B @ x).unsqueeze(2)])[0], dt]


def step_from_initial_state(h: Tensor, x: Tensor, dt: Tensor, A: Tensor, W_B: Tensor, W_C: Tensor) -> list[Tensor]:
    return list(
        advance_state(h, A, [dt.unsqueeze(3), (dt * x).unsqueeze(3), (W_B @ x).unsqueeze(2), (W_C @ x).unsqueeze(2)])
    )
