"""Masks drawn as outlines over their image."""

from collections.abc import Sequence

import numpy as np
import PIL.Image
import PIL.ImageDraw

from ..io.images import Image, Volume
from ..io.label_colours import COLOURS
from .planes import View, create_image_view, create_volume_view, select_planes

TRUTH_COLOUR, PREDICTION_COLOUR = (0, 230, 120), COLOURS[0]
LINE_WIDTH = 2  # pixels
ORIENTATION_LETTERS = {"axial": "RL", "coronal": "RL", "sagittal": "AP"}  # at the left and right edges
MARGIN = 24  # pixels, for an orientation letter


def draw_outlines(view: View, palettes: Sequence[np.ndarray], line_width: int = LINE_WIDTH) -> PIL.Image.Image:
    """Each palette is (n, 3): the colours of one mask's ids. The line runs inside the region."""
    canvas = view[0].copy()
    for ids, palette in zip(view[1], palettes, strict=True):
        padded, edge = np.pad(ids, line_width), np.zeros(ids.shape, bool)
        for top, left in ((0, line_width), (2 * line_width, line_width), (line_width, 0), (line_width, 2 * line_width)):
            edge |= ids != padded[top : top + ids.shape[0], left : left + ids.shape[1]]
        indices = np.divmod(np.flatnonzero(edge & (ids > 0)), ids.shape[1])
        canvas[indices] = palette[ids[indices]]
    return PIL.Image.fromarray(canvas)


def add_orientation_letters(image: PIL.Image.Image, plane: str) -> PIL.Image.Image:
    """Add the plane's anatomical direction letters in the left and right margins."""
    panel = PIL.Image.new("RGB", (image.width + 2 * MARGIN, max(image.height, MARGIN)))
    panel.paste(image, (MARGIN, (panel.height - image.height) // 2))
    for letter, x in zip(ORIENTATION_LETTERS[plane], (MARGIN // 2, panel.width - MARGIN // 2), strict=True):
        PIL.ImageDraw.Draw(panel).text((x, panel.height // 2), letter, "white", anchor="mm", font_size=20)
    return panel


def draw_comparison(
    image: Image, truth: np.ndarray, pred: np.ndarray, size: int = 448, ignore_id: int | None = None
) -> PIL.Image.Image:
    """Draw both outlines within a square of `size` pixels. For a CT, use the axial slice with the most labels.

    Pixels of `truth` that equal `ignore_id` get no outline.
    """
    if ignore_id is not None:
        truth = truth * (truth != ignore_id)
    masks, palettes = (
        [truth, pred],
        [np.full((256, 3), colour, np.uint8) for colour in (TRUTH_COLOUR, PREDICTION_COLOUR)],
    )
    if not isinstance(image, Volume):
        return draw_outlines(create_image_view(image, masks, size), palettes)
    view = create_volume_view(image, masks, "axial", select_planes(image, masks), size - 2 * MARGIN)
    return add_orientation_letters(draw_outlines(view, palettes), "axial")
