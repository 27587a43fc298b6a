"""The size of each label in a mask, and `measurements.csv`, which collects them for a directory of masks."""

import csv
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError
from ..io.images import Image, Volume
from ..labels import Labels
from ..utils.text import normalize_name
from .csv_table import format_cell, write_table

SLAB_VOXELS = 2**20  # bounds the size of temporary arrays
TABLE_NAME = "measurements.csv"
COLUMNS = {
    "input",
    "mask",
    "label",
    "voxels",
    "volume_ml",
    "mean_hu",
    "area_pixels",
    "area_percent",
    "touches_edge",
    "object_count",
}

Row = dict[str, str]


def measure_labels(
    image: Image, mask: np.ndarray, labels: Labels, instances: np.ndarray | None = None
) -> list[dict[str, Any]]:
    """Return one row of measurements for each label. `instances` are the object ids of a model with one label."""
    ids = list(labels.values())
    if isinstance(image, Volume):
        counts, sums = (totals[ids] for totals in sum_label_voxels(image, mask))
        # The determinant, since the product of the spacings is too large for a tilted gantry.
        voxel_ml = abs(np.linalg.det(image.affine[:3, :3])) * (image.unit or np.nan) ** 3 / 1000
        columns = {
            "voxels": counts,
            "volume_ml": counts * voxel_ml,
            "mean_hu": sums / np.where(counts, counts, np.nan),
        }
    else:
        counts = np.array([np.count_nonzero(mask == id) for id in ids])
        columns = {"area_pixels": counts, "area_percent": 100 * counts / mask.size}
    faces = [np.moveaxis(mask, axis, 0)[end] for axis in range(mask.ndim) for end in (0, -1)]
    columns["touches_edge"] = np.any([np.bincount(face.ravel(), minlength=256)[ids] for face in faces], axis=0)
    if instances is not None:
        columns["object_count"] = np.array([np.count_nonzero(np.bincount(instances[instances != 0]))])
    return [
        {"label": label} | {name: values[index].item() for name, values in columns.items()}
        for index, label in enumerate(labels)
    ]


def sum_label_voxels(volume: Volume, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the voxel count and the sum of Hounsfield units of each id from 1 to 255, at that index."""
    counts, sums = np.zeros(256, np.int64), np.zeros(256)
    axes = np.argsort(np.abs(mask.strides))[::-1]  # so that slabs follow the order in memory
    step = max(SLAB_VOXELS // math.prod(mask.shape[axis] for axis in axes[1:]), 1)

    def select_labelled(array: np.ndarray) -> np.ndarray:
        return array.transpose(axes)[start : start + step][labelled]

    for start in range(0, mask.shape[axes[0]], step):
        if (labelled := mask.transpose(axes)[start : start + step] != 0).any():
            ids = select_labelled(mask).astype(np.intp)
            counts += np.bincount(ids, minlength=256)
            sums += np.bincount(ids, volume.rescale(select_labelled), 256)
    return counts, sums


class MaskRows(NamedTuple):
    """The formatted rows of one mask, and the content hash of its input."""

    source_hash: str
    rows: list[Row]


class MeasurementTable:
    """The `measurements.csv` of a directory. Updates keep the columns, rows and cells that a user has changed."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / TABLE_NAME

    def read(self) -> list[Row]:
        """Return the rows that name a mask and its input."""
        return [row for row in self._parse()[1] if row["input"] and row["mask"]]

    def _parse(self) -> tuple[list[str], list[Row]]:
        if not self.path.exists():
            return [], []
        with suppress(UnicodeDecodeError, csv.Error), self.path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file, restval="")
            columns, rows = list(reader.fieldnames or []), list(reader)
            is_rectangular = len(set(columns)) == len(columns) and not any(None in row for row in rows)
            if is_rectangular and (not (columns or rows) or {"input", "mask"} <= set(columns)):
                return columns, rows
        raise InputError(
            f"{self.path} is not a table that predict can extend (UTF-8, commas, distinct column names that include "
            "input and mask): move it, choose another output directory, or pass --overwrite to replace it"
        )

    def update(self, masks: Mapping[str, tuple[MaskRows | None, MaskRows]], overwrite: bool = False) -> None:
        """Merge rows into the table. The caller holds the directory's lock.

        Args:
            masks: For each mask's name, the rows that were last saved for it, if known, and its current rows.
            overwrite: Replace a file that cannot be parsed.
        """
        try:
            columns, stored_rows = self._parse()
        except InputError:
            if not overwrite:
                raise
            columns, stored_rows = [], []
        rows = [dict(row) for row in stored_rows]
        rows_by_mask = defaultdict(list)
        for row in rows:
            rows_by_mask[normalize_name(row["mask"])].append(row)
        for name, (previous, current) in masks.items():
            candidates = rows_by_mask[normalize_name(format_cell(name))]
            rows += merge_mask_rows([row for row in candidates if self._names_mask(row, name)], previous, current)
        rows = [row for row in rows if row]
        if rows != stored_rows:
            write_table(self.path, rows, columns)

    def _names_mask(self, row: Row, name: str) -> bool:
        """On macOS and Windows, a name in another case is the same file."""
        if row.get("mask") == format_cell(name):
            return True
        path = self.path.parent / row.get("mask", "")
        return path.is_file() and path.samefile(self.path.parent / name)


def merge_mask_rows(rows: list[Row], previous: MaskRows | None, current: MaskRows) -> list[Row]:
    """Update one mask's `rows` in place, and return the rows to append.

    An obsolete row is cleared, unless it holds a user's data: then only its `mask` cell is.
    """
    missing_rows = {row["label"]: row for row in current.rows}
    current_labels = set(missing_rows)
    saved_rows = {row["label"]: row for row in previous.rows} if previous else {}
    for row in rows:
        label = row.get("label", "")
        new_row = missing_rows.get(label)
        saved_row = row if previous is None and row["input"] else saved_rows.get(label, new_row)
        if saved_row is None or (new_row is None and label in current_labels):  # a row that the user added
            continue
        is_same_input = (
            previous.source_hash == current.source_hash if previous else row["input"] == current.rows[0]["input"]
        )
        is_unedited = has_same_measurements(row, saved_row)
        has_same_columns = ("object_count" in (new_row or {})) == bool(saved_row.get("object_count"))
        if new_row and is_same_input and has_same_columns and has_same_measurements(new_row, saved_row):
            if row["input"] == saved_row["input"]:
                row["input"] = new_row["input"]
            del missing_rows[label]
        elif new_row and is_same_input and (is_unedited or has_same_measurements(row, new_row)):
            row.update(dict.fromkeys(row.keys() & saved_row.keys() & COLUMNS, "") | missing_rows.pop(label))
        elif is_unedited and (previous or new_row) and not has_user_cells(row):
            row.clear()
        else:
            row["mask"] = ""
    return list(missing_rows.values())


def has_user_cells(row: Row) -> bool:
    return any(cell for column, cell in row.items() if column not in COLUMNS)


def has_same_measurements(row: Row, expected: Row) -> bool:
    """Compare the cells as values, since a spreadsheet saves `false` as `FALSE` and `5` as `5.0`."""

    def parse_cell(cell: str) -> float | str:
        try:
            return float(cell)
        except ValueError:
            return cell.casefold()

    columns = (row.keys() & expected.keys() & COLUMNS) - {"input", "mask", "label"}
    return all(parse_cell(row[column]) == parse_cell(expected[column]) for column in columns)
