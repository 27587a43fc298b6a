"""Measures exported files in plain ONNX Runtime, and prints the figures of docs/edge.md.

    python tools/benchmark_onnx.py                     every row; the exports take about two minutes
    python tools/benchmark_onnx.py image               some rows
    python tools/benchmark_onnx.py cold --edge VENV    the install without PyTorch that is in VENV

Speed does not depend on the weights' values, so they are untrained. OMP_NUM_THREADS limits the threads.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import PIL.Image
import psutil
import torch

from edgeseg.bundle.paths import find_bundle
from edgeseg.evaluation.benchmark import write_untrained_weights
from edgeseg.export.onnx_export import export_onnx
from edgeseg.export.quantization import write_int8_model
from edgeseg.utils.cpu_count import get_usable_cpu_count
from edgeseg.utils.timing import measure_median_seconds

RUN_SESSION_SCRIPT = """
import sys, numpy, onnxruntime
session = onnxruntime.InferenceSession(sys.argv[1])
for _ in range(3):
    session.run(None, {"image": numpy.full((256, 256, 3), 128, numpy.uint8)})
"""


def print_row(name: str, value: str) -> None:
    print(f"| {name} | {value} |", flush=True)


def export_untrained_model(name: str, directory: Path) -> Path:
    path = directory / f"{name}.onnx"
    if not path.exists():
        export_onnx(find_bundle(name), write_untrained_weights(find_bundle(name), directory), path, None)
    return path


def create_session_runner(path: Path, image: np.ndarray) -> Callable[[], object]:
    import onnxruntime  # once edgeseg has turned its telemetry off

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_usable_cpu_count()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # a spinning thread would slow the next session
    session = onnxruntime.InferenceSession(path, options)
    return lambda: session.run(None, {"image": image})


def measure_peak_megabytes(command: list) -> float:
    """Return the peak resident memory of a subprocess, sampled every 2 ms."""
    process, peak = psutil.Popen(list(map(str, command)), stdout=subprocess.DEVNULL), 0
    while True:
        try:
            peak = max(peak, process.memory_info().rss)
            status = process.wait(0.002)
        except psutil.TimeoutExpired:
            continue
        if status:
            raise SystemExit(f"{command} failed")
        return peak / 1e6


def benchmark_image(directory: Path, edge_environment: Path | None) -> None:
    from benchmark import build_baseline_unet

    path, unet, x = (
        export_untrained_model("mambaulite_isic2018", directory),
        directory / "unet.onnx",
        torch.rand(1, 3, 256, 256),
    )
    if not unet.exists():
        torch.onnx.export(build_baseline_unet().eval(), (x,), unet, input_names=["image"], verbose=False)
    pixels = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    edgeseg_seconds, baseline_seconds = measure_median_seconds(
        {"edgeseg": create_session_runner(path, pixels), "unet": create_session_runner(unet, x.numpy())}, 9, 2
    ).values()
    print_row("MambaU-Lite's file", f"{path.stat().st_size / 1e6:.2f} MB")
    print_row("A 256x256 image", f"{edgeseg_seconds * 1000:.0f} ms")
    print_row("The baseline U-Net", f"{baseline_seconds * 1000:.0f} ms")
    print_row("MambaU-Lite's time over the baseline's", f"{edgeseg_seconds / baseline_seconds:.2f}")
    memory = measure_peak_megabytes([sys.executable, "-c", RUN_SESSION_SCRIPT, path])
    print_row("Peak memory of a Python that runs it with default options", f"{memory:.0f} MB")


def benchmark_int8(directory: Path, edge_environment: Path | None) -> None:
    path, int8_path = export_untrained_model("evitunet_synapse", directory), directory / "int8.onnx"
    slices = {size: np.random.default_rng(0).uniform(-200, 300, (1, size, size)).astype("f") for size in (224, 512)}
    if not int8_path.exists():
        write_int8_model(path, int8_path, iter([{"image": slices[224]}]))
    float32_size, int8_size = path.stat().st_size / 1e6, int8_path.stat().st_size / 1e6
    print_row(
        "EViT-UNet `l`'s file, float32 and int8",
        f"{float32_size:.0f} and {int8_size:.0f} MB: {int8_size / float32_size:.2f}",
    )
    for size, image in slices.items():
        float32_seconds, int8_seconds = measure_median_seconds(
            {"float32": create_session_runner(path, image), "int8": create_session_runner(int8_path, image)}, 15, 3
        ).values()
        print_row(
            f"A {size}x{size} slice",
            f"{float32_seconds * 1000:.0f} and {int8_seconds * 1000:.0f} ms: {float32_seconds / int8_seconds:.2f}x",
        )


def benchmark_cold_start(directory: Path, edge_environment: Path | None) -> None:
    python = (
        sys.executable
        if edge_environment is None
        else edge_environment / ("Scripts" if os.name == "nt" else "bin") / "python"
    )
    model, image_path = export_untrained_model("mambaulite_isic2018", directory), directory / "photo.jpg"
    command = [python, "-m", "edgeseg", "predict", model, image_path, "--output", directory / "masks", "--overwrite"]
    noise = PIL.Image.fromarray(np.random.default_rng(0).integers(256, size=(96, 128, 3), dtype=np.uint8))
    for size in ((1024, 768), (6144, 4096)):
        noise.resize(size).save(image_path)
        start = sum(os.times()[2:4])
        seconds = measure_median_seconds({"": lambda: subprocess.run(command, check=True, capture_output=True)}, 3, 1)[
            ""
        ]
        cpu_seconds = (
            sum(os.times()[2:4]) - start
        ) / 4  # the children's user and system time, for each of the four runs
        figures = f"{seconds:.2f} s ({cpu_seconds:.2f} s of CPU time), {measure_peak_megabytes(command):.0f} MB"
        print_row(f"`edgeseg predict` in a new process, a {size[0]}x{size[1]} JPEG", figures)
    if edge_environment is not None:
        files = [Path(parent, name) for parent, _, names in os.walk(edge_environment) for name in names]
        print_row("The environment's files", f"{sum(file.lstat().st_size for file in files) / 1e6:.0f} MB")


ROWS = {"image": benchmark_image, "int8": benchmark_int8, "cold": benchmark_cold_start}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", choices=ROWS, metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--edge", type=Path, metavar="VENV")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the exports there, and use them again")
    arguments = parser.parse_args()
    print(f"{torch.cpu.get_capabilities()['cpu_name']}, {get_usable_cpu_count()} threads\n")
    print("| Metric | Value |\n|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.rows or ROWS:
            ROWS[name](arguments.keep or Path(scratch), arguments.edge)
