"""Intensity scaling and resizing before and after the network, in torch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..settings import Settings


def preprocess_images(images: Tensor, settings: Settings, size: tuple[int, int] | None = None) -> Tensor:
    """Turn (B, H, W, C) Hounsfield units or uint8 RGB into the network's input: (B, C, *size) in [0, 1]."""
    size = size or (settings.image_size, settings.image_size)
    x = images.permute(0, 3, 1, 2)
    if settings.window is not None:
        low, high = settings.window
        return F.interpolate((x.clamp(low, high) - low) / (high - low), size, mode="bilinear", antialias=True)
    # A CPU resizes bytes as they are, which spares a float copy of a large photograph.
    x = F.interpolate(x if x.is_cpu else x.float(), size, mode="bilinear", antialias=True)
    return x.float().round() / 255


def resize_logits(logits: Tensor, size: tuple[int, int]) -> Tensor:
    # Antialiasing changes nothing when enlarging, so an exported graph, which serves every size, always has it.
    may_shrink = torch.compiler.is_exporting() or size[0] < logits.shape[2] or size[1] < logits.shape[3]
    return F.interpolate(logits, size, mode="bilinear", antialias=may_shrink)


def resize_and_argmax(logits: Tensor, size: tuple[int, int], ids: Sequence[int] = range(256)) -> Tensor:
    """The id of the winning class of (B, K, h, w) logits at each pixel of `size`, as uint8, a class at a time."""
    planes = logits.contiguous().split(1, dim=1)
    best = resize_logits(planes[0], size)
    if len(planes) == 1:
        classes = (best > 0).to(torch.uint8).squeeze(1)
        return classes if ids[1] == 1 else classes * ids[1]
    classes = torch.zeros_like(best, dtype=torch.uint8)
    for index, plane in enumerate(planes[1:], 1):
        # A class that trails the background everywhere still does once resized, and most organs are in few slices.
        if logits.is_cpu and not torch.compiler.is_exporting() and not (plane > planes[0]).any():
            continue
        score = resize_logits(plane, size)
        classes.masked_fill_(score > best, ids[index])
        torch.maximum(best, score, out=best)
    return classes.squeeze(1)


def logits_to_probabilities(logits: Tensor) -> Tensor:
    """(B, K, h, w) logits as each class's probability, background first."""
    if logits.shape[1] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], 1)
    odds = (logits - logits.amax(1, keepdim=True)).exp()  # ONNX Runtime's Softmax would transpose twice.
    return odds / odds.sum(1, keepdim=True)
