"""Quantizes an ONNX file to int8, calibrated on a dataset's training cases and checked on its validation cases."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from ..data.cases import read_case, read_case_image
from ..errors import InputError
from ..evaluation.cases import Cases
from ..inference.runners.base import Runner
from ..inference.runners.onnx_runner import OnnxRunner
from ..inference.segmentation import segment_image
from ..metrics.overlap import compute_mean_dice
from ..settings import Settings
from ..utils.timing import measure_median_seconds

MAX_DICE_LOSS = 0.005
CALIBRATION_CASES = 32
CALIBRATION_INPUTS = 96  # images, tiles or slices

logger = logging.getLogger(__name__)


def select_evenly_spaced[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return at most `count` items, from the centres of equal intervals."""
    count = min(count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


class RecordingRunner(Runner):
    """Records the batches that `segment_image` would pass to a network."""

    batch_size = 1

    def __init__(self) -> None:
        self.batches: list[np.ndarray] = []

    def compute_logits(self, images: np.ndarray) -> np.ndarray:
        self.batches.append(images)
        return np.zeros((1, 1, *images.shape[1:3]), np.float32)


class Quantizer:
    """Finds the dataset on construction, so that a wrong directory is refused before the slow export."""

    def __init__(self, data: Path, settings: Settings, weights: Path) -> None:
        self.settings = settings
        splits = Cases(str(data), settings, str(weights)).splits
        self.validation_cases = splits["val"] or splits["test"]
        self.calibration_cases = select_evenly_spaced(splits["train"] or self.validation_cases, CALIBRATION_CASES)
        if not self.validation_cases:
            raise InputError(f"{data} has no labelled cases: see `edgeseg check`")

    def iterate_calibration_inputs(self, runner: OnnxRunner) -> Iterator[dict[str, np.ndarray]]:
        for case in self.calibration_cases:
            recorder = RecordingRunner()
            segment_image(read_case_image(case, self.settings.kind), recorder, self.settings)
            for batch in select_evenly_spaced(recorder.batches, CALIBRATION_INPUTS // len(self.calibration_cases)):
                yield from runner.build_inputs(batch)

    def measure_dice(self, runner: OnnxRunner) -> float:
        """Return the mean Dice, or 0 if every mask is empty, since such data cannot check int8."""
        decoded = (read_case(case, self.settings.kind, self.settings.labels) for case in self.validation_cases)
        pairs = ((reference, segment_image(image, runner, self.settings)) for image, reference in decoded)
        return compute_mean_dice(pairs, self.settings.labels, all_empty_value=0.0)

    def quantize(self, path: Path) -> bytes:
        """Return the int8 form of the file at `path`, or refuse it if it loses more than MAX_DICE_LOSS."""
        float_runner = OnnxRunner(path)
        with tempfile.TemporaryDirectory() as directory:
            write_int8_model(path, Path(directory) / "int8.onnx", self.iterate_calibration_inputs(float_runner))
            int8_runner = OnnxRunner(Path(directory) / "int8.onnx")
            content = int8_runner.path.read_bytes()
        float_dice, int8_dice = self.measure_dice(float_runner), self.measure_dice(int8_runner)
        inputs = next(self.iterate_calibration_inputs(float_runner))
        functions = {
            "float32": lambda: float_runner.session.run(None, inputs),
            "int8": lambda: int8_runner.session.run(None, inputs),
        }
        seconds = measure_median_seconds(functions, repeats=9, warmup=2)
        for name, score, size in (("float32", float_dice, path.stat().st_size), ("int8", int8_dice, len(content))):
            logger.info("%-8s Dice %.4f  %6.1f MB  %6.1f ms a pass", name, score, size / 1e6, seconds[name] * 1e3)
        if float_dice == 0:
            raise InputError("the weights find nothing in this data, so it cannot check int8: give data like their own")
        if float_dice - int8_dice > MAX_DICE_LOSS:
            raise InputError(
                f"int8 lowers Dice from {float_dice:.4f} to {int8_dice:.4f} on {len(self.validation_cases)} cases, "
                f"by more than {MAX_DICE_LOSS}, so nothing was written: omit --int8"
            )
        return content


def write_int8_model(source: Path, target: Path, inputs: Iterator[dict[str, np.ndarray]]) -> None:
    from onnxruntime.quantization import QuantType, quantize_static  # once onnx_runner has turned its telemetry off

    logging.root.addFilter(
        log_filter := lambda record: "pre-processing" not in record.getMessage()
    )  # the export did that
    try:
        quantize_static(
            source,
            target,
            SimpleNamespace(get_next=lambda: next(inputs, None)),
            op_types_to_quantize=["Conv", "ConvTranspose"],
            per_channel=True,
            activation_type=QuantType.QUInt8,
            weight_type=QuantType.QInt8,
            reduce_range=True,  # With all 8 bits, sums overflow on an x86 without VNNI, and its masks would differ.
        )
    finally:
        logging.root.removeFilter(log_filter)
