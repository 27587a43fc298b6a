"""Scores skin weights on validation images that are perturbed to look like other clinics' and cameras'.

    python tools/robustness.py mambaulite_isic2017 ISIC2017

The artefacts are drawn here, not by the training's augmentation, so the network has not seen them.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from edgeseg import Segmenter
from edgeseg.data.cases import Case, read_case
from edgeseg.data.layouts.detection import find_dataset
from edgeseg.metrics.overlap import compute_mean_dice

Sample = tuple[Image.Image, Image.Image]  # an image and its mask
Perturbation = Callable[[Image.Image, Image.Image, np.random.Generator], Sample]


def keep_unchanged(image: Image.Image, mask: Image.Image, rng: np.random.Generator) -> Sample:
    return image, mask


def upscale_with_noise(image: Image.Image, mask: Image.Image, rng: np.random.Generator) -> Sample:
    """Upscale by 8 and add Gaussian sensor noise."""
    size = (8 * image.width, 8 * image.height)
    pixels = np.asarray(image.resize(size, Image.Resampling.LANCZOS)) + rng.normal(0, 6, (*size[::-1], 3))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), mask.resize(size, Image.Resampling.NEAREST)


def add_dark_corners(image: Image.Image, mask: Image.Image, rng: np.random.Generator) -> Sample:
    aperture = Image.new("L", image.size)
    ImageDraw.Draw(aperture).circle((image.width / 2, image.height / 2), image.width * rng.uniform(0.45, 0.55), 255)
    black = Image.new("RGB", image.size, (8, 6, 6))
    return Image.composite(image, black, aperture.filter(ImageFilter.GaussianBlur(2))), ImageChops.darker(
        mask, aperture
    )


def draw_lines(image: Image.Image, lines: Sequence[Any], colour: str | tuple[int, int, int]) -> Image.Image:
    alpha = Image.new("L", (3 * image.width, 3 * image.height))
    for line in lines:
        ImageDraw.Draw(alpha).line([tuple(point) for point in np.multiply(line, alpha.size)], 255, alpha.width // 256)
    return Image.composite(Image.new("RGB", image.size, colour), image, alpha.reduce(3))


def add_hair(image: Image.Image, mask: Image.Image, rng: np.random.Generator) -> Sample:
    t = np.linspace(0, 1, 30)[:, None]
    curves = [(1 - t) ** 2 * a + 2 * t * (1 - t) * b + t**2 * c for a, b, c in rng.uniform(-0.2, 1.2, (20, 3, 2))]
    return draw_lines(image, curves, (45, 30, 20)), mask


def add_ruler(image: Image.Image, mask: Image.Image, rng: np.random.Generator) -> Sample:
    y = rng.uniform(0.7, 0.9)
    ticks = [[(x, y), (x, y + (0.04 if i % 5 else 0.08))] for i, x in enumerate(np.linspace(0.1, 0.9, 41))]
    return draw_lines(image, [[(0.1, y), (0.9, y)], *ticks], "black"), mask


def shift_white_balance(image: Image.Image, mask: Image.Image, rng: np.random.Generator) -> Sample:
    """Scale red and blue by 20% relative to green, in opposite directions."""
    gains = 1.2 ** (rng.choice([-1, 1]) * np.array([1, 0, -1])) / 1.1
    return Image.fromarray((np.asarray(image) * gains).clip(0, 255).astype(np.uint8)), mask


def crop_to_lesion(image: Image.Image, mask: Image.Image, rng: np.random.Generator) -> Sample:
    """Crop to the lesion's bounding box."""
    return image.crop(mask.getbbox()), mask.crop(mask.getbbox())


PERTURBATIONS: dict[str, Perturbation] = {
    "Unchanged": keep_unchanged,
    "Full resolution": upscale_with_noise,
    "Dark corners": add_dark_corners,
    "Hair": add_hair,
    "Ruler": add_ruler,
    "White balance": shift_white_balance,
    "Lesion fills the frame": crop_to_lesion,
}


def score_perturbation(segmenter: Segmenter, cases: list[Case], perturb: Perturbation) -> float:
    """Return the mean Dice over `cases` after `perturb`."""
    rng = np.random.default_rng(0)

    def segment_case(case: Case) -> tuple[np.ndarray, np.ndarray]:
        original, reference = read_case(case, "picture", segmenter.labels)
        image, mask = perturb(Image.fromarray(original.pixels), Image.fromarray(reference), rng)
        return np.asarray(mask), segmenter(np.asarray(image))

    return compute_mean_dice(map(segment_case, cases), segmenter.labels)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    model, validation_cases = Segmenter(arguments.bundle), find_dataset(arguments.data, "picture").splits["val"]
    print("| Images | Dice |\n|---|---|")
    for name, perturbation in PERTURBATIONS.items():
        print(f"| {name} | {score_perturbation(model, validation_cases, perturbation):.3f} |")
