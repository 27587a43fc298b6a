import nibabel
import numpy as np
import pytest

from edgeseg.errors import InputError
from edgeseg.io.reading import convert_array_to_image, read_image
from tests.io.files import ORIENTATIONS, turned

RAS_3MM = np.diag([3.0, 3, 3, 1])


def generate_trunk():
    """A RAS trunk at 3 mm with a spine, bowel gas in its lower slices and lungs in its upper ones."""
    x, y, z = np.meshgrid(np.arange(-64, 64), np.arange(-48, 48), np.arange(112), indexing="ij")
    values = np.where((x / 56) ** 2 + (y / 40) ** 2 < 1, 20, -1000).astype(np.int16)
    values[((x - 10) ** 2 + (y - 15) ** 2 < 30) & (z < 84)] = -1000
    values[((np.abs(x) - 28) ** 2 + y**2 < 400) & (z >= 84)] = -800
    values[x**2 + (y + 18) ** 2 < 50] = 400
    return values


@pytest.fixture(scope="module", params=["generated", "real"])
def trunk(request):
    if request.param == "generated":
        return generate_trunk()
    return np.asarray(
        nibabel.load(request.getfixturevalue("shared_directory") / "data/ct/images/abdomen.nii.gz").dataobj
    )


@pytest.mark.parametrize(
    ("transform", "affine", "cause"),
    [
        (lambda array: array.T, RAS_3MM, "trunk runs along"),
        (lambda array: array.transpose(0, 2, 1), np.eye(4), "trunk runs along"),
        (lambda array: array[::-1, ::-1], RAS_3MM, "declared as anterior"),
        (lambda array: array[::-1, ::-1].transpose(1, 0, 2), np.eye(4), "declared as right"),
        (lambda array: array, np.eye(4), "mm wide"),
        (lambda array: array, nibabel.affines.from_matvec(30 * np.eye(3), [1, 2, 3]), "mm wide"),
    ],
)
def test_a_contradicted_affine_is_rejected(trunk, transform, affine, cause):
    with pytest.raises(InputError, match=f"affine contradicts.*{cause}"):
        convert_array_to_image(transform(trunk), "ct", affine)


def test_reversed_slices_are_rejected():
    with pytest.raises(InputError, match="superior to the lungs"):
        convert_array_to_image(generate_trunk()[:, :, ::-1], "ct", RAS_3MM)


def test_thick_slices_declared_as_1_mm_are_rejected(shared_directory):
    volume = read_image(shared_directory / "data/ct_clean/unlabelled/abdomen_contrast.nii.gz", "ct")
    with pytest.raises(InputError, match="spacing is 1 mm"):
        convert_array_to_image(volume.rescale(np.asarray).repeat(2, 0).repeat(2, 1), "ct", np.diag([-1, -1, 1, 1]))


def test_any_patient_position_with_a_true_affine_is_accepted(trunk):
    for orientation in ORIENTATIONS:
        array, affine = turned(trunk, RAS_3MM, orientation)
        affine[:3, 3] = 0
        convert_array_to_image(array, "ct", affine)


def test_partial_and_isotropic_volumes_are_accepted(trunk):
    for region in (np.s_[:64], np.s_[:, 48:], np.s_[30:90, 20:80], np.s_[:, :, :20], np.s_[:, :, -8:], np.s_[:, :, :1]):
        convert_array_to_image(trunk[region], "ct", RAS_3MM)
    convert_array_to_image(trunk[:, :, 60:].repeat(3, 0).repeat(3, 1).repeat(3, 2), "ct", np.eye(4))


def test_limbs_and_a_head_are_accepted(shared_directory):
    directory = shared_directory / "data/ct_clean"
    whole_body = read_image(directory / "unlabelled/whole_body_plain.nii.gz", "ct")
    limbs = [read_image(path, "ct").pixels for path in (directory / "no_organs").iterdir()]
    for array in (*limbs, whole_body.pixels[:, :, -45:]):
        convert_array_to_image(array, "ct", np.diag([-1, -1, 1, 1]))
