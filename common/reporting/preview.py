"""Preview image of a prediction: outlines and a legend, and for a CT three planes."""

import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from ..io.images import Image, Volume
from ..io.label_colours import Colour, get_label_colours
from ..labels import Labels
from ..utils.atomic import atomic_write
from .overlays import add_orientation_letters, draw_outlines
from .planes import PLANES, create_image_view, create_volume_view, select_planes

IMAGE_SIZE, PLANE_SIZE = 1024, 448
GAP, ROW_HEIGHT = 16, 26  # pixels


def write_preview(
    path: Path,
    mask: np.ndarray,
    image: Image,
    labels: Labels,
    rows: list[dict[str, Any]],
    instances: np.ndarray | None = None,
) -> None:
    """`rows` are the labels' measurements. With `instances`, each object has its own outline."""
    colours, palette = get_label_colours(labels), np.zeros((256, 3), np.uint8)
    palette[list(labels.values())] = list(colours.values())
    if isinstance(image, Volume):
        positions = select_planes(image, [mask])
        panels = [
            add_orientation_letters(
                draw_outlines(create_volume_view(image, [mask], p, positions, PLANE_SIZE), [palette]), p
            )
            for p in PLANES
        ]
    elif instances is not None:
        palette = np.broadcast_to(np.array([*colours.values()], np.uint8), (instances.max(initial=0) + 1, 3))
        panels = [draw_outlines(create_image_view(image, [instances], IMAGE_SIZE), [palette], line_width=1)]
    else:
        panels = [draw_outlines(create_image_view(image, [mask], IMAGE_SIZE), [palette])]
    panels.append(draw_legend([(colours[row["label"]], format_caption(row, labels[row["label"]])) for row in rows]))
    canvas = PIL.Image.new("RGB", (sum(panel.width + GAP for panel in panels), max(panel.height for panel in panels)))
    left = 0
    for panel in panels:
        canvas.paste(panel, (left, (canvas.height - panel.height) // 2))
        left += panel.width + GAP
        if panel is not panels[-1]:  # so that each orientation letter belongs to one plane
            canvas.paste((90, 90, 90), (left - GAP // 2 - 1, 0, left - GAP // 2 + 1, canvas.height))
    with atomic_write(path) as temporary_path:
        canvas.save(temporary_path, "PNG", compress_level=1)


def format_caption(row: dict[str, Any], label_id: int) -> str:
    # Pillow's own font has only ASCII letters.
    letters = "".join(c for c in unicodedata.normalize("NFKD", row["label"]) if not unicodedata.combining(c))
    name = letters[:40] if letters.isascii() and letters.isprintable() else f"label {label_id}"
    if not (row.get("voxels") or row.get("area_pixels")):
        return f"{name}: not found"
    if "area_pixels" in row:
        size = f"{row['area_percent']:.3g}% of the image"
    elif np.isnan(row["volume_ml"]):
        size = f"{row['voxels']:,} voxels"
    else:
        size = f"{row['volume_ml']:,.{1 if row['volume_ml'] >= 1 else 3}f} ml"
    if "object_count" in row:
        return f"{name}: {row['object_count']:,} found, {size}"
    return f"{name}: {size}" + ", at the edge" * row["touches_edge"]


def draw_legend(entries: list[tuple[Colour, str]]) -> PIL.Image.Image:
    font = PIL.ImageFont.load_default(16)
    panel = PIL.Image.new(
        "RGB", (ROW_HEIGHT + 2 + int(max(font.getlength(text) for _, text in entries)), ROW_HEIGHT * len(entries))
    )
    draw = PIL.ImageDraw.Draw(panel)
    for index, (colour, text) in enumerate(entries):
        middle = ROW_HEIGHT * index + ROW_HEIGHT // 2
        draw.rectangle((2, middle - 7, 16, middle + 7), colour)
        draw.text((ROW_HEIGHT, middle), text, "white", font, anchor="lm")
    return panel
