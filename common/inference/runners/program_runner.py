"""Runs MambaU-Lite on a CPU as a `Program` of kernels, without torch, whose import takes longer than the work."""

from typing import TYPE_CHECKING

import numpy as np

from .base import Runner, resize_pixels, validate_finite

if TYPE_CHECKING:
    from ...kernels.program import Program


class ProgramRunner(Runner):
    batch_size = 1

    def __init__(self, program: "Program", image_size: int) -> None:
        self.program, self.size = program, image_size

    def compute_logits(self, images: np.ndarray) -> np.ndarray:
        [image] = images
        [logits] = self.program(resize_pixels(image, self.size, self.size)[None] / np.float32(255))
        validate_finite(bool(np.isfinite(logits.sum())))
        planes = [resize_pixels(plane, *image.shape[:2]) for plane in logits.transpose(2, 0, 1)]
        return planes[0][None, None] if len(planes) == 1 else np.stack(planes)[None]
