"""Splits a dataset by patient, identically on every machine."""

import hashlib
import logging
from collections.abc import Container, Iterable, Mapping, Sequence

from ..errors import InputError
from .cases import Case, Dataset

Splits = dict[str, list[Case]]
SplitNames = dict[str, list[str]]

FOLD_COUNT = 5
VALIDATION_FRACTION = 0.15

logger = logging.getLogger(__name__)


def split_dataset(
    dataset: Dataset, seed: int = 0, fold: int | None = None, recorded: Mapping[str, Sequence[str]] | None = None
) -> Splits:
    """Return the "train", "val" and "test" cases, and any other split that the publisher has.

    `fold` validates on that fifth of train and val together. `recorded` names the cases in each split of an earlier
    run: if this is the same dataset, they stay where they were.
    """
    if fold is not None and fold not in range(FOLD_COUNT):
        raise InputError(f"There is no fold {fold}: expected an integer from 0 to {FOLD_COUNT - 1}.")
    splits: Splits = {"train": [], "val": [], "test": []} | {name: list(part) for name, part in dataset.splits.items()}
    if dataset.test_fraction:  # Drawn without the run's seed, so that all runs are scored on the same cases.
        _move_patients(
            splits, "test", _take_fraction(_shuffle_patients(splits["train"], "test"), dataset.test_fraction)
        )
    if fold is not None:
        splits["train"], splits["val"] = splits["train"] + splits["val"], []
        patients = _shuffle_patients(splits["train"], seed)
        if 0 < len(patients) < FOLD_COUNT:
            raise InputError(
                f"{dataset.directory}: {len(patients)} patients cannot fill {FOLD_COUNT} folds. Omit --fold."
            )
        _move_patients(splits, "val", patients[fold::FOLD_COUNT])
    elif not splits["val"]:
        _move_patients(splits, "val", _take_fraction(_shuffle_patients(splits["train"], seed), VALIDATION_FRACTION))
    if recorded and _is_same_dataset(dataset, recorded):
        splits = _apply_stored_split(splits, recorded, seed)
        tested = {case["name"] for case in splits["test"]}
        if moved := [case["name"] for case in dataset.splits.get("test", []) if case["name"] not in tested]:
            logger.warning("%d test cases, such as %s, keep their split from the earlier run.", len(moved), moved[0])
    if splits["train"] and not splits["val"]:
        logger.warning("No patient is left for validation, so it uses the training cases and overstates accuracy.")
        splits["val"] = list(splits["train"])
    return splits


def get_split_names(splits: Splits) -> SplitNames:
    return {split: [case["name"] for case in cases] for split, cases in splits.items()}


def _shuffle_patients(cases: Iterable[Case], seed: int | str) -> list[str]:
    """Order the patients by a hash, which depends on neither numpy's version nor the other patients."""
    patients = {case["patient"] for case in cases}
    return sorted(patients, key=lambda name: hashlib.sha256(f"{seed}/{name}".encode(errors="replace")).digest())


def _take_fraction(patients: list[str], fraction: float) -> list[str]:
    """Return `fraction` of `patients`: at least one, but never all."""
    return patients[: min(max(1, round(fraction * len(patients))), len(patients) - 1)]


def _move_patients(splits: Splits, target: str, patients: Iterable[str]) -> None:
    chosen = set(patients)
    splits[target] += [case for case in splits["train"] if case["patient"] in chosen]
    splits["train"] = [case for case in splits["train"] if case["patient"] not in chosen]


def _is_same_dataset(dataset: Dataset, recorded: Mapping[str, Sequence[str]]) -> bool:
    """Cases may have been added or removed, but most of the smaller set is in the other."""
    current, stored = {case["name"] for case in dataset.cases}, {name for names in recorded.values() for name in names}
    return 2 * len(current & stored) > min(len(current), len(stored))


def _apply_stored_split(default_splits: Splits, recorded: Mapping[str, Sequence[str]], seed: int) -> Splits:
    """A new case follows its patient. If the patient is new too, it stays in its split of `default_splits`."""
    # "train" comes last, so that it wins for a case that also served for validation.
    order = sorted(recorded, key=lambda split: split == "train")
    split_by_name = {name: split for split in order for name in recorded[split]}
    patient_by_name = {case["name"]: case["patient"] for cases in default_splits.values() for case in cases}
    split_by_patient = {
        patient_by_name[name]: split for split in order for name in recorded[split] if name in patient_by_name
    }
    splits: Splits = {split: [] for split in (*default_splits, *recorded)}
    for split, cases in default_splits.items():
        for case in cases:
            splits[split_by_name.get(case["name"]) or split_by_patient.get(case["patient"], split)].append(case)
    for split, cases in splits.items():  # Batches depend on the order, so that is restored too.
        position = {name: index for index, name in enumerate(recorded.get(split, ()))}
        cases.sort(key=lambda case: position.get(case["name"], len(position)))
    return splits if splits["val"] else draw_validation_split(splits, split_by_patient, seed)


def draw_validation_split(splits: Splits, excluded_patients: Container[str], seed: int) -> Splits:
    """Return `splits` with a new validation split, from the training patients that are not `excluded_patients`."""
    drawn: Splits = splits | {"val": []}
    patients = _shuffle_patients((case for case in splits["train"] if case["patient"] not in excluded_patients), seed)
    _move_patients(drawn, "val", _take_fraction(patients, VALIDATION_FRACTION) or patients)
    return drawn
