"""Runs an exported file in ONNX Runtime, without torch."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...labels import build_class_table
from ...metadata import WeightsMetadata
from ...settings import Settings
from ...utils.cpu_count import get_usable_cpu_count
from ...utils.hashing import compute_file_hash
from .base import Runner, map_values, resize_pixels, validate_finite

# ONNX Runtime reports its use to Microsoft unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def create_session(path: Path) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_usable_cpu_count()
    options.enable_mem_pattern = False  # It would allocate every buffer a second time, and is no faster.
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def list_output_names(settings: Settings) -> list[str]:
    return ["mask", "scores"] + ["distances"] * settings.has_objects


class OnnxRunner(Runner):
    """A file that `edgeseg export` wrote, with the settings from its metadata."""

    batch_size = 1  # ONNX Runtime gains nothing from more

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"no ONNX file at {path}: write one with `edgeseg export`, where PyTorch is installed")
        self.path = path
        try:
            self.session = create_session(path)
        except ImportError:
            raise
        except Exception as error:
            reason = " ".join(str(error).split())
            raise InputError(f"{path} is truncated, or is not an ONNX model: copy it again ({reason})") from error
        self.metadata: dict[str, str] = self.session.get_modelmeta().custom_metadata_map
        if "settings" not in self.metadata:
            raise InputError(f"{path} has no metadata of its settings: use a file that `edgeseg export` wrote")
        self.settings = WeightsMetadata.from_json(self.metadata["settings"], path).settings
        self._class_of_id = np.array(build_class_table(self.settings.labels), np.uint8)

    def require_export_of(self, weights: Path) -> None:
        if self.metadata.get("weights_sha256") != compute_file_hash(weights):
            raise InputError(
                f"{self.path} is stale: it was exported from other weights than {weights}. "
                "Write it again with `edgeseg export`, where PyTorch is installed"
            )

    def build_inputs(self, images: np.ndarray) -> list[dict[str, np.ndarray]]:
        """The file's inputs for a (B, H, W, C) batch: all slices of a CT at once, or one image at a time."""
        if self.settings.kind != "ct":
            return [{"image": image} for image in images]
        return [{"image": images[..., 0] if self.settings.in_channels == 1 else np.moveaxis(images, 3, 1)}]

    def run(self, images: np.ndarray) -> list[np.ndarray]:
        """The file's outputs: (B, H, W) label ids, (B, classes, size, size) probabilities, and any distances."""
        results = [self.session.run(list_output_names(self.settings), inputs) for inputs in self.build_inputs(images)]
        outputs = results[0] if self.settings.kind == "ct" else list(map(np.stack, zip(*results, strict=True)))
        validate_finite(all(np.isfinite(output.sum()) for output in outputs[1:]))
        return outputs

    def compute_classes(self, images: np.ndarray) -> np.ndarray:
        return map_values(self.run(images)[0], self._class_of_id)

    def compute_logits(self, images: np.ndarray) -> np.ndarray:
        """The logits less a shift that all classes at a pixel share, which no blend or decision can see."""
        _, scores, *distances = self.run(images)
        logs = np.log(scores.clip(np.finfo(np.float32).tiny))
        if self.settings.class_channels == 1:
            logs = logs[:, 1:] - logs[:, :1]
        if distances:
            bounded = distances[0].clip(np.finfo(np.float32).tiny, 1 - np.finfo(np.float32).epsneg)
            logs = np.concatenate([logs, (np.log(bounded) - np.log1p(-bounded))[:, None]], axis=1)
        height, width = images.shape[1:3]
        resized = np.empty((*logs.shape[:2], height, width), np.float32)
        for plane in np.ndindex(logs.shape[:2]):
            resized[plane] = resize_pixels(logs[plane], height, width)
        return resized
