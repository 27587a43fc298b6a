"""Where stock MONAI transforms can go without giving wrong masks."""

from collections.abc import Sequence
from typing import Any

from monai.transforms import Compose, RandomizableTrait

from ..errors import InputError
from .sampling import ToSamplesd


def is_intensity_transform(kind: Any) -> bool:
    return isinstance(kind, type) and kind.__module__.startswith("monai.transforms.intensity")


def validate_transform_order(transform: Compose) -> None:
    """Until `ToSamplesd`, and in prediction, an image is whole and in its stored units, which the inferer scales."""
    steps: Sequence[Any] = transform.flatten().transforms
    for step in steps:
        if isinstance(step, ToSamplesd):
            return
        if is_intensity_transform(type(step)) or isinstance(step, RandomizableTrait):
            raise InputError(
                f"{type(step).__name__} cannot work on whole images in their stored units: put it after ToSamplesd in "
                "train.json, from where a fixed intensity transform reaches prediction by itself"
            )
