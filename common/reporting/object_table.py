"""`objects.csv`, which collects the objects of a directory's masks. It is streamed, since a slide has millions."""

import csv
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..utils.atomic import atomic_write
from ..utils.manifest import Manifest, Source, raise_conflicts
from .csv_table import format_cell
from .objects import OBJECT_COLUMNS, read_geojson_properties

OBJECT_TABLE_NAME = "objects.csv"
TABLE_SOURCE = Source(OBJECT_TABLE_NAME)
MaskEntry = dict[str, str]  # the "input" and "label" cells, and the "geojson" file's name and "sha256"


def update_object_table(manifest: Manifest, masks: Mapping[str, MaskEntry | None]) -> None:
    """Replace the rows of `masks` by those in their GeoJSON files, and keep the others. None removes a mask's rows.

    The table's record lists the entries that it holds, so an up-to-date table is not written again.
    """
    path = manifest.directory / OBJECT_TABLE_NAME
    with manifest.lock():
        record = manifest.find_record(OBJECT_TABLE_NAME)
        stored = record["masks"] if record else {}
        if not (changed := {name: entry for name, entry in masks.items() if entry != stored.get(name)}):
            return
        raise_conflicts([manifest.find_conflict(OBJECT_TABLE_NAME, TABLE_SOURCE)])
        entries = {name: entry for name, entry in (stored | changed).items() if entry}
        is_ascii = all((name + entry["input"] + entry["label"]).isascii() for name, entry in entries.items())
        with (
            manifest.guard(TABLE_SOURCE, {OBJECT_TABLE_NAME: {"masks": entries}}),
            atomic_write(path) as temporary_path,
            temporary_path.open("w", encoding="utf-8" if is_ascii else "utf-8-sig", newline="") as file,
        ):
            writer = csv.writer(file)
            writer.writerow(["input", "mask", "label", *OBJECT_COLUMNS])
            if record:
                writer.writerows(read_other_rows(path, set(map(format_cell, changed))))
            for name, entry in changed.items():
                writer.writerows(read_mask_rows(manifest.directory, name, entry) if entry else ())


def read_other_rows(path: Path, mask_cells: set[str]) -> Iterator[list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file)
        next(rows)
        yield from (row for row in rows if row[1] not in mask_cells)


def read_mask_rows(directory: Path, name: str, entry: MaskEntry) -> Iterator[list[object]]:
    identifiers = [entry["input"], format_cell(name), entry["label"]]
    for properties in read_geojson_properties(directory / entry["geojson"]):
        values = properties["measurements"]
        values["touches_edge"] = format_cell(bool(values["touches_edge"]))
        yield [*identifiers, *(values.get(column, "") for column in OBJECT_COLUMNS)]
