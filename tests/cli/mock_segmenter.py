"""A segmenter that thresholds its input, and helpers for the files around it."""

import csv

import numpy as np
from PIL import Image

from edgeseg.inference.segmentation import Segmentation
from edgeseg.settings import Settings


class MockSegmenter:
    kind, labels, threshold, call_count = "picture", ("lesion",), 100, 0

    def __init__(self, bundle, **options):
        self.settings = Settings(self.kind, "Mock", list(self.labels), 64, window=(0, 1))
        self.fingerprint = repr((self.settings, self.threshold, options))

    def apply_pixel_size(self, image):
        return image

    def segment_checked(self, image):
        return Segmentation(self.segment(image))

    def segment(self, image):
        type(self).call_count += 1
        values = image.pixels[..., 0] if self.kind == "picture" else image.rescale(np.asarray)
        return (values > self.threshold).astype(np.uint8)


def save_image(path, width=10):
    """The mask has `5 * width` pixels at the default threshold, and `2 * width` at a threshold of 200."""
    pixels = np.zeros((20, 50), np.uint8)
    pixels[5:10, :width], pixels[5:7, :width] = 150, 250
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def read_rows(directory):
    return list(csv.DictReader((directory / "measurements.csv").read_text("utf-8-sig").splitlines()))


def snapshot_files(directory):
    """Return each file's inode and content, so that a rewrite with equal content is a difference too."""
    return {path: (path.stat().st_ino, path.read_bytes()) for path in directory.rglob("*") if path.is_file()}
