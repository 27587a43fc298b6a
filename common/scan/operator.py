"""The entry point of the four-direction selective scan."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import index

import torch
from torch import Tensor

from ..errors import InputError
from .backends.chunked import scan_chunked
from .backends.registry import BACKENDS, load_backend

logger = logging.getLogger(__name__)
_forced_backend: str | None = None


def selective_scan(u: Tensor, W_x: Tensor, W_dt: Tensor, b_dt: Tensor, A_log: Tensor, D: Tensor) -> Tensor:
    """Scan an image by rows, by columns and by both reversed, and sum the four. `scan_reference` is the definition.

    Args:
        u: (B, H, W, E).
        W_x: (4, R + 2N, E), each direction's projection of a pixel to r, B and C.
        W_dt: (4, E, R), the projection of r to the step size.
        b_dt: (4, E), the step size's bias.
        A_log: (4, E, N), the logarithm of the decay rates.
        D: (4, E), the weight of the input in the output.

    Returns:
        (B, H, W, E), computed in float32 whatever the arguments' types and autocast.
    """
    u, W_x, W_dt, b_dt, A_log, D = u.float(), W_x.float(), W_dt.float(), b_dt.float(), A_log.float(), D.float()
    if torch.jit.is_scripting():
        return scan_chunked(u, W_x, W_dt, b_dt, A_log, D)
    else:
        scan = _select_backend(u, [W_x, W_dt, b_dt, A_log, D])
        if u.is_meta or not torch.is_autocast_enabled(u.device.type):
            return scan(u, W_x, W_dt, b_dt, A_log, D)
        with torch.autocast(u.device.type, enabled=False):
            return scan(u, W_x, W_dt, b_dt, A_log, D)


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run every scan of this process on one of `BACKENDS`, with no check and no fallback. Exports ignore it."""
    global _forced_backend
    if name not in BACKENDS:
        raise InputError(f"unknown scan backend name {name!r}: expected one of {', '.join(BACKENDS)}")
    previous, _forced_backend = _forced_backend, name
    try:
        yield
    finally:
        _forced_backend = previous


def _select_backend(u: Tensor, weights: list[Tensor]) -> Callable[..., Tensor]:
    if torch.jit.is_tracing():
        # A trace would unroll the loops, and be valid for one size only.
        return torch.jit.script(scan_chunked)
    E, R, N = _validate_shapes(u, weights)
    if torch.compiler.is_exporting():
        return scan_chunked
    if _forced_backend is not None:
        return load_backend(_forced_backend)
    if u.is_cuda:
        from .backends.cuda_selection import select_cuda_backend

        return load_backend(select_cuda_backend(u.device, E, R, N))
    if u.is_cpu:
        return load_backend("numba")
    if not u.is_meta and not torch.compiler.is_compiling():
        _log_missing_kernel(u.device.type)
    return load_backend("chunked")


@cache
def _log_missing_kernel(device_type: str) -> None:
    logger.info("The scan uses the slower chunked backend: device type %s has no kernel.", device_type)


def _validate_shapes(u: Tensor, weights: list[Tensor]) -> tuple[int, int, int]:
    """Return E, R and N, if all shapes agree on them. The kernels do not check bounds."""
    shapes = [tuple(w.shape) for w in weights]
    # Unlike `int`, `index` makes torch.compile specialize a symbolic size.
    E, R, N = index(u.shape[-1]), index(shapes[1][-1]), index(shapes[3][-1])
    expected = [(4, R + 2 * N, E), (4, E, R), (4, E), (4, E, N), (4, E)]
    if u.ndim != 4 or shapes != expected:
        raise ValueError(
            f"The scan takes u of shape (B, H, W, {E}) with W_x, W_dt, b_dt, A_log and D of shapes {expected}, "
            f"found {tuple(u.shape)} with {shapes}"
        )
    return E, R, N
