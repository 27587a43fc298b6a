import gzip
import subprocess
import sys
import tracemalloc

import h5py
import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from edgeseg.errors import InputError
from edgeseg.io.masks import read_mask
from edgeseg.io.reading import convert_array_to_image, read_image
from edgeseg.io.writers import write_mask
from edgeseg.labels import SYNAPSE_LABELS
from tests.io.files import ORIENTATIONS, axial, phantom, save_itk, save_nifti, turned

HU, MASK, AFFINE = phantom()
FORMATS = [".nii", ".nii.gz", ".nrrd", ".mha", ".nhdr", ".mhd"]


def save_volume(path, array=HU, affine=AFFINE):
    return (save_nifti if ".nii" in path.name else save_itk)(path, array, affine)


def get_read_error(path, kind="ct"):
    with pytest.raises(InputError) as caught:
        read_image(path, kind)
    assert str(caught.value).startswith(str(path))
    return str(caught.value).removeprefix(str(path))


@pytest.mark.parametrize("seed", range(48))
def test_any_axis_order_skew_and_format_gives_the_same_patient(tmp_path, seed):
    random = np.random.default_rng(seed)
    skew = np.eye(4)
    skew[:3, :3] = Rotation.from_rotvec(random.uniform(-0.3, 0.3, 3)).as_matrix()
    pixels, affine = turned(HU.astype(random.choice(["i2", "i4", "f4", "f8"])), skew @ AFFINE, ORIENTATIONS[seed])
    volume = read_image(save_volume(tmp_path / f"scan{random.choice(FORMATS)}", pixels, affine), "ct")
    assert volume.pixels.dtype == pixels.dtype
    np.testing.assert_array_equal(volume.pixels, pixels)
    np.testing.assert_array_equal(volume.read_axial_slices(1, 4), axial(HU)[1:4])
    np.testing.assert_allclose(volume.axial_spacing, (8, 4, 5), atol=1e-4)

    mask = np.zeros(volume.shape, np.uint8, order=random.choice(["C", "F"]))
    volume.axial(mask)[:] = axial(MASK)
    write_mask(tmp_path / "mask.nii.gz", mask, volume, SYNAPSE_LABELS)
    written = nibabel.load(tmp_path / "mask.nii.gz")
    assert written.get_data_dtype() == np.uint8
    np.testing.assert_allclose(written.affine, affine, atol=1e-4)
    np.testing.assert_array_equal(written.dataobj, turned(MASK, AFFINE, ORIENTATIONS[seed])[0])
    np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii.gz", volume, SYNAPSE_LABELS), mask)

    label = save_volume(
        tmp_path / f"label{random.choice(FORMATS)}", *turned(MASK, skew @ AFFINE, random.choice(ORIENTATIONS))
    )
    np.testing.assert_array_equal(read_mask(label, volume, SYNAPSE_LABELS), mask)


def test_itk_aligns_the_written_mask_with_the_volume(tmp_path):
    pixels, affine = turned(np.tile(HU, 12), AFFINE, ORIENTATIONS[3])
    volume = read_image(save_volume(tmp_path / "scan.mha", pixels, affine), "ct")
    write_mask(tmp_path / "mask.nii.gz", pixels > 0, volume, {"a": 1})
    image, mask = (SimpleITK.ReadImage(str(tmp_path / name)) for name in ("scan.mha", "mask.nii.gz"))
    assert SimpleITK.GetArrayFromImage((image > 0) == mask).all()  # ITK refuses images on different grids.


@pytest.mark.parametrize(
    ("stored", "slope", "intercept"),
    [("<u2", 1, -1100), (">i2", 1, 0), (">f8", 1, 0), ("i8", 0.5, 3), ("u1", 10, -1100)],
)
@pytest.mark.parametrize("version", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_stored_types_and_rescales(tmp_path, stored, slope, intercept, version):
    values = ((HU - intercept) / slope).astype(stored)
    image = version(values, AFFINE, version.header_class(endianness=stored[0] if stored[0] in "<>" else "<"))
    image.set_data_dtype(stored)
    image.header.set_slope_inter(slope, intercept)
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"moves the voxels along"))
    nibabel.save(image, tmp_path / "scan.nii.gz")
    volume = read_image(tmp_path / "scan.nii.gz", "ct")
    assert volume.pixels.dtype == np.dtype(stored).newbyteorder("=")
    np.testing.assert_allclose(volume.read_axial_slices(), axial(HU), atol=slope - 0.5)


@pytest.mark.parametrize("extension", [".NII.GZ", ".Nii", ".NRRD", ".MHA"])
def test_odd_names(tmp_path, extension):
    path = save_volume(tmp_path / f"scan{extension.lower()}").rename(tmp_path / f"Zoë #1, $5 @ 100% v1.2{extension}")
    np.testing.assert_array_equal(read_image(path, "ct").pixels, HU)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid such names")
def test_a_name_that_is_not_utf8(tmp_path):
    assert read_image(save_volume(tmp_path / "a.nii").rename(tmp_path / "\udce9.nii"), "ct").shape == HU.shape
    assert "Rename" in get_read_error(save_volume(tmp_path / "a.nrrd").rename(tmp_path / "\udce9.nrrd"))


def test_a_big_endian_compressed_metaimage(tmp_path):
    path = save_volume(tmp_path / "scan.mha", HU.byteswap())
    path.write_bytes(path.read_bytes().replace(b"MSB = False", b"MSB = True"))
    np.testing.assert_array_equal(read_image(path, "ct").pixels, HU)


def test_a_fourth_axis_of_length_one_and_a_single_slice(tmp_path):
    np.testing.assert_array_equal(read_image(save_volume(tmp_path / "a.nii", HU[..., None]), "ct").pixels, HU)
    np.testing.assert_array_equal(read_image(save_volume(tmp_path / "b.nii", HU[..., 0]), "ct").pixels, HU[..., :1])
    series = SimpleITK.JoinSeries([SimpleITK.ReadImage(str(save_volume(tmp_path / "c.nrrd")))])
    for name in ("d.nrrd", "d.mha"):
        SimpleITK.WriteImage(series, str(tmp_path / name))
        volume = read_image(tmp_path / name, "ct")
        np.testing.assert_array_equal(volume.pixels, HU)
        np.testing.assert_allclose(volume.affine, AFFINE)


def test_a_qform_alone_and_metres(tmp_path):
    metres = np.diag([0.001, 0.001, 0.001, 1]) @ AFFINE
    image = nibabel.Nifti1Image(HU, None)
    image.set_qform(metres, "scanner")
    image.header.set_xyzt_units("meter", "sec")
    nibabel.save(image, tmp_path / "scan.nii")
    volume = read_image(tmp_path / "scan.nii", "ct")
    np.testing.assert_allclose(volume.spacing, (4, 5, 8), rtol=1e-5)
    write_mask(tmp_path / "mask.nii", MASK, volume, SYNAPSE_LABELS)
    written = nibabel.load(tmp_path / "mask.nii")
    assert written.header.get_xyzt_units()[0] == "meter"
    np.testing.assert_allclose(written.affine, metres, atol=1e-7)


def test_transunet_files_are_not_windowed_twice(tmp_path):
    scaled = ((np.clip(axial(HU), -125, 275) + 125) / 400).astype(np.float32)
    np.savez(tmp_path / "slice.npz", image=scaled[2], label=axial(MASK)[2].astype(np.float32))
    with h5py.File(tmp_path / "case.npy.h5", "w") as file:
        file["image"], file["label"] = scaled, axial(MASK).astype(np.float32)
    for name, part in (("slice.npz", slice(2, 3)), ("case.npy.h5", slice(None))):
        volume = read_image(tmp_path / name, "ct")
        assert (volume.spacing, volume.axial_spacing) == (None, (1, 1, 1))
        np.testing.assert_allclose((volume.read_axial_slices() + 125) / 400, scaled[part], atol=1e-6)
        mask = read_mask(tmp_path / name, volume, SYNAPSE_LABELS)
        np.testing.assert_array_equal(mask, axial(MASK)[part])
        write_mask(tmp_path / "mask.nii.gz", mask, volume, SYNAPSE_LABELS)
        np.testing.assert_array_equal(read_mask(tmp_path / "mask.nii.gz", volume, SYNAPSE_LABELS), mask)
    np.savez(tmp_path / "raw.npz", image=HU)
    assert "no geometry" in get_read_error(tmp_path / "raw.npz")
    np.savez(tmp_path / "other.npz", data=HU)
    assert "no 'image'" in get_read_error(tmp_path / "other.npz")


@pytest.mark.parametrize("extension", [".nii", ".nii.gz", ".nrrd", ".mha", ".raw.nrrd", ".raw.mha", ".npz", ".h5"])
@pytest.mark.parametrize("kept", [0, 0.002, 0.5, 0.99])
def test_truncated_and_empty_files(tmp_path, extension, kept):
    path = tmp_path / f"scan{extension}"
    if extension == ".npz":
        np.savez(path, image=(HU > 0) * 1.0)
    elif extension == ".h5":
        with h5py.File(path, "w") as file:
            file["image"] = (HU > 0) * 1.0
    else:
        save_itk(path, HU, AFFINE, compress=False) if ".raw" in extension else save_volume(path)
    read_image(path, "ct")
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    assert ("truncated" if kept else "empty") in get_read_error(path)


@pytest.mark.parametrize("extension", [".nii.gz", ".nrrd", ".mha"])
def test_a_damaged_byte_in_a_compressed_file(tmp_path, extension):
    path = save_volume(tmp_path / f"scan{extension}")
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)
    assert "damaged" in get_read_error(path)


def test_volumes_with_no_geometry(tmp_path):
    nibabel.save(nibabel.Nifti1Image(HU, None), tmp_path / "scan.nii")
    voxels = HU.astype("<i2").tobytes("F")
    nrrd = "NRRD0004\ntype: short\ndimension: 3\nsizes: 64 56 6\nspacings: 1 1 2\nendian: little\nencoding: raw\n\n"
    (tmp_path / "scan.nrrd").write_bytes(nrrd.encode() + voxels)
    mha = "ObjectType = Image\nNDims = 3\nDimSize = 64 56 6\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    (tmp_path / "scan.mha").write_bytes(mha.encode() + voxels)
    for name in ("scan.nii", "scan.nrrd", "scan.mha"):
        assert "no usable geometry" in get_read_error(tmp_path / name)


def test_4d_nan_and_colour(tmp_path):
    assert "4D (64x56x6x2)" in get_read_error(save_volume(tmp_path / "a.nii", np.stack([HU, HU], -1)))
    assert "4D (64x56x6x2)" in get_read_error(save_volume(tmp_path / "a.nrrd", np.stack([HU, HU])))
    assert "colours" in get_read_error(
        save_volume(tmp_path / "b.nii", np.zeros((4, 4, 4), [("R", "u1"), ("G", "u1"), ("B", "u1")]))
    )
    for bad in (np.nan, np.inf):
        values = np.tile(HU, (2, 2, 1)).astype(np.float32)
        values[1, 1, 1] = bad
        assert "NaN" in get_read_error(save_volume(tmp_path / "c.nii", values))


def test_a_huge_header_is_refused_before_allocation(tmp_path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((30000, 30000, 30000))
    (tmp_path / "scan.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(100)))
    for name in ("scan.nrrd", "scan.mha"):
        path = save_volume(tmp_path / name)
        path.write_bytes(path.read_bytes().replace(b"64 56 6", b"30000 30000 30000"))
    with h5py.File(tmp_path / "scan.h5", "w") as file:
        file.create_dataset("image", (30000, 30000, 30000), "f4", chunks=(8, 8, 8))
    for name in ("scan.nii.gz", "scan.nrrd", "scan.mha", "scan.h5"):
        assert "claims 30000x30000x30000 voxels, over the limit" in get_read_error(tmp_path / name)


def test_the_wrong_kind_of_file(tmp_path):
    for name in ("photo.jpg", "notes.txt", "text.nii"):
        (tmp_path / name).write_text("some words " * 99)
    assert "Use a 2D bundle" in get_read_error(tmp_path / "photo.jpg")
    assert "Use a CT bundle" in get_read_error(save_volume(tmp_path / "scan.nii"), "picture")
    assert "not NIfTI" in get_read_error(tmp_path / "notes.txt")
    assert "no NIfTI header" in get_read_error(tmp_path / "text.nii")
    assert "no such file" in get_read_error(tmp_path / "absent.nii")


def test_arrays():
    volume = convert_array_to_image(HU, "ct", AFFINE)
    assert np.shares_memory(volume.pixels, HU)
    np.testing.assert_array_equal(
        convert_array_to_image(HU.astype(">i2")[..., None], "ct", AFFINE).read_axial_slices(), axial(HU)
    )
    for array, affine, cause in [
        (HU, None, "affine="),
        (HU, np.eye(3), "4x4"),
        (HU, np.diag([1, 1, 0, 1]), "geometry"),
        (HU[0], AFFINE, "3D"),
        (HU / 1000, AFFINE, "Hounsfield"),
    ]:
        with pytest.raises(InputError, match=cause):
            convert_array_to_image(array, "ct", affine)


def test_a_long_volume_is_never_copied(tmp_path):
    pixels = np.tile(HU // 64 * 64, (2, 2, 200))
    path = save_volume(tmp_path / "scan.nii.gz", pixels)
    mask = np.zeros(pixels.shape, np.uint8)
    tracemalloc.start()
    volume = read_image(path, "ct")
    volume.read_axial_slices(0, 8)
    write_mask(tmp_path / "mask.nii.gz", mask, volume, SYNAPSE_LABELS)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pixels.nbytes < peak < 1.25 * pixels.nbytes


def test_reading_an_image_imports_no_heavy_library(tmp_path, pytestconfig):
    code = (
        "import sys, PIL.Image, edgeseg.data.checks, edgeseg.data.layouts.detection,"
        "edgeseg.data.phantoms, edgeseg.io.reading as read;"
        "PIL.Image.new('RGB', (4, 4)).save(sys.argv[1]); read.read_image(sys.argv[1], 'picture');"
        "assert not {'torch', 'monai', 'nibabel', 'SimpleITK', 'pydicom', 'h5py', 'scipy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.png"], check=True, cwd=pytestconfig.rootpath)
