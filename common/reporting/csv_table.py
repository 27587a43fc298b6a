"""CSV files that a spreadsheet opens safely."""

import csv
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..utils.atomic import write_text


def escape_surrogates(text: str) -> str:
    """Escape the bytes of a file name that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


def format_cell(value: str | int | float) -> str:
    """A leading apostrophe keeps a spreadsheet from running a name as a formula."""
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.6g}"
    if isinstance(value, int):
        return str(value).lower()
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return "'" * is_formula + escape_surrogates(value)


def format_row(row: Mapping[str, Any]) -> dict[str, str]:
    return {column: format_cell(value) for column, value in row.items()}


def write_table(path: Path, rows: Sequence[Mapping[str, str]], columns: Sequence[str] = ()) -> None:
    """Write rows from `format_row`, under `columns` and then every other column that a row has."""
    table = io.StringIO()
    writer = csv.DictWriter(table, list(dict.fromkeys(column for row in (columns, *rows) for column in row)))
    writer.writeheader()
    writer.writerows(rows)
    text = table.getvalue()
    # Excel reads UTF-8 only after a byte order mark. Other parsers misread one, so ASCII omits it.
    write_text(path, text if text.isascii() else "\ufeff" + text)
