import io

import imagecodecs
import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import encaps, uid

from edgeseg.errors import InputError
from edgeseg.io.paths import detect_input_kind, list_inputs
from edgeseg.io.reading import read_image
from tests.io.files import save_dicom

RGB = np.dstack([*np.indices((24, 40)) * 5, np.full((24, 40), 200)]).astype(np.uint8)


def save_photograph(path, pixel_data, syntax=uid.ExplicitVRLittleEndian, **fields):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = uid.VLPhotographicImageStorage, "XC"
    dataset.Rows, dataset.Columns, dataset.SamplesPerPixel = RGB.shape
    dataset.PhotometricInterpretation, dataset.PlanarConfiguration = "RGB", 0
    dataset.BitsAllocated, dataset.BitsStored, dataset.PixelRepresentation = 8, 8, 0
    dataset.update(fields)
    value = encaps.encapsulate([pixel_data]) if syntax.is_compressed else pixel_data
    dataset.add(pydicom.DataElement("PixelData", "OB", value, is_undefined_length=syntax.is_compressed))
    return save_dicom(path, dataset, syntax)


def encode_with_pillow(image_format, **options):
    buffer = io.BytesIO()
    Image.fromarray(RGB).save(buffer, image_format, **options)
    return buffer.getvalue()


ENCODINGS = {
    "native": (RGB.tobytes(), {}, 0),
    "planar": (RGB.transpose(2, 0, 1).tobytes(), {"PlanarConfiguration": 1}, 0),
    "12 bits": ((RGB * np.uint16(16)).tobytes(), {"BitsAllocated": 16, "BitsStored": 12}, 0),
    "ybr": (Image.fromarray(RGB).convert("YCbCr").tobytes(), {"PhotometricInterpretation": "YBR_FULL"}, 3),
    "jpeg": (
        encode_with_pillow("JPEG", quality=100, subsampling=1),
        {"syntax": uid.JPEGBaseline8Bit, "PhotometricInterpretation": "YBR_FULL_422"},
        5,
    ),
    "jpeg 2000": (encode_with_pillow("JPEG2000", no_jp2=True), {"syntax": uid.JPEG2000Lossless}, 0),
    "jpeg-ls": (bytes(imagecodecs.jpegls_encode(RGB)), {"syntax": uid.JPEGLSLossless}, 0),
    "lossless jpeg": (bytes(imagecodecs.jpeg8_encode(RGB, lossless=True)), {"syntax": uid.JPEGLosslessSV1}, 0),
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_colour_encodings(tmp_path, name):
    pixel_data, fields, tolerance = ENCODINGS[name]
    path = save_photograph(tmp_path / "IM0", pixel_data, **fields)
    assert list_inputs([tmp_path], "picture") == {path: "IM0_seg.png"}
    assert detect_input_kind(path) == "picture"
    np.testing.assert_allclose(read_image(path, "picture").pixels.astype(int), RGB, atol=tolerance)


def test_monochrome_and_palette(tmp_path):
    path, grey = tmp_path / "a.dcm", RGB[..., 1].copy()
    save_photograph(path, (255 - grey).tobytes(), SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME1")
    np.testing.assert_array_equal(read_image(path, "picture").pixels, np.dstack([grey] * 3))
    palette, fields = np.random.default_rng(0).integers(0, 256, (3, 256), np.uint16), {}
    for colour, levels in zip(("Red", "Green", "Blue"), palette, strict=True):
        fields[f"{colour}PaletteColorLookupTableDescriptor"] = [256, 0, 16]
        fields[f"{colour}PaletteColorLookupTableData"] = (levels * 257).tobytes()
    save_photograph(path, grey.tobytes(), SamplesPerPixel=1, PhotometricInterpretation="PALETTE COLOR", **fields)
    np.testing.assert_array_equal(read_image(path, "picture").pixels, palette.T[grey])


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"Modality": "CT"}, "Use a CT bundle"),
        ({"Modality": "MR", "PhotometricInterpretation": "MONOCHROME2"}, "Modality is MR"),
        ({"NumberOfFrames": 2}, "NumberOfFrames is 2"),
        ({"Rows": 48}, "truncated"),
    ],
)
def test_other_dicom_is_refused(tmp_path, fields, cause):
    with pytest.raises(InputError, match=f"a.dcm: .*{cause}"):
        read_image(save_photograph(tmp_path / "a.dcm", RGB.tobytes(), **fields), "picture")


def test_ct_series_gives_one_error(tmp_path):
    save_photograph(tmp_path / "a.dcm", RGB.tobytes(), Modality="CT")
    with pytest.raises(InputError, match="need a CT bundle"):
        list_inputs([tmp_path], "picture")
