"""Selects the backend for CUDA tensors: the fastest one that passes a self-test on the device."""

import logging
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import torch

from ..comparison import compute_max_error, compute_output_and_gradients, generate_scan_arguments
from .chunked import scan_chunked
from .registry import load_backend

TRITON_LIMIT = 16  # The kernels hold each of r, B and C in one block.
TOLERANCE = 1e-4
logger = logging.getLogger(__name__)
_selected_backends: dict[tuple[torch.device, int, int, int], str] = {}


@torch.compiler.assume_constant_result
def select_cuda_backend(device: torch.device, E: int, R: int, N: int) -> str:
    """Return the backend's name. Kernels are compiled for each E, R and N, so each is checked, on its first use."""
    key = device, E, R, N
    if key not in _selected_backends:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            logger.warning("This CUDA graph uses the chunked scan: a backend cannot be validated during a capture.")
            return "chunked"
        # A new thread is free of the caller's autocast, inference mode and dispatch modes.
        with ThreadPoolExecutor(1) as executor:
            _selected_backends[key] = executor.submit(_find_valid_backend, *key).result()
    return _selected_backends[key]


def _find_valid_backend(device: torch.device, E: int, R: int, N: int) -> str:
    if max(R, N) > TRITON_LIMIT:
        logger.warning("The triton scan needs R, N <= %d, found R=%d, N=%d: a slower one is used.", TRITON_LIMIT, R, N)
    elif not find_spec("triton"):
        logger.warning("The package triton is not installed, so a slower scan is used on %s.", device)
    elif _passes_self_test("triton", device, E, R, N):
        return "triton"
    if not find_spec("mamba_ssm"):
        logger.info("The package mamba-ssm is not installed, so the chunked scan is used on %s.", device)
    elif _passes_self_test("mamba", device, E, R, N):
        return "mamba"
    return "chunked"


def _passes_self_test(name: str, device: torch.device, E: int, R: int, N: int) -> bool:
    # 19 x 15 pixels leave a partial chunk and tile, and more chunks than Triton's carry loads at once.
    arguments = generate_scan_arguments(2, 19, 15, E, R, N)
    expected = compute_output_and_gradients(scan_chunked, arguments)
    # mamba-ssm's projections are torch's, which users may run in TF32.
    tolerance = TOLERANCE if name == "triton" else 100 * TOLERANCE
    try:
        error = compute_max_error(
            compute_output_and_gradients(load_backend(name), [x.to(device) for x in arguments]), expected
        )
    except torch.OutOfMemoryError:
        raise  # This is not the backend's fault.
    except Exception as failure:  # Compilers and drivers raise many exception types.
        logger.warning("The %s scan cannot run on %s, so a slower one is used: %r", name, device, failure)
        return False
    if not error <= tolerance:
        logger.warning(
            "The %s scan has an error of %.1e on %s, expected at most %.0e: a slower one is used.",
            name,
            error,
            device,
            tolerance,
        )
    return error <= tolerance
