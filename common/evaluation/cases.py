"""The case lists that configs train on and score."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..bundle.metadata import read_weights_metadata
from ..data.cases import Case, Dataset, compute_case_digest, declare_ignore_id, split_ignore_label
from ..data.checks import DatasetReport, build_dataset_report, check_anatomy, check_background
from ..data.fingerprints import decode_fingerprints, encode_fingerprints
from ..data.inspection import Contents, inspect_cases
from ..data.layouts.detection import find_dataset, require_dataset_directory
from ..data.leaks import encode_split_fingerprints, find_seen_cases, match_recorded_split, remove_leaks
from ..data.splits import SplitNames, Splits, draw_validation_split, get_split_names, split_dataset
from ..errors import InputError
from ..labels import format_labels, parse_labels
from ..metadata import WeightsMetadata
from ..settings import Settings

logger = logging.getLogger(__name__)


def match_digests(metadata: WeightsMetadata, dataset: Dataset) -> SplitNames:
    """Return the split in `metadata`, restricted to the cases that `dataset` holds with the same name and file."""
    digests = set(metadata.digests.split())
    unchanged = {case["name"] for case in dataset.cases if compute_case_digest(case) in digests} if digests else set()
    return {split: [name for name in names if name in unchanged] for split, names in metadata.split.items()}


def add_fingerprints(metadata: WeightsMetadata, dataset_dir: str | Path | Dataset) -> WeightsMetadata:
    """Return format 1 `metadata` with the fingerprints of its cases that are unchanged in `dataset_dir`.

    Metadata that have fingerprints, or none of whose cases are there, are returned as they are.
    """
    if metadata.fingerprints or not metadata.digests:
        return metadata
    settings = metadata.settings
    dataset = dataset_dir if isinstance(dataset_dir, Dataset) else find_dataset(dataset_dir, settings.kind)
    split = match_digests(metadata, dataset)
    if not (names := {name for part in split.values() for name in part}):
        return metadata
    contents = inspect_cases((case for case in dataset.cases if case["name"] in names), settings.kind, settings.labels)
    return replace(metadata, fingerprints=encode_split_fingerprints(split, contents))


def list_trained_fingerprints(metadata: WeightsMetadata) -> list[bytes]:
    """Return the fingerprints of the images that the weights, their ancestors and their teachers were trained on."""
    texts = metadata.fingerprints.get("train", ""), metadata.inherited_fingerprints
    return [fingerprint for text in texts for fingerprint in decode_fingerprints(text)]


class Cases:
    """A dataset's splits, following the split stored with `weights`. Nothing is read until it is needed.

    Args:
        dataset_dir: The dataset's directory, or None where the config lists its cases itself.
        settings: The model's settings, which give the image kind and the labels.
        weights: The weights to score or fine-tune. Images that they were trained on are never held-out cases.
        fold: The cross-validation fold to validate on, in place of the weights' split.
        split_seed: The seed of a drawn validation split and of the folds.
        ignore_id: The id of ignored pixels in the masks, if dataset.json does not declare it.
        pixel_size: The µm per pixel of every image, in place of what its file records.
    """

    def __init__(
        self,
        dataset_dir: str | None,
        settings: Settings,
        weights: str | None = None,
        fold: int | None = None,
        split_seed: int = 0,
        ignore_id: int | None = None,
        pixel_size: float | None = None,
    ) -> None:
        settings.validate_pixel_size(pixel_size)
        self.pixel_size = pixel_size
        self.dataset_dir, self.settings, self.weights = dataset_dir, settings, weights
        self.fold, self.split_seed, self.ignore_id = fold, split_seed, ignore_id
        self.has_weights = weights is not None and Path(str(weights)).is_file()
        self.resumed_split: SplitNames | None = None  # set from a checkpoint, before any case is requested
        self.teacher_fingerprints: list[bytes] = []

    @cached_property
    def dataset(self) -> Dataset:
        dataset = find_dataset(require_dataset_directory(self.dataset_dir), self.settings.kind)
        if self.ignore_id is not None:
            declare_ignore_id(dataset, self.settings.labels, self.ignore_id)
        if self.pixel_size is not None:
            for case in dataset.cases:
                case["pixel_size"] = self.pixel_size
        return dataset

    @cached_property
    def metadata(self) -> WeightsMetadata:
        return self.read_metadata(Path(str(self.weights))) if self.has_weights else WeightsMetadata(self.settings)

    def read_metadata(self, weights: Path) -> WeightsMetadata:
        metadata = read_weights_metadata(weights)
        if self.dataset_dir is not None:
            metadata = add_fingerprints(metadata, self.dataset)
        if metadata.digests and not metadata.fingerprints:
            logger.warning(
                "%s has format 1, which identifies training images only by their unchanged files, so copies of them "
                "cannot be excluded here. `edgeseg pack` adds fingerprints while the run's dataset exists.",
                weights,
            )
        return metadata

    @cached_property
    def contents(self) -> Contents:
        contents = inspect_cases(self.dataset.cases, self.settings.kind, self.settings.labels)
        stored_id, fingerprints = self.metadata.ignore_id, self.metadata.fingerprints
        # In another dataset's masks, the id that the run ignored may mark a structure.
        if stored_id and self.ignore_id is None and match_recorded_split(self.dataset.splits, contents, fingerprints):
            self.ignore_id = stored_id
            declare_ignore_id(self.dataset, self.metadata.settings.labels, stored_id)
            return inspect_cases(self.dataset.cases, self.settings.kind, self.settings.labels)
        return contents

    @cached_property
    def own_splits(self) -> Splits:
        """The splits that the dataset has without weights."""
        return split_dataset(self.dataset, self.split_seed, self.fold)

    @cached_property
    def recorded_split(self) -> SplitNames | None:
        if self.fold is not None or not self.metadata.fingerprints:
            return None
        return match_recorded_split(self.own_splits, self.contents, self.metadata.fingerprints)

    @cached_property
    def splits(self) -> Splits:
        if self.resumed_split is not None:
            by_name = {case["name"]: case for case in self.dataset.cases}
            return {split: [by_name[name] for name in names] for split, names in self.resumed_split.items()}
        if self.recorded_split is None:
            return self.own_splits
        return split_dataset(self.dataset, self.split_seed, recorded=self.recorded_split)

    @cached_property
    def report(self) -> DatasetReport:
        """The checked splits of a training run."""
        splits, trained = self.splits, list_trained_fingerprints(self.metadata)
        is_resumed = self.resumed_split is not None
        seen = find_seen_cases(self.dataset, self.contents, trained)
        if self.fold is None and not is_resumed and seen and all(case["name"] in seen for case in splits["val"]):
            patients = {case["patient"] for case in self.dataset.cases if case["name"] in seen}
            drawn = draw_validation_split(splits, patients, self.split_seed)
            if drawn["train"] and drawn["val"]:
                logger.warning("The initial weights were trained on every validation case, so others are drawn.")
                splits = drawn
        splits = splits | {"val": self.exclude_from_validation(splits, seen)}
        report = build_dataset_report(self.dataset, splits, self.contents, self.settings.labels, is_resumed)
        self.raise_problems(report.problems)
        logger.info("%s", report)
        self.log_assumed_pixel_size(report.splits["train"])
        return report

    def log_assumed_pixel_size(self, cases: list[Case]) -> None:
        unknown_count = sum(self.contents[case["name"]].pixel_size is None for case in cases)
        if self.settings.pixel_size is not None and unknown_count:
            logger.warning(
                "%d of %d training images record no pixel size. Assuming %g µm, which the weights will record, and to "
                "which predict will resample. If it differs, give --pixel-size, or --set pixel_size=null if unknown.",
                unknown_count,
                len(cases),
                self.settings.pixel_size,
            )

    def exclude_from_validation(self, splits: Splits, seen: set[str]) -> list[Case]:
        """Return the validation cases whose names are not in `seen`, or all if none would be left."""
        if self.resumed_split is not None or splits["val"] == splits["train"]:
            return splits["val"]
        unseen = [case for case in splits["val"] if case["name"] not in seen]
        if count := len(splits["val"]) - len(unseen):
            outcome = "Validation excludes them" if unseen else "No other is left, so validation overstates accuracy"
            logger.warning(
                "The initial weights or the teacher were trained on %d validation cases. %s.", count, outcome
            )
        return unseen or splits["val"]

    def add_teacher(self, metadata: WeightsMetadata) -> None:
        """Exclude the teacher's training images from validation, and store them with the student's weights."""
        self.teacher_fingerprints += list_trained_fingerprints(metadata)
        if self.dataset_dir is not None:
            seen = find_seen_cases(self.dataset, self.contents, self.teacher_fingerprints)
            self.report.splits["val"] = self.exclude_from_validation(self.report.splits, seen)

    def build_metadata(self, arguments: dict[str, Any], listed: dict[str, Sequence[Any]]) -> WeightsMetadata:
        """Return the metadata of weights trained on these cases, or without `dataset_dir` on the `listed` ones."""
        if self.dataset_dir is None:
            metadata = WeightsMetadata(self.settings, fingerprints=self.fingerprint_listed_cases(listed))
        else:
            names, digests = get_split_names(self.report.splits), " ".join(map(compute_case_digest, self.dataset.cases))
            fingerprints = encode_split_fingerprints(names, self.contents)
            metadata = WeightsMetadata(self.settings, names, digests, fingerprints=fingerprints)
        own = set(list_trained_fingerprints(metadata))
        inherited = dict.fromkeys(list_trained_fingerprints(self.metadata) + self.teacher_fingerprints)
        encoded = encode_fingerprints(fingerprint for fingerprint in inherited if fingerprint not in own)
        return replace(metadata, arguments=arguments, inherited_fingerprints=encoded, ignore_id=self.ignore_id)

    def fingerprint_listed_cases(self, listed: dict[str, Sequence[Any]]) -> dict[str, str]:
        """Fingerprint the cases that a config lists itself, as MONAI Label does, where they are files."""
        splits: Splits = {split: [] for split in listed}
        for split, items in listed.items():
            for index, item in enumerate(items):
                if isinstance(item, dict) and all(isinstance(item.get(key), str | Path) for key in ("image", "label")):
                    case: Any = item | {"name": f"{split} {index}"}
                    splits[split].append(case)
        cases = [case for part in splits.values() for case in part]
        contents = inspect_cases(cases, self.settings.kind, self.settings.labels)
        if problems := check_background(splits["train"], contents, self.settings.labels):
            raise InputError(problems[0])
        return encode_split_fingerprints(get_split_names(splits), contents) if cases else {}

    def raise_problems(self, problems: list[str]) -> None:
        if problems:
            raise InputError("\n  ".join([f"{self.dataset_dir} cannot be used:", *problems]))

    def checked(self, split: str) -> list[Case]:
        """Return a training run's cases: none without a dataset, since MONAI's property check gives no data."""
        return [] if self.dataset_dir is None else self.report.splits[split]

    def select(self, split: str) -> list[Case]:
        """Return the cases to score. Only "train" and "all" include those that the weights were trained on."""
        self.raise_problems(self.dataset.problems)
        if split == "all":
            cases, excluded_count = (
                list({case["name"]: case for part in self.splits.values() for case in part}.values()),
                0,
            )
        elif not (self.splits.get(split) or self.own_splits.get(split)):
            found = ", ".join([name for name, cases in self.splits.items() if cases] + ["all"])
            raise InputError(f"{self.dataset_dir} has no {split} split: choose --split from {found}")
        elif split == "train":
            cases, excluded_count = self.splits[split], 0
        else:
            cases, excluded_count = self.select_held_out(split)
        if not cases:
            raise InputError(f"the weights' split puts no case of {self.dataset_dir} in {split}: use --split all")
        for case in cases:
            case.update({"dataset": self.dataset.layout, "split": split, "excluded_count": excluded_count})
        return cases

    def select_held_out(self, split: str) -> tuple[list[Case], int]:
        """Return the cases of `split` that the weights were not trained on, and the number of the others."""
        if not (trained := list_trained_fingerprints(self.metadata)):
            return self.splits[split], 0
        splits = remove_leaks(self.dataset, self.splits, self.contents, [], [])
        stored_validation = decode_fingerprints(self.metadata.fingerprints.get("val", ""))
        validated_on_training = stored_validation and set(stored_validation) <= set(trained)
        if split == "val" and splits["val"] == splits["train"] and validated_on_training:
            logger.warning("The weights were validated on their training cases, so this score overstates accuracy.")
            return splits["val"], 0
        # The run's own validation split replaces the dataset's. Otherwise, cases that it moved to "train" count too.
        is_replaced = split == "val" and 0 < len(stored_validation) == len((self.recorded_split or {}).get("val", []))
        candidates = splits[split] + ([] if is_replaced else self.own_splits.get(split, []))
        excluded = {case["name"] for case in candidates} & find_seen_cases(self.dataset, self.contents, trained)
        cases = [case for case in splits[split] if case["name"] not in excluded]
        if excluded and not cases:
            raise InputError(
                f"the weights {self.weights} were trained on all {len(excluded)} {split} cases of {self.dataset_dir}, "
                "or on their patients, so none is left to score: use other data, or --split all to score them anyway"
            )
        if excluded:
            message = "Excluded %d of %d %s cases, because the weights were trained on the same image or patient."
            logger.warning(message, len(excluded), len(excluded) + len(cases), split)
        return cases, len(excluded)

    def scored_settings(self, labels: Any, with_weights: bool) -> Settings:
        """Return the settings with the labels to score: the weights' own, or for saved masks any that are named."""
        chosen, ignore_id = split_ignore_label(parse_labels(labels) if labels else {})
        trained = self.settings.labels
        if with_weights and chosen and (ignore_id is None or chosen != trained):
            raise InputError(
                "labels go with predictions: weights are scored on the labels they were trained with "
                f"({format_labels(trained)}), to which only an ignore label may be added"
            )
        is_trained = with_weights or self.has_weights
        scored_labels = chosen or (trained if is_trained else self.dataset.labels or trained)
        radius = self.settings.instance_radius if with_weights else None  # `ReadPredictiond` reads saved objects.
        scored = replace(self.settings, labels=scored_labels, instance_radius=radius)
        if ignore_id is not None:
            self.ignore_id = ignore_id
            declare_ignore_id(self.dataset, scored.labels, ignore_id)
        if scored.kind == "ct":
            is_read = scored.labels == trained and ignore_id is None
            contents = self.contents if is_read else inspect_cases(self.dataset.cases, scored.kind, scored.labels)
            self.raise_problems(check_anatomy(self.dataset, contents)[1])
        return scored
