"""Writes masks and their companion files without losing data, and finds the inputs that a rerun can skip."""

import logging
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import InputError
from ..io.images import Image, RgbImage
from ..io.input_files import list_input_files
from ..io.paths import is_dicom, is_tiff
from ..io.reading import read_image
from ..io.regions import Region, crop_image, pad_to_image
from ..io.writers import list_mask_files, write_instances, write_mask
from ..reporting.colour_table import format_colour_tables
from ..reporting.csv_table import format_row
from ..reporting.measurements import MaskRows, MeasurementTable, measure_labels
from ..reporting.object_table import OBJECT_TABLE_NAME, TABLE_SOURCE, MaskEntry, update_object_table
from ..reporting.objects import measure_objects, write_geojson
from ..settings import Settings
from ..utils.atomic import remove_temporary_files, write_text
from ..utils.manifest import (
    Manifest,
    Record,
    Source,
    compute_source_hash,
    raise_conflicts,
    validate_outputs_are_not_inputs,
)
from ..utils.text import normalize_name

if TYPE_CHECKING:
    from ..reporting.slide_results import SlideResults

logger = logging.getLogger(__name__)
PREVIEW_DIRECTORY = "previews"  # a subdirectory, so that a preview is never listed as an input or a mask
MAX_HASHED_TIFF_BYTES = 2**28
TABLE_SAVE_INTERVAL = 5  # seconds; rewriting the table for every image would take quadratic time


def is_large_tiff(path: Path) -> bool:
    """Return whether hashing the whole file could take longer than segmenting its tissue."""
    return path.is_file() and path.stat().st_size > MAX_HASHED_TIFF_BYTES and is_tiff(path)


def get_input_stem(mask_name: str) -> str:
    return mask_name.rpartition("_seg.")[0]


def get_preview_name(mask_name: str) -> str:
    return f"{PREVIEW_DIRECTORY}/{get_input_stem(mask_name)}_preview.png"


def get_object_names(mask_name: str) -> tuple[str, str]:
    """Return the names of the id image and of the GeoJSON file."""
    return f"{get_input_stem(mask_name)}_instances.tif", f"{get_input_stem(mask_name)}_objects.geojson"


def get_pyramid_name(mask_name: str) -> str:
    return f"{get_input_stem(mask_name)}_seg.tif"


def get_mask_rows(record: Record) -> MaskRows:
    return MaskRows(record["source"], record["rows"])


@dataclass
class PredictionWriter:
    """The outputs of one batch in one directory, for `predict` and for MONAI.

    Args:
        directory: The output directory.
        settings: The model's settings.
        fingerprint: Identifies the weights and options. If it is None, no input is skipped.
        series: The UID or number of the series to read in DICOM inputs.
        preview: Write previews. An unedited preview is redrawn with its mask in any case.
        overwrite: Replace any existing file, and skip no input.
        create_table: Create `measurements.csv` and `objects.csv`. If false, only replaced masks' rows are updated.
        region: The part of each 2D input that is segmented. Another part of a file counts as another input.
        slide_masks: The names of the masks whose inputs are read as slides.
    """

    directory: Path
    settings: Settings
    fingerprint: str | None = None
    series: str | None = None
    preview: bool = False
    overwrite: bool = False
    create_table: bool = True
    region: Region | None = None
    slide_masks: Container[str] = ()

    def __post_init__(self) -> None:
        self._manifest = Manifest(self.directory, self.overwrite)
        self._table = MeasurementTable(self.directory)
        self._unsaved_names: list[str] = []
        self._batch_names: list[str] = []  # the masks that were written or skipped
        self._saved_at = time.monotonic()
        self._has_colour_tables = False
        # A large slide's hash covers only part of it, so it is skipped only while its modification time is the same.
        self._modification_times: dict[Path | None, str] = {}

    def identify_input(self, path: Path) -> Source:
        """Hash an input. Call this before reading it, so that a change in between is never recorded as finished."""
        try:
            series = self.series if self.series is not None and (path.is_dir() or is_dicom(path)) else None
            region = tuple(self.region or ())
            if is_large_tiff(path):
                from ..io.readers.slide import open_slide

                self._modification_times[path] = f"@{path.stat().st_mtime_ns}"
                with suppress(InputError), open_slide(path) as slide:  # Any other TIFF is hashed whole.
                    return Source(compute_source_hash([], slide.compute_content_hash(), *region), path)
            return Source(compute_source_hash(list_input_files(path), series, *region), path)
        except OSError as error:
            raise InputError(f"{path}: cannot read the input ({error.strerror}). Check its permissions.") from error

    def start(self, mask_names: Mapping[Path, str]) -> dict[Path, str]:
        """Raise if any output may not be replaced, and else return the part of `mask_names` that is unfinished."""
        validate_outputs_are_not_inputs(
            (self.directory / output for name in mask_names.values() for output in self._list_requested_names(name)),
            mask_names,
        )
        existing_names = defaultdict(list)
        for path in self.directory.glob("*_seg.*", case_sensitive=False):
            existing_names[normalize_name(get_input_stem(path.name.lower()))].append(path.name)
        conflicts, finished = self._find_shared_conflicts(), {}
        for path, name in mask_names.items():
            names, siblings = self._list_requested_names(name), existing_names[normalize_name(get_input_stem(name))]
            if not (siblings or any(map(self._manifest.list_spellings, names))):
                continue
            try:
                source = self.identify_input(path)
            except InputError:
                continue  # It fails again when it is read, as that input's failure.
            if record := self._find_finished_record(name, source):
                finished[path] = record, source
                continue
            # The side files depend on the image's geometry, so it is decoded here only if one might conflict.
            if name not in self.slide_masks and any(
                self._manifest.find_conflict(other, source) for other in siblings if other != name
            ):
                with suppress(InputError, MemoryError):
                    names += self._list_mask_names(name, read_image(path, self.settings.kind, self.series))
                validate_outputs_are_not_inputs((self.directory / output for output in names), mask_names)
            conflicts += [self._manifest.find_conflict(output, source) for output in dict.fromkeys(names)]
        raise_conflicts(conflicts)
        for directory in (self.directory, self.directory / PREVIEW_DIRECTORY):
            remove_temporary_files(directory)
        if finished:
            logger.info("Skipping %d input(s) whose outputs in %s are up to date", len(finished), self.directory)
            self._write_colour_tables()
            self._adopt_finished_records(finished.values())
        return {path: name for path, name in mask_names.items() if path not in finished}

    def write(
        self, source: Source, name: str, image: Image, mask: np.ndarray, instances: np.ndarray | None = None
    ) -> None:
        """Write `mask` as the file `name`, with its side files, its objects, its preview and the colour tables.

        With a `region`, `mask` and `instances` cover only that part of `image`.
        """
        assert source.path is not None
        labels, region = self.settings.labels, self.region
        part = crop_image(image, region)
        measurements = measure_labels(part, mask, labels, instances)
        files = self._list_mask_names(name, image) + ([] if instances is None else [*get_object_names(name)])
        with self._guard_outputs(source, name, files, measurements) as preview_path:
            if name.endswith(".dcm"):
                from ..reporting.dicom_seg import write_dicom_seg

                write_dicom_seg(self.directory / name, mask, source.path, self.series, self.settings)
            else:
                write_mask(self.directory / name, pad_to_image(mask, region, image), image, labels)
            if instances is not None and isinstance(image, RgbImage):
                instances_path, geojson_path = (self.directory / file for file in get_object_names(name))
                write_instances(instances_path, pad_to_image(instances, region, image), image.pixel_size)
                offset = (region.left, region.top) if region else (0, 0)
                write_geojson(geojson_path, measure_objects(instances, image.pixel_size, offset), *labels)
            if preview_path:
                from ..reporting.preview import write_preview

                write_preview(preview_path, mask, part, labels, measurements, instances)

    def write_slide(self, source: Source, name: str, results: "SlideResults") -> None:
        """Write a slide's outputs as `write` does an image's. A mask named PNG is also written as a pyramid."""
        measurements, mask_names = results.measure_labels(), list(dict.fromkeys([name, get_pyramid_name(name)]))
        object_names = get_object_names(name) * self.settings.has_objects
        with self._guard_outputs(source, name, [*mask_names, *object_names], measurements) as preview_path:
            for mask_name in mask_names:
                results.write_mask(self.directory / mask_name)
            if object_names:
                results.write_instances(self.directory / object_names[0])
                write_geojson(self.directory / object_names[1], results.measure_objects(), *self.settings.labels)
            if preview_path:
                results.write_preview(preview_path, measurements)

    @contextmanager
    def _guard_outputs(
        self, source: Source, name: str, files: list[str], measurements: list[dict[str, Any]]
    ) -> Iterator[Path | None]:
        """Check and record the `files` of the mask `name` that the block writes. Yields the preview's path, if any."""
        assert source.path is not None
        manifest, preview_name = self._manifest, get_preview_name(name)
        has_preview = self.preview or bool(
            manifest.find_record(preview_name) and not manifest.find_conflict(preview_name, source)
        )
        fields: dict[str, Record] = {
            output: {"fingerprint": self._get_fingerprint(source)} for output in files + [preview_name] * has_preview
        }
        identifiers = {"input": str(source.path.absolute()), "mask": name}
        fields[name] |= {"files": list(fields), "rows": [format_row(identifiers | row) for row in measurements]}
        if len(fields) > 1:  # so that a mask is not replaced without its companions
            raise_conflicts(manifest.find_conflict(output, source) for output in fields)
        self._write_colour_tables()
        if self.overwrite or not manifest.find_conflict(name, source):
            self._remove_obsolete_files(name, fields)
        self._unsaved_names.append(name)
        self._batch_names.append(name)
        with manifest.guard(source, fields):
            yield self.directory / preview_name if has_preview else None
        if time.monotonic() - self._saved_at > TABLE_SAVE_INTERVAL:
            self.save_table()

    def _get_fingerprint(self, source: Source) -> str | None:
        return self.fingerprint and self.fingerprint + self._modification_times.get(source.path, "")

    def save_tables(self) -> None:
        """Update both tables at the end of a batch. After a kill, the rerun recovers their rows."""
        self.save_table()
        exists = (self.directory / OBJECT_TABLE_NAME).exists()
        if self._batch_names and (exists or (self.create_table and self.settings.has_objects)):
            with self._manifest.lock():
                update_object_table(self._manifest, {name: self._find_object_entry(name) for name in self._batch_names})
        self._batch_names = []

    def _find_object_entry(self, name: str) -> MaskEntry | None:
        geojson_name = get_object_names(name)[1]
        record, geojson = self._manifest.find_record(name), self._manifest.find_record(geojson_name)
        if record is None or geojson is None or geojson_name not in record["files"]:
            return None
        cells = {column: record["rows"][0][column] for column in ("input", "label")}
        return cells | {"geojson": geojson_name, "sha256": geojson["sha256"]}

    def save_table(self) -> None:
        """Update `measurements.csv` from the records of the masks on disk, whichever process wrote them last."""
        if self._unsaved_names and (self.create_table or self._table.path.exists()):
            with self._manifest.lock():
                records = {name: self._manifest.find_record(name) for name in self._list_table_masks()}
                current = {name: record for name, record in records.items() if record}
                rows = {name: (self._find_saved_rows(name), get_mask_rows(record)) for name, record in current.items()}
                self._table.update(rows, self.overwrite)
                self._manifest.append(
                    [record | {"saved": True} for record in current.values() if "saved" not in record]
                )
        self._unsaved_names, self._saved_at = [], time.monotonic()

    def _list_table_masks(self) -> list[str]:
        if self.create_table:
            return self._unsaved_names
        try:
            listed_masks = {row["mask"].removeprefix("'") for row in self._table.read()}
        except InputError:  # not predict's table
            return []
        return [name for name in self._unsaved_names if name.removeprefix("'") in listed_masks]

    def _find_saved_rows(self, name: str) -> MaskRows | None:
        return next((get_mask_rows(record) for record in self._manifest.list_records(name) if "saved" in record), None)

    def _list_requested_names(self, name: str) -> list[str]:
        masks = dict.fromkeys([name, get_pyramid_name(name)] if name in self.slide_masks else [name])
        return [*masks, *get_object_names(name) * self.settings.has_objects] + [get_preview_name(name)] * self.preview

    def _list_mask_names(self, name: str, image: Image) -> list[str]:
        return (
            [name] if name.endswith(".dcm") else [path.name for path in list_mask_files(self.directory / name, image)]
        )

    def _find_finished_record(self, name: str, source: Source) -> Record | None:
        """Return the mask's record if it and its companions are unedited results of this input, weights and options."""

        def is_current(record: Record | None) -> bool:
            if record is None or record.get("fingerprint") != self._get_fingerprint(source):
                return False
            return self._manifest.is_same_source(record, source)

        if self.overwrite or self.fingerprint is None:
            return None
        record = self._manifest.find_record(name)
        if record is None or not is_current(record):
            return None
        companions = {*record["files"], *self._list_requested_names(name)} - {name}
        return record if all(is_current(self._manifest.find_record(other)) for other in companions) else None

    def _adopt_finished_records(self, finished: Iterable[tuple[Record, Source]]) -> None:
        """Queue the rows of skipped inputs for the table, and record the new path of each input that has moved."""
        for record, source in finished:
            assert source.path is not None
            self._unsaved_names.append(record["name"])
            self._batch_names.append(record["name"])
            rows = [row | format_row({"input": str(source.path.absolute())}) for row in record["rows"]]
            if rows != record["rows"]:
                moved = {key: value for key, value in record.items() if key != "saved"} | {"rows": rows}
                with self._manifest.lock():
                    self._manifest.append([moved | self._manifest.describe_source(source)])

    def _remove_obsolete_files(self, name: str, outputs: Iterable[str]) -> None:
        """Remove the unedited side files of the mask that is about to be replaced, unless they are written again."""
        records = [record for record in self._manifest.list_records(name) if record["name"] == name]
        for file in {file for record in records for file in record["files"]} - {*outputs, get_preview_name(name)}:
            with self._manifest.lock():
                if self._manifest.find_record(file):
                    (self.directory / file).unlink()

    def _find_shared_conflicts(self) -> list[str | None]:
        """Check the files that all inputs share: the two tables and the colour tables."""
        conflicts = [self._manifest.find_conflict(name, Source(name)) for name in self._list_stale_colour_tables()]
        if self.settings.has_objects:
            conflicts.append(self._manifest.find_conflict(OBJECT_TABLE_NAME, TABLE_SOURCE))
        if self.create_table and not self.overwrite:
            self._table.read()
            for name in self._manifest.list_spellings(self._table.path.name):
                if name != self._table.path.name or self._table.path.is_symlink():
                    conflicts.append(self._manifest.find_conflict(self._table.path.name, Source(name)))
        return conflicts

    @cached_property
    def _colour_tables(self) -> dict[str, str]:
        """The text by file name. Each name has a hash of the labels, so that other labels get other files."""
        labels = self.settings.labels
        if self.settings.kind != "ct" and len(labels) == 1:
            return {}
        suffix = compute_source_hash([], labels)[:8]
        return {name.replace(".", f"_{suffix}.", 1): text for name, text in format_colour_tables(labels).items()}

    def _list_stale_colour_tables(self) -> list[str]:
        paths = {name: self.directory / name for name in self._colour_tables}
        return [
            name
            for name, path in paths.items()
            if not (path.is_file() and path.read_bytes() == self._colour_tables[name].encode())
        ]

    def _write_colour_tables(self) -> None:
        if not self._has_colour_tables:
            for name in self._list_stale_colour_tables():
                with self._manifest.guard(Source(name), {}):
                    write_text(self.directory / name, self._colour_tables[name])
            self._has_colour_tables = True
