"""The pixel size that each image format declares."""

import numpy as np
import pydicom
import pytest
import tifffile
from PIL import Image

from edgeseg.io.reading import read_image

PIXELS = np.full((16, 24, 3), 200, np.uint8)


def read_pixel_size(path):
    image = read_image(path, "picture")
    assert image.spacing is None
    return image.pixel_size


def create_ome_options(**sizes):
    return {"ome": True, "metadata": {f"PhysicalSize{name}": value for name, value in sizes.items()}}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"resolution": (20000, 20000), "resolutionunit": "CENTIMETER"}, 0.5),
        ({"resolution": (20000, 20000), "resolutionunit": "CENTIMETER", "compression": "jpeg"}, 0.5),
        ({"resolution": (101600, 101600), "resolutionunit": "INCH"}, 0.25),
        ({"resolution": (2, 2), "resolutionunit": "MICROMETER"}, 0.5),
        ({"resolution": (20000, 20000), "resolutionunit": "NONE"}, None),
        ({"resolution": (0, 0), "resolutionunit": "INCH"}, None),
        ({"resolution": (600, 600), "resolutionunit": "CENTIMETER"}, None),
        ({"resolution": (2400 / 2.54,) * 2, "resolutionunit": "CENTIMETER"}, None),
        ({"description": "Aperio Image Library|AppMag = 40|MPP = 0.2520|", "resolution": (72, 72)}, 0.252),
        ({"description": "Aperio Image Library|MPP = 0,499"}, 0.499),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "micron"}}, 0.25),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "\\u00B5m"}}, 0.25),
        ({"imagej": True, "resolution": (4, 4), "metadata": {"unit": "pixel"}}, None),
        ({"imagej": True, "resolution": (300, 300), "metadata": {"unit": "inch"}}, None),
        (create_ome_options(X=0.5, Y=0.5), 0.5),
        (create_ome_options(X=250, XUnit="nm", Y=0.00025, YUnit="mm"), 0.25),
        (create_ome_options(X=352.7778, Y=352.7778), None),
    ],
)
def test_tiff_metadata(tmp_path, options, expected):
    tifffile.imwrite(tmp_path / "image.tif", PIXELS, **options)
    assert read_pixel_size(tmp_path / "image.tif") == expected


@pytest.mark.parametrize("extension", ["png", "jpg", "bmp", "tif"])
@pytest.mark.parametrize("dpi", [1, 72, 96, 150, 254, 300, 600, 1200, 2400, 4800, 50800])
def test_only_a_microscopic_density_is_a_pixel_size(tmp_path, extension, dpi):
    Image.fromarray(PIXELS).save(path := tmp_path / f"image.{extension}", dpi=(dpi, dpi))
    assert read_pixel_size(path) == (pytest.approx(0.5, rel=1e-4) if dpi == 50800 else None)


def test_non_square_pixels_have_no_size(tmp_path, caplog):
    tifffile.imwrite(tmp_path / "image.tif", PIXELS, **create_ome_options(X=0.25, Y=0.5))
    assert read_pixel_size(tmp_path / "image.tif") is None
    assert "0.25 x 0.5 µm" in caplog.text


@pytest.mark.parametrize(("spacing", "expected"), [([0.00025] * 2, 0.25), ([1, 1], None), (None, None)])
def test_dicom_pixel_spacing(tmp_path, spacing, expected):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = pydicom.uid.VLMicroscopicImageStorage, "GM"
    dataset.set_pixel_data(PIXELS, "RGB", 8)
    dataset.PixelSpacing = spacing
    dataset.save_as(tmp_path / "image.dcm", enforce_file_format=True)
    assert read_pixel_size(tmp_path / "image.dcm") == expected
