"""Seeded arguments for the scan, and the comparison of its backends on them."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

ScanFunction = Callable[..., Tensor]


def generate_scan_arguments(batch: int, height: int, width: int, E: int, R: int, N: int) -> list[Tensor]:
    """Return random arguments on the scale of a new network's, without changing the global random state."""
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    return [
        sample_normal(batch, height, width, E),
        sample_normal(4, R + 2 * N, E) / math.sqrt(E),
        sample_normal(4, E, R) / math.sqrt(R),
        sample_normal(4, E) - 4,
        sample_normal(4, E, N) + 1,
        sample_normal(4, E),
    ]


def compute_output_and_gradients(scan: ScanFunction, arguments: Sequence[Tensor]) -> list[Tensor]:
    """The output, and each argument's gradient of a fixed weighted sum of it, in float64 on the CPU."""
    leaves = [x.detach().requires_grad_() for x in arguments]
    y = scan(*leaves)
    weights = torch.arange(y.numel(), dtype=torch.float64, device="cpu").sin().view(y.shape).to(y)
    return [x.detach().cpu().double() for x in (y, *torch.autograd.grad(y, leaves, weights))]


def compute_max_error(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The maximum difference, as a fraction of the largest value in its tensor. Any NaN gives NaN."""
    errors = [(a - b).abs().max() / b.abs().max().clamp(min=1e-30) for a, b in zip(found, expected, strict=True)]
    return torch.stack(errors).max().item()
