"""SOAP (Vyas et al., "Improving and Stabilizing Shampoo using Adam"): Adam in the eigenbases of a matrix's gradients.

Library versions take one tensor at a time, and MambaU-Lite has hundreds of tiny ones. Here every matrix is cut into
equal tiles, so that a step is a few batched products.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Soap(torch.optim.Optimizer):
    """The SOAP optimizer. Vectors get plain AdamW.

    Args:
        params: parameters or parameter groups.
        lr: the learning rate.
        weight_decay: the decoupled weight decay.
        betas: the decay rates of the first and second moments.
        tile: the height and width of a tile.
        refresh: the number of steps between eigendecompositions.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        weight_decay: float = 0,
        betas: Sequence[float] = (0.95, 0.99),
        tile: int = 32,  # CUDA found the bases in 1 ms at 32, and 390 ms at 64, which learned no more
        refresh: int = 10,
    ) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.betas, self.tile, self.refresh = betas, tile, refresh
        self.weights = [weight for group in self.param_groups for weight in group["params"]]
        sizes, device = [weight.numel() for weight in self.weights], self.weights[0].device
        # The gradients go into one buffer, and the updates come out of it. Its first number pads the tiles.
        self.buffer = torch.zeros(1 + sum(sizes), device=device)
        self.views = dict(zip(self.weights, self.split_buffer(self.buffer), strict=True))
        indices = self.split_buffer(torch.arange(len(self.buffer)))
        tiled = [tile_indices(index, tile) for index in indices if index.squeeze().ndim > 1]
        self.tiled = sum(map(len, tiled))
        self.order = torch.cat(tiled + [index.flatten() for index in indices if index.squeeze().ndim < 2]).to(device)

    def split_buffer(self, flat: Tensor) -> list[Tensor]:
        parts = flat[1:].split([weight.numel() for weight in self.weights])
        return [part.view(weight.shape) for part, weight in zip(parts, self.weights, strict=True)]

    def view_tiles(self, x: Tensor) -> Tensor:
        return x[: self.tiled].view(-1, self.tile, self.tile)

    def rotate_tiles(self, x: Tensor, bases: Tensor) -> Tensor:
        return torch.cat([(bases[0].mT @ self.view_tiles(x) @ bases[1]).flatten(), x[self.tiled :]])

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = [[weight for weight in group["params"] if weight.grad is not None] for group in self.param_groups]
        used = [weight for weights in groups for weight in weights]
        self.buffer.zero_()
        torch._foreach_copy_([self.views[weight] for weight in used], [weight.grad for weight in used])
        self.buffer[self.order] = self.compute_update(self.buffer[self.order])
        for group, weights in zip(self.param_groups, groups, strict=True):
            if weights:
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, [self.views[weight] for weight in weights], alpha=-group["lr"])

    def compute_update(self, gradient: Tensor) -> Tensor:
        state, tiles, (beta1, beta2) = self.state[self.weights[0]], self.view_tiles(gradient), self.betas
        if not state:
            identities = torch.eye(self.tile, device=tiles.device).repeat(2, len(tiles), 1, 1)
            state.update(step=0, bases=identities, covariances=torch.zeros_like(identities))
            state.update(exp_avg=torch.zeros_like(gradient), exp_avg_sq=torch.zeros_like(gradient))
        covariances = state["covariances"].lerp_(torch.stack([tiles @ tiles.mT, tiles.mT @ tiles]), 1 - beta2)
        if state["step"] % self.refresh == 0:
            # Scaled, as the solver can fail on tiny numbers. It sorts its vectors, so `exp_avg_sq` stays in line.
            scaled = covariances / covariances.amax((2, 3), keepdim=True).clamp(min=1e-30)
            state["bases"] = torch.linalg.eigh(scaled + 1e-6 * torch.eye(self.tile, device=tiles.device))[1]
        state["step"] += 1
        step, bases = state["step"], state["bases"]
        mean = state["exp_avg"].lerp_(gradient, 1 - beta1) / (1 - beta1**step)
        square = state["exp_avg_sq"].lerp_(self.rotate_tiles(gradient, bases).square(), 1 - beta2) / (1 - beta2**step)
        return self.rotate_tiles(self.rotate_tiles(mean, bases) / (square.sqrt() + 1e-8), bases.mT)


def tile_indices(indices: Tensor, tile: int) -> Tensor:
    """A weight's indices as a matrix padded with zeros, tile after tile. A scan's weights are a stack of matrices."""
    matrix = indices.flatten(0, 1) if indices.ndim == 3 else indices.squeeze().flatten(1)
    matrix = F.pad(matrix, [0, -matrix.shape[1] % tile, 0, -len(matrix) % tile])
    return matrix.unfold(0, tile, tile).unfold(1, tile, tile).flatten()
