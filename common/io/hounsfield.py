"""Reject a volume whose values cannot be Hounsfield units, without rejecting real CT."""

import numpy as np

from ..errors import InputError
from .images import Volume

PADDING_THRESHOLD = -1100  # Scanners mark what lies outside their field of view with values far below air.
SAMPLES_PER_AXIS = 48


def validate_hounsfield(volume: Volume) -> None:
    """Validate that the values are Hounsfield units, and then that the anatomy in them agrees with the affine."""
    if volume.pixels.dtype.kind == "f" and not np.isfinite([volume.pixels.min(), volume.pixels.max()]).all():
        raise InputError("it holds NaN or infinite values. Replace them with -1024 (air), or export it again.")
    grid = tuple(slice(None, None, max(1, length // SAMPLES_PER_AXIS)) for length in volume.shape)
    sample = volume.rescale(lambda array: array[grid]).ravel()
    if cause := find_hounsfield_violation(sample, volume):
        raise InputError(
            f"its values (about {sample.min():.4g} to {sample.max():.4g}) are not Hounsfield units: {cause}. "
            "Give the original CT, in which air is -1000 and water is 0."
        )


def find_hounsfield_violation(sample: np.ndarray, volume: Volume) -> str | None:
    """Air or fat proves CT. A crop or a window can remove both, and then the tissue's level has to decide."""
    values = sample[sample > PADDING_THRESHOLD]
    if not values.size:
        return "they all lie below air"
    shifted_air = sample[np.abs(sample + 2000) < 100]  # Padding there would be one value, without noise.
    if np.mean(values > -200) < 0.02 and shifted_air.size > sample.size / 10 and np.unique(shifted_air).size > 10:
        return "air lies near -2000, as if the rescale intercept was applied twice"
    if np.mean(values < -300) > 0.005:
        return None
    low, high = values.min(), values.max()
    if max(-low, high) <= 32:
        return "they look normalised, or like a mask"
    shifted_tissue = np.mean((values > 850) & (values < min(1250, high)))
    if shifted_tissue > max(0.05, 2 * np.mean((values > 400) & (values < 800))):
        return "soft tissue lies near 1000, as in MR or in CT stored without its rescale intercept"
    if np.mean(values < -10) > 0.005:
        return None
    tissue = values[values > max(low, 0)]
    clipped = 0 < tissue.size < 0.95 * values.size  # To a window, or blanked outside an organ.
    windowed = clipped and np.mean(tissue == high) > 0.002
    if np.all(volume.slope == 1) and np.all(volume.intercept == 0):
        spans_uint8_range = 0 <= volume.pixels.min() <= 1 and 254 <= volume.pixels.max() <= 255
        if spans_uint8_range or (volume.pixels.dtype == np.uint8 and not windowed):
            return "they look scaled to 0-255"
    if clipped:
        plausible = np.median(tissue) <= 400 if windowed else np.percentile(tissue, 75) <= 200
    else:  # Cropped inside the body, where MR would still show its dark background.
        percentile_10, percentile_90 = np.percentile(values, [10, 90])
        plausible = percentile_90 <= 800 and percentile_10 > percentile_90 / 15
    return None if plausible else "there is no air or fat below 0, as in MR or a rescaled volume"
