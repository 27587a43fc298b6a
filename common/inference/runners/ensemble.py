"""Averages several runners, and flips for test-time augmentation."""

from collections.abc import Sequence

import numpy as np

from ...errors import InputError
from ...settings import Settings
from .base import Runner


class EnsembleRunner(Runner):
    """The mean logits of several runners and, with `flips`, of each image's four mirrorings."""

    def __init__(self, runners: Sequence[Runner], flips: bool) -> None:
        self.runners = runners
        self.mirrorings = [(), (-2,), (-1,), (-2, -1)] if flips else [()]
        self.batch_size = runners[0].batch_size

    def compute_logits(self, images: np.ndarray) -> np.ndarray:
        total = np.zeros((), np.float32)
        for axes in self.mirrorings:
            mirrored = np.ascontiguousarray(np.flip(images, tuple(axis - 1 for axis in axes)))
            for runner in self.runners:
                total = total + np.flip(runner.compute_logits(mirrored), axes)
        return total / (len(self.runners) * len(self.mirrorings))


def combine_runners(runners: Sequence[Runner], settings: Settings, flips: bool) -> Runner:
    if flips and settings.kind == "ct":
        raise InputError("flips are for images: mirroring a CT swaps left and right organs")
    return EnsembleRunner(runners, flips) if flips or len(runners) > 1 else runners[0]
