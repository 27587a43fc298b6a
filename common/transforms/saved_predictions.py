"""The MONAI transform that reads a saved mask as the prediction to score."""

import filecmp
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform

from ..data.layouts.pairing import list_named_masks
from ..errors import InputError
from ..io.instances import read_instances, read_predicted_instances
from ..io.masks import read_mask
from ..io.paths import MASK_SUFFIX, get_extension, get_stem
from ..reporting.csv_table import format_cell
from ..reporting.measurements import MeasurementTable
from ..settings import Settings
from ..utils.text import normalize_name
from .reading import Data, to_image

PREDICTION_SUFFIX = re.compile(r"[_-](seg|pred|prediction)$", re.IGNORECASE)
INSTANCES_SUFFIX = "_instances"


def index_masks(directory: Path, kind: str) -> dict[str, list[Path]]:
    """Return the masks in `directory` by normalized stem, with and without a suffix such as `_seg`."""
    masks = defaultdict(list)
    for path, stem in list_named_masks(directory, kind).items():
        for name in {stem, MASK_SUFFIX.sub("", stem), PREDICTION_SUFFIX.sub("", stem)}:
            masks[normalize_name(name)].append(path)
    return dict(masks)


def has_equal_content(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


class ReadPredictiond(MapTransform):
    """Reads a case's saved mask into `pred`, and sets `predictions_directory`.

    The mask is the one that `measurements.csv` lists for the image, or else the one named after the case.
    With one label, an id image NAME_instances.tif sets `pred.meta["instances"]`, and `instances` from `label`.

    Args:
        settings: The masks hold the ids of `settings.labels`.
        folder: The directory of masks, written by `predict` or by another tool.
    """

    def __init__(self, settings: Settings, folder: str) -> None:
        super().__init__("pred")
        self.settings, self.directory = settings, Path(str(folder))
        if not self.directory.is_dir():
            raise InputError(f"predictions: expected a directory of masks, found none at {folder}")
        self.masks_by_name = index_masks(self.directory, settings.kind)
        paths = {format_cell(path.name): path for path in self.directory.iterdir()}  # as the table escapes names
        self.inputs_by_mask = {
            paths.get(row["mask"], self.directory / row["mask"]): Path(row["input"])
            for row in MeasurementTable(self.directory).read()
        }
        self.masks_by_input = {source.resolve(): mask for mask, source in self.inputs_by_mask.items()}
        self.images_by_matched_mask: dict[Path, Path] = {}

    def __call__(self, data: Data) -> Data:
        image_path = Path(data["image"].meta["filename_or_obj"])
        mask_path = self.masks_by_input.get(image_path.resolve())
        if mask_path is None:
            mask_path = self.find_named_mask(data.get("name", get_stem(image_path)), image_path)
            self.validate_match(mask_path, image_path)
        image, labels = to_image(data["image"]), self.settings.labels
        mask = read_mask(mask_path, image, labels)
        prediction = MetaTensor(torch.from_numpy(np.require(mask, requirements=["C", "W"]))[None])
        if instances_path := self.find_instances(mask_path):
            prediction.meta["instances"] = read_predicted_instances(instances_path, image, labels)
            if "instances" not in data:
                label = data["label"]
                reference = read_instances(label.meta["filename_or_obj"], image, labels, np.asarray(label)[0])
                data = {**data, "instances": torch.from_numpy(reference)[None]}
        return {**data, "pred": prediction, "predictions_directory": str(self.directory.absolute())}

    def find_instances(self, mask_path: Path) -> Path | None:
        if self.settings.kind != "picture" or len(self.settings.labels) > 1:
            return None
        stem = PREDICTION_SUFFIX.sub("", get_stem(mask_path)).removesuffix(INSTANCES_SUFFIX)
        paths = self.masks_by_name.get(normalize_name(stem + INSTANCES_SUFFIX), [])
        return next((path for path in paths if get_extension(path) in (".tif", ".tiff", ".png")), None)

    def find_named_mask(self, case_name: str, image_path: Path) -> Path:
        """Return the one mask that is named after the case or, failing that, after its image."""
        stem = get_stem(image_path)
        candidates = self.list_candidates(case_name, image_path) or self.list_candidates(stem, image_path)
        if not candidates and len(self.settings.labels) == 1:
            candidates = self.masks_by_name.get(normalize_name(case_name + INSTANCES_SUFFIX), [])
        if not candidates:
            example = f"{case_name}_seg{'.png' if self.settings.kind == 'picture' else '.nii.gz'}"
            raise InputError(
                f"{self.directory} has no prediction for case {case_name}: expected a mask named after the case, "
                f"such as {example}"
            )
        if len(candidates) > 1:
            raise InputError(
                f"{self.directory}: the prediction for case {case_name} is ambiguous. Expected one mask, found "
                f"{', '.join(path.name for path in candidates)}. Move the others out of the directory."
            )
        return candidates[0]

    def list_candidates(self, name: str, image_path: Path) -> list[Path]:
        paths = []
        for path in self.masks_by_name.get(normalize_name(name), []):
            # A directory holds a file for each label, or NAME_seg as MONAI's SaveImage writes it.
            nested = index_masks(path, self.settings.kind).get(normalize_name(name)) if path.is_dir() else None
            paths += nested or [path]
        if self.directory.samefile(image_path.parent):  # Other names there are the image's or its reference mask's.
            paths = [
                path for path in paths if PREDICTION_SUFFIX.search(get_stem(path)) and path.name != image_path.name
            ]
        if len(paths) == 1:
            return paths
        # Tools also leave a copy of the image beside its mask, or as nnU-Net does, probabilities in an .npz file.
        return [path for path in paths if get_extension(path) != ".npz" and not has_equal_content(path, image_path)]

    def validate_match(self, mask_path: Path, image_path: Path) -> None:
        """Reject a mask that belongs to another image with the same name."""
        source = self.inputs_by_mask.get(mask_path)
        if source and source.name == image_path.name and source.is_file() and not has_equal_content(source, image_path):
            raise InputError(f"{mask_path} is the mask of {source}, not of {image_path}: check --split")
        other_image = self.images_by_matched_mask.setdefault(mask_path, image_path)
        if other_image != image_path:
            raise InputError(
                f"{mask_path} is ambiguous: its name matches both {other_image} and {image_path}. "
                "Name each mask after its case, or evaluate one --split at a time."
            )
