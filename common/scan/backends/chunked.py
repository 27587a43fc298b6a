"""The scan in plain torch, for any device and for export.

Each sequence is split into chunks, which are scanned in parallel: once from a zero state, to find each one's
contribution, and again from their initial states. Decays are only multiplied, so a large dt * A cannot overflow.
"""

import torch
from torch import Tensor
from torch._higher_order_ops.scan import scan_op
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from ..directions import merge_directions, stack_directions


def scan_chunked(u: Tensor, W_x: Tensor, W_dt: Tensor, b_dt: Tensor, A_log: Tensor, D: Tensor) -> Tensor:
    """`selective_scan` in the type of its arguments."""
    rank, states = W_dt.shape[2], A_log.shape[2]
    x = split_into_chunks(u)
    _, batch, _, channels, chunks = x.shape
    dt = softplus(W_dt @ (W_x[:, :rank] @ x) + b_dt.unsqueeze(2))
    B, C = W_x[:, rank : rank + states] @ x, W_x[:, rank + states :] @ x
    A = -A_log.exp().unsqueeze(3)

    # From here on the axes are (steps, batch, direction, channel, state, chunk).
    terms = [dt.unsqueeze(4), (dt * x).unsqueeze(4), B.unsqueeze(3), C.unsqueeze(3)]
    final_states, _ = _run_recurrence(x.new_zeros([batch, 4, channels, states, chunks]), A, terms[:3])
    _, y = _run_recurrence(compute_initial_states(final_states, A, terms[0].sum(0)), A, terms)

    return u * D.sum(0) + merge_chunks(y, u.shape[1], u.shape[2])


def split_into_chunks(u: Tensor) -> Tensor:
    """The chunk plan: convert (B, H, W, E) to (steps, B, direction, E, chunks)."""
    batch, height, width, channels = u.shape
    length = height * width
    # With 256 chunks on the innermost axis, a step is long enough to vectorise and small enough to stay in cache.
    steps = max((length + 255) // 256, min(length, 16))
    chunks = (length + steps - 1) // steps
    x = stack_directions(u.permute(0, 3, 1, 2))
    # Padding follows the last pixel of every direction, so it affects no output. An empty pad would still copy.
    if chunks * steps > length:
        x = pad(x, [0, chunks * steps - length])
    return x.reshape(batch, 4, channels, chunks, steps).permute(4, 0, 1, 2, 3).contiguous()


def merge_chunks(y: Tensor, height: int, width: int) -> Tensor:
    """Convert (steps, B, direction, E, chunks) to (B, H, W, E), summing the directions."""
    sequences = y.permute(1, 2, 3, 4, 0).flatten(3)[:, :, :, : height * width]
    return merge_directions(sequences, height, width).permute(0, 2, 3, 1)


def softplus(x: Tensor) -> Tensor:
    """Softplus from operators that ONNX Runtime vectorises, unlike its own Softplus."""
    z = x.clamp(max=20.0).exp()
    w = 1 + z
    return w.log() + (z - (w - 1)) / w + (x - 20).relu()  # The middle term restores what 1 + z rounded away.


def compute_initial_states(h: Tensor, A: Tensor, dt_sum: Tensor) -> Tensor:
    """Return each chunk's initial state, by a parallel prefix scan over the chunks' final states and summed dt."""
    distance = 1
    while distance < h.shape[4]:
        h = h + torch.exp(dt_sum * A) * _shift_chunks(h, distance)
        dt_sum = dt_sum + _shift_chunks(dt_sum, distance)
        distance *= 2
    return _shift_chunks(h, 1)


def _shift_chunks(x: Tensor, chunks: int) -> Tensor:
    return pad(x, [chunks, -chunks])


def advance_state(h: Tensor, A: Tensor, terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Advance every chunk by a pixel. `terms` are dt, dt * u, B and, if the output is needed, C."""
    h = torch.exp(terms[0] * A) * h + terms[1] * terms[2]
    if len(terms) == 3:
        return h, h.new_zeros([1])
    return h, (h * terms[3]).sum(3)


def _run_recurrence(h: Tensor, A: Tensor, terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the final state, and the outputs of all steps."""
    if not torch.jit.is_scripting():
        if torch.compiler.is_exporting():
            return _run_scan_operator(h, A, terms)
        if A.requires_grad or terms[0].requires_grad:
            return _run_checkpointed_loop(h, A, terms)
    return _run_python_loop(h, A, terms)


def _run_python_loop(h: Tensor, A: Tensor, terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    outputs = []
    for t in range(terms[0].shape[0]):
        h, y = advance_state(h, A, [term[t] for term in terms])
        outputs.append(y)
    return h, torch.stack(outputs)


def _run_checkpointed_loop(h: Tensor, A: Tensor, terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Save one state in 16 for the backward pass, which recomputes the others."""
    outputs = []
    for span in zip(*(term.split(16) for term in terms), strict=True):
        h, y = checkpoint(_run_python_loop, h, A, list(span), use_reentrant=False, preserve_rng_state=False)
        outputs.append(y)
    return h, torch.cat(outputs)


def _run_scan_operator(h: Tensor, A: Tensor, terms: list[Tensor]) -> tuple[Tensor, Tensor]:
    """An exported graph holds the step once, as ONNX's Scan. Unrolled, it would take minutes and megabytes."""
    if torch.onnx.is_in_onnx_export():
        # ONNX has no gradients, and torch fails to trace this operator's when the batch size is dynamic.
        h, A, terms = h.detach(), A.detach(), [term.detach() for term in terms]
    h, y = scan_op(lambda h, *others: list(advance_state(h, others[-1], list(others[:-1]))), [h], terms, (A,))
    return h, y
