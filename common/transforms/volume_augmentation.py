"""Draws the network's input from a stack of CT slices, with the variation that real scans have."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..labels import IGNORE_CLASS
from ..settings import Settings

WARP_CONTROL_POINTS = 6
EMPTY_CASE_ZOOM = 1.5  # a head or a limb has no fixed size, so its zoom range is wider by this factor


@dataclass
class AugmentVolume:
    """Cuts a plane and its neighbours from a volume in one interpolation. Every default leaves the slice as it is.

    Args:
        rotation: the maximum rotation in the slice's plane, in degrees.
        zoom: the range of the magnification.
        stretch: the maximum log change of the aspect ratio.
        shift: the maximum translation in mm.
        tilt: the maximum angle of an oblique cut in degrees.
        warp: the standard deviation of a smooth elastic deformation in mm.
        offset_jitter: the maximum log change of `slice_offsets`.
        enhancement: the range of the gain on values above 0 HU, which mimics the contrast phase.
        label_enhancement: the maximum log gain for each label on its own.
        contrast: the maximum log change of the contrast around 0 HU.
        brightness: the maximum shift in Hounsfield units.
        thick_slices: the probability of averaging neighbouring slices.
        low_resolution: the probability of a reduced in-plane resolution.
        noise: the maximum standard deviation of the noise in Hounsfield units.
        probability: the probability of each of tilt, warp, label_enhancement and noise.
        mirror_empty_cases: whether a case without any label is also mirrored, rotated by any angle and zoomed further.
            That suits limbs, but not tumour-free scans, which it would make recognisable.
    """

    rotation: float = 0
    zoom: Sequence[float] = (1, 1)
    stretch: float = 0
    shift: float = 0
    tilt: float = 0
    warp: float = 0
    offset_jitter: float = 0
    enhancement: Sequence[float] = (1, 1)
    label_enhancement: float = 0
    contrast: float = 0
    brightness: float = 0
    thick_slices: float = 0
    low_resolution: float = 0
    noise: float = 0
    probability: float = 0.5
    mirror_empty_cases: bool = False

    def __call__(
        self, case: dict[str, Tensor], index: int, is_empty: bool, settings: Settings, rng: np.random.Generator
    ) -> dict[str, Tensor]:
        """Return the sample at slice `index` of `case`, which holds the stacked samples of `ToSamplesd`."""
        count, _, _, size = case["image"].shape
        slice_spacing, field_width = case["geometry"][index].tolist()
        points = self.sample_points(settings, is_empty, rng)
        depths = (index + points[..., 2] * ((settings.field_of_view or 1) / slice_spacing)).clamp(0, count - 1)
        start, stop = max(int(depths.min()) - 1, 0), min(int(depths.max()) + 3, count)
        grid = torch.cat(
            [points[..., :2] * (2 * field_width / size), (depths[..., None] - start + 0.5) * (2 / (stop - start)) - 1],
            -1,
        )
        images, labels = (case[key][start:stop, 0].float() for key in ("image", "label"))
        if rng.random() < self.thick_slices:
            images[1:-1] = (images[:-2] + images[1:-1] + images[2:]) / 3
        images, labels = (
            F.grid_sample(values[None, None], grid[None], mode, align_corners=False)[0, 0]
            for values, mode in ((images, "bilinear"), (labels, "nearest"))
        )
        image = self.change_quality(self.change_intensity(images, labels, settings, rng), settings, rng)
        return {"image": image.clamp(0, 1), "label": labels[settings.slice_offsets.index(0)][None]}

    def sample_points(self, settings: Settings, is_empty: bool, rng: np.random.Generator) -> Tensor:
        """Return (channels, size, size, 3) column, row and depth of each input pixel, in widths of the field."""
        size, field_of_view = settings.image_size, settings.field_of_view or 1
        is_free = is_empty and self.mirror_empty_cases
        angle = math.radians(rng.uniform(-1, 1) * (180 if is_free and rng.random() < 0.5 else self.rotation))
        zoom = math.exp(rng.uniform(*np.log(self.zoom))) * EMPTY_CASE_ZOOM ** (is_free * rng.uniform(-0.5, 1))
        scales = np.exp(rng.uniform(-0.5, 0.5) * self.stretch * np.array([1, -1])) / zoom
        scales[1] *= rng.choice([-1, 1]) if is_free else 1
        slopes = np.tan(np.radians(rng.uniform(-1, 1, 2) * self.tilt)) * (rng.random() < self.probability)
        matrix = np.array([[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)], slopes]) * scales
        axis = (torch.arange(size) + 0.5) / size - 0.5
        columns, rows = torch.tensor(matrix.T, dtype=torch.float32)
        plane = axis[None, :, None] * columns + axis[:, None, None] * rows
        if self.warp and rng.random() < self.probability:
            control = rng.standard_normal((1, 3, WARP_CONTROL_POINTS, WARP_CONTROL_POINTS), np.float32)
            warp = F.interpolate(torch.from_numpy(control), size, mode="bicubic", align_corners=True)[0]
            plane += warp.permute(1, 2, 0) * torch.tensor([1, 1, 0.5]) * (self.warp / field_of_view)
        origins = np.zeros((settings.in_channels, 3), np.float32)
        origins[:, :2] = rng.uniform(-1, 1, 2) * self.shift
        origins[:, 2] = np.array(settings.slice_offsets) * math.exp(rng.uniform(-1, 1) * self.offset_jitter)
        return plane + torch.from_numpy(origins / field_of_view)[:, None, None]

    def change_intensity(self, images: Tensor, labels: Tensor, settings: Settings, rng: np.random.Generator) -> Tensor:
        low, high = settings.window or (0, 1)
        hounsfield = images * (high - low) + low
        gains = np.full(256, math.exp(rng.uniform(*np.log(self.enhancement))), np.float32)
        if rng.random() < self.probability:
            gains[1:IGNORE_CLASS] *= np.exp(rng.uniform(-1, 1, IGNORE_CLASS - 1) * self.label_enhancement)
        gain = torch.from_numpy(gains)[labels.int()]
        gain[(labels == 0) & (images > 0.95)] = 1  # bone, which takes up no contrast agent
        gain = F.avg_pool2d(gain, 3, 1, 1, count_include_pad=False)  # a sharp edge would reveal the label's outline
        changed = hounsfield + hounsfield.relu() * (gain - 1)
        changed = changed * math.exp(rng.uniform(-1, 1) * self.contrast) + rng.uniform(-1, 1) * self.brightness
        return images + (changed - hounsfield) / (high - low) * (images * 10).clamp(max=1)  # air stays air

    def change_quality(self, images: Tensor, settings: Settings, rng: np.random.Generator) -> Tensor:
        low, high = settings.window or (0, 1)
        size = settings.image_size
        if rng.random() < self.low_resolution:
            reduced = F.interpolate(images[None], round(size * rng.uniform(0.5, 0.9)), mode="bilinear", antialias=True)
            images = F.interpolate(reduced, size, mode="bilinear")[0]
        if self.noise and rng.random() < self.probability:
            noise = torch.from_numpy(rng.standard_normal(images.shape, np.float32))
            images = images + noise * (rng.uniform(0, self.noise) / (high - low)) * (images > 0.02)
        return images
