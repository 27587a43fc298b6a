"""Ranks and the process group for distributed training."""

import os

import torch
import torch.distributed as dist

from ..errors import InputError
from .devices import select_device


def get_rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def get_world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def join_ranks(device: str) -> None:
    """Initialize the process group of the processes that `torchrun` started.

    Args:
        device: this rank's device. CUDA devices use NCCL, and others Gloo.
    """
    if "RANK" not in os.environ:
        raise InputError("multi_gpu_train.json needs `torchrun -m monai.bundle run`: the variable RANK is not set")
    selected_device = select_device(device)
    if selected_device.type == "cuda":
        torch.cuda.set_device(selected_device)
    if not dist.is_initialized():
        dist.init_process_group("nccl" if selected_device.type == "cuda" else "gloo")
