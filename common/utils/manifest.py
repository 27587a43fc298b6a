"""Overwrite protection: the provenance of each output file, in a hidden append-only log in its directory.

A record is appended before its file is renamed into place, and a file is identified by its content hash among all
records of its name. So at any moment the file on disk, old or new, has a record.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from ..errors import InputError
from .atomic import intercept_commits, remove_temporary_files, wrap_write_errors
from .hashing import compute_file_hash
from .text import normalize_name

MANIFEST_NAME = ".edgeseg-manifest.jsonl"
LOCK_NAME = ".edgeseg.lock"
MAX_LISTED_CONFLICTS = 5

Record = dict[str, Any]  # "name", "sha256", "source", "location", and the fields that the writer adds


class Source(NamedTuple):
    """The input of an output file. `path` distinguishes a file from a copy of it."""

    hash: str
    path: Path | None = None


class OutputConflictError(InputError):
    """An output file exists and may not be replaced."""


def compute_source_hash(paths: Iterable[Path], *values: object) -> str:
    """Hash the content of the files among `paths`, in any order and under any names, and `values`."""
    hashes = sorted(compute_file_hash(path) for path in paths if path.is_file())
    return hashlib.sha256(ascii([hashes, *values]).encode()).hexdigest()


def raise_conflicts(conflicts: Iterable[str | None]) -> None:
    """Raise one `OutputConflictError` for the results of `Manifest.find_conflict` that are not None."""
    if found := [conflict for conflict in conflicts if conflict]:
        remainder = len(found) - MAX_LISTED_CONFLICTS
        listed = "; ".join(found[:MAX_LISTED_CONFLICTS]) + (f"; and {remainder} more" if remainder > 0 else "")
        raise OutputConflictError(f"{listed}: choose another output path, or pass --overwrite to replace")


def validate_outputs_are_not_inputs(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    """Refuse an output that would replace an input. `--overwrite` does not lift this."""
    resolved_inputs = {normalize_name(os.path.realpath(path)) for path in inputs}
    for path in outputs:
        if normalize_name(os.path.realpath(path)) in resolved_inputs:
            raise InputError(f"{path} is an input, and an output would replace it: choose another output path")


class Manifest:
    """The records of one output directory, shared between processes. Names are POSIX paths relative to it.

    Nothing is created before the first write. With `overwrite`, any file or symbolic link may be replaced.
    """

    def __init__(self, directory: Path, overwrite: bool = False) -> None:
        if not isinstance(overwrite, bool):
            raise InputError(f"overwrite must be true or false, not {overwrite!r}")
        self.directory, self.overwrite = directory, overwrite
        self._resolved_directory = directory.resolve()
        self._path = directory / MANIFEST_NAME
        self._lock = FileLock(directory / LOCK_NAME, poll_interval=0.005)
        self._records: dict[str, list[Record]] = defaultdict(list)  # by normalized name, oldest first
        self._entries: dict[Path, dict[str, list[str]]] = {}  # each directory's entries by normalized name
        self._offset = 0
        self._read_new_records()

    def _read_new_records(self) -> None:
        with suppress(FileNotFoundError, NotADirectoryError), self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                with suppress(ValueError, KeyError, TypeError):  # a line that a kill or a full disk truncated
                    record = json.loads(line)
                    self._records[normalize_name(record["name"])].append(record)

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude other processes, and read what they have appended. Reentrant."""
        self.directory.mkdir(parents=True, exist_ok=True)
        with self._lock:
            self._read_new_records()
            yield

    def append(self, records: list[Record]) -> None:
        """Append `records`. The caller holds `lock`."""
        if self._path.is_symlink():
            raise InputError(f"{self._path} is a symbolic link, not a manifest: remove it")
        with wrap_write_errors(self._path), self._path.open("ab") as file:
            separator = "\n" if file.tell() > self._offset else ""  # ends a truncated line
            file.write((separator + "".join(json.dumps(record) + "\n" for record in records)).encode())
        self._read_new_records()

    def list_records(self, name: str) -> list[Record]:
        """Return the records of `name`, newest first, or else those of its spellings in another case."""
        records = self._records.get(normalize_name(name), [])[::-1]
        return [record for record in records if record["name"] == name] or records

    def find_record(self, name: str) -> Record | None:
        """Return the record of the file that is now at `name`, or None if it is absent, edited or not ours."""
        path = self.directory / name
        if not os.path.lexists(path) or path.is_symlink() or not path.is_file():
            return None
        file_hash = compute_file_hash(path)
        for _ in range(2):  # Without the lock, another process may have just written the file.
            if record := next((record for record in self.list_records(name) if record["sha256"] == file_hash), None):
                return record
            self._read_new_records()
        return None

    def list_spellings(self, name: str) -> list[str]:
        """Return `name` if it exists, or else the existing files that macOS and Windows would take for it."""
        path = self.directory / name
        if os.path.lexists(path):
            return [name]
        if path.parent not in self._entries:
            self._entries[path.parent] = defaultdict(list)
            for entry in path.parent.glob("*"):
                self._entries[path.parent][normalize_name(entry.name)].append(entry.name)
        entries = self._entries[path.parent].get(normalize_name(path.name), [])
        names = {name.removesuffix(path.name) + entry for entry in entries}
        names |= {record["name"] for record in self.list_records(name)}
        return sorted(name for name in names if os.path.lexists(self.directory / name))

    def is_same_source(self, record: Record, source: Source) -> bool:
        """An input that has moved is the same input. A copy of one that is still in place is another."""
        if record["source"] != source.hash:
            return False
        if source.path is None or record["location"] is None:
            return True
        recorded_path = self._resolved_directory / record["location"]
        return not recorded_path.exists() or recorded_path.samefile(source.path)

    def describe_source(self, source: Source) -> Record:
        """Return a record's fields for `source`. The location is relative, so that a whole study can be copied."""
        if source.path is None:
            return {"source": source.hash, "location": None}
        location = os.path.realpath(source.path)
        with suppress(ValueError):  # on another drive
            location = os.path.relpath(location, self._resolved_directory).replace(os.sep, "/")
        return {"source": source.hash, "location": location}

    def find_conflict(self, name: str, source: Source) -> str | None:
        """Return why `name` may not be written from `source`, or None if it may."""
        for existing in self.list_spellings(name):
            path = self.directory / existing
            if existing == name and path.is_dir() and not path.is_symlink():
                raise InputError(f"{path} is a directory, and a file of that name is an output: move it")
            if self.overwrite:
                return None
            if path.is_symlink():
                reason = "is a symbolic link"
            elif (record := self.find_record(existing)) is None:
                reason = "has been edited" if self.list_records(existing) else "exists and is not in edgeseg's manifest"
            elif not self.is_same_source(record, source):
                reason = "was written from another input"
            else:
                continue
            return f"{path} {reason}" + ("" if existing == name else f", and differs from {name} only by case")
        return None

    @contextmanager
    def guard(self, source: Source, fields: Mapping[str, Record]) -> Iterator[None]:
        """Check and record each `atomic_write` of this thread to a name in `fields`, or directly in the directory.

        `fields` holds what to add to each name's record.
        """
        names = {self.directory / name: name for name in fields}

        def commit(temporary_path: Path, path: Path) -> None:
            if path not in names and path.parent.absolute() != self.directory.absolute():
                temporary_path.replace(path)
                return
            name = names.get(path, path.name)
            record = {"name": name, "sha256": compute_file_hash(temporary_path), **self.describe_source(source)}
            with self.lock():
                raise_conflicts([self.find_conflict(name, source)])
                self.append([record | fields.get(name, {})])
                temporary_path.replace(path)

        with intercept_commits(commit):
            yield


@contextmanager
def guard_outputs(directory: Path, names: Iterable[str], source_hash: str, overwrite: bool) -> Iterator[None]:
    """Refuse before the block if one of `names` may not be replaced, and record the files that the block writes."""
    manifest, source = Manifest(directory, overwrite), Source(source_hash)
    raise_conflicts(manifest.find_conflict(name, source) for name in names)
    remove_temporary_files(directory)
    with manifest.guard(source, {}):
        yield
