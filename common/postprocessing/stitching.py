"""Joins the objects of overlapping windows into one grid of ids, so that each is counted once and none is cut."""

from array import array
from collections import Counter

import numpy as np
from scipy import ndimage

from ..io.regions import Region
from ..io.sparse_grid import SparseGrid

MIN_OVERLAP = 0.5


class ObjectStitcher:
    """Collects the objects of blocks that arrive row by row.

    The first block whose window holds an object whole stores it whole, and later blocks drop their copies of it. An
    object that extends past a window is stored block by block as fragments, which are merged where they overlap.

    Args:
        grid: receives the provisional ids.
        bounds: the area that is segmented. An object that ends at its edge is whole.
        margin: how far a window extends past its block.
    """

    def __init__(self, grid: SparseGrid, bounds: Region, margin: int) -> None:
        self.grid, self._bounds, self._margin = grid, bounds, margin
        self._boxes = array("i", [0] * 4)  # four numbers for each provisional id
        self._parents: dict[int, int] = {}  # a union-find forest of the fragments

    def add_block(self, block: Region, window: Region, instances: np.ndarray) -> None:
        """Add the objects of `instances`, which covers `window`, that reach into `block`."""
        earlier = self.grid.read(window)
        stored = earlier.copy()
        # The network sees little near a window's edge, so an object that ends outside `interior` may continue.
        trusted_margin = self._margin * 3 // 4
        interior = block.expand(trusted_margin).intersect(self._bounds)
        in_block, in_interior = rasterize_region(window, block), rasterize_region(window, interior)
        shared_strips, borders = (
            rasterize_borders(window, block, width) for width in (trusted_margin, trusted_margin // 4)
        )
        for local_id, index in enumerate(ndimage.find_objects(instances), 1):
            if index is None or not ((pixels := instances[index] == local_id) & in_block[index]).any():
                continue
            box, previous = Region.from_slices(index).shift(window), earlier[index]
            is_whole, fragments = box.intersect(interior) == box, []
            if other_ids := np.unique(previous[pixels & (previous != 0)]).tolist():
                is_duplicate = pixels & np.isin(previous, [other for other in other_ids if other not in self._parents])
                for strip, border in zip(shared_strips, borders, strict=True):
                    fragments += self._match_fragments(previous, pixels & strip[index], border[index])
                if not fragments and is_duplicate.sum() >= MIN_OVERLAP * pixels.sum():
                    continue
                # Inside this block, its own result replaces the fragments that earlier blocks extended into it.
                pixels &= ~is_duplicate & (in_block[index] | (previous == 0))
                if is_whole and not fragments:  # Removing a neighbour leaves slivers along its outline.
                    components = ndimage.label(pixels)[0]
                    pixels &= components == np.bincount(components[pixels], minlength=1).argmax()
                if not (fragments or (pixels if is_whole else pixels & in_block[index]).any()):
                    continue
            stored[index][pixels & in_interior[index]] = new_id = len(self._boxes) // 4
            self._boxes.extend(box.intersect(interior))
            if fragments or not is_whole:
                self._parents |= dict.fromkeys([new_id, *fragments], min([new_id, *fragments]))
        self.grid.write(window, stored)

    def _match_fragments(self, earlier: np.ndarray, pixels: np.ndarray, is_on_border: np.ndarray) -> list[int]:
        """Return the root of the fragments that cover most of each connected part of `pixels` on the block's border."""
        parts, roots = ndimage.label(pixels)[0], []
        for part in np.unique(parts[pixels & is_on_border]):
            ids, counts = np.unique(earlier[parts == part], return_counts=True)
            overlaps: Counter[int] = Counter()
            for other, count in zip(ids.tolist(), counts.tolist(), strict=True):
                if other in self._parents:
                    overlaps[self._find_root(other)] += count
            roots += [root for root, overlap in overlaps.items() if overlap >= MIN_OVERLAP * counts.sum()]
        return roots

    def _find_root(self, fragment: int) -> int:
        while self._parents[fragment] != fragment:
            self._parents[fragment] = self._parents[self._parents[fragment]]
            fragment = self._parents[fragment]
        return fragment

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the final id of each provisional id, and the bounding boxes (N, 4) of the final ids 1 to N."""
        boxes = np.array(self._boxes).reshape(-1, 4)
        roots = np.arange(len(boxes))
        for fragment in list(self._parents):
            roots[fragment] = root = self._find_root(fragment)
            boxes[root] = Region(*boxes[root]).enclose(Region(*boxes[fragment]))
        kept, final_ids = np.unique(roots, return_inverse=True)
        return final_ids.astype(np.uint32), boxes[kept[1:]]


def rasterize_borders(window: Region, block: Region, width: int) -> list[np.ndarray]:
    """Return the pixels of `window` within `width` of the top edge of `block`, and those of its left edge."""
    area = block.expand(width)
    strips = area._replace(bottom=block.top + width), area._replace(right=block.left + width)
    return [rasterize_region(window, strip) for strip in strips]


def rasterize_region(window: Region, region: Region) -> np.ndarray:
    is_inside = np.zeros(window.shape, bool)
    is_inside[region.intersect(window).get_slices(window)] = True
    return is_inside
