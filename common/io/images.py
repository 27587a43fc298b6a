"""An RGB image or a CT volume in memory, with the geometry that its mask must keep."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import permutations, product

import numpy as np

# Maps RAS coordinates to (superior, left, posterior), the order in which the networks see a volume.
RAS_TO_AXIAL = np.array([[0.0, 0, 1, 0], [-1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
LPS_TO_RAS = np.diag([-1.0, -1, 1, 1])
LENGTH_UNITS = {"mm": 1.0, "cm": 10.0, "dm": 100.0, "m": 1000.0, "um": 1e-3, "nm": 1e-6, "in": 25.4}  # in mm


def compute_axis_order(affine: np.ndarray) -> tuple[int, ...]:
    """For each of the affine's output axes, the array axis that runs most nearly along it."""
    cosines = np.abs(affine[:3, :3]) / np.linalg.norm(affine[:3, :3], axis=0)
    return max(permutations(range(3)), key=lambda order: cosines[range(3), order].sum())


def reorient_array(array: np.ndarray, affine: np.ndarray) -> np.ndarray:
    """A view of `array` whose axes run along the affine's output axes."""
    order = compute_axis_order(affine)
    return np.flip(array.transpose(order), tuple(row for row, axis in enumerate(order) if affine[row, axis] < 0))


def list_corner_indices(shape: tuple[int, ...]) -> np.ndarray:
    """Return the indices of a volume's corner voxels as homogeneous columns, (4, 8)."""
    return np.transpose(list(product(*((0, length - 1) for length in shape), [1])))


@dataclass(frozen=True, eq=False)
class NiftiGeometry:
    """The geometry `fields` of a NIfTI header, the `affine` read from them, and the `qform` if its code is set.

    nibabel prefers the sform and ITK often the qform, so a mask overlays its volume in both only if it repeats all.
    """

    fields: dict[str, np.ndarray]
    affine: np.ndarray
    qform: np.ndarray | None


@dataclass(frozen=True, eq=False)
class RgbImage:
    """`pixels` is uint8 (H, W, 3), in display orientation. `pixel_size` is in µm, or None where it is unknown."""

    pixels: np.ndarray
    pixel_size: float | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape[:2]

    @property
    def spacing(self) -> None:
        return None


@dataclass(frozen=True, eq=False)
class Volume:
    """A volume in its file's own axis order and stored type. Hounsfield units are `pixels * slope + intercept`.

    `affine` maps voxel indices to RAS coordinates. `slope` and `intercept` are numbers, or arrays that broadcast
    against `pixels`. `unit` is the affine's unit in mm, or None where the file gives directions but no spacing.
    """

    pixels: np.ndarray
    affine: np.ndarray
    slope: float | np.ndarray = 1.0
    intercept: float | np.ndarray = 0.0
    unit: float | None = 1.0
    nifti_geometry: NiftiGeometry | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape

    @property
    def spacing(self) -> tuple[float, ...] | None:
        """Millimetres along each axis of `shape`."""
        if self.unit is None:
            return None
        return tuple((np.linalg.norm(self.affine[:3, :3], axis=0) * self.unit).tolist())

    @property
    def axial_spacing(self) -> tuple[float, ...]:
        """Millimetres along each axis of `axial`, or ones where unknown."""
        spacing = self.spacing or (1.0, 1.0, 1.0)
        return tuple(spacing[axis] for axis in compute_axis_order(RAS_TO_AXIAL @ self.affine))

    @property
    def affine_mm(self) -> np.ndarray:
        """A copy of `affine`, in millimetres where the unit is known."""
        return np.diag([self.unit or 1.0] * 3 + [1.0]) @ self.affine

    def get_nifti_geometry(self) -> NiftiGeometry | None:
        """Return `nifti_geometry`, unless a transform has changed `affine` since the file was read."""
        geometry = self.nifti_geometry
        return geometry if geometry and np.allclose(geometry.affine, self.affine) else None

    def list_affines(self) -> list[np.ndarray]:
        """Return the affines that programs read from this file: either NIfTI form, with or without its unit."""
        geometry = self.get_nifti_geometry()
        forms = [self.affine] if geometry is None or geometry.qform is None else [self.affine, geometry.qform]
        return [np.diag([unit] * 3 + [1.0]) @ form for unit in dict.fromkeys([self.unit or 1.0, 1.0]) for form in forms]

    def axial(self, array: np.ndarray) -> np.ndarray:
        """A view of an array of the volume's shape, with axes running to superior, the patient's left and posterior."""
        return reorient_array(array, RAS_TO_AXIAL @ self.affine)

    def rescale(self, select: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return `select(pixels)` with the slope and intercept applied, as a new contiguous float32 array."""
        values = select(self.pixels).astype(np.float32, order="C")
        for operation, operand, identity in ((np.multiply, self.slope, 1), (np.add, self.intercept, 0)):
            if np.any(operand != identity):
                operation(values, select(np.broadcast_to(np.asarray(operand, np.float32), self.shape)), out=values)
        return values

    def read_axial_slices(self, start: int = 0, stop: int | None = None) -> np.ndarray:
        """Return the axial slices from `start` to `stop` in Hounsfield units, as float32 (n, L, P)."""
        return self.rescale(lambda array: self.axial(array)[start:stop])


Image = RgbImage | Volume


def compute_index_transform(source: Volume, target: Volume) -> np.ndarray:
    """Return the 4x4 map from the voxel indices of `source` to those of `target`.

    A mask may have been saved with any of its volume's affines, so the pair that best aligns the two grids is used.
    """
    corners = list_corner_indices(source.shape)

    def compute_misalignment(transform: np.ndarray) -> tuple[bool, bool]:
        indices = (transform @ corners)[:3]
        is_permutation = np.allclose(np.abs(np.rint(transform[:3, :3])).sum(axis=0), 1)
        is_inside = (indices > -0.5).all() and (indices.max(axis=1) + 0.5 < target.shape).all()
        return not (is_permutation and is_inside), np.abs(indices - np.rint(indices)).max() > 0.01

    pairs = product(target.list_affines(), source.list_affines())
    return min((np.linalg.solve(*pair) for pair in pairs), key=compute_misalignment)
