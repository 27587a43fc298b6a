"""Synthetic slides."""

import io
import re
import struct

import imagecodecs
import numpy as np
import tifffile
from PIL import Image

GLASS, STROMA, NUCLEUS = (242, 241, 243), (230, 170, 200), (60, 30, 120)


def create_glass(height, width, colour=GLASS):
    return np.full((height, width, 3), colour, np.uint8)


def draw_disc(pixels, x, y, radius, colour=NUCLEUS):
    rows, columns = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    pixels[y - radius : y + radius + 1, x - radius : x + radius + 1][rows**2 + columns**2 <= radius**2] = colour


def save_pyramid(path, pixels, factors=(1, 4), pixel_size=0.25, layout="pages", **options):
    """`layout` is "pages", "svs", or "ome" with its levels in SubIFDs."""
    options = {"tile": (256, 256), "compression": "zlib", "photometric": "rgb", "metadata": None} | options
    with tifffile.TiffWriter(path, ome=layout == "ome") as writer:
        for factor in factors:
            extra = {"subfiletype": int(factor > 1)}
            if layout == "svs":
                extra = {"description": f"Aperio Image Library v12\n|AppMag = 40|MPP = {pixel_size}"}
            elif layout == "ome" and factor == 1:
                sizes = {"PhysicalSizeX": pixel_size, "PhysicalSizeY": pixel_size}
                extra = {"subifds": len(factors) - 1, "metadata": sizes}
            elif pixel_size:
                extra |= {"resolution": (1e4 / pixel_size / factor,) * 2, "resolutionunit": "CENTIMETER"}
            level = pixels[::factor, ::factor]
            is_planar = options["photometric"] == "minisblack" or options.get("planarconfig") == "separate"
            writer.write(np.moveaxis(level, 2, 0) if is_planar else level, **options | extra)
            if layout == "svs" and factor == 1:
                writer.write(pixels[::10, ::10], description="Aperio Image Library v12\nthumbnail", metadata=None)
    return path


def save_ndpi(path, pixels, pixel_size=0.25):
    """Write one level as Hamamatsu does: a single JPEG strip, whose restart intervals are its tiles."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=95, subsampling=0, restart_marker_blocks=8)
    jpeg = buffer.getvalue()
    scan = jpeg.index(b"\xff\xda")
    starts = [scan + 2 + int.from_bytes(jpeg[scan + 2 : scan + 4])]
    starts += [match.end() for match in re.finditer(rb"\xff[\xd0-\xd7]", jpeg) if match.start() > scan]
    height, width = pixels.shape[:2]
    density = struct.pack("<II", round(1e4 / pixel_size), 1)
    tags = [
        (256, 4, 1, width), (257, 4, 1, height), (258, 3, 3, struct.pack("<3H", 8, 8, 8)), (259, 3, 1, 7),
        (262, 3, 1, 6), (271, 2, 10, b"Hamamatsu\0"), (273, 4, 1, 12), (277, 3, 1, 3), (278, 4, 1, height),
        (279, 4, 1, len(jpeg)), (282, 5, 1, density), (283, 5, 1, density), (296, 3, 1, 3), (65420, 4, 1, 1),
        (65421, 11, 1, int.from_bytes(struct.pack("<f", 40), "little")),
        (65426, 4, len(starts), struct.pack(f"<{len(starts)}I", *starts)),
    ]  # fmt: skip
    data, entries = jpeg + bytes(len(jpeg) % 2), b""
    for code, dtype, count, value in tags:
        if isinstance(value, bytes):
            value, data = 12 + len(data), data + value
        entries += struct.pack("<HHII", code, dtype, count, value)
    directory = struct.pack("<H", len(tags)) + entries + bytes(8 + 4 * len(tags))
    path.write_bytes(b"II*\0" + struct.pack("<Q", 12 + len(data)) + data + directory)
    return path


def save_aperio_jpeg2000(path, pixels, subsampling):
    """Write one tile as Aperio's YCbCr codestream."""
    ycbcr = np.asarray(Image.fromarray(pixels).convert("YCbCr"))
    tile = imagecodecs.jpeg2k_encode(ycbcr, codecformat="J2K", colorspace="SYCC", subsampling=subsampling, mct=False)
    options = {"shape": pixels.shape, "dtype": np.uint8, "tile": pixels.shape[:2], "photometric": "rgb"}
    tifffile.imwrite(path, iter([tile]), compression=33003, description="Aperio\n|MPP = 0.25", metadata=None, **options)
    return path
