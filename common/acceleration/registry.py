"""The table from network class to its training, inference and ONNX implementations."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from ..networks.evitunet import EViTUNet
from ..networks.mambaulite import MambaULite
from .evitunet_inference import fuse_batch_norms, optimize_evitunet
from .onnx_scan import replace_scans_for_onnx
from .onnx_upsampling import replace_transposed_convolutions


def rewrite_for_onnx(network: nn.Module) -> nn.Module:
    """Replace the layers that ONNX Runtime runs slowly, in place, in whichever network they occur."""
    network = fuse_batch_norms(network)
    replace_scans_for_onnx(network)
    replace_transposed_convolutions(network)
    return network


def fuse_with_kernels(network: nn.Module) -> nn.Module:
    from .mambaulite_training import fuse_mambaulite  # imports Numba, which only CPU training needs

    return fuse_mambaulite(network)


@dataclass(frozen=True)
class Acceleration:
    """A network's optimized implementations. The defaults suit any network.

    Args:
        for_cpu_training: returns a module that shares the network's parameters.
        for_inference: rewrites an unmodified copy in eval mode for a device.
        for_onnx: rewrites a copy in eval mode for export.
        lowers_to_program: whether CPU inference runs as a program of Numba kernels.
        benefits_from_low_precision: whether bfloat16 training on a CPU and int8 export are faster than float32.
    """

    for_cpu_training: Callable[[nn.Module], nn.Module] = lambda network: network
    for_inference: Callable[[nn.Module, torch.device], nn.Module] = lambda network, device: network
    for_onnx: Callable[[nn.Module], nn.Module] = rewrite_for_onnx
    lowers_to_program: bool = False
    benefits_from_low_precision: bool = True


ACCELERATIONS: dict[type[nn.Module], Acceleration] = {
    EViTUNet: Acceleration(for_inference=optimize_evitunet),
    MambaULite: Acceleration(fuse_with_kernels, lowers_to_program=True, benefits_from_low_precision=False),
}


def get_acceleration(network: nn.Module) -> Acceleration:
    """Return the entry of the network's class, or of its nearest base class that has one."""
    return next((ACCELERATIONS[base] for base in type(network).__mro__ if base in ACCELERATIONS), Acceleration())
