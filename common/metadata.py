"""The metadata stored with every weights file: its settings and the data split that it was trained with."""

import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from .errors import InputError
from .settings import Settings

FORMAT_VERSION = 2


@dataclass
class WeightsMetadata:
    """Format 2 only added fields, so a format 1 file is read with their defaults.

    Attributes:
        settings: What the weights must be run with.
        split: The case names in each split, for the user to read.
        digests: Space-separated hashes of each case's name and file. They identify the cases of format 1 weights.
        arguments: The network's arguments, besides those that `settings` give.
        fingerprints: The encoded fingerprints of each split's images, through which the split applies to a dataset.
        inherited_fingerprints: Those of further images that fine-tuning ancestors and teachers were trained on.
        ignore_id: The id of ignored pixels in the dataset's masks, if `--labels` declared one.
    """

    settings: Settings
    split: dict[str, list[str]] = field(default_factory=dict)
    digests: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    fingerprints: dict[str, str] = field(default_factory=dict)
    inherited_fingerprints: str = ""
    ignore_id: int | None = None

    def anonymize(self) -> Self:
        """Return a copy that holds no case name and no hash of one, for packing and export."""
        return replace(self, split={}, digests="")

    def to_json(self) -> dict[str, Any]:
        values = asdict(self)
        return {"format": FORMAT_VERSION, **values.pop("settings"), **values}

    @classmethod
    def from_json(cls, text: str | bytes, source: Path) -> Self:
        try:
            values = json.loads(text)
            validate_format_version(values.pop("format"), source)
            own_values = {item.name: values.pop(item.name) for item in fields(cls) if item.name in values}
            return cls(Settings(**values), **own_values)
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{source} is not weights metadata ({error!r}): restore it from its run") from error


def validate_format_version(version: int, source: Path) -> None:
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{source} has format {version}, and this edgeseg reads formats 1 to {FORMAT_VERSION}: upgrade edgeseg"
        )
