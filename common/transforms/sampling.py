"""MONAI transforms that convert a case to 2D samples at the network's input size."""

from collections.abc import Iterator

import numpy as np
import torch
import torch.nn.functional as F
from monai.data import MetaTensor
from monai.transforms import MapTransform
from torch import Tensor

from ..errors import InputError
from ..inference.body_field import get_axial_spacing, locate_fields, resample_field
from ..inference.slabs import AIR_HOUNSFIELD, pad_to_square
from ..inference.tensor_operations import preprocess_images
from ..io.images import RgbImage, Volume
from ..labels import IGNORE_CLASS, build_class_table
from ..settings import Settings
from .distance_targets import encode_distances
from .reading import Data, to_image

SLAB_SIZE = 16  # slices converted at a time


def resize_labels(labels: np.ndarray, size: tuple[int, int]) -> Tensor:
    return F.interpolate(torch.from_numpy(np.ascontiguousarray(labels))[:, None], size, mode="nearest-exact")


class ToSamplesd(MapTransform):
    """Converts a case to a list of 2D samples: `image` in [0, 1], and `label` as class indices.

    An image is resampled from its own pixel size, if known. With `instance_radius`, `label` is a distance target.

    With a `field_of_view`, a sample is one slice of the body's largest field, from which `TrainingSet` draws the
    network's input. Its `geometry` is the slice spacing in mm, and the width of this slice's own field in pixels.

    Args:
        settings: the model's settings.
        oversampling: with a `field_of_view`, sample pixels per network pixel. Above 1, augmentation blurs less.
    """

    def __init__(self, settings: Settings, oversampling: float = 1) -> None:
        super().__init__(["image", "label"])
        self.settings, self.oversampling = settings, oversampling
        self.classes = np.array(build_class_table(settings.labels), np.uint8)

    def __call__(self, data: Data) -> list[Data]:
        image, mask = to_image(data["image"]), np.asarray(data["label"])[0].astype(np.uint8, copy=False)
        if not isinstance(image, Volume):
            labels = self.encode_objects(data, image, mask) if self.settings.has_objects else self.classes[mask]
            shape = self.settings.compute_sample_shape(image.shape, image.pixel_size)
            return self.resize_samples(image.pixels[None], labels[None], shape)
        mask, samples = image.axial(mask), []
        if self.settings.field_of_view is not None:
            return list(self.resample_fields(image, mask))
        for start in range(0, len(mask), SLAB_SIZE):
            slab, _ = pad_to_square(image.read_axial_slices(start, start + SLAB_SIZE), image, AIR_HOUNSFIELD)
            labels = self.classes[pad_to_square(mask[start : start + SLAB_SIZE], image, 0)[0]]
            shape = self.settings.compute_sample_shape(labels.shape[1:], None)
            samples += self.resize_samples(slab[..., None], labels, shape)
        return samples

    def encode_objects(self, data: Data, image: RgbImage, mask: np.ndarray) -> np.ndarray:
        """Return the distance target on the image's grid, with `IGNORE_CLASS` at ignored pixels."""
        classes, instances = self.classes[mask], np.asarray(data.get("instances", [()]))[0].astype(np.int32)
        if not np.array_equal(instances != 0, classes == 1):
            raise InputError(
                "`instances` does not match `label`: give a transform between ReadCased and ToSamplesd both keys"
            )
        assert self.settings.instance_radius is not None
        radius = self.settings.instance_radius / (self.settings.compute_scale(image.pixel_size) or 1)
        return np.where(classes == IGNORE_CLASS, classes, encode_distances(instances, radius))

    def resample_fields(self, volume: Volume, mask: np.ndarray) -> Iterator[Data]:
        field_of_view, window, spacing = self.settings.field_of_view, self.settings.window, get_axial_spacing(volume)
        assert field_of_view is not None and window is not None
        fields = locate_fields(volume, field_of_view)
        largest = max(fields, key=lambda field: field.width)
        size = round(self.settings.image_size * self.oversampling * largest.width * spacing[2] / field_of_view)
        for index, field in enumerate(fields):
            pixels = torch.tensor(resample_field(volume, index, largest, window, size))
            labels = resize_labels(self.classes[largest.crop(mask[index], 0)][None], (size, size))
            yield {
                "image": preprocess_images(pixels[None, :, :, None], self.settings, (size, size))[0],
                "label": labels[0],
                "geometry": torch.tensor([spacing[0], size * field.width / largest.width]),
            }

    def resize_samples(self, images: np.ndarray, labels: np.ndarray, shape: tuple[int, int]) -> list[Data]:
        size = self.settings.image_size
        inputs = preprocess_images(torch.from_numpy(np.ascontiguousarray(images)), self.settings, shape)
        labels = resize_labels(labels, shape).numpy()
        if min(shape) < size:  # an image smaller than a tile is mirrored out, as in prediction
            padding = [(0, 0), (0, 0), *[(0, max(size - length, 0)) for length in shape]]
            inputs = torch.from_numpy(np.pad(inputs.numpy(), padding, mode="symmetric"))
            labels = np.pad(labels, padding, mode="symmetric")
        return [{"image": x, "label": y} for x, y in zip(inputs, torch.from_numpy(labels), strict=True)]


class ShrinkPictured(MapTransform):
    """Resizes a 2D image that the network sees whole, and its label, to the input size, for faster validation.

    Args:
        settings: the model's settings.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(["image", "label"])
        self.settings = settings

    def __call__(self, data: Data) -> Data:
        if self.settings.kind == "ct" or self.settings.tile is not None:
            return data
        size = self.settings.image_size
        pixels = preprocess_images(torch.from_numpy(to_image(data["image"]).pixels[None]), self.settings)[0]
        image = MetaTensor((pixels * 255).round().byte(), meta=data["image"].meta)
        return {**data, "image": image, "label": resize_labels(np.asarray(data["label"]), (size, size))[0]}
