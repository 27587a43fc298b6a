"""Interprets a decoded 2D file as a binary mask or as label ids."""

from collections.abc import Collection

import numpy as np

from ..errors import InputError
from .label_ids import BinaryMask, round_to_integers, split_binary_mask
from .rasters import Raster, convert_to_srgb

MIN_LOSSY_PEAK = 32  # Compression noise reaches about half of this.
MIN_SOFT_PEAK = 8  # A few small integers are ids, however they are arranged.
BACKGROUND_BORDER_FRACTION = 0.9
INVERTED_GREY_RAMP = np.arange(255, -1, -1)[:, None].repeat(3, axis=1)  # ImageJ's "inverting LUT".


def extract_binary_mask(raster: Raster, ignored_ids: Collection[int]) -> BinaryMask:
    """Return the foreground of a one-label mask in any encoding, and its pixels that have one of `ignored_ids`."""
    values = _get_visible_values(raster)
    if raster.palette is not None and _has_ids_as_indices(raster, raster.palette, values, ignored_ids):
        values = raster.samples
    elif raster.min_is_white and not raster.from_array:
        values = _resolve_polarity(values, raster.bit_depth or 8)
    if values.dtype == bool:
        return BinaryMask(values)
    intensity = values.max(axis=2) if values.ndim == 3 else values
    peak = intensity.max()
    if raster.lossy:
        if ignored_ids:
            raise InputError("JPEG blurs label ids, so it cannot hold the ignore id. Export the mask as PNG.")
        if 0 < peak < MIN_LOSSY_PEAK:
            raise InputError(f"a JPEG mask must be white on black, and its maximum is {peak}. Export it as PNG.")
        # Ringing overshoots the foreground's level, unless that is clipped at white.
        level = np.median(intensity[intensity > peak / 2]) if peak else 0
        return BinaryMask(intensity > (127 if 240 < level < 256 else level / 2))
    if values.ndim == 3 and intensity.all() and (values != values[0, 0]).any():
        raise InputError("the mask is in colour with no black background. Save it with 0 for background.")
    ignored = None
    if ignored_ids:
        ignored = np.isin(np.atleast_3d(values), list(ignored_ids)) & (np.atleast_3d(values) == intensity[..., None])
        ignored = ignored.all(axis=2)
    labelled = intensity if ignored is None else np.where(ignored, 0, intensity)
    if _has_soft_edges(labelled):
        return BinaryMask(labelled >= labelled.max() / 2, ignored)
    if values.ndim == 3:
        return BinaryMask(labelled != 0, ignored)
    if (minimum := round_to_integers(values).min()) < 0:
        raise InputError(f"the mask holds negative values (minimum {minimum:g}). Save it with 0 for background.")
    return split_binary_mask(values, ignored_ids)


def extract_ids(raster: Raster, known_ids: Collection[int]) -> np.ndarray:
    """Return the ids (H, W) of a multi-label mask. A palette's grey levels are the ids if all are in `known_ids`."""
    if raster.lossy:
        raise InputError("JPEG blurs label ids, so it cannot hold several labels. Export the mask as PNG.")
    values = _get_visible_values(raster)
    has_ids = values.ndim == 2 and values.dtype != bool
    if raster.palette is not None and (
        not has_ids or np.array_equal(raster.palette, INVERTED_GREY_RAMP) or not np.isin(values, [0, *known_ids]).all()
    ):
        return raster.samples
    if not has_ids:
        raise InputError("the mask's colours do not identify its labels. Save the ids as a grey or palette PNG.")
    return values


def extract_object_values(raster: Raster, allow_soft_edges: bool) -> np.ndarray | None:
    """Return integers (H, W) that differ between objects, or None for a binary mask with blurred edges."""
    values = _get_visible_values(raster)
    intensity = values.max(axis=2) if values.ndim == 3 else values
    if allow_soft_edges and (raster.lossy or values.dtype == bool or _has_soft_edges(intensity)):
        return None
    if raster.palette is not None:
        return raster.samples
    return (
        round_to_integers(values).astype(np.int64) @ [2**32, 2**16, 1]
        if values.ndim == 3
        else round_to_integers(values)
    )


def _get_visible_values(raster: Raster) -> np.ndarray:
    """Return grey (H, W) or RGB (H, W, 3) with transparent pixels as 0, or bool if only alpha marks the foreground."""
    values = raster.samples if raster.palette is None else raster.palette[raster.samples]
    if values.shape[2:] == (4,):
        values = convert_to_srgb(values)
    if values.ndim == 3 and (values[..., 0] == values[..., 1]).all() and (values[..., 0] == values[..., 2]).all():
        values = values[..., 0]
    if (alpha := raster.alpha) is None:
        return values
    if alpha.min() == alpha.max():  # An unused channel, or an empty layer.
        return np.zeros(alpha.shape, np.uint8) if not alpha.any() and (values == values[0, 0]).all() else values
    opaque = alpha > alpha.max() / 2
    visible = values * (opaque if values.ndim == 2 else opaque[..., None])
    return visible if visible.any() else opaque


def _has_ids_as_indices(raster: Raster, palette: np.ndarray, values: np.ndarray, ignored_ids: Collection[int]) -> bool:
    """Return whether the palette indices are the ids. If a quantizer ordered the palette, the colours are."""
    is_first = raster.samples == 0
    is_blank = ~np.atleast_3d(values).any(axis=2)
    if np.array_equal(is_first, is_blank):  # The background is certain, but not which pixels are ignored.
        has_ignored_level = np.isin(values, [value for value in ignored_ids if value != 255]).any()
        has_binary_indices = np.isin(raster.samples, [0, 1, 255, *ignored_ids]).all()
        return bool(values.ndim == 3 or (has_binary_indices and not has_ignored_level))
    if raster.alpha is not None and raster.alpha.min() < raster.alpha.max():
        return False
    if not is_blank.any():
        return bool(values.ndim == 3 or is_first.any())
    if not palette.any() or np.array_equal(palette, INVERTED_GREY_RAMP):
        return True
    has_white_background = (palette[0] == 255).all() and values.ndim == 3 and is_first.any()
    return bool(has_white_background or _compute_border_fraction(is_first) > BACKGROUND_BORDER_FRACTION)


def _resolve_polarity(values: np.ndarray, bit_depth: int) -> np.ndarray:
    """Return a MinIsWhite mask with 0 as background. Converters invert the values to keep it white on black."""
    fraction = _compute_border_fraction(values == 2**bit_depth - 1) if values.ndim == 2 else 0
    if fraction > BACKGROUND_BORDER_FRACTION:
        return 2**bit_depth - 1 - values
    if fraction > 0.5:
        raise InputError(
            f"it is a MinIsWhite TIFF whose border is {fraction:.0%} black, so either colour may be the background. "
            "Save it as PNG with 0 for background."
        )
    return values


def _compute_border_fraction(region: np.ndarray) -> float:
    return float(np.concatenate([region[0], region[-1], region[:, 0], region[:, -1]]).mean())


def _has_soft_edges(values: np.ndarray) -> bool:
    """Return whether the values are a blurred, resized or once JPEG-compressed binary mask, and not instance ids.

    An instance id fills an area. Most levels of a soft edge occur only next to other levels, and the levels fall
    towards the background.
    """
    peak, filled = values.max(), values > max(values.min(), 0)
    if (values.dtype.kind != "f" and peak < MIN_SOFT_PEAK) or not (filled & (values < peak / 2)).any():
        return False
    on_slope, on_boundary = np.zeros((2, *values.shape), bool)
    for first, second in ((np.s_[:-1], np.s_[1:]), (np.s_[:, :-1], np.s_[:, 1:])):
        for pixel, neighbour in ((first, second), (second, first)):
            on_slope[pixel] |= filled[neighbour] & (values[pixel] != values[neighbour])
            on_boundary[pixel] |= ~filled[neighbour]
    levels, counts = np.unique(values[filled], return_counts=True)
    slope_counts = np.bincount(np.searchsorted(levels, values[filled & on_slope]), minlength=len(levels))
    interior = values[filled & ~on_boundary]
    if len(levels) < 3 or np.mean(2 * slope_counts > counts) <= 0.5 or not interior.size:
        return False
    return bool(values[filled & on_boundary].mean() < 0.75 * interior.mean())
