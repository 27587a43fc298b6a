"""The runner protocol: what `segment_image` needs of a model, whichever runtime executes it."""

from typing import Protocol

import numpy as np
import PIL.Image

from ...errors import InputError


class Runner(Protocol):
    """Takes (B, H, W, C) Hounsfield units or uint8 RGB of any size, and answers at that size."""

    batch_size: int

    def compute_logits(self, images: np.ndarray) -> np.ndarray:
        """(B, K, H, W) float32."""

    def compute_classes(self, images: np.ndarray) -> np.ndarray:
        """(B, H, W) uint8: what `logits_to_classes` makes of the logits."""
        return logits_to_classes(self.compute_logits(images))


def logits_to_classes(logits: np.ndarray) -> np.ndarray:
    """The class at each pixel of (..., K, H, W) logits."""
    if logits.shape[-3] == 1:
        return (logits[..., 0, :, :] > 0).view(np.uint8)
    return logits.argmax(-3).astype(np.uint8)


def validate_finite(finite: bool) -> None:
    if not finite:
        raise InputError("the network gave NaN or infinity, so there is no mask: its weights come from a broken run")


def map_values(classes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    return classes if np.array_equal(ids, np.arange(len(ids))) else ids[classes]


def resize_pixels(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Antialiased bilinear, as in `tensor_operations.py`."""
    if pixels.shape[:2] == (height, width):
        return pixels
    return np.asarray(PIL.Image.fromarray(pixels).resize((width, height), PIL.Image.Resampling.BILINEAR))
