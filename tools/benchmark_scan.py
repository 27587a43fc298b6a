"""Time the Triton scan against mamba-ssm, with the copies that it needs, at MambaU-Lite's shapes.

Run from the repository root, on a machine with an NVIDIA GPU: python tools/benchmark_scan.py
"""

import argparse
import sys
from functools import partial

import torch
from torch import Tensor

from edgeseg.scan.backends.registry import load_backend
from edgeseg.scan.comparison import compute_max_error, compute_output_and_gradients, generate_scan_arguments
from edgeseg.scan.operator import selective_scan, use_backend
from edgeseg.utils.timing import measure_median_seconds

STAGES = [(256, 16, 1), (128, 32, 1), (64, 32, 1), (32, 64, 2)]  # Size, E and R for a 256x256 image.
STATES = 16
BATCHES = (1, 8)
BASELINE, CANDIDATE = "mamba", "triton"


def run_forward(backend: str, arguments: list[Tensor], dy: Tensor) -> object:
    with use_backend(backend), torch.no_grad():
        return selective_scan(*arguments)


def run_forward_and_backward(backend: str, arguments: list[Tensor], dy: Tensor) -> object:
    with use_backend(backend):
        return torch.autograd.grad(selective_scan(*arguments), arguments, dy)


def compare_backends(batch: int, device: str, repeats: int) -> None:
    """Print a row for each stage and pass, and for each pass over all the stages."""
    passes = {"forward": run_forward, "forward + backward": run_forward_and_backward}
    totals = {name: {BASELINE: 0.0, CANDIDATE: 0.0} for name in passes}
    for size, E, R in STAGES:
        arguments = [x.to(device).requires_grad_() for x in generate_scan_arguments(batch, size, size, E, R, STATES)]
        error = compute_max_error(
            *(compute_output_and_gradients(load_backend(b), arguments) for b in (CANDIDATE, BASELINE))
        )
        if not error < 1e-3:
            sys.exit(f"The two scans differ by {error:.1e} at batch {batch}, {size}x{size}, expected below 1e-3.")
        dy = torch.randn_like(arguments[0])
        for name, function in passes.items():
            seconds = measure_median_seconds(
                {b: partial(function, b, arguments, dy) for b in (BASELINE, CANDIDATE)}, repeats, warmup=5
            )
            print_row(batch, f"{size}x{size}, E={E}", name, seconds)
            for backend, median in seconds.items():
                totals[name][backend] += median
    for name, seconds in totals.items():
        print_row(batch, "all", name, seconds)


def print_row(batch: int, stage: str, pass_name: str, seconds: dict[str, float]) -> None:
    baseline, candidate = 1000 * seconds[BASELINE], 1000 * seconds[CANDIDATE]
    print(f"| {batch} | {stage} | {pass_name} | {baseline:.3f} | {candidate:.3f} | {baseline / candidate:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=50, help="timed calls of each function")
    repeats = parser.parse_args().repeats
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU, and torch finds no CUDA device.")
    try:
        load_backend(CANDIDATE), load_backend(BASELINE)
    except ImportError as error:
        sys.exit(
            f"This benchmark needs Triton, and mamba-ssm with its CUDA kernel ({error}). Install that with:\n"
            "MAMBA_KEEP_CUDA_BUILD=TRUE pip install --no-build-isolation mamba-ssm"
        )
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Batch | Stage | Pass | mamba-ssm, ms | Triton, ms | Ratio |\n|---|---|---|---|---|---|")
    for batch in BATCHES:
        compare_backends(batch, "cuda", repeats)


if __name__ == "__main__":
    main()
