"""What other clinics' dermoscopy has in it: dark corners, hair and rulers. Images are (B, C, S, S) in [0, 1]."""

import math

import torch
from torch import Tensor

HAIR_COUNT = 10


def sample_per_image(images: Tensor, low: float, high: float, count: int = 1) -> Tensor:
    """Uniform numbers (B, count, 1, 1)."""
    return torch.empty(len(images), count, 1, 1).uniform_(low, high).to(images.device, non_blocking=True)


def get_pixel_coordinates(images: Tensor) -> tuple[Tensor, Tensor, float]:
    """x and y from -1 to 1, and the size of a pixel."""
    x = torch.linspace(-1, 1, images.shape[-1], device=images.device)
    return x, x[:, None], 2 / len(x)


def add_dark_corners(images: Tensor, labels: Tensor, chance: float) -> tuple[Tensor, Tensor]:
    """The round edge of the lens, an ellipse once a wide image is squeezed. A lesion ends where it cannot be seen."""
    x, y, _ = get_pixel_coordinates(images)
    radius = torch.hypot(
        x - sample_per_image(images, -0.08, 0.08),
        (y - sample_per_image(images, -0.08, 0.08)) * sample_per_image(images, 0.66, 1),
    )
    dark = torch.sigmoid((radius - sample_per_image(images, 0.85, 1.25)) / sample_per_image(images, 0.005, 0.06)) * (
        sample_per_image(images, 0, 1) < chance
    )
    return torch.lerp(images, sample_per_image(images, 0, 0.15), dark), labels * (dark < 0.7)


def add_hair(images: Tensor, chance: float) -> Tensor:
    """Arcs of large circles, each through a random point of the image."""
    x, y, pixel = get_pixel_coordinates(images)
    radius, angle = sample_per_image(images, 0.6, 4, HAIR_COUNT), sample_per_image(images, 0, 2 * math.pi, HAIR_COUNT)
    dx = x - sample_per_image(images, -1, 1, HAIR_COUNT) - radius * angle.cos()
    dy = y - sample_per_image(images, -1, 1, HAIR_COUNT) - radius * angle.sin()
    strength = sample_per_image(images, -0.4, 0.9, HAIR_COUNT).relu() * (sample_per_image(images, 0, 1) < chance)
    cover = (
        1 - (torch.hypot(dx, dy) - radius).abs() / (pixel + sample_per_image(images, 0, 0.006, HAIR_COUNT))
    ).relu() * strength
    return torch.lerp(images, sample_per_image(images, 0, 0.2), cover.amax(1, keepdim=True))


def add_ruler(images: Tensor, chance: float) -> Tensor:
    """A row of ticks, off centre."""
    x, y, pixel = get_pixel_coordinates(images)
    angle, pitch = sample_per_image(images, 0, 2 * math.pi), sample_per_image(images, 0.05, 0.15)
    along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    ticks = (1 - (along % pitch - pitch / 2).abs() / (pixel + 0.004)).relu()
    band = ((across - sample_per_image(images, 0.5, 0.95)).abs() < sample_per_image(images, 0.03, 0.1)) & (
        along.abs() < sample_per_image(images, 0.3, 1)
    )
    return images * (1 - ticks * band * sample_per_image(images, 0.5, 1) * (sample_per_image(images, 0, 1) < chance))
