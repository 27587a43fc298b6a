"""Sliding-window inference on a large image, in bounded memory."""

from collections.abc import Iterator
from itertools import batched, chain

import numpy as np

from .runners.base import Runner, logits_to_classes

TILE_OVERLAP = 0.25


def compute_tile_starts(length: int, tile: int) -> list[int]:
    count = 1 + int(np.ceil((length - tile) / (tile * (1 - TILE_OVERLAP))))
    return np.linspace(0, length - tile, count).round().astype(int).tolist()


def segment_tiles(pixels: np.ndarray, runner: Runner, tile: int, channels: int) -> np.ndarray:
    """Return the uint8 class of each pixel."""
    classes = np.empty(pixels.shape[:2], np.uint8)
    for rows, logits in blend_tiles(pixels, runner, tile, channels):
        classes[rows] = logits_to_classes(logits)
    return classes


def blend_tiles(pixels: np.ndarray, runner: Runner, tile: int, channels: int) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield strips of rows with their blended logits (channels, rows, W), holding one row of tiles at a time."""
    height, width = pixels.shape[:2]
    if min(height, width) < tile:
        pixels = np.pad(pixels, [(0, max(tile - height, 0)), (0, max(tile - width, 0)), (0, 0)], mode="symmetric")
    tops, lefts = compute_tile_starts(pixels.shape[0], tile), compute_tile_starts(pixels.shape[1], tile)
    row_weights, column_weights = compute_blend_weights(tops, tile), compute_blend_weights(lefts, tile)
    strip = np.zeros((channels, tile, pixels.shape[1]), np.float32)
    tiles = (pixels[top : top + tile, left : left + tile] for top in tops for left in lefts)
    batches = (np.stack(batch) for batch in batched(tiles, runner.batch_size))
    tile_logits = chain.from_iterable(map(runner.compute_logits, batches))
    for top, next_top, row_weight in zip(tops, [*tops[1:], len(pixels)], row_weights, strict=True):
        for left, column_weight in zip(lefts, column_weights, strict=True):
            strip[:, :, left : left + tile] += next(tile_logits) * np.outer(row_weight, column_weight)
        done = next_top - top
        yield slice(top, min(next_top, height)), strip[:, : min(done, height), :width]
        strip = np.concatenate([strip[:, done:], np.zeros_like(strip[:, :done])], axis=1)


def compute_blend_weights(starts: list[int], tile: int) -> list[np.ndarray]:
    """Return each tile's weights along one axis, which add up to 1. A tile counts least where it has least context."""
    ramp, totals = np.bartlett(tile + 2)[1:-1].astype(np.float32), np.zeros(starts[-1] + tile, np.float32)
    for start in starts:
        totals[start : start + tile] += ramp
    return [ramp / totals[start : start + tile] for start in starts]
