"""Paths inside a bundle or run directory."""

import os
from pathlib import Path

from ..errors import InputError
from ..utils.package import BUNDLES_DIRECTORY


def get_metadata_path(weights: Path) -> Path:
    return weights.with_suffix(".json")


WEIGHTS_NAME = "model.pt"


def find_bundle(bundle: str | Path) -> Path:
    """The directory of a bundle that is given as a directory or by name."""
    for directory in (Path(bundle), BUNDLES_DIRECTORY / bundle):
        if is_bundle(directory):
            return directory.resolve()
    names = sorted(path.parents[1].name for path in BUNDLES_DIRECTORY.glob("*/configs/inference.json"))
    raise InputError(f"no bundle named {bundle}: give a bundle's directory, or one of {', '.join(names)}")


def validate_run_directory(directory: Path, resume: bool, marker_name: str = "eval") -> None:
    """A run may start in a directory that holds no more than a failed start leaves, or resume in its own."""
    contents = {path.name for path in directory.iterdir()} if directory.exists() else set()
    if contents - {"eval", "phantoms"} and not (resume and marker_name in contents):
        raise InputError(f"{directory} is not empty: choose another directory, or add --resume to continue a run there")


def get_weights_path(bundle: Path) -> Path:
    return bundle / "models" / WEIGHTS_NAME


def resolve_weights(weights: str | os.PathLike[str]) -> Path:
    """Return the weights file that `weights` names: a file, a bundle or run directory, or a bundle's name."""
    path = Path(weights)
    bundles = [] if path.is_file() else [path, BUNDLES_DIRECTORY / path]
    return next((get_weights_path(bundle) for bundle in bundles if is_bundle(bundle)), path)


def is_bundle(directory: Path) -> bool:
    return (directory / "configs" / "inference.json").is_file()
