import numpy as np
import pytest
import SimpleITK
from PIL import Image

from edgeseg.io.orientation import from_stored_grid, to_stored_grid
from edgeseg.io.reading import read_image

STORED = np.arange(6, dtype=np.uint8).reshape(2, 3).repeat(8, axis=0).repeat(8, axis=1) * 40


def save_oriented_image(path, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(STORED).save(path, exif=exif)
    return path


def read_with_itk(path):
    pixels = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(str(path)))
    return pixels[..., 0] if pixels.ndim == 3 else pixels


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("extension", ["jpg", "png", "tif"])
def test_stored_grid_is_the_grid_of_itk(tmp_path, orientation, extension):
    path = save_oriented_image(tmp_path / f"a.{extension}", orientation)
    displayed, stored = read_image(path, "picture").pixels[..., 0], read_with_itk(path)
    np.testing.assert_array_equal(to_stored_grid(displayed, path), stored)
    np.testing.assert_array_equal(from_stored_grid(stored, path), displayed)
