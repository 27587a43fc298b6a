"""Segments a whole slide block by block, in bounded memory and in a time that follows the tissue's area."""

import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from ..io.images import RgbImage
from ..io.readers.slide import Slide
from ..io.regions import Region, resolve_region
from ..io.sparse_grid import SparseGrid
from ..postprocessing.stitching import ObjectStitcher
from ..postprocessing.tissue import CELL_SIZE, detect_tissue, list_tissue_blocks, whiten_black_fill
from ..reporting.slide_results import SlideResults
from .scale_check import MIN_SUSPECT_COUNT, ScaleCheck, validate_object_sizes

if TYPE_CHECKING:
    from .segmenter import Segmenter

logger = logging.getLogger(__name__)
MAX_SINGLE_BLOCK_PIXELS = 2560**2  # A smaller area is segmented like an ordinary image, at full resolution.
WINDOW_TILES = 6.95  # A window's size in network inputs: just below that of 9 overlapping tiles.
MARGIN_TILES = 0.25
MAX_BLOCK_SIZE = 4096  # pixels of the level that is read
LEVEL_TOLERANCE = 1.05  # A level may be this much coarser than the network's input.
MAX_OVERVIEW_PIXEL_SIZE = 5  # µm, so that a single nucleus is visible
MAX_OVERVIEW_SIZE = 8000  # The square root of its pixel count, which bounds its memory.
DEFAULT_PIXEL_SIZE = 0.5  # µm, for the overview only
LOG_INTERVAL = 30  # seconds


@contextmanager
def segment_slide(
    slide: Slide, segmenter: "Segmenter", region: Region | None, temporary_directory: Path
) -> Iterator[SlideResults]:
    """Yield the results for `region`, or for the whole slide. They are held in a file in `temporary_directory`."""
    settings, region = segmenter.settings, resolve_region(region, slide.shape)
    pixel_size = segmenter.pixel_size or slide.pixel_size
    is_assumed = ScaleCheck().log_assumption(RgbImage(np.empty((0, 0, 3), np.uint8), pixel_size), settings)
    scale = settings.compute_scale(pixel_size)
    assert scale is not None
    downsample = 1
    if region.area > MAX_SINGLE_BLOCK_PIXELS and pixel_size and settings.pixel_size:
        downsample = slide.select_downsample(min(LEVEL_TOLERANCE / scale, min(region.shape) / 2))
    # The whole pixels of the level that lie inside the region.
    bounds = Region(*(-(-start // downsample) for start in region[:2]), *(end // downsample for end in region[2:]))
    tile_size = settings.image_size / scale / downsample
    margin = max(round(MARGIN_TILES * tile_size), 8)
    blocks, overview = [bounds], None
    if region.area > MAX_SINGLE_BLOCK_PIXELS:
        block_size = min(max(int(WINDOW_TILES * tile_size) - 2 * margin, 4 * margin), MAX_BLOCK_SIZE)
        overview_factor = MAX_OVERVIEW_PIXEL_SIZE / (pixel_size or settings.pixel_size or DEFAULT_PIXEL_SIZE)
        overview_downsample = slide.select_downsample(max(overview_factor, 2 * region.area**0.5 / MAX_OVERVIEW_SIZE))
        area = region.downsample(overview_downsample)
        overview = read_pixels(slide, area, overview_downsample)
        boxes = list_tissue_blocks(
            detect_tissue(overview),
            area.upsample(overview_downsample),
            CELL_SIZE * overview_downsample,
            bounds.upsample(downsample),
            block_size * downsample,
        )
        blocks = [box.downsample(downsample) for box in boxes]
    if not blocks:
        logger.warning("%s: found no tissue, so its mask is empty", slide.path)

    with tempfile.TemporaryFile(dir=temporary_directory) as file:
        grid = SparseGrid(file, np.uint32 if settings.has_objects else np.uint8)
        stitcher = ObjectStitcher(grid, bounds, margin)
        for block in track_progress(blocks, slide.path.name):
            window = block.expand(margin).intersect(bounds)
            image = RgbImage(read_pixels(slide, window, downsample), pixel_size and pixel_size * downsample)
            mask, instances = segmenter.compute_segmentation(image)
            if instances is None:
                grid.write(block, mask[block.get_slices(window)])
            else:
                stitcher.add_block(block, window, instances)
                if is_assumed and downsample == 1 and instances.max() >= MIN_SUSPECT_COUNT:
                    validate_object_sizes(image, instances, settings, segmenter.compute_segmentation)
                    is_assumed = False  # one block with objects decides for the slide
        final_ids, object_boxes = stitcher.finish() if settings.has_objects else (None, None)
        results = SlideResults(
            slide, pixel_size, settings.labels, grid, bounds, downsample, final_ids, object_boxes, overview
        )
        yield results


def read_pixels(slide: Slide, region: Region, downsample: int) -> np.ndarray:
    pixels = slide.read_region(region, downsample)
    whiten_black_fill(pixels, downsample)
    return pixels


def track_progress(blocks: list[Region], name: str) -> Iterator[Region]:
    """Yield `blocks`, with a progress bar on a terminal and log lines elsewhere. Progress is by area."""
    total_area, done_area, logged_at = sum(block.area for block in blocks), 0, -np.inf
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    with tqdm(desc=name, total=total_area, unit="px", unit_scale=True, leave=False, disable=not is_terminal) as bar:
        for block_count, block in enumerate(blocks, 1):
            yield block
            bar.update(block.area)
            done_area += block.area
            if not is_terminal and (time.monotonic() - logged_at > LOG_INTERVAL or done_area == total_area):
                percent, logged_at = 100 * done_area // total_area, time.monotonic()
                logger.info("%s: %d%% of the tissue segmented (%d/%d blocks)", name, percent, block_count, len(blocks))
