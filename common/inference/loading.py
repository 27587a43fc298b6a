"""Chooses and builds the runner for a network."""

import ctypes
import hashlib
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING

from ..bundle.config import read_config, rewrite_target_package
from ..bundle.network import build_network
from ..settings import Settings
from ..utils.cache import get_cache_directory
from ..utils.package import PACKAGE_DIRECTORY
from .runners.base import Runner
from .runners.program_runner import ProgramRunner

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

MAX_CACHE_ENTRIES = 64  # about 2 MB each
PROGRAM_SOURCE_PACKAGES = ("acceleration", "kernels", "networks", "scan")


def create_runner(network: "torch.nn.Module", settings: Settings, device: "torch.device") -> Runner:
    """Return the fastest runner for the current weights of `network`, which is not modified."""
    from ..acceleration.inspection import is_unmodified_network
    from ..acceleration.registry import get_acceleration
    from .runners.torch_runner import TorchRunner, optimize_for_inference

    lowers = device.type == "cpu" and settings.kind == "picture" and get_acceleration(network).lowers_to_program
    if lowers and is_unmodified_network(network):
        from ..acceleration.lowering import lower_network
        from ..kernels.program import UnsupportedOperationError

        try:
            return ProgramRunner(lower_network(network, settings.image_size), settings.image_size)
        except UnsupportedOperationError as error:
            logger.warning("%s runs in torch, without the CPU kernels: %s", settings.network, error)
    return TorchRunner(optimize_for_inference(network, device), settings, device)


def load_runner(bundle: Path, weights: Path, settings: Settings, device: str | None) -> Runner:
    """Return the runner for a weights file. A kernel program is cached, so that a later process needs no torch."""
    if settings.kind != "picture" or not (str(device) == "cpu" or (device is None and not has_gpu_driver())):
        return load_runner_with_torch(bundle, weights, settings, device)
    cache_path = get_program_cache_path(bundle, weights, settings)
    if os.path.exists(cache_path):  # noqa: PTH110 (Path.exists raises in an unreadable directory before Python 3.14)
        from ..kernels.program import Program, UnsupportedOperationError

        try:
            return ProgramRunner(Program.load(cache_path), settings.image_size)
        except (OSError, UnsupportedOperationError) as error:
            logger.warning("Rebuilding the cached program %s, which cannot be loaded: %s", cache_path, error)
    runner = load_runner_with_torch(bundle, weights, settings, "cpu")
    # A training run may have replaced the weights meanwhile.
    if isinstance(runner, ProgramRunner) and cache_path == get_program_cache_path(bundle, weights, settings):
        try:
            runner.program.save(cache_path)
            for path in sorted(cache_path.parent.glob("*.npz"), key=os.path.getmtime)[:-MAX_CACHE_ENTRIES]:
                path.unlink(missing_ok=True)
        except OSError as error:
            logger.warning("Cannot cache the program, so each start imports torch. Set EDGESEG_CACHE: %s", error)
    return runner


def load_runner_with_torch(bundle: Path, weights: Path, settings: Settings, device: str | None) -> Runner:
    from ..bundle.weights import load_weights
    from ..utils.devices import select_device

    torch_device = select_device(device)
    return create_runner(load_weights(build_network(bundle, settings), weights, settings), settings, torch_device)


def has_gpu_driver() -> bool:
    """Torch would say, but only after seconds of importing."""
    try:
        ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return Path("/dev/kfd").exists()  # AMD's
    return True


def get_program_cache_path(bundle: Path, weights: Path, settings: Settings) -> Path:
    """Named after all that a program depends on: the weights, their settings, the network's config and its code."""
    definition = rewrite_target_package(read_config(bundle, "inference.json")["network_def"], "")
    digest = hashlib.sha256(repr((settings, definition)).encode())
    directories = [*(PACKAGE_DIRECTORY / name for name in PROGRAM_SOURCE_PACKAGES), bundle / "scripts"]
    for path in [weights, *sorted(file for directory in directories for file in directory.rglob("*.py"))]:
        digest.update(path.read_bytes())
    return get_cache_directory() / "programs" / f"{digest.hexdigest()[:32]}.npz"
