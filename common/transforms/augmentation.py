"""Augmentation of whole batches on the training device: MONAI's, one image at a time, would starve a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from monai.engines import PrepareBatch
from torch import Tensor

from .artefacts import add_dark_corners, add_hair, add_ruler, sample_per_image
from .framing import compute_label_box, crop_background, paint_margins, sample_margins
from .staining import change_sharpness, change_stains


@dataclass
class AugmentBatch(PrepareBatch):
    """Moves a batch to the device and changes each sample at random. Every default leaves it as it is.

    Args:
        rotation: the maximum rotation in degrees.
        quarter_turns: whether to rotate by multiples of 90 degrees too.
        flips: whether to mirror along each axis.
        zoom: the range of the magnification.
        stretch: the maximum log change of the aspect ratio.
        shift: the maximum translation, as a fraction of the size.
        still: the fraction of images that get only flips and quarter turns, and so stay sharp.
        close_up: the fraction that get the same, and a crop that their labels about fill.
        border: the padding mode: "reflection", "zeros" or "border".
        brightness, contrast, saturation, gamma, white_balance: the maximum log change of each.
        dark_corners, hair, ruler: the fraction of images that get each dermoscopy artefact.
        margins: the fraction that are shrunk inside margins of any colour.
        background_crops: the fraction that are replaced by a crop without any label.
        blank: the fraction that are replaced by one colour, without any label.
        stain: the maximum log change of the haematoxylin and eosin concentrations.
        sharpness: the fraction that are blurred or sharpened, and the fraction that get noise.
    """

    rotation: float = 0
    quarter_turns: bool = False
    flips: bool = False
    zoom: Sequence[float] = (1, 1)
    stretch: float = 0
    shift: float = 0
    still: float = 0
    close_up: float = 0
    border: str = "reflection"
    brightness: float = 0
    contrast: float = 0
    saturation: float = 0
    gamma: float = 0
    white_balance: float = 0
    dark_corners: float = 0
    hair: float = 0
    ruler: float = 0
    margins: float = 0
    background_crops: float = 0
    blank: float = 0
    stain: float = 0
    sharpness: float = 0

    def __call__(
        self, batchdata: Any, device: Any = None, non_blocking: bool = False, **_: Any
    ) -> tuple[Tensor, Tensor]:
        # This seeds the rest of the step as well, such as stochastic depth, so no random state needs saving.
        torch.manual_seed(int(batchdata["seed"][0]))
        images, labels = (batchdata[key].to(device, non_blocking=non_blocking) for key in ("image", "label"))
        motion = self.sample_affine_maps(labels)
        if self.margins:
            scale, offset = sample_margins(images, self.margins)
            motion = torch.cat([motion[..., :2] * scale.mT, motion[..., :2] @ offset + motion[..., 2:]], 2)
        grid = F.affine_grid(motion, list(labels.shape), align_corners=False)
        grid = crop_background(grid, labels, self.background_crops) if self.background_crops else grid
        images = F.grid_sample(images, grid, "bilinear", self.border, align_corners=False)
        labels = F.grid_sample(labels, grid, "nearest", self.border, align_corners=False)
        if self.blank:
            is_blank = sample_per_image(images, 0, 1) < self.blank
            colours = torch.lerp(
                sample_per_image(images, 0, 1),
                sample_per_image(images, 0, 1, images.shape[1]),
                sample_per_image(images, -1, 1).relu(),
            )
            images, labels = torch.where(is_blank, colours, images), labels * ~is_blank
        images = add_hair(images, self.hair) if self.hair else images
        images = add_ruler(images, self.ruler) if self.ruler else images
        images = change_stains(images, self.stain) if self.stain else images
        images = self.change_colours(images)
        images = change_sharpness(images, self.sharpness) if self.sharpness else images
        if self.dark_corners:
            images, labels = add_dark_corners(images, labels, self.dark_corners)
        return paint_margins(images, labels, scale, offset) if self.margins else (images, labels)

    def sample_affine_maps(self, labels: Tensor) -> Tensor:
        """Each sample's affine map (B, 2, 3)."""
        count = len(labels)
        angle = sample_uniform(math.radians(self.rotation), count)
        turns = self.quarter_turns * torch.randint(4, [count]) * math.pi / 2
        zoom = torch.empty(count).uniform_(math.log(self.zoom[0]), math.log(self.zoom[1])).exp()
        stretch = sample_uniform(self.stretch / 2, count).exp()
        mirror = 1 - 2 * self.flips * torch.randint(2, [2, count])
        shift = sample_uniform(2 * self.shift, 2, count)
        if self.still or self.close_up:
            random_values = torch.rand(count)
            moved = random_values >= self.still + self.close_up
            angle, zoom, stretch, shift = angle * moved, zoom**moved, stretch**moved, shift * moved
        angle, x, y = angle + turns, mirror[0] * stretch / zoom, mirror[1] / stretch / zoom
        rows = [x * angle.cos(), -y * angle.sin(), shift[0], x * angle.sin(), y * angle.cos(), shift[1]]
        motion = torch.stack(rows, 1).view(count, 2, 3).to(labels.device, non_blocking=True)
        if not self.close_up:
            return motion
        centre, half_size = compute_label_crop(labels)
        close = (random_values < self.close_up).view(count, 1, 1).to(labels.device, non_blocking=True)
        return torch.where(close, torch.cat([half_size * motion[..., :2], centre], 2), motion)

    def change_colours(self, images: Tensor) -> Tensor:
        if not (self.brightness or self.contrast or self.saturation or self.gamma or self.white_balance):
            return images

        def sample_factors(amount: float, channels: int = 1) -> Tensor:
            return sample_uniform(amount, len(images), channels, 1, 1).exp().to(images.device, non_blocking=True)

        images = torch.lerp(images.mean(1, keepdim=True), images, sample_factors(self.saturation))
        images = torch.lerp(images.mean((1, 2, 3), keepdim=True), images, sample_factors(self.contrast))
        images = images * sample_factors(self.brightness) * sample_factors(self.white_balance, images.shape[1])
        images = images / (images.mean((1, 2, 3), keepdim=True) / 0.85).clamp(min=1)  # or a pale image burns out
        return images.clamp(0, 1) ** sample_factors(self.gamma)


def compute_label_crop(labels: Tensor) -> tuple[Tensor, Tensor]:
    """The centre and half-sides (B, 2, 1) of a crop near each sample's bounding box, in x and y from -1 to 1."""
    low, high = compute_label_box(labels)
    margin = (1.1 + sample_uniform(0.25, len(labels), 1, 1)).to(labels.device, non_blocking=True)
    half_size = ((high - low) / 2 * margin).clamp(0.4, 1)  # any closer would be a blur
    return ((low + high) / 2).clamp(half_size - 1, 1 - half_size), half_size


def sample_uniform(amount: float, *shape: int) -> Tensor:
    return (2 * torch.rand(shape) - 1) * amount
