"""Augmentations of how an image is framed: margins, and crops without a label. A grid is (B, S, S, 2)."""

import torch
from torch import Tensor

from .artefacts import get_pixel_coordinates, sample_per_image

LABEL_CLEARANCE = 0.1  # in units of half the image's size, since pigment fades beyond an outline
MIN_CROP_SIZE = 0.2


def compute_label_box(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the low and high corners (B, 2, 1) of each sample's bounding box, in x and y from -1 to 1."""
    is_labelled, x = torch.cat([labels.amax(2), labels.amax(3)], 1) > 0, get_pixel_coordinates(labels)[0]
    return torch.where(is_labelled, x, 1).amin(2, keepdim=True), torch.where(is_labelled, x, -1).amax(2, keepdim=True)


def crop_background(grid: Tensor, labels: Tensor, probability: float) -> Tensor:
    """Point some grids at the widest unlabelled strip: enlarged, or mirrored repeatedly so that it stays sharp."""
    low, high = (corner[..., 0] for corner in compute_label_box(labels))
    width, edge = (torch.cat([low + 1, 1 - high], 1) - LABEL_CLEARANCE).clamp(max=2).max(1, keepdim=True)
    is_across = torch.arange(2, device=grid.device) == edge % 2
    length = torch.lerp(width, torch.full_like(width, 2), sample_per_image(labels, 0, 1)[:, 0, 0] ** 2)
    size = torch.where(is_across, width, length)
    along = (2 - length) * sample_per_image(labels, 0, 1)[:, 0, 0] - 1
    start = torch.where(is_across, torch.where(edge < 2, -1, 1 - width), along)
    size, start = size[:, None, None], start[:, None, None]
    position = (grid + 1) * torch.where(sample_per_image(labels, 0, 1) < 0.5, size / 2, 1)
    mirrored = start + size - (position % (2 * size) - size).abs()
    is_chosen = (sample_per_image(labels, 0, 1) < probability) & (width[..., None, None] > MIN_CROP_SIZE)
    return torch.where(is_chosen, mirrored, grid)


def sample_margins(images: Tensor, probability: float) -> tuple[Tensor, Tensor]:
    """Return the scale and offset (B, 2, 1) from the output's x and y to those of the content inside the margins."""
    widths = sample_per_image(images, 0, 1, 4)[..., 0] ** 1.5 * 0.55
    is_symmetric = sample_per_image(images, 0, 1)[..., 0] < 0.6
    widths = torch.where(is_symmetric, widths[:, :2].repeat(1, 2, 1), widths)
    has_margin = (sample_per_image(images, 0, 1, 2) < 0.7) & (sample_per_image(images, 0, 1) < probability)
    before, after = (widths * has_margin[..., 0].repeat(1, 2, 1)).chunk(2, 1)
    scale = 2 / (2 - before - after)
    return scale, (after - before) / 2 * scale


def paint_margins(images: Tensor, labels: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """Fill what lies outside the content with white, black or any colour."""
    is_outside = (get_pixel_coordinates(images)[0] * scale + offset).abs() > 1.001
    is_margin = is_outside[:, :1, None, :] | is_outside[:, 1:, :, None]
    choice, colours = sample_per_image(images, 0, 1), sample_per_image(images, 0, 1, images.shape[1])
    colours = torch.where(choice < 0.7, sample_per_image(images, -0.6, 1.9).clamp(0, 1), colours)
    return torch.where(is_margin, colours, images), labels * ~is_margin
