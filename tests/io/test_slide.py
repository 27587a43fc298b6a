"""Reading parts of a slide gives the pixels of the whole image."""

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from edgeseg import InputError
from edgeseg.io.readers.slide import classify_tiff, open_slide
from edgeseg.io.reading import read_image
from edgeseg.io.regions import Region
from tests.io.slide_files import STROMA, create_glass, save_aperio_jpeg2000, save_ndpi, save_pyramid

ROWS, COLUMNS = np.mgrid[:600, :704]
PIXELS = np.dstack([ROWS // 3 + 30, COLUMNS // 4 + 30, (ROWS + COLUMNS) // 6 + 20]).astype(np.uint8)
REGION = Region(200, 100, 704, 590)


def read_region(path, region=REGION, downsample=1):
    with open_slide(path) as slide:
        return slide.read_region(region, downsample).astype(int)


@pytest.mark.parametrize(
    ("name", "options", "is_lossy"),
    [
        ("a.tif", {}, False),
        ("a.tif", {"tile": None, "rowsperstrip": 32}, False),
        ("a.tif", {"planarconfig": "separate"}, False),
        ("a.tif", {"compression": "jpeg"}, True),
        ("a.svs", {"layout": "svs", "compression": "jpeg"}, True),
        ("a.svs", {"layout": "svs", "compression": 33005}, False),
        ("a.svs", {"layout": "svs", "compression": 33003}, False),
        ("a.ome.tif", {"layout": "ome"}, False),
        ("a.ome.tif", {"layout": "ome", "photometric": "minisblack"}, False),
    ],
)
def test_regions_of_each_level(tmp_path, name, options, is_lossy):
    path = save_pyramid(tmp_path / name, PIXELS, **options)
    with open_slide(path) as slide:
        assert (slide.shape, slide.pixel_size) == ((600, 704), 0.25)
        assert [level.downsample for level in slide.levels] == [1, 4]
        assert [slide.select_downsample(maximum) for maximum in (0.5, 3, 7, 17)] == [1, 2, 4, 16]
    assert classify_tiff(path) == (True, name != "a.svs")
    stored = tifffile.imread(path, key=0) if is_lossy else PIXELS
    assert np.array_equal(read_region(path), stored[REGION.get_slices()])
    assert np.abs(read_image(path, "picture").pixels.astype(int) - PIXELS).mean() <= is_lossy
    for factor in (2, 4, 8):
        region = REGION.downsample(factor)
        expected = PIXELS[::factor, ::factor][region.get_slices()]
        assert np.abs(read_region(path, region, factor) - expected).mean() <= 2


def test_ndpi(tmp_path):
    path = save_ndpi(tmp_path / "a.ndpi", PIXELS)
    with open_slide(path) as slide:
        assert (slide.levels[0].segment_shape, slide.pixel_size) == ((8, 64), 0.25)
    assert np.abs(read_region(path) - PIXELS[REGION.get_slices()]).max() <= 4


@pytest.mark.parametrize("subsampling", ["444", "422"])
def test_aperio_ycbcr(tmp_path, subsampling):
    path = save_aperio_jpeg2000(tmp_path / "a.svs", create_glass(64, 128, STROMA), subsampling)
    assert np.abs(read_image(path, "picture").pixels.astype(int) - STROMA).max() <= 3


def test_transparency_and_icc_profile_apply_as_for_an_image(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    pixels = np.dstack([PIXELS, np.uint8(255) * (COLUMNS < 300)])
    path = save_pyramid(tmp_path / "a.tif", pixels, extrasamples=["unassalpha"], iccprofile=swapped)
    region = read_region(path)
    assert np.array_equal(region, read_image(path, "picture").pixels[REGION.get_slices()])
    assert (region[:, 100:] == 255).all()
    assert np.abs(region[:, :100] - PIXELS[100:590, 200:300, ::-1]).max() <= 2


def test_all_tiles_have_one_bit_depth(tmp_path):
    path = save_pyramid(tmp_path / "a.tif", PIXELS.astype(np.uint16) * 16 + 3)
    assert np.array_equal(read_region(path, Region(0, 0, 50, 50)), PIXELS[:50, :50])


def test_missing_tiles_are_white(tmp_path):
    tiles = iter([PIXELS[:256, :256], None])
    tifffile.imwrite(tmp_path / "a.tif", tiles, shape=(256, 512, 3), dtype=np.uint8, tile=(256, 256))
    pixels = read_region(tmp_path / "a.tif", Region(0, 0, 512, 256))
    assert (pixels[:, 256:] == 255).all() and np.array_equal(pixels[:, :256], PIXELS[:256, :256])


def test_ordinary_tiffs_are_no_slides(tmp_path):
    tifffile.imwrite(tmp_path / "tiled.tif", PIXELS, tile=(256, 256))
    Image.fromarray(PIXELS).convert("CMYK").save(tmp_path / "cmyk.tif")
    assert classify_tiff(tmp_path / "tiled.tif") == classify_tiff(tmp_path / "cmyk.tif") == (False, True)


def test_stacks_and_truncated_slides_are_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.svs", np.stack([PIXELS] * 2), tile=(256, 256))
    with pytest.raises(InputError, match="is a stack"):
        read_region(tmp_path / "a.svs")
    path = save_pyramid(tmp_path / "b.svs", PIXELS, factors=(1,))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="truncated"):
        read_region(path)
