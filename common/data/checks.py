"""Checks a whole dataset before training, and reports every problem at once."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..labels import Labels, format_labels, get_ignore_id
from .anatomy import summarize_anatomy
from .cases import Case, Dataset, declare_ignore_id, list_unannotated_labels, split_ignore_label
from .inspection import Contents, inspect_cases
from .leaks import remove_leaks
from .splits import Splits


@dataclass
class DatasetReport:
    dataset: Dataset
    splits: Splits
    contents: Contents
    labels: Labels
    notes: list[str]
    problems: list[str]

    @property
    def label_counts(self) -> dict[str, dict[str, int]]:
        """For each label, the number of cases in each split that hold it."""
        counts = {
            split: Counter(value for case in cases for value in self.contents[case["name"]].ids)
            for split, cases in self.splits.items()
        }
        return {label: {split: counts[split][value] for split in counts} for label, value in self.labels.items()}

    @property
    def content_hash(self) -> str:
        return compute_splits_hash(self.splits, self.contents)

    def __str__(self) -> str:
        rows = [("Split", *self.splits), ("Cases", *(len(cases) for cases in self.splits.values()))]
        rows += [(f"  with {name}", *counts.values()) for name, counts in self.label_counts.items()]
        widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
        lines = [f"Dataset: {self.dataset.directory}", f"Layout: {self.dataset.layout}"]
        for title, *cells in rows:
            numbers = "".join(f"{cell:>{width + 2}}" for cell, width in zip(cells, widths[1:], strict=True))
            lines.append(f"{title:<{widths[0]}}{numbers}")
        lines += [f"Note: {note}" for note in self.notes]
        lines += [f"Problem: {problem}" for problem in self.problems]
        count = len(self.problems)
        return "\n".join([*lines, f"{count or 'No'} problem{'s' * (count != 1)} found."])


def check_dataset(dataset: Dataset, splits: Splits, kind: str, labels: Labels) -> DatasetReport:
    """Inspect every case of `splits`. An ignore label among `labels` declares the masks' ignored pixels."""
    labels, ignore_id = split_ignore_label(labels)
    if ignore_id is not None:
        declare_ignore_id(dataset, labels, ignore_id)
    contents = inspect_cases((case for cases in splits.values() for case in cases), kind, labels)
    return build_dataset_report(dataset, splits, contents, labels)


def build_dataset_report(
    dataset: Dataset, splits: Splits, contents: Contents, labels: Labels, is_resumed: bool = False
) -> DatasetReport:
    """With `is_resumed`, `splits` are those of a run in progress, and are kept as they are."""
    problems = [*dataset.problems, *(content.problem for content in contents.values() if content.problem)]
    notes = list(dataset.notes)
    anatomy_notes, anatomy_problems = check_anatomy(dataset, contents)
    notes += anatomy_notes
    (notes if is_resumed else problems).extend(anatomy_problems)
    if not is_resumed:
        splits = remove_leaks(dataset, splits, contents, notes, problems)
    training_cases = splits.get("train", [])
    problems += check_background(training_cases, contents, labels)
    training_ids = {value for case in training_cases for value in contents[case["name"]].ids}
    if training_ids and (absent := [label for label, value in labels.items() if value not in training_ids]):
        notes.append(f"No training case holds {', '.join(absent)}, so a model cannot learn that here.")
    if count := sum(get_ignore_id(labels) in content.ids for content in contents.values()):
        notes.append(f"Losses and scores exclude the ignored pixels of {count} case{'s' * (count > 1)}.")
    if dataset.labels and dataset.labels != dict(labels):
        notes.append(f"dataset.json has {format_labels(dataset.labels)}, read here as {format_labels(labels)}.")
    return DatasetReport(dataset, splits, contents, labels, list(dict.fromkeys(notes)), list(dict.fromkeys(problems)))


def check_anatomy(dataset: Dataset, contents: Contents) -> tuple[list[str], list[str]]:
    """Return the notes and the problems about the positions and sizes of Synapse's organs."""
    return summarize_anatomy(
        {
            split: {case["name"]: contents[case["name"]].anatomy for case in cases if case["name"] in contents}
            for split, cases in dataset.splits.items()
        }
    )


def check_background(training_cases: Sequence[Case], contents: Contents, labels: Labels) -> list[str]:
    """Return a problem if ignored pixels leave no background to learn from."""
    ids = {value for case in training_cases for value in contents[case["name"]].ids}
    if 0 in ids or get_ignore_id(labels) not in ids:
        return []
    missing = {name for case in training_cases for name in list_unannotated_labels(case, labels)}
    if not missing:
        return ["No training case has background to learn from: every unlabelled pixel is ignored. Mark some with 0."]
    annotated = dict.fromkeys(name for case in training_cases for name in case.get("annotated", []))
    return [
        "No training case has background to learn from, because no segment list holds all the labels: "
        f"expected {', '.join(labels)}, found {', '.join(annotated) or 'none'}. Submit a case with a segment for every "
        "label (an absent structure's may be empty), or train on the submitted ones with --labels."
    ]


def compute_splits_hash(splits: Splits, contents: Contents) -> str:
    """Return a hash of each split's names, decoded images and masks, which a checkpoint stores."""
    hashes = {
        split: [
            (case["name"], contents[case["name"]].image_hash, contents[case["name"]].annotation_hash) for case in cases
        ]
        for split, cases in splits.items()
    }
    return hashlib.sha256(json.dumps(hashes, sort_keys=True).encode()).hexdigest()
