"""Small generated datasets that a network learns in about a hundred steps, for the demo and for tests."""

from pathlib import Path

import numpy as np
from PIL import Image

from ..io.images import RgbImage, Volume
from ..io.writers import write_mask
from ..labels import Labels
from ..utils.atomic import atomic_write

CT_SHAPE = (64, 64, 16)
IMAGE_SHAPE = (72, 96)

# Centre (to the patient's right, to the front) and radii, where the field of view is -1 to 1, and Hounsfield units.
ORGANS = {
    "aorta": (-0.06, -0.14, 0.13, 0.13, 260),
    "gallbladder": (0.24, 0.48, 0.15, 0.14, -10),
    "left_kidney": (-0.32, -0.46, 0.16, 0.16, 190),
    "right_kidney": (0.34, -0.46, 0.16, 0.16, 225),
    "liver": (0.52, 0.06, 0.28, 0.30, 90),
    "pancreas": (-0.04, 0.15, 0.23, 0.12, 55),
    "spleen": (-0.60, -0.10, 0.18, 0.21, 140),
    "stomach": (-0.36, 0.40, 0.21, 0.17, 20),
}


def write_phantoms(directory: str | Path, kind: str, labels: Labels, cases: int | None = None, seed: int = 0) -> None:
    """Write `cases` in all (by default 8 volumes or 48 images) under train/, val/ and test/.

    From three cases up, val and test each get a sixth of them, and at least one.
    """
    cases = cases or (8 if kind == "ct" else 48)
    held_out = max(1, cases // 6) if cases >= 3 else 0
    for index, split in enumerate(["train"] * (cases - 2 * held_out) + ["val"] * held_out + ["test"] * held_out):
        random = np.random.default_rng([seed, index])
        name = f"phantom_{index:03}" + (".nii.gz" if kind == "ct" else ".png")
        image, mask = generate_abdomen(labels, random) if kind == "ct" else generate_lesions(labels, random)
        with atomic_write(Path(directory, split, "images", name)) as temporary_path:
            if isinstance(image, Volume):
                import nibabel

                nibabel.save(nibabel.Nifti1Image(image.pixels, image.affine), temporary_path)
            else:
                Image.fromarray(image.pixels).save(temporary_path, compress_level=1)
        write_mask(Path(directory, split, "labels", name), mask, image, labels)


def generate_abdomen(labels: Labels, random: np.random.Generator) -> tuple[Volume, np.ndarray]:
    """Return a RAS volume of fat, a spine and one organ for each label.

    Synapse's organs lie near their usual positions.
    """
    x, y, z = np.meshgrid(*(np.linspace(-1, 1, length) for length in CT_SHAPE), indexing="ij", sparse=True)
    x, y = ((axis - random.uniform(-0.04, 0.04)) / random.uniform(0.94, 1.04) for axis in (x, y))
    values = np.full(CT_SHAPE, -1000.0)
    values[np.broadcast_to((x / 0.94) ** 2 + (y / 0.8) ** 2 < 1, CT_SHAPE)] = -90
    values[np.broadcast_to(x**2 + (y + 0.52) ** 2 < 0.12**2, CT_SHAPE)] = 700
    mask = np.zeros(CT_SHAPE, np.uint8)
    for (right, front, width, depth, level), value in zip(_get_organ_parameters(labels), labels.values(), strict=True):
        shift, scale = random.uniform(-0.02, 0.02, 2), random.uniform(0.92, 1.08)
        squared_radius = ((x - right - shift[0]) / width) ** 2 + ((y - front - shift[1]) / depth) ** 2
        inside = squared_radius + ((z - random.uniform(-0.15, 0.15)) / 1.1) ** 4 < scale**2
        values[inside], mask[inside] = level, value
    affine = np.diag([5.0, 5.0, 8.0, 1.0])
    affine[:3, 3] = -160, -160, -64
    return Volume(np.rint(values + random.normal(0, 5, CT_SHAPE)).astype(np.int16), affine), mask


def _get_organ_parameters(labels: Labels) -> list[tuple[float, ...]]:
    if len(labels) <= len(ORGANS):
        unused_organs = (
            ORGANS[name] for name in sorted(ORGANS, key=lambda name: -ORGANS[name][2]) if name not in labels
        )
        return [ORGANS.get(name) or next(unused_organs) for name in labels]
    grid_size = int(np.ceil(np.sqrt(len(labels))))
    cells = (np.arange(grid_size) + 0.5) / grid_size
    levels = np.linspace(-40, 270, len(labels))
    return [
        (
            1.3 * cells[index % grid_size] - 0.65,
            0.9 * cells[index // grid_size] - 0.38,
            0.58 / grid_size,
            0.4 / grid_size,
            level,
        )
        for index, level in enumerate(levels)
    ]


def generate_lesions(labels: Labels, random: np.random.Generator) -> tuple[RgbImage, np.ndarray]:
    """Return skin with dark corners, and for each label a ragged lesion of its own colour."""
    y, x = np.meshgrid(*(np.linspace(-1, 1, length) for length in IMAGE_SHAPE), indexing="ij")
    colours = np.full((*IMAGE_SHAPE, 3), random.normal((222, 178, 156), 7))
    mask = np.zeros(IMAGE_SHAPE, np.uint8)
    has_several_labels, start_angle = len(labels) > 1, random.uniform(0, 2 * np.pi)
    # Several lesions lie on a ring, where they cannot hide each other.
    ring, jitter, radius = (0.52, 0.04, min(0.35, 0.95 / len(labels))) if has_several_labels else (0, 0.25, 0.5)
    for index, value in enumerate(labels.values()):
        phase = 2 * np.pi * index / len(labels)
        offset = x + 1j * y - ring * np.exp(1j * (start_angle + phase)) - complex(*random.uniform(-jitter, jitter, 2))
        waves = (random.uniform(0, 0.25 / n) * np.cos(n * np.angle(offset) + random.uniform(0, 7)) for n in (2, 3, 5))
        depth = 1 - np.abs(offset) / (radius * random.uniform(0.75, 1.15) * (1 + sum(waves)))
        pigment = random.normal(78 + 42 * np.cos(phase + np.array([0.3, 1.8, 3.5])), 6)
        colours += np.clip(0.5 + 8 * depth, 0, 1)[..., None] * (pigment - colours)
        mask[depth > 0] = value
    colours *= (1 - 0.12 * (x**2 + y**2))[..., None]
    return RgbImage(np.clip(colours + random.normal(0, 4, colours.shape), 0, 255).astype(np.uint8)), mask
