"""Converts what earlier releases stored to the current form, on load."""

import ast
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..settings import Settings


def migrate_settings_repr(text: str) -> str:
    """Return a stored `repr(settings)` as this version writes it, with later fields at their defaults."""
    call: Any = ast.parse(text, mode="eval").body
    return repr(Settings(**{keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}))


def find_format_1_split(
    dataset_directory: Path,
    settings: Settings,
    seed: int,
    fold: int | None,
    candidates: Sequence[dict[str, list[str]] | None],
    content_hash: str | None,
) -> dict[str, list[str]] | None:
    """Return the split of the format 1 checkpoint that stores `content_hash`, or None if the dataset has changed.

    The dataset is split and decoded as that format's release did, following each of the `candidates` in turn.
    """
    from ..data.checks import compute_splits_hash
    from ..data.format_1 import inspect_format_1_case
    from ..data.inspection import map_cases
    from ..data.layouts.detection import find_dataset
    from ..data.leaks import drop_exact_duplicates
    from ..data.splits import get_split_names, split_dataset

    dataset = find_dataset(dataset_directory, settings.kind, with_patient_groups=False)
    contents = map_cases(
        lambda case: inspect_format_1_case(case, dataset, settings.kind, settings.labels), dataset.cases, settings.kind
    )
    for recorded in candidates:
        splits = drop_exact_duplicates(dataset, split_dataset(dataset, seed, fold, recorded), contents, [], [])
        if compute_splits_hash(splits, contents) == content_hash:
            return get_split_names(splits)
    return None
