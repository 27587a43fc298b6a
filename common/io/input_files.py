"""The files whose content determines an input image, for hashing it without decoding it."""

import re
from pathlib import Path

from .paths import ITK_EXTENSIONS, get_extension, is_dicom, is_predicted_mask

DATA_FILE_FIELD = re.compile(r"^\s*(?:ElementDataFile\s*=|data ?file\s*:)[ \t]*(.*?)\s*$", re.MULTILINE)
MAX_HEADER_BYTES = 2**20
MAX_SLICE_FILES = 2**16


def list_input_files(path: Path) -> list[Path]:
    """Return the files of a DICOM directory, a detached header with its data files, or else `path` alone."""
    if path.is_dir():
        for pattern in ("[!.]*", "**/[!.]*"):
            if files := [file for file in path.glob(pattern) if is_dicom(file) and not is_predicted_mask(file)]:
                return files
    return [path, *_list_data_files(path)] if get_extension(path) in ITK_EXTENSIONS else [path]


def _list_data_files(header_path: Path) -> list[Path]:
    with header_path.open("rb") as file:
        header = file.read(MAX_HEADER_BYTES).decode(errors="surrogateescape")
    field = DATA_FILE_FIELD.search(header)
    if field is None or field[1].upper() in ("", "LOCAL"):
        return []
    if field[1].split()[0] == "LIST":
        return [header_path.parent / line.strip() for line in header[field.end() :].splitlines() if line.strip()]
    if numbered := re.fullmatch(r"([^%]*%\d*d[^%]*?)\s+(-?\d+)\s+(-?\d+)\s+(-?[1-9]\d*)(\s+\d+)?", field[1]):
        first, last, step = map(int, numbered.group(2, 3, 4))
        numbers = range(first, last + (1 if step > 0 else -1), step)[:MAX_SLICE_FILES]
        return [header_path.parent / (numbered[1] % number) for number in numbers]
    return [header_path.parent / field[1]]
