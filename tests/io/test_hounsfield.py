import nibabel
import numpy as np
import pytest

from edgeseg.errors import InputError
from edgeseg.io.masks import read_mask
from edgeseg.io.reading import convert_array_to_image, read_image
from edgeseg.labels import SYNAPSE_LABELS
from tests.io.files import phantom

# The arrays below have several axis orders, which would contradict an identity affine.
AFFINE = nibabel.affines.from_matvec(2 * np.eye(3), [-120, -100, 30])


def generate_noise(hu, sigma):
    return np.random.default_rng(0).normal(0, sigma, hu.shape)


def crop_to_region(hu, region):
    return hu[tuple(slice(axis.min(), axis.max() + 1) for axis in np.nonzero(region))]


REAL = {
    "whole": lambda hu, mask: hu,
    "padded": lambda hu, mask: np.pad(hu, 20, constant_values=-3024),
    "padded with the least int16": lambda hu, mask: np.pad(hu, 20, constant_values=-32768),
    "no air": lambda hu, mask: np.maximum(hu, -110),
    "abdominal window": lambda hu, mask: np.clip(hu, -125, 275),
    "liver window": lambda hu, mask: np.clip(hu, 0, 200),
    "narrow window": lambda hu, mask: np.clip(hu, 40, 80),
    "wide window from 0": lambda hu, mask: np.clip(hu, 0, 1000),
    "liver on zeros": lambda hu, mask: hu * (mask == 5),
    "inside the liver": lambda hu, mask: np.resize(hu[mask == 5], (16, 16, 4)),
    "inside an aorta with contrast": lambda hu, mask: np.resize(hu[mask == 1] + 250, (16, 16, 4)),
    "dense bone": lambda hu, mask: np.linspace(-60, 1500, 4096).reshape(16, 16, 16),
    "air alone": lambda hu, mask: np.full((4, 4, 4), -1000),
    **{f"around organ {n}": lambda hu, mask, n=n: crop_to_region(hu, mask == n) for n in (1, 5, 7)},
}
NOT_HOUNSFIELD = {
    "0 to 1": lambda hu: (np.clip(hu, -125, 275) + 125) / 400,
    "-1 to 1": lambda hu: np.clip(hu, -1000, 1000) / 1000,
    "z-scores": lambda hu: (hu - hu.mean()) / hu.std(),
    "window in 8 bits": lambda hu: ((np.clip(hu, -125, 275) + 125) / 400 * 255).astype(np.uint8),
    "range in 8 bits": lambda hu: (hu - hu.min()) / np.ptp(hu) * 255,
    "fixed range in 8 bits": lambda hu: ((np.clip(hu, -1024, 3071) + 1024) / 16).astype(np.uint8),
    "no intercept": lambda hu: np.maximum(hu + 1024, 0).astype(np.uint16),
    "no intercept, signed": lambda hu: hu + 1000,
    "no intercept, padded": lambda hu: np.pad(hu + 1024, 4, constant_values=-2000),
    "no intercept, cropped": lambda hu: np.maximum(hu, -110) + 1024,
    "intercept of 32768": lambda hu: hu + 32768,
    "intercept applied twice": lambda hu: hu - 1024,
    "MR": lambda hu: np.hypot((hu > -500) * (300 + np.abs(hu)) + generate_noise(hu, 8), generate_noise(hu, 8)[::-1]),
    "dim MR": lambda hu: np.hypot(
        (hu > -500) * (90 + np.abs(hu) / 3) + generate_noise(hu, 3), generate_noise(hu, 3)[::-1]
    ),
    "MR on zeros": lambda hu: (hu > -500) * (300 + np.abs(hu)),
    "blank": lambda hu: hu * 0,
}


@pytest.fixture(scope="module", params=["phantom", "nifti", "dicom"])
def ct(request):
    if request.param == "phantom":
        hu, mask, _ = phantom()
        return hu.astype(np.float64), mask
    data = request.getfixturevalue("shared_directory") / "data"
    if request.param == "nifti":
        files = (data / "ct" / part / "abdomen.nii.gz" for part in ("images", "labels"))
        return tuple(nibabel.load(file).get_fdata() for file in files)
    volume = read_image(data / "ct_dicom/series", "ct")
    mask = volume.axial(read_mask(data / "ct_dicom/labels.nii.gz", volume, SYNAPSE_LABELS))
    return volume.read_axial_slices()[:, ::2, ::2].astype(np.float64), mask[:, ::2, ::2]


@pytest.mark.parametrize("change", REAL)
def test_real_ct_is_never_refused(ct, change):
    values = REAL[change](*ct)
    np.testing.assert_array_equal(convert_array_to_image(values, "ct", AFFINE).pixels, values)


@pytest.mark.parametrize("change", NOT_HOUNSFIELD)
def test_other_units_are_refused(ct, change):
    with pytest.raises(InputError, match="not Hounsfield units"):
        convert_array_to_image(NOT_HOUNSFIELD[change](ct[0]), "ct", AFFINE)
