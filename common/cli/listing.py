"""The text of `edgeseg list`. It reads only JSON files, so it needs no torch."""

from importlib.util import find_spec
from pathlib import Path

from ..bundle.config import read_bundle_settings, read_config
from ..bundle.paths import get_metadata_path, get_weights_path

BASE_CONFIGS = ("metadata", "train", "evaluate", "inference")


def describe_bundle(bundle: Path) -> str:
    """Return a bundle's name and task, and a line each for its labels, weights, their terms and its overlays."""
    metadata, weights = read_config(bundle, "metadata.json"), get_weights_path(bundle)
    settings = read_bundle_settings(bundle, weights if get_metadata_path(weights).is_file() else None)
    fields = {
        "labels": ", ".join(f"{name}={label_id}" for name, label_id in settings.labels.items()),
        "weights": describe_weights(weights),
    }
    if weights.is_file() or weights.with_suffix(".onnx").is_file():
        fields["terms"] = metadata.get("weights_license", "not stated: see docs/data_license.txt in the bundle")
    overlays = sorted(path.stem for path in bundle.glob("configs/*.json") if path.stem not in BASE_CONFIGS)
    fields["overlays"] = ", ".join(overlays) or "none"
    lines = [f"  {name + ':':<10}{value}" for name, value in fields.items()]
    return "\n".join([f"{bundle.name}: {metadata['task']}", *lines])


def describe_weights(weights: Path) -> str:
    """Say whether this install can run the bundle: without torch, `predict` runs the ONNX file."""
    has_torch = find_spec("torch") is not None
    if (weights if has_torch else weights.with_suffix(".onnx")).is_file():
        return "included"
    if weights.is_file():
        return "included, but they need PyTorch, which is not installed"
    return "included as ONNX only" if weights.with_suffix(".onnx").is_file() else "none"
