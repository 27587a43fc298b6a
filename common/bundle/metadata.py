"""Reads the metadata stored beside or inside a weights file."""

from pathlib import Path
from typing import Any

from ..errors import InputError
from ..metadata import WeightsMetadata
from ..settings import Settings
from .paths import get_metadata_path


def read_weights_metadata(weights: Path) -> WeightsMetadata:
    """Read the metadata file beside `weights` or, if there is none, the copy embedded in `weights`."""
    if not weights.is_file():
        advice = "train with `edgeseg train`, or name a file with --weights"
        if weights.parent.parent.name.startswith("mambaulite"):
            advice += "; the bundle mambaulite_isic2017 comes with weights, which can also be fine-tuned"
        raise InputError(f"no weights file at {weights}: {advice}")
    if get_metadata_path(weights).is_file():
        return WeightsMetadata.from_json(get_metadata_path(weights).read_bytes(), get_metadata_path(weights))
    from .state_dict import read_embedded_metadata, read_state_dict

    metadata = read_embedded_metadata(read_state_dict(weights), weights)
    if metadata is None:
        raise InputError(
            f"{weights} has no metadata of the settings it was trained with: put its run's model.json beside it as "
            f"{get_metadata_path(weights).name}, or convert the EViT-UNet authors' checkpoint with "
            "`edgeseg import-weights`"
        )
    return metadata


def trained_settings(weights: str | Path | None = None, **defaults: Any) -> Settings:
    """Return the settings in the metadata of `weights`, or a bundle's defaults if there is no such file.

    Args:
        weights: The path of a weights file, which need not exist.
        **defaults: The bundle's values for the fields of `Settings`. The weights must have its `network` and `kind`.
    """
    bundle_settings = Settings(**defaults)
    if weights is None or not Path(str(weights)).is_file():
        return bundle_settings
    trained = read_weights_metadata(Path(str(weights))).settings
    if (trained.network, trained.kind) != (bundle_settings.network, bundle_settings.kind):
        raise InputError(
            f"the weights {weights} are for {trained.network} on {trained.kind} images, but this bundle runs "
            f"{bundle_settings.network} on {bundle_settings.kind} images: "
            "use the bundle or run directory that they were trained with"
        )
    return trained
