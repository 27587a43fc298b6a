"""A researcher's fixed MONAI intensity transforms, which are part of the weights' settings."""

from typing import Any

import monai.transforms.intensity.dictionary as intensity
import torch
from monai.transforms import Compose
from torch import Tensor, nn

from ..errors import InputError


class InputTransforms:
    """A hook that applies them to each image of the network's input, and leaves the state dict as it is."""

    def __init__(self, steps: list[dict[str, Any]]) -> None:
        self.transform = Compose([build_intensity_transform(step) for step in steps])

    def __call__(self, network: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        with torch.autocast(inputs[0].device.type, enabled=False):
            results = [self.transform({"image": image.clone()})["image"] for image in inputs[0]]
        return torch.stack([result.as_tensor() for result in results])


def build_intensity_transform(step: dict[str, Any]) -> Any:
    """Only MONAI's own intensity transforms, since metadata must not be able to run other code."""
    name = step["_target_"].rpartition(".")[2]
    if name not in intensity.__all__:
        raise InputError(f"input_transforms takes MONAI's dictionary intensity transforms, and {name} is not one")
    return getattr(intensity, name)(**{key: value for key, value in step.items() if key[0] != "_"})
