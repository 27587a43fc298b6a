import csv

import numpy as np
import pytest

from edgeseg.inference.segmentation import Segmentation
from edgeseg.io.images import Volume
from edgeseg.settings import Settings


@pytest.fixture
def thresholds(monkeypatch):
    """Replaces the network with a threshold rule, so that the expected results are known.

    The labels lie at 100 to 199 HU, 200 to 299 HU and so on, or for a 2D image where red is above 128.
    """

    def install_segmenter(kind, labels):
        class ThresholdSegmenter:
            def __init__(self, bundle, **options):
                self.settings = Settings(kind, "Thresholds", labels, 64, window=(0, 1))
                self.fingerprint = repr(self.settings)

            def apply_pixel_size(self, image):
                return image

            def segment_checked(self, image):
                return Segmentation(self.segment(image))

            def segment(self, image):
                ids = np.array(self.settings.ids, np.uint8)
                if not isinstance(image, Volume):
                    return ids[(image.pixels[..., 0] > 128).astype(int)]
                return ids[((image.pixels * image.slope + image.intercept) // 100).clip(0, len(labels)).astype(int)]

        monkeypatch.setattr("edgeseg.inference.segmenter.Segmenter", ThresholdSegmenter)

    return install_segmenter


@pytest.fixture
def body():
    """Hounsfield units in RAS order, and their affine.

    The first label is a 24 mm cube at the patient's left, anterior and superior. The second touches the first slice.
    """
    voxels = np.zeros((45, 31, 12), np.int16)
    voxels[:2] = -1000
    voxels[4:16, 20:28, 7:11] = 120
    voxels[4:16, 20:28, 9:11] = 180
    voxels[30:34, 4:7, :2] = 240
    affine = np.diag([2.0, 3, 6, 1])
    affine[:3, 3] = -40.5, 17.25, 300
    return voxels, affine


@pytest.fixture
def measured():
    def read_rows(directory):
        with (directory / "measurements.csv").open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return read_rows
