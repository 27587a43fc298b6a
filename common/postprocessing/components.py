"""Removes the connected components of a CT mask that cannot be their organ."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from ..settings import ComponentRule, Settings

GRID_STEP = 2.5  # mm: components are found on a subsample, so time and memory follow the body's size
FULL_SCAN_LENGTH = 100  # mm: a shorter scan holds only part of an organ, so `min_volume` shrinks in proportion
MARGIN = 2  # grid cells around a kept component that keep its label, for the detail that the subsample misses


@dataclass
class Component:
    cells: tuple[np.ndarray, ...]  # indices in the grid
    volume: float  # ml
    bottom: float  # mm
    top: float
    is_truncated: bool  # by the first or last slice

    def measure_gap(self, other: "Component") -> float:
        """Return the distance along the body's axis in mm, or 0 if the two share a slice."""
        return max(self.bottom - other.top, other.bottom - self.top, 0)


def remove_implausible_components(classes: np.ndarray, spacing: np.ndarray, settings: Settings) -> None:
    """Apply `settings.component_rules` in place to axial class indices whose voxels measure `spacing` mm."""
    steps = np.maximum(GRID_STEP // spacing, 1).astype(int)
    grid = np.ascontiguousarray(classes[:: steps[0], :: steps[1], :: steps[2]])
    rules = {
        index: ComponentRule(**settings.component_rules[name])
        for index, name in enumerate(settings.labels, 1)
        if name in settings.component_rules
    }
    for rule in rules.values():
        rule.min_volume *= min(len(classes) * spacing[0] / FULL_SCAN_LENGTH, 1)
    boxes = ndimage.find_objects(grid, len(settings.labels))
    found = {index: find_components(grid, index, boxes[index - 1], spacing * steps) for index in rules}
    # Bit i of a cell says that the i-th class with a rule may be there.
    allowed = np.zeros(grid.shape, np.min_scalar_type(2 ** len(rules) - 1))
    bits = np.zeros(256, allowed.dtype)
    for bit, (index, components) in enumerate(select_components(found, rules).items()):
        bits[index] = 1 << bit
        for component in components:
            box = tuple(slice(max(axis.min() - MARGIN, 0), axis.max() + MARGIN + 1) for axis in component.cells)
            region = np.zeros(allowed[box].shape, allowed.dtype)
            region[tuple(axis - part.start for axis, part in zip(component.cells, box, strict=True))] = bits[index]
            allowed[box] |= ndimage.maximum_filter(region, 2 * MARGIN + 1)
    for index, plane in enumerate(classes):
        rows, columns = np.nonzero(plane)
        required = bits[plane[rows, columns]]
        is_removed = allowed[index // steps[0], rows // steps[1], columns // steps[2]] & required != required
        plane[rows[is_removed], columns[is_removed]] = 0


def find_components(
    grid: np.ndarray, index: int, box: tuple[slice, ...] | None, spacing: np.ndarray
) -> list[Component]:
    if box is None:
        return []
    components = []
    for indices in ndimage.value_indices(
        ndimage.label(grid[box] == index, np.ones((3, 3, 3)))[0], ignore_value=0
    ).values():
        cells = tuple(axis + part.start for axis, part in zip(indices, box, strict=True))
        first, last, volume = cells[0].min(), cells[0].max(), len(cells[0]) * spacing.prod() / 1000
        components.append(
            Component(cells, volume, first * spacing[0], last * spacing[0], first == 0 or last == len(grid) - 1)
        )
    return components


def select_components(found: dict[int, list[Component]], rules: dict[int, ComponentRule]) -> dict[int, list[Component]]:
    """Return each class's components that satisfy its rule. The largest plausible component anchors the abdomen."""
    anchors = [part for index in rules for part in found[index] if part.volume >= rules[index].min_volume]
    if not anchors:
        return {index: [] for index in rules}
    anchor, selected = max(anchors, key=lambda part: part.volume), {}
    for index, rule in rules.items():
        near = [part for part in found[index] if rule.max_gap is None or part.measure_gap(anchor) <= rule.max_gap]
        largest = max((part.volume for part in near), default=0)
        is_present = largest >= rule.min_volume
        selected[index] = [
            part for part in near if part.volume >= rule.min_fraction * largest and (is_present or part.is_truncated)
        ]
    return selected
