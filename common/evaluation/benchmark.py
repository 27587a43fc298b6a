"""A bundle's speed, memory and size on this machine. Torch is imported only for weights that need it."""

import math
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import psutil

from ..bundle.config import get_network_arguments, read_bundle_settings, read_config
from ..bundle.network import build_network
from ..bundle.paths import find_bundle, get_weights_path
from ..inference.segmenter import Segmenter, is_onnx, select_model_files
from ..io.images import Image, RgbImage, Volume
from ..metadata import WeightsMetadata
from ..settings import Settings
from ..utils.cpu_count import get_usable_cpu_count
from ..utils.timing import measure_median_seconds

SLICE_COUNT = 32
TILED_IMAGE_SIZE = 1000


def measure_peak_memory(function: Callable[[], object]) -> int:
    """Return this process's peak resident bytes while `function` runs, sampled every 2 ms."""
    process, done, samples = psutil.Process(), threading.Event(), []

    def sample_memory() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    try:
        function()
    finally:
        done.set()
        sampler.join()
    return max([*samples, process.memory_info().rss])


def count_multiply_adds(bundle: Path, settings: Settings) -> int:
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"), torch.no_grad(), FlopCounterMode(display=False) as counter:
        network = build_network(bundle, settings).eval()
        network(torch.zeros(1, settings.in_channels, settings.image_size, settings.image_size))
    return counter.get_total_flops() // 2


def write_untrained_weights(bundle: Path, directory: Path) -> Path:
    """Write randomly initialized weights for timing. Speed does not depend on their values."""
    from ..bundle.weights import save_weights

    settings = read_bundle_settings(bundle)
    metadata = WeightsMetadata(settings, arguments=get_network_arguments(read_config(bundle, "inference.json")))
    save_weights(directory / "model.pt", build_network(bundle, settings).state_dict(), metadata)
    return directory / "model.pt"


def generate_sample_image(settings: Settings) -> Image:
    rng = np.random.default_rng(0)
    if settings.kind == "ct":
        return Volume(rng.integers(-1000, 400, (SLICE_COUNT, 512, 512), np.int16).T, np.diag([0.8, 0.8, 3, 1]))
    size = settings.image_size if settings.tile is None else TILED_IMAGE_SIZE
    return RgbImage(rng.integers(256, size=(size, size, 3), dtype=np.uint8))


def measure_segmenter(segmenter: Segmenter) -> dict[str, str]:
    settings, image = segmenter.settings, generate_sample_image(segmenter.settings)
    start = time.perf_counter()
    memory = measure_peak_memory(lambda: segmenter.segment(image))
    repeats = min(max(math.ceil(3 / (time.perf_counter() - start)), 3), 50)
    seconds = measure_median_seconds({"": lambda: segmenter.segment(image)}, repeats, warmup=min(repeats // 3, 3))[""]
    count, unit = (SLICE_COUNT, "slices") if settings.kind == "ct" else (1, "images")
    return {
        "Network": " ".join(filter(None, (settings.network, settings.variant, f"at {settings.image_size}"))),
        "Latency": f"{seconds * 1000:.1f} ms from a {'x'.join(map(str, image.shape))} array to its mask",
        "Throughput": f"{count / seconds:.1f} {unit} per second",
        "Peak memory": f"{memory / 1e6:.0f} MB for the whole process",
    }


def measure_torch_bundle(bundle: Path, weights: Path | None, device: str | None) -> dict[str, str]:
    import torch

    from ..utils.devices import select_device

    selected_device = select_device(device)
    has_weights = weights is not None or get_weights_path(bundle).is_file()
    with tempfile.TemporaryDirectory() as directory:
        segmenter = Segmenter(
            bundle, weights if has_weights else write_untrained_weights(bundle, Path(directory)), str(selected_device)
        )
    settings = segmenter.settings
    rows = measure_segmenter(segmenter) | {
        "Weights": "trained" if has_weights else "none, so untrained ones are timed",
        "Device": torch.cuda.get_device_name(selected_device)
        if selected_device.type == "cuda"
        else f"{selected_device}, {get_usable_cpu_count()} threads",
        "Parameters": f"{sum(value.numel() for value in build_network(bundle, settings).parameters()):,}",
        "GMac": f"{count_multiply_adds(bundle, settings) / 1e9:.2f} for each pass of the network",
    }
    if selected_device.type == "cuda":
        rows["Peak GPU memory"] = f"{torch.cuda.max_memory_allocated(selected_device) / 1e6:.0f} MB"
    return rows


def benchmark_bundle(name: str, weights: Path | None, device: str | None) -> str:
    [file] = select_model_files(Path(name), [weights] if weights else [])
    if is_onnx(file):
        rows = measure_segmenter(Segmenter(name, weights, device))
        rows["Weights"] = f"{file.name}, {file.stat().st_size / 1e6:.1f} MB"
        rows["Device"] = f"cpu, {get_usable_cpu_count()} threads, in ONNX Runtime"
    else:
        rows = measure_torch_bundle(find_bundle(name), weights, device)
    return "\n".join(f"{name:<17}{value}" for name, value in rows.items())
