"""A bundle's weights as one ONNX file, checked against torch before it is written."""

import copy
import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnx
import PIL.Image
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import nn

from ..acceleration.registry import get_acceleration
from ..bundle.config import read_bundle_settings
from ..bundle.input_description import describe_volume_steps
from ..bundle.metadata import read_weights_metadata
from ..bundle.network import build_network
from ..bundle.paths import get_weights_path
from ..bundle.weights import load_weights
from ..errors import InputError
from ..inference.runners.onnx_runner import OnnxRunner, list_output_names
from ..inference.segmenter import is_onnx, validate_standard_transforms
from ..inference.tensor_operations import logits_to_probabilities, preprocess_images, resize_logits
from ..inference.tiling import TILE_OVERLAP
from ..metadata import WeightsMetadata
from ..settings import Settings
from ..utils.atomic import atomic_write
from ..utils.hashing import compute_file_hash
from .onnx_wrapper import OnnxExportWrapper
from .quantization import Quantizer

OPSET = 20  # the first with Gelu
PROBABILITY_TOLERANCE = 0.02


def export_onnx(bundle: Path, weights: Path | None, output: Path, data: Path | None) -> None:
    """Write `output`, in int8 if there is `data` to calibrate and check it on."""
    if not is_onnx(output) or output.is_dir():
        raise InputError(f"{output} cannot be the output: name a file that ends in .onnx")
    validate_standard_transforms(bundle)
    weights = weights or get_weights_path(bundle)
    read_weights_metadata(weights)
    settings = read_bundle_settings(bundle, weights)
    network = load_weights(build_network(bundle, settings), weights, settings)
    if data is not None and not get_acceleration(network).benefits_from_low_precision:
        raise InputError(f"int8 does not speed up {settings.network}, whose time goes to its scans: leave out --int8")
    quantizer = None if data is None else Quantizer(data, settings, weights)
    model = convert_to_onnx(copy.deepcopy(network), settings)
    onnx.helper.set_model_props(model, build_onnx_metadata(settings) | {"weights_sha256": compute_file_hash(weights)})
    with atomic_write(output) as temporary_path:
        temporary_path.write_bytes(model.SerializeToString())
        validate_onnx_outputs(OnnxRunner(temporary_path), network, settings)
        if quantizer is not None:
            temporary_path.write_bytes(quantizer.quantize(temporary_path))


def has_fixed_input_size(settings: Settings) -> bool:
    """Return whether the input is always one tile of the image. A resampled image gives tiles of other sizes."""
    return settings.tile is not None and settings.pixel_size is None and not settings.has_objects


def create_example_input(settings: Settings) -> tuple[torch.Tensor, list[str]]:
    """An input, and the names of its leading axes that may have any size."""
    if settings.kind == "ct" and settings.in_channels > 1:
        return torch.zeros(2, settings.in_channels, 70, 90), ["slices", "", "height", "width"]
    if settings.kind == "ct":
        return torch.zeros(2, 70, 90), ["slices", "height", "width"]
    if has_fixed_input_size(settings):
        assert settings.tile is not None
        return torch.zeros(settings.tile, settings.tile, 3, dtype=torch.uint8), []
    prefix = "" if settings.tile is None else "tile_"
    return torch.zeros(70, 90, 3, dtype=torch.uint8), [prefix + "height", prefix + "width"]


def convert_to_onnx(network: nn.Module, settings: Settings) -> onnx.ModelProto:
    """Rewrites `network` on the way."""
    network = get_acceleration(network).for_onnx(network)
    image, free_axes = create_example_input(settings)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):  # of deprecations within torch
        program = torch.onnx.export(
            OnnxExportWrapper(network, settings).eval().requires_grad_(False),
            (image,),
            input_names=["image"],
            output_names=list_output_names(settings),
            dynamic_shapes=[{axis: name for axis, name in enumerate(free_axes) if name}],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    ClearMetadataAndDocStringPass()(program.model)  # Stack traces, with this machine's paths, are half of the file.
    return program.model_proto


def build_onnx_metadata(settings: Settings) -> dict[str, str]:
    """The metadata. `settings` is for edgeseg, and leaves out the split, whose case names may identify patients."""
    metadata = {
        "settings": json.dumps(WeightsMetadata(settings).to_json()),
        "labels": json.dumps({"background": 0} | settings.labels),
        "orientation": "uint8 RGB (height, width, 3), the way up that a viewer shows it",
    }
    if settings.kind == "ct":
        axes = "slices" if settings.in_channels == 1 else f"slices, {settings.in_channels}"
        metadata["orientation"] = (
            f"float32 Hounsfield units ({axes}, height, width) of axial slices; height runs to the patient's left and "
            "width to posterior; the file clips, scales and resizes them itself, after the other steps of: "
        ) + " ".join(describe_volume_steps(settings))
    if settings.tile is not None:
        metadata["tiling"] = json.dumps({"tile": settings.tile, "overlap": TILE_OVERLAP})
    if settings.pixel_size is not None:
        metadata["pixel_size"] = json.dumps(settings.pixel_size)
    return metadata


def generate_test_inputs(settings: Settings) -> list[np.ndarray]:
    """(B, H, W, C) batches of smooth blobs: at the network's size, smaller, larger, and of one pixel."""
    rng, size = np.random.default_rng(0), settings.image_size
    shapes = [(1, size, size), (3, size // 2 + 1, size - 5), (1, 2 * size + 3, 3 * size // 2), (1, 1, 1)]
    if settings.tile is not None and has_fixed_input_size(settings):
        shapes = [(3, settings.tile, settings.tile)]
    batches = []
    for count, height, width in shapes:
        coarse = rng.integers(256, size=(count, 6, 6, 3), dtype=np.uint8)
        batch = np.array([PIL.Image.fromarray(image).resize((width, height)) for image in coarse])
        if settings.window is not None:  # past both ends of the window
            low, high = settings.window
            batch = low + (batch[..., np.arange(settings.in_channels) % 3].astype(np.float32) - 64) / 128 * (high - low)
        batches.append(batch)
    return batches


@torch.inference_mode()
def validate_onnx_outputs(runner: OnnxRunner, network: nn.Module, settings: Settings) -> None:
    """The two resize bytes with different rounding, so a class may differ where two are all but tied."""
    for images in generate_test_inputs(settings):
        logits = network(preprocess_images(torch.from_numpy(images), settings))
        logits, distances = logits[:, : settings.class_channels], logits[:, -1].sigmoid().numpy()
        outputs = runner.run(images)
        error = np.abs(outputs[1] - logits_to_probabilities(logits).numpy()).max(1)
        if settings.has_objects:
            error = np.maximum(error, np.abs(outputs[2] - distances))
        expected = logits_to_probabilities(resize_logits(logits, images.shape[1:3])).numpy()
        shortfall = expected.max(1) - np.take_along_axis(expected, runner.compute_classes(images)[:, None], 1)[:, 0]
        if (wrong := max(np.mean(gap > PROBABILITY_TOLERANCE) for gap in (error, shortfall))) > 0.001:
            raise InputError(
                f"the exported network differs from PyTorch's in {wrong:.1%} of the pixels of a "
                f"{images.shape[1]}x{images.shape[2]} input, so nothing was written: "
                "look in the network for code that is random or that depends on its input's values"
            )
