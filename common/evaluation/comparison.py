"""The paired comparison of two evaluations of the same cases."""

import csv
import json
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import wilcoxon

from ..errors import InputError
from ..metrics.aggregation import compute_bootstrap_interval, compute_case_scores, compute_defined_mean
from ..metrics.names import METRIC_NAMES, format_metric

Rows = dict[tuple[str, str], dict[str, Any]]  # the rows of cases.csv, by case and label

CHANGED_CASE_COUNT = 10
DIFFERENCE_DECIMALS = 10  # so that floating-point error neither breaks a tie nor counts as a change
STATISTIC_COLUMNS = ["Cases", "A", "B", "B - A", "95% interval", "p"]
# The columns of cases.csv that must be equal in both evaluations for the metric to be comparable.
METRIC_PARAMETERS = {"hd95": ["hd95_unit"], "surface_dice": ["hd95_unit", "surface_tolerance"]}


def compare_scores(a: Path, b: Path) -> str:
    """Return the paired differences `b - a` as plain text, overall and by label, and the cases that changed most.

    Args:
        a: A directory that `evaluate` wrote, or its `scores.json` or `cases.csv`.
        b: The same, for the same cases and labels.
    """
    rows_a, rows_b = read_case_rows(Path(a)), read_case_rows(Path(b))
    validate_pairing(rows_a, rows_b, f"cannot compare {a} (A) with {b} (B)")
    metric_rows, notes = [], []
    for metric, name in METRIC_NAMES.items():
        if not all(metric in row for rows in (rows_a, rows_b) for row in rows.values()):
            continue  # Format 1 has only Dice, IoU and HD95.
        parameters = METRIC_PARAMETERS.get(metric, [])
        if differing := [column for column in parameters if find_differing_row(rows_a, rows_b, column)]:
            notes.append(f"{name} is not compared, because {differing[0]} differs.")
        else:
            metric_rows.append([name, *format_paired_statistics(rows_a, rows_b, metric)])
    label_rows = [
        [label, *format_paired_statistics(select_label(rows_a, label), select_label(rows_b, label), "dice")]
        for label in dict.fromkeys(label for _, label in rows_a)
    ]
    sections = [
        f"A: {a}\nB: {b}",
        format_table(["Metric", *STATISTIC_COLUMNS], metric_rows),
        format_table(["Dice by label", *STATISTIC_COLUMNS], label_rows),
        format_changed_cases(rows_a, rows_b),
        *describe_false_positives(rows_a, rows_b, "A"),
        *describe_false_positives(rows_b, rows_a, "B"),
        *notes,
        "Each row uses the cases that have the score in both A and B. The interval is the bootstrap's for the mean\n"
        "paired difference, and p is from the two-sided Wilcoxon signed-rank test, uncorrected for multiple tests.",
    ]
    return "\n\n".join(sections)


def read_case_rows(path: Path) -> Rows:
    """Read the `cases.csv` that `path` is, contains or is beside. An empty score becomes NaN."""
    is_summary = path.suffix.lower() == ".json" and path.is_file()
    table_path = path / "cases.csv" if path.is_dir() else path.with_name("cases.csv") if is_summary else path
    if not table_path.is_file():
        raise InputError(
            f"{table_path} does not exist: expected a directory that `edgeseg evaluate` wrote, with its cases.csv"
        )
    try:
        with table_path.open(encoding="utf-8-sig", newline="") as file:
            records = list(csv.DictReader(file))
        rows = {(record["case"], record["label"]): parse_scores(record) for record in records}
        dice = compute_defined_mean(compute_case_scores(rows.values(), "dice").values())
    except (KeyError, ValueError, csv.Error) as error:
        raise InputError(
            f"{table_path}: expected the cases.csv of `edgeseg evaluate`, in UTF-8 with commas and the columns case, "
            f"label and dice ({type(error).__name__}: {error})"
        ) from error
    case_count, label_count = (len({key[index] for key in rows}) for index in (0, 1))
    if not 0 < len(records) == len(rows) == case_count * label_count:
        raise InputError(
            f"{table_path}: expected one row for each case and label, found {len(records)} rows for "
            f"{case_count} cases and {label_count} labels"
        )
    if is_summary:
        validate_summary(path, table_path, dice)
    return rows


def parse_scores(record: dict[str, Any]) -> dict[str, Any]:
    if None in record or None in record.values():
        raise ValueError(f"the row of case {record['case']} does not have one value for each column")
    return record | {metric: float(record[metric] or "nan") for metric in METRIC_NAMES if metric in record}


def validate_summary(path: Path, table_path: Path, table_dice: float | None) -> None:
    """Reject a `scores.json` that was copied next to another evaluation's `cases.csv`."""
    try:
        dice = json.loads(path.read_bytes())["dice"]
        matches = math.isclose(dice or 0, table_dice or 0, abs_tol=1e-5)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path}: expected the scores.json of `edgeseg evaluate`, with the key dice") from error
    if not matches:
        raise InputError(
            f"{path} has the mean Dice {dice}, but {table_path} has {table_dice}: they are from different evaluations"
        )


def validate_pairing(rows_a: Rows, rows_b: Rows, context: str) -> None:
    for index, noun, options in ((0, "cases", "--data and --split"), (1, "labels", "labels")):
        names_a, names_b = ({key[index] for key in rows} for rows in (rows_a, rows_b))
        if names_a != names_b:
            raise InputError(
                f"{context}: their {noun} differ. Only in A: {format_names(names_a - names_b)}. "
                f"Only in B: {format_names(names_b - names_a)}. Evaluate both with the same {options}."
            )
    if key := find_differing_row(rows_a, rows_b, "reference_pixels"):
        raise InputError(
            f"{context}: their reference masks differ. Label {key[1]} of case {key[0]} has "
            f"{rows_a[key]['reference_pixels']} pixels in A and {rows_b[key]['reference_pixels']} in B. "
            "Evaluate both with the same --data."
        )


def find_differing_row(rows_a: Rows, rows_b: Rows, column: str) -> tuple[str, str] | None:
    """Return the key of the first row that has `column` in both tables, with different values."""
    return next((key for key in rows_a if len({rows_a[key].get(column), rows_b[key].get(column)} - {None}) > 1), None)


def select_label(rows: Rows, label: str) -> Rows:
    return {key: row for key, row in rows.items() if row["label"] == label}


def pair_case_scores(rows_a: Rows, rows_b: Rows, metric: str) -> dict[str, tuple[float, float, float]]:
    """Return (A, B, B - A) for each case that has the score in both."""
    a, b = (compute_case_scores(rows.values(), metric) for rows in (rows_a, rows_b))
    return {case: (a[case], b[case], round(b[case] - a[case], DIFFERENCE_DECIMALS)) for case in a if case in b}


def format_paired_statistics(rows_a: Rows, rows_b: Rows, metric: str) -> list[str]:
    """Return the cells of STATISTIC_COLUMNS."""
    pairs = pair_case_scores(rows_a, rows_b, metric)
    if not pairs:
        return ["0", *"-" * (len(STATISTIC_COLUMNS) - 1)]
    a, b, differences = np.transpose(list(pairs.values()))
    interval = compute_bootstrap_interval(differences)
    p_value = wilcoxon(differences).pvalue if differences.any() else 1.0
    return [
        str(len(pairs)),
        format_metric(a.mean(), metric),
        format_metric(b.mean(), metric),
        format_metric(differences.mean(), metric, signed=True),
        " to ".join(format_metric(bound, metric, signed=True) for bound in interval) if interval else "-",
        f"{p_value:.3g}",
    ]


def format_changed_cases(rows_a: Rows, rows_b: Rows) -> str:
    pairs = sorted(pair_case_scores(rows_a, rows_b, "dice").items(), key=lambda item: -abs(item[1][2]))
    rows = [
        [case, format_metric(a, "dice"), format_metric(b, "dice"), format_metric(difference, "dice", signed=True)]
        for case, (a, b, difference) in pairs[:CHANGED_CASE_COUNT]
        if difference
    ]
    return format_table(["Largest changes in Dice", "A", "B", "B - A"], rows) if rows else "No paired Dice changed."


def describe_false_positives(rows: Rows, other_rows: Rows, name: str) -> list[str]:
    """A label that is absent from the reference has a Dice only where it is predicted, so it may have no pair."""
    unpaired = [
        f"{label} in {case}"
        for (case, label), row in rows.items()
        if math.isnan(other_rows[case, label]["dice"]) and not math.isnan(row["dice"])
    ]
    return [f"Only {name} predicts a label that the reference lacks: {format_names(unpaired)}."] if unpaired else []


def format_names(names: Collection[str], limit: int = 5) -> str:
    remainder = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(sorted(names)[:limit]) + remainder if names else "none"


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for name, *cells in (header, *rows)
    )
