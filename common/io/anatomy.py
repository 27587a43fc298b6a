"""Reject a CT whose affine the body plainly contradicts, such as slices stacked by hand under an identity affine.

The evidence is a trunk: cross-sections with enclosed gas, and a spine on their short axis. Without one (a head, a limb,
a tight crop, a windowed copy), every affine is accepted.
"""

from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from .images import Volume

SECTION_COUNT = 16
SECTION_SIZE = 96  # Samples along each axis of a section, at most.
MIN_TRUNK_SECTIONS = 5
AIR_THRESHOLD, TISSUE_THRESHOLD, BONE_THRESHOLD = -800, -400, 200  # HU
MIN_TRUNK_WIDTH, MAX_TRUNK_WIDTH = 150, 1200  # mm
MAX_VARIATION_RATIO = 1.2  # Along the trunk over across it. Isotropic voxels give 0.2 to 0.7.
DIRECTION_NAMES = (("inferior", "superior"), ("right", "left"), ("anterior", "posterior"))  # The axes of Volume.axial


@dataclass(frozen=True)
class TrunkSection:
    index: int  # Along the normal, in voxels.
    spine_axis: int  # The axis of the section, 0 or 1, along which the spine is offset from the centre.
    spine_sign: int
    width: float  # In voxels.
    lung_fraction: float


def validate_anatomy(volume: Volume) -> None:
    if cause := find_affine_contradiction(volume):
        raise InputError(
            f"its affine contradicts the body in it: {cause}. Convert the original DICOM series again, or give the "
            "affine with the scanner's axis directions, spacing and origin."
        )


def find_affine_contradiction(volume: Volume) -> str | None:
    """Only an affine with a default origin or spacing, or an impossible extent, is examined. Others cost no time."""
    if volume.spacing is None:
        return None
    has_default_spacing = np.allclose(volume.spacing, 1)
    has_default_origin = not volume.affine[:3, 3].any()
    extents = np.multiply(volume.axial_spacing, volume.axial(volume.pixels).shape)
    if not (has_default_spacing or has_default_origin or extents[1:].max() > MAX_TRUNK_WIDTH):
        return None
    # The declared axial plane comes first, and is trusted if it shows a trunk.
    for normal_axis in range(3):
        if sections := _find_trunk_sections(volume, normal_axis):
            break
    else:
        return None
    if normal_axis != 0:
        return "the trunk runs along the axis declared as {} to {}".format(*DIRECTION_NAMES[normal_axis])
    spine_direction = DIRECTION_NAMES[1 + sections[0].spine_axis][sections[0].spine_sign > 0]
    if spine_direction != "posterior":
        return f"the spine is on the side declared as {spine_direction}, expected posterior"
    width = max(section.width for section in sections) * volume.axial_spacing[1]
    if width > MAX_TRUNK_WIDTH or (width < MIN_TRUNK_WIDTH and has_default_spacing and has_default_origin):
        return f"the trunk would be {width:,.0f} mm wide, expected {MIN_TRUNK_WIDTH} to {MAX_TRUNK_WIDTH:,} mm"
    if has_default_spacing and has_default_origin and _compute_variation_ratio(volume) > MAX_VARIATION_RATIO:
        return "its slices are much further apart than its pixels, but the spacing is 1 mm on every axis"
    if _is_abdomen_above_lungs(sections, width / volume.axial_spacing[0]):
        return "the abdomen lies superior to the lungs"
    return None


def _find_trunk_sections(volume: Volume, normal_axis: int) -> list[TrunkSection]:
    """Return the trunk's cross-sections normal to an axis of `Volume.axial`, if enough agree on the spine's side."""
    length, *shape = np.moveaxis(volume.axial(volume.pixels), normal_axis, 0).shape
    if min(shape) < SECTION_SIZE // 2:
        return []
    indices = np.unique(((np.arange(SECTION_COUNT) + 0.5) * length / SECTION_COUNT).astype(int))
    step = -(-max(shape) // SECTION_SIZE)
    planes = volume.rescale(lambda array: np.moveaxis(volume.axial(array), normal_axis, 0)[:, ::step, ::step][indices])
    if np.mean(planes < AIR_THRESHOLD) < 0.05:
        return []
    candidates = (_measure_section(plane, index, step) for plane, index in zip(planes, indices, strict=True))
    sections = [section for section in candidates if section]
    sides = [(section.spine_axis, section.spine_sign) for section in sections]
    majority = [section for section, side in zip(sections, sides, strict=True) if sides.count(side) > 0.8 * len(sides)]
    return majority if len(majority) >= MIN_TRUNK_SECTIONS else []


def _measure_section(plane: np.ndarray, index: int, step: int) -> TrunkSection | None:
    """Return None unless `plane`, in HU at every `step`th voxel, is plainly a cross-section of a trunk."""
    tissue = _open_mask(plane > TISSUE_THRESHOLD)  # Removes the table and blankets.
    body = _fill_between(tissue) & _fill_between(tissue.T).T
    area, coordinates = body.sum(), np.argwhere(body)
    if area < 400:
        return None
    centre, radii = coordinates.mean(axis=0), 2 * coordinates.std(axis=0)  # Those of an ellipse with equal moments.
    spine_axis = int(radii.argmin())
    is_elliptical = area > 0.9 * np.pi * radii.prod() and 1.1 < radii.max() / radii.min() < 2.4
    is_cropped = body[[0, -1]].sum() + body[:, [0, -1]].sum() > 0.25 * np.pi * radii.sum()
    gas, bone = body & (plane < TISSUE_THRESHOLD), body & (plane > BONE_THRESHOLD)
    if not is_elliptical or is_cropped or gas.sum() < 0.002 * area or not 0.005 * area < bone.sum() < 0.1 * area:
        return None
    # Cortical bone is thin. An enhanced heart or stomach is solid, and counts only with its outline.
    bone &= ~_erode_mask(bone)
    offsets = ((np.argwhere(bone) - centre) / radii)[:, [spine_axis, 1 - spine_axis]]
    midline = offsets[np.abs(offsets[:, 1]) < 0.2, 0]
    if len(midline) < max(8, 0.25 * len(offsets)):
        return None
    spine_offset = np.median(midline)
    sign = 1 if spine_offset > 0 else -1
    gas_offset = (np.argwhere(gas)[:, spine_axis].mean() - centre[spine_axis]) / radii[spine_axis]
    if (
        not 0.15 < abs(spine_offset) < 0.75
        or sign * offsets[:, 0].mean() < 0.1
        or sign * (spine_offset - gas_offset) < 0.1
    ):
        return None
    lung_fraction = np.sum(gas & (plane > -930)) / area
    return TrunkSection(index, spine_axis, sign, 2 * radii.max() * step, lung_fraction)


def _erode_mask(mask: np.ndarray) -> np.ndarray:
    eroded = np.zeros_like(mask)
    eroded[1:-1, 1:-1] = mask[1:-1, 1:-1] & mask[:-2, 1:-1] & mask[2:, 1:-1] & mask[1:-1, :-2] & mask[1:-1, 2:]
    return eroded


def _open_mask(mask: np.ndarray) -> np.ndarray:
    """Remove structures under 3 pixels thick."""
    return mask & ~_erode_mask(~_erode_mask(mask))


def _fill_between(mask: np.ndarray) -> np.ndarray:
    """Fill each column from its first true pixel to its last."""
    return np.logical_or.accumulate(mask) & np.logical_or.accumulate(mask[::-1])[::-1]


def _compute_variation_ratio(volume: Volume, lag: int = 4) -> float:
    """Return the mean change in HU over `lag` voxels along the trunk, over the same change within axial slices."""
    shape = volume.axial(volume.pixels).shape

    def sample_grid(*shifts: int) -> np.ndarray:
        grid = tuple(
            slice(shift, length - lag + shift, max(1, length // 32))
            for shift, length in zip(shifts, shape, strict=True)
        )
        return volume.rescale(lambda array: volume.axial(array)[grid]).clip(-300, 300)

    origin = sample_grid(0, 0, 0)
    # Changes under 100 HU are mostly noise, which is the same along every axis.
    changes = [np.mean(np.abs(sample_grid(*shifts) - origin) > 100) for shifts in lag * np.eye(3, dtype=int)]
    return changes[0] / max(*changes[1:], 1e-6)


def _is_abdomen_above_lungs(sections: list[TrunkSection], width: float) -> bool:
    """Above the lungs a trunk ends within a third of its `width`, which is given in slices."""
    lungs = [section for section in sections if section.lung_fraction > 0.2]
    if not lungs:
        return False
    full_width = [section.index for section in sections if section.width > 0.75 * lungs[-1].width]
    above = sum(index > lungs[-1].index + width / 3 for index in full_width)
    return above >= 2 and min(full_width) > lungs[0].index - width / 3
