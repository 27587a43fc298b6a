import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms

from edgeseg.errors import InputError
from edgeseg.io.reading import convert_array_to_image, read_image

RGB = np.random.default_rng(0).integers(0, 256, (24, 40, 3), np.uint8)
GREY = np.dstack([RGB[..., 0]] * 3)
CHANNEL_PAGES = {"photometric": "minisblack", "metadata": {"axes": "CYX"}}
# What a viewer displays for each EXIF orientation.
DISPLAYED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: np.rot90(a, 2),
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: lambda a: np.rot90(a, -1),
    7: lambda a: np.rot90(a, 2).swapaxes(0, 1),
    8: np.rot90,
}


def read_pixels(path):
    image = read_image(path, "picture")
    assert (image.pixels.dtype, image.pixels.shape, image.spacing) == (np.uint8, (*image.shape, 3), None)
    assert image.pixels.flags.c_contiguous and image.pixels.flags.writeable
    return image.pixels


@pytest.mark.parametrize(
    ("mode", "extension"),
    [("RGB", e) for e in ("png", "BMP", "tif", "tiff")]
    + [("RGBA", "png"), ("RGBA", "tif"), ("CMYK", "tif"), ("L", "png"), ("L", "bmp"), ("LA", "png")],
)
def test_lossless_modes(tmp_path, mode, extension):
    expected = GREY if mode.startswith("L") else RGB
    Image.fromarray(expected).convert(mode).save(tmp_path / f"a.{extension}")
    np.testing.assert_array_equal(read_pixels(tmp_path / f"a.{extension}"), expected)


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_jpeg(tmp_path, mode):
    Image.fromarray(RGB).convert(mode).save(tmp_path / "a.JPEG", quality=100, subsampling=0)
    np.testing.assert_allclose(read_pixels(tmp_path / "a.JPEG").astype(int), RGB, atol=4)


@pytest.mark.filterwarnings("error")
def test_palette(tmp_path):
    palette, indices = RGB[0], RGB[..., 0] % 40
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    image.save(tmp_path / "a.png", transparency=bytes([255, 254, 253]))
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.png"), palette[indices])


@pytest.mark.parametrize("factor", [1, 4, 16, 64, 256, 257])
def test_sixteen_bits(tmp_path, factor):
    samples = RGB.astype(np.uint16) * factor
    Image.fromarray(samples[..., 0]).save(tmp_path / "grey.png")
    tifffile.imwrite(tmp_path / "grey.tif", samples[..., 0], byteorder=">")
    tifffile.imwrite(tmp_path / "colour.tif", samples, photometric="rgb")
    tifffile.imwrite(tmp_path / "planes.tif", samples.transpose(2, 0, 1), photometric="rgb", planarconfig="separate")
    tifffile.imwrite(tmp_path / "lzw.tif", samples, photometric="rgb", compression="lzw", predictor=True)
    tifffile.imwrite(tmp_path / "pages.ome.tif", samples.transpose(2, 0, 1), **CHANNEL_PAGES)
    opaque = np.full(RGB.shape[:2], 65535, np.uint16)
    imagecodecs.imwrite(tmp_path / "colour.png", samples)
    imagecodecs.imwrite(tmp_path / "alpha.png", np.dstack([samples, opaque]))
    imagecodecs.imwrite(tmp_path / "grey alpha.png", np.dstack([samples[..., 0], opaque]))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_pixels(path), GREY if "grey" in path.name else RGB, path.name)


@pytest.mark.parametrize("orientation", DISPLAYED)
@pytest.mark.parametrize("extension", ["jpg", "png", "tif", "lzw.tif", "grey.tif", "16-bit.tif", "cmyk.tif", "webp"])
def test_exif_rotations(tmp_path, orientation, extension):
    exif, path = Image.Exif(), tmp_path / f"a.{extension}"
    exif[274] = orientation
    stored = GREY if "grey" in extension else RGB
    if "16-bit" in extension:
        tifffile.imwrite(path, RGB.astype(np.uint16) * 16, photometric="rgb", extratags=[(274, "H", 1, orientation)])
    else:
        options = {"quality": 100, "subsampling": 0} if extension == "jpg" else {"lossless": True}
        options |= {"compression": "tiff_lzw"} if extension == "lzw.tif" else {}
        image = Image.fromarray(stored).convert({"grey.tif": "L", "cmyk.tif": "CMYK"}.get(extension, "RGB"))
        image.save(path, exif=exif, **options)
    np.testing.assert_allclose(
        read_pixels(path).astype(int), DISPLAYED[orientation](stored), atol=4 * (extension == "jpg")
    )


def test_one_pixel_with_the_wrong_extension(tmp_path):
    Image.fromarray(RGB[:1, :1]).save(tmp_path / "a.jpg", "PNG")
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.jpg"), RGB[:1, :1])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("extension", ["jpg", "png", "bmp", "tif", "webp"])
@pytest.mark.parametrize("fraction", [0, 0.003, 0.5, 0.9])
def test_truncated(tmp_path, extension, fraction):
    path = tmp_path / f"a.{extension}"
    Image.fromarray(RGB).save(path)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"a.{extension}: .*(damaged|is empty)"):
        read_pixels(path)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [13300, 100000])
def test_oversized_header_is_refused(tmp_path, size):
    Image.fromarray(RGB).save(tmp_path / "a.png")
    content = bytearray((tmp_path / "a.png").read_bytes())
    content[16:24] = struct.pack(">II", size, size)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(InputError, match="limit of 175 megapixels"):
        read_pixels(tmp_path / "a.png")


def test_a_thumbnail_is_ignored_but_stacks_and_floats_are_refused(tmp_path):
    path, image = tmp_path / "a.tif", Image.fromarray(RGB)
    image.save(path, save_all=True, append_images=[image.reduce(4)])
    np.testing.assert_array_equal(read_pixels(path), RGB)
    image.save(path, save_all=True, append_images=[image])
    with pytest.raises(InputError, match="stack"):
        read_pixels(path)
    tifffile.imwrite(path, np.float32(RGB[..., 0] / 255))
    with pytest.raises(InputError, match="floating point"):
        read_pixels(path)


def test_directory_is_not_an_image(tmp_path):
    with pytest.raises(InputError, match="directory"):
        read_pixels(tmp_path)


def test_arrays():
    assert convert_array_to_image(RGB[::-1], "picture").pixels.tobytes() == RGB[::-1].tobytes()
    np.testing.assert_array_equal(convert_array_to_image(RGB[..., 0], "picture").pixels, GREY)
    for array in (RGB / 255, RGB.transpose(2, 0, 1), RGB[:0], RGB[0, 0]):
        with pytest.raises(InputError, match="uint8, RGB"):
            convert_array_to_image(array, "picture")
    with pytest.raises(InputError, match="CT bundle"):
        convert_array_to_image(RGB, "picture", np.eye(4))


def test_dark_images_keep_their_bit_depth(tmp_path):
    dark = RGB // 8
    imagecodecs.imwrite(tmp_path / "scaled.png", dark * np.uint16(257))
    twelve_bits = dark * np.uint16(16)
    tifffile.imwrite(tmp_path / "tag.tif", twelve_bits, photometric="rgb", extratags=[(281, "H", 3, [4095] * 3)])
    tifffile.imwrite(tmp_path / "a.ome.tif", twelve_bits, photometric="rgb", metadata={"SignificantBits": 12})
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_pixels(path), dark, path.name)


def test_tiff_photometrics(tmp_path):
    path, bits = tmp_path / "a.tif", RGB[..., 0] > 127
    tifffile.imwrite(path, 255 - RGB[..., 0], photometric="miniswhite")
    np.testing.assert_array_equal(read_pixels(path), GREY)
    for options in ({}, {"compression": "group4"}, {"tiffinfo": {262: 0}}):
        Image.fromarray(bits).save(path, **options)
        np.testing.assert_array_equal(read_pixels(path)[..., 0], bits * 255)
    for mode, compression in (("P", "tiff_lzw"), ("RGB", "jpeg"), ("YCbCr", "jpeg"), ("RGB", "packbits")):
        Image.fromarray(RGB).convert(mode).save(path, compression=compression)
        with Image.open(path) as image:
            np.testing.assert_array_equal(read_pixels(path), image.convert("RGB"), mode)


def test_transparency_is_composited_on_white(tmp_path):
    alpha = np.resize(np.uint8([0, 128, 255]), RGB.shape[:2])
    rgba, opacity = np.dstack([RGB, alpha]), alpha[..., None] / 255
    Image.fromarray(rgba).save(tmp_path / "a.png")
    Image.fromarray(rgba).save(tmp_path / "a.tif")
    Image.fromarray(rgba).save(tmp_path / "a.webp", lossless=True)
    imagecodecs.imwrite(tmp_path / "16-bit.png", rgba * np.uint16(257))
    premultiplied = np.dstack([np.rint(RGB * opacity).astype(np.uint8), alpha])
    tifffile.imwrite(tmp_path / "premultiplied.tif", premultiplied, photometric="rgb", extrasamples=["assocalpha"])
    for path in tmp_path.iterdir():
        np.testing.assert_allclose(read_pixels(path), RGB * opacity + 255 * (1 - opacity), atol=1.1, err_msg=path.name)
    for mode, key in (("RGB", (0, 0, 0)), ("L", 0), ("P", 0), ("I;16", 0)):
        Image.new(mode, (3, 2)).save(tmp_path / "key.png", transparency=key)
        assert (read_pixels(tmp_path / "key.png") == 255).all()
    tifffile.imwrite(tmp_path / "a.tif", rgba, photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(read_pixels(tmp_path / "a.tif"), RGB)


@pytest.mark.parametrize("extension", ["png", "tif", "webp", "jpg"])
def test_icc_profiles_are_converted_to_srgb(tmp_path, extension):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")
    path, options = tmp_path / f"a.{extension}", {"quality": 100, "subsampling": 0} if extension == "jpg" else {}
    Image.fromarray(RGB).save(path, lossless=True, **options)
    untagged = read_pixels(path)
    for profile, expected in ((srgb, untagged), (b"invalid", untagged), (swapped, untagged[..., ::-1])):
        Image.fromarray(RGB).save(path, lossless=True, icc_profile=profile, **options)
        np.testing.assert_allclose(read_pixels(path).astype(int), expected, atol=int(profile is swapped))


def test_channel_pages(tmp_path):
    planes, path = RGB.transpose(2, 0, 1), tmp_path / "a.tif"
    for options in ({}, {"imagej": True}, {"ome": True}):
        tifffile.imwrite(path, planes, **CHANNEL_PAGES, **options)
        np.testing.assert_array_equal(read_pixels(path), RGB)
    for channel in ({"Name": ["Blue", "Green", "Red"]}, {"Color": [65535, 16711935, -16776961]}):
        metadata = {"axes": "CYX", "Channel": channel}
        tifffile.imwrite(path, planes[::-1], photometric="minisblack", ome=True, metadata=metadata)
        np.testing.assert_array_equal(read_pixels(path), RGB)
    for axes, stack in (("ZYX", planes), ("CYX", planes[:2])):
        tifffile.imwrite(path, stack, photometric="minisblack", ome=True, metadata={"axes": axes})
        with pytest.raises(InputError, match=f"stack .*{axes}"):
            read_pixels(path)
