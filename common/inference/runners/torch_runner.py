"""Runs any network in torch, on any device."""

import copy
import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ...acceleration.inspection import is_unmodified_network
from ...acceleration.registry import get_acceleration
from ...settings import Settings
from ...utils.cuda_graphs import CudaGraphFunction
from ..tensor_operations import preprocess_images, resize_and_argmax, resize_logits
from .base import Runner, validate_finite

logger = logging.getLogger(__name__)


class TorchRunner(Runner):
    """Runs `network` as it is given: a plain module in eval mode, or what `optimize_for_inference` makes of one."""

    def __init__(self, network: Callable[[Tensor], Tensor], settings: Settings, device: torch.device) -> None:
        self.network, self.settings, self.device = network, settings, device
        # Enough work for each call. On a CPU, 10 slices ran 4% faster than 4.
        self.batch_size = max(1, (10 if device.type == "cpu" else 32) * 224**2 // settings.image_size**2)

    def _forward(self, images: np.ndarray) -> Tensor:
        batch = torch.from_numpy(np.require(images, requirements=["C", "W"])).to(self.device)
        logits = self.network(preprocess_images(batch, self.settings))
        validate_finite(bool(logits.sum().isfinite()))
        return logits

    @torch.inference_mode()
    def compute_logits(self, images: np.ndarray) -> np.ndarray:
        return resize_logits(self._forward(images), images.shape[1:3]).cpu().numpy()

    @torch.inference_mode()
    def compute_classes(self, images: np.ndarray) -> np.ndarray:
        return resize_and_argmax(self._forward(images), images.shape[1:3]).cpu().numpy()


def optimize_for_inference(network: nn.Module, device: torch.device) -> Callable[[Tensor], Tensor]:
    """A faster copy of the network for prediction. One with a researcher's own code in it runs as it is."""
    network = copy.deepcopy(network).to(device).eval().requires_grad_(False)
    if not is_unmodified_network(network):
        logger.info("%s has custom modules or hooks, so it runs without the fast paths.", type(network).__name__)
        return network
    network = get_acceleration(network).for_inference(network, device)

    def run(x: Tensor) -> Tensor:
        return network(x.contiguous(memory_format=torch.channels_last))

    return CudaGraphFunction(run) if device.type == "cuda" else run
