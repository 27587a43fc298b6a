"""The forward pass of a training step. Its speed lives here, so that `network_def` stays a plain module."""

from contextlib import nullcontext
from typing import Any

import torch
from monai.inferers import Inferer
from torch import Tensor, nn

from ..acceleration.registry import get_acceleration
from ..utils.allocator import disable_heap_trimming
from ..utils.devices import has_bfloat16
from ..utils.distributed import get_world_size

MIN_STEPS_FOR_COMPILATION = 5000  # minutes of compiling, for tens of milliseconds a step


class TrainingInferer(Inferer):
    """Runs a faster form of the network that shares its weights.

    Args:
        mixed_precision: whether to use bfloat16 where it is faster.
        steps: the length of the run, which decides whether compiling for a GPU pays off.
    """

    def __init__(self, mixed_precision: bool = True, steps: int = 0) -> None:
        self.mixed_precision, self.steps = mixed_precision, steps
        self._fast: Any = None

    def __call__(self, inputs: Tensor, network: Any, *args: Any, **kwargs: Any) -> Tensor:
        device = inputs.device
        is_faster = inputs.is_cuda or get_acceleration(network).benefits_from_low_precision
        bfloat16 = self.mixed_precision and has_bfloat16(device) and is_faster
        with torch.autocast(device.type, torch.bfloat16) if bfloat16 else nullcontext():
            if self._fast is None:
                self._fast = self.build_fast_network(network, device)
            logits = self._fast(inputs.contiguous(memory_format=torch.channels_last))
        return logits.to(torch.float32, memory_format=torch.contiguous_format)

    def build_fast_network(self, network: nn.Module, device: torch.device) -> Any:
        if device.type == "cpu":
            disable_heap_trimming()
            network = get_acceleration(network).for_cpu_training(network)
        if get_world_size() > 1:
            network = nn.parallel.DistributedDataParallel(network)
        if device.type != "cuda" or self.steps < MIN_STEPS_FOR_COMPILATION:
            return network
        # Where compiling fails, as it does without a C compiler, the step runs as it is.
        return torch._dynamo.config.patch(suppress_errors=True)(torch.compile(network, mode="reduce-overhead"))
