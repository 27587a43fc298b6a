"""The scan's backends, by name."""

from collections.abc import Callable

import torch
from torch import Tensor

from .chunked import scan_chunked

BACKENDS = ("numba", "triton", "mamba", "chunked")


def load_backend(name: str) -> Callable[..., Tensor]:
    """Return a backend's function. Each is imported on first use, since its library is slow to load or optional."""
    if name == "numba":
        from .numba_scan import scan_cpu

        return scan_cpu
    if name == "triton":
        from .triton_scan import scan_triton

        return scan_triton
    if name == "mamba":
        from .mamba_scan import scan_mamba

        return scan_mamba
    # torch.compile would unroll the loops, for minutes.
    return torch.compiler.disable(scan_chunked) if torch.compiler.is_compiling() else scan_chunked
