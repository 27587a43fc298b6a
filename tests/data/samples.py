"""Tiny distinct images and masks, to arrange as datasets."""

import json
import zlib

import numpy as np
from PIL import Image

from edgeseg.data.checks import check_dataset
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.data.phantoms import generate_lesions
from edgeseg.data.splits import split_dataset
from tests.io.files import phantom, save_nifti

HU, MASK, AFFINE = (part[::2, ::2, 2:4] if part.ndim == 3 else part for part in phantom())
SQUARE = np.pad(np.ones((4, 5), np.uint8), ((2, 2), (1, 6)))
LESION = {"lesion": 1}


def save_image(path, values=None):
    """By default, noise that depends on the file's name and its two directories."""
    if values is None:
        seed = zlib.crc32("/".join(path.parts[-3:]).encode())
        values = np.random.default_rng(seed).integers(0, 256, (*SQUARE.shape, 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)
    return path


def save_volume(path):
    noise = np.random.default_rng(zlib.crc32(path.name.encode())).integers(0, 3, HU.shape, np.int16)
    return save_nifti(path, HU + noise, AFFINE)


def save_pairs(directory, names):
    for name in names:
        save_image(directory / f"images/{name}.png")
        save_image(directory / f"labels/{name}.png", SQUARE)


def get_split_sizes(splits):
    return {split: len(cases) for split, cases in splits.items()}


def run_check(directory, kind="picture", labels=LESION, seed=0):
    dataset = find_dataset(directory, kind)
    return check_dataset(dataset, split_dataset(dataset, seed), kind, labels)


def save_lesions(directory, seeds, prefix="", size=None):
    """Save a phantom for each seed: as PNG, or with `size` as a resized JPEG."""
    for seed in seeds:
        image, mask = generate_lesions(LESION, np.random.default_rng(seed))
        pixels = image.pixels
        if size:
            pixels = np.asarray(Image.fromarray(pixels).resize(size))
            mask = np.asarray(Image.fromarray(mask).resize(size, Image.NEAREST))
        save_image(directory / f"images/{prefix}{seed}.{'jpg' if size else 'png'}", pixels)
        save_image(directory / f"labels/{prefix}{seed}.png", mask)


def write_dataset_json(directory, **content):
    (directory / "dataset.json").write_text(json.dumps(content))
