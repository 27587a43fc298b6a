"""What an evaluation scored, and whether a paper's figures are for the same data."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from ..bundle.config import read_config
from ..labels import SYNAPSE_LABELS, Labels, normalize_label_name
from ..settings import Settings
from ..utils.hashing import compute_file_hash

PREDICTOR_KEYS = ("model", "bundle", "weights", "weights_sha256", "predictions")


def describe_weights(path: Path, settings: Settings) -> dict[str, Any]:
    """Return the provenance of the weights at `path`. "bundle" is the name of the bundle or run that contains them."""
    bundle = path.absolute().parent.parent
    has_metadata = (bundle / "configs" / "metadata.json").is_file()
    return {
        "model": " ".join(filter(None, (settings.network, settings.variant))),
        "bundle": read_config(bundle, "metadata.json").get("name") if has_metadata else None,
        "weights": path.name,
        "weights_sha256": compute_file_hash(path),
    }


def build_provenance(predictor: Mapping[str, Any], cases: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the "provenance" of `scores.json`.

    Args:
        predictor: The known values of PREDICTOR_KEYS.
        cases: The scored cases, as `Cases.select` returns them.
    """
    directories = {Path(case["image"]).absolute().parent for case in cases}
    common_ancestors = set.intersection(*({directory, *directory.parents} for directory in directories))
    splits = {case.get("split") for case in cases}
    return {
        **{key: predictor.get(key) for key in PREDICTOR_KEYS},
        "dataset": cases[0].get("dataset"),
        "image_directory": max(map(str, common_ancestors), key=len, default=None),
        "split": splits.pop() if len(splits) == 1 else "all",
        "excluded_count": cases[0].get("excluded_count", 0),
        "date": datetime.now().astimezone().isoformat(timespec="seconds"),
    }


def matches_paper(paper: Mapping[str, Any], dataset: str | None, labels: Labels) -> bool:
    """Return whether the figures in `paper` are for `dataset`, a layout's name, and for `labels`.

    Either name may have a qualifier: "Synapse (BTCV)", "ISIC 2017, by the challenge's winner".
    """
    paper_dataset, scored_dataset = (re.split(r",| \(", name or "")[0] for name in (paper.get("on"), dataset))
    if not paper_dataset or paper_dataset != scored_dataset:
        return False
    if paper_dataset == "Synapse":
        return set(map(normalize_label_name, labels)) == set(map(normalize_label_name, SYNAPSE_LABELS))
    return len(labels) == 1  # The other published datasets annotate one structure.
