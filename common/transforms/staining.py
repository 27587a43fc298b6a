"""How histology differs between laboratories and scanners. Images are (B, 3, S, S) in [0, 1]."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .artefacts import sample_per_image

# Optical densities in RGB of haematoxylin and eosin (Ruifrok and Johnston, 2001), and the direction normal to both.
STAIN_VECTORS = torch.tensor([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [-0.33, -0.08, 0.94]]).T


def change_stains(images: Tensor, amount: float) -> Tensor:
    """Scale each stain's concentration by up to exp(amount), and perturb its colour."""
    vectors = STAIN_VECTORS + (2 * torch.rand(len(images), 3, 3) - 1) * amount / 4
    gains = ((2 * torch.rand(len(images), 1, 3) - 1) * amount).exp()
    mixing = ((vectors * gains) @ STAIN_VECTORS.inverse()).to(images.device, non_blocking=True)
    return torch.einsum("bij,bjhw->bihw", mixing, images.clamp(min=0.01).log()).exp().clamp(max=1)


def change_sharpness(images: Tensor, probability: float) -> Tensor:
    """Blur or sharpen, and add sensor noise."""
    blurred = F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    images = torch.lerp(
        images, blurred, sample_per_image(images, -0.7, 1) * (sample_per_image(images, 0, 1) < probability)
    )
    noise = sample_per_image(images, 0, 0.03) * (sample_per_image(images, 0, 1) < probability)
    return (images + noise * torch.randn_like(images)).clamp(0, 1)
