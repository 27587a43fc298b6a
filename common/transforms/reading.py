"""MONAI dictionary transforms that read images and cases.

An image travels as a channel-first `MetaTensor` in its stored type and its file's axis order: (1, X, Y, Z) for a CT,
(3, H, W) for an image.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import LoadImaged, MapTransform

from ..data.cases import read_case
from ..io.images import Image, Volume
from ..io.instances import read_instances
from ..io.reading import read_image
from ..io.scale import override_pixel_size
from ..settings import Settings
from .monai_label import parse_label_request

Data = dict[Any, Any]


def to_meta_tensor(image: Image, path: str) -> MetaTensor:
    pixels = torch.from_numpy(np.require(image.pixels, requirements="W"))
    meta = {"filename_or_obj": path, "spatial_shape": image.shape, "header": replace(image, pixels=np.empty(0))}
    if not isinstance(image, Volume):
        return MetaTensor(pixels.permute(2, 0, 1), meta=meta)
    return MetaTensor(pixels[None], torch.tensor(image.affine), meta | {"original_affine": image.affine})


def to_image(tensor: MetaTensor) -> Image:
    header, pixels = tensor.meta["header"], tensor.as_tensor().cpu().numpy()
    if isinstance(header, Volume):
        return replace(header, pixels=pixels[0], affine=tensor.affine.cpu().numpy())
    if pixels.dtype != np.uint8:
        pixels = pixels.clip(0, 255).round().astype(np.uint8)
    return replace(header, pixels=pixels.transpose(1, 2, 0))


def get_predicted_instances(prediction: torch.Tensor) -> np.ndarray | None:
    """Return the object ids in a (1, H, W) mask's metadata, if any, less the pixels that a transform has cleared."""
    instances = prediction.meta.get("instances") if isinstance(prediction, MetaTensor) else None
    return None if instances is None else instances * (np.asarray(prediction.cpu())[0] != 0)


class ReadImaged(LoadImaged):
    """Reads `image`. MONAI Label finds the loader by its base class.

    Args:
        settings: the model's settings.
        series: the UID or number of a series, where a DICOM directory holds several.
        pixel_size: the µm per pixel of every 2D image, in place of what its file records.
    """

    def __init__(self, settings: Settings, series: str | None = None, pixel_size: float | None = None) -> None:
        super().__init__("image")
        settings.validate_pixel_size(pixel_size)
        self.pixel_size = pixel_size
        self.settings, self.series = settings, None if series is None else str(series)

    def __call__(self, data: Data, reader: Any = None) -> Data:
        image = override_pixel_size(read_image(Path(data["image"]), self.settings.kind, self.series), self.pixel_size)
        tensor = to_meta_tensor(image, str(data["image"]))
        if request := parse_label_request(data):
            tensor.meta["request"] = request  # the inferer sees nothing of `data` but this tensor
        return {**data, "image": tensor}


class ReadCased(MapTransform):
    """Reads `image` and its `label` ids, and for weights that separate objects also their ids, as `instances`.

    Args:
        settings: the model's settings.
    """

    def __init__(self, settings: Settings) -> None:
        super().__init__(["image", "label"])
        self.settings = settings

    def __call__(self, data: Any) -> Data:
        image, mask = read_case(data, self.settings.kind, self.settings.labels)
        tensor = to_meta_tensor(image, str(data["image"]))
        label = MetaTensor(torch.from_numpy(np.require(mask, requirements=["C", "W"]))[None], tensor.affine)
        label.meta["filename_or_obj"] = str(data["label"])
        case = {**data, "image": tensor, "label": label}
        if self.settings.has_objects:
            case["instances"] = torch.from_numpy(read_instances(data["label"], image, self.settings.labels, mask))[None]
        return case
