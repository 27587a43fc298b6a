"""The Python interface: a bundle as a function from image to mask."""

import hashlib
import os
import threading
from collections.abc import Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from .. import __version__
from ..bundle.config import get_configured_weights_path, read_bundle_settings, read_config
from ..bundle.metadata import read_weights_metadata
from ..bundle.paths import find_bundle, resolve_weights
from ..errors import InputError
from ..io.images import Image
from ..io.reading import convert_array_to_image, read_image
from ..io.scale import override_pixel_size
from ..settings import Settings
from ..utils.hashing import compute_file_hash
from .loading import load_runner
from .runners.base import Runner
from .runners.ensemble import combine_runners
from .scale_check import ScaleCheck
from .segmentation import Segmentation, compute_segmentation

PathLike = str | os.PathLike[str]
STANDARD_STEPS = {"preprocessing": ["ReadImaged"], "postprocessing": ["WriteMaskd"]}


class Segmenter:
    """Segments CT scans or images with a bundle's weights. One instance can serve several threads.

    Args:
        bundle: a bundle's name or directory, such as a training run, or an exported `.onnx` file.
        weights: a weights file in place of the bundle's `models/model.pt`, or several to average. Where torch
            is not installed, the default is `models/model.onnx`.
        device: such as "cpu" or "cuda:1". By default a GPU if there is one.
        flips: average over each image's four mirrorings.
        pixel_size: the µm per pixel of every 2D image, in place of what its file records.
    """

    def __init__(
        self,
        bundle: PathLike,
        weights: PathLike | Sequence[PathLike] | None = None,
        device: str | None = None,
        flips: bool = False,
        pixel_size: float | None = None,
    ) -> None:
        given = [weights] if isinstance(weights, str | os.PathLike) else weights
        files = [resolve_weights(file) for file in given or []]
        runners, members = zip(*load_runners(Path(bundle), files, device), strict=True)
        self.settings: Settings = members[0]
        if any(get_ensemble_key(member) != get_ensemble_key(self.settings) for member in members):
            raise InputError(
                "weights that are averaged must share their labels, tile size, pixel_size, instance_radius, "
                "field_of_view and slice_offsets, and with a field_of_view also their image_size and window"
            )
        self.settings.validate_pixel_size(pixel_size)
        self.pixel_size = None if pixel_size is None else float(pixel_size)
        self._scale_check = ScaleCheck()
        self._sources = select_model_files(Path(bundle), files), flips
        self._runner = combine_runners(runners, self.settings, flips)
        self._lock = threading.Lock()  # one call already uses every core

    @property
    def labels(self) -> dict[str, int]:
        """Each label's id in the masks."""
        return dict(self.settings.labels)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that decides a mask besides its input: the weights, their settings, options and version."""
        files, flips = self._sources
        description = [compute_file_hash(file) for file in files], self.settings, flips, self.pixel_size, __version__
        return hashlib.sha256(ascii(description).encode()).hexdigest()

    def __call__(
        self,
        image: PathLike | np.ndarray,
        affine: np.ndarray | None = None,
        series: str | None = None,
        pixel_size: float | None = None,
    ) -> np.ndarray:
        """The uint8 label ids, in the input's own axis order.

        Args:
            image: a file, a DICOM directory, a uint8 RGB (H, W, 3) or grey array, or a CT array in Hounsfield units.
            affine: for a CT array, the 4x4 map from its indices to RAS millimetres, as nibabel gives it.
            series: the UID or number of the series to read, where a DICOM directory holds several.
            pixel_size: the µm per pixel of this image, in place of the constructor's and the file's.
        """
        return self.segment_checked(self.apply_pixel_size(self._read_input(image, affine, series), pixel_size)).mask

    def segment_instances(self, image: PathLike | np.ndarray, pixel_size: float | None = None) -> np.ndarray:
        """Return int32 object ids (H, W): 0 for background, and the objects from 1 without gaps.

        Args:
            image: a file, or a uint8 RGB (H, W, 3) or grey array.
            pixel_size: the µm per pixel of this image, in place of the constructor's and the file's.
        """
        if not self.settings.has_objects:
            raise InputError(
                "these weights do not separate objects (their instance_radius is null): use weights that "
                "evitunet_monuseg or evitunet_glas trained with its default recipe and one label"
            )
        instances = self.segment_checked(self.apply_pixel_size(self._read_input(image), pixel_size)).instances
        assert instances is not None
        return instances

    def _read_input(
        self, image: PathLike | np.ndarray, affine: np.ndarray | None = None, series: str | None = None
    ) -> Image:
        if not isinstance(image, str | os.PathLike):
            return convert_array_to_image(np.asarray(image), self.settings.kind, affine)
        if affine is not None:
            raise InputError(f"{image} is read with its own geometry: `affine` is for arrays")
        return read_image(Path(image), self.settings.kind, series)

    def apply_pixel_size(self, image: Image, pixel_size: float | None = None) -> Image:
        """Return `image` with `pixel_size` or else the constructor's, if either is given."""
        self.settings.validate_pixel_size(pixel_size)
        return override_pixel_size(image, pixel_size or self.pixel_size)

    def segment(self, image: Image) -> np.ndarray:
        return self.compute_segmentation(self.apply_pixel_size(image)).mask

    def compute_segmentation(self, image: Image) -> Segmentation:
        """Return the mask and any ids in one pass, at `image.pixel_size` alone and without the scale check."""
        with self._lock:
            return compute_segmentation(image, self._runner, self.settings)

    def segment_checked(self, image: Image) -> Segmentation:
        """Return `compute_segmentation(image)`, unless its objects contradict an assumed pixel size."""
        segmentation = self.compute_segmentation(image)
        self._scale_check.validate(image, segmentation.instances, self.settings, self.compute_segmentation)
        return segmentation


def get_ensemble_key(settings: Settings) -> tuple[object, ...]:
    """Return the settings that are applied outside a runner, which the members of an ensemble must share."""
    resampling = settings.field_of_view and (settings.field_of_view, settings.image_size, settings.window)
    objects = settings.pixel_size, settings.instance_radius
    return settings.ids, settings.labels, settings.tile, settings.slice_offsets, resampling, objects


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def select_model_files(bundle: Path, weights: list[Path]) -> list[Path]:
    """The files to run: those that are named, or else the bundle's own in the form that this install can run."""
    if is_onnx(bundle):
        if weights:
            raise InputError(f"{bundle} holds its own weights: to run others, name a bundle in its place")
        return [bundle]
    has_torch = find_spec("torch") is not None
    for file in weights:
        if not (has_torch or is_onnx(file)):
            raise InputError(f"{file} needs PyTorch, which is not installed: use what `edgeseg export` makes of it")
    own = [] if weights else [get_configured_weights_path(find_bundle(bundle))]
    return weights or [file if has_torch else file.with_suffix(".onnx") for file in own]


def load_runners(bundle: Path, weights: list[Path], device: str | None) -> list[tuple[Runner, Settings]]:
    files = select_model_files(bundle, weights)
    if is_onnx(bundle):
        return [load_onnx_file(bundle, device, is_fallback=False)]
    directory = find_bundle(bundle)
    validate_standard_transforms(directory)
    return [
        load_onnx_file(file, device, not weights) if is_onnx(file) else load_torch_weights(directory, file, device)
        for file in files
    ]


def load_torch_weights(bundle: Path, file: Path, device: str | None) -> tuple[Runner, Settings]:
    read_weights_metadata(file)
    settings = read_bundle_settings(bundle, file)
    return load_runner(bundle, file, settings, device), settings


def load_onnx_file(file: Path, device: str | None, is_fallback: bool) -> tuple[Runner, Settings]:
    """With `is_fallback`, the file must have been exported from the weights beside it."""
    from .runners.onnx_runner import OnnxRunner

    if device not in (None, "cpu"):
        raise InputError(f"{file} runs on the CPU only: leave out the device, or use its PyTorch weights")
    runner = OnnxRunner(file)
    if is_fallback and file.with_suffix(".pt").is_file():
        runner.require_export_of(file.with_suffix(".pt"))
    return runner, runner.settings


def validate_standard_transforms(bundle: Path) -> None:
    """Skipping a transform that a researcher added would give another mask than MONAI's."""
    config = read_config(bundle, "inference.json")
    for part, standard in STANDARD_STEPS.items():
        steps = [step["_target_"].rpartition(".")[2] for step in config[part]["transforms"]]
        if [step for step in steps if step != "AnswerLabeld"] != standard:
            raise InputError(f"{bundle} has its own {part} in inference.json: run it with `python -m monai.bundle run`")
