"""Copies of an image in the scan's four orders, for the backends that cannot index them in place."""

import torch
from torch import Tensor


def stack_directions(image: Tensor) -> Tensor:
    """(B, E, H, W) to (B, 4, E, H * W): row by row, column by column, and those two reversed."""
    forward = torch.stack([image.flatten(2), image.transpose(2, 3).flatten(2)], dim=1)
    return torch.cat([forward, forward.flip(3)], dim=1)


def merge_directions(sequences: Tensor, height: int, width: int) -> Tensor:
    """(B, 4, E, H * W) to (B, E, H, W): each step goes back to its pixel, and the directions are summed."""
    batch, _, channels, _ = sequences.shape
    both = sequences[:, :2] + sequences[:, 2:].flip(3)
    by_column = both[:, 1].reshape(batch, channels, width, height)
    return both[:, 0].reshape(batch, channels, height, width) + by_column.permute(0, 1, 3, 2)
