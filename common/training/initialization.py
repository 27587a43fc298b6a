"""A run's initial weights and its optimizer's parameter groups."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from ..bundle.weights import attach_input_transforms, load_for_fine_tuning
from ..errors import InputError, summarize_root_cause
from ..networks.contract import SupportsNoWeightDecay, SupportsPretrained
from ..settings import Settings
from ..utils.devices import select_device


def start_network(
    network: nn.Module, settings: Settings, device: str, weights: str | None, pretrained: bool | str
) -> nn.Module:
    """Load the initial weights, and move the network to its device.

    Args:
        network: the plain network.
        settings: the model's settings.
        device: such as "cpu" or "cuda:1".
        weights: a weights file to fine-tune, or None.
        pretrained: without `weights`: True for pretrained weights from the hub, a timm checkpoint, or False.
    """
    torch_device = select_device(device)
    if weights is not None:
        load_for_fine_tuning(network, Path(str(weights)), settings)
    elif pretrained:
        if not isinstance(network, SupportsPretrained):
            raise InputError(f"{settings.network} has no pretrained weights: use --pretrained false")
        try:
            network.load_pretrained(None if pretrained is True else Path(str(pretrained)))
        except Exception as error:
            source = "the Hugging Face hub" if pretrained is True else pretrained
            name, reason = (
                f"variant {settings.variant}" if settings.variant else settings.network,
                summarize_root_cause(error),
            )
            raise InputError(
                f"cannot load pretrained weights for {name} from {source} ({reason}): name a timm "
                "checkpoint with --pretrained FILE, or train from scratch with --pretrained false"
            ) from error
    attach_input_transforms(network, settings)
    return network.to(torch_device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def parameter_groups(network: nn.Module, helpers: Sequence[nn.Module] = ()) -> list[dict[str, Any]]:
    """Return optimizer parameter groups, with those that take no weight decay in their own.

    Args:
        network: the network in training.
        helpers: other modules whose parameters are trained, such as `Distil`.
    """
    exempt = network.no_weight_decay() if isinstance(network, SupportsNoWeightDecay) else set()
    named = [pair for module in (network, *helpers) for pair in module.named_parameters()]
    return [
        {"params": [value for name, value in named if name not in exempt]},
        {"params": [value for name, value in named if name in exempt], "weight_decay": 0.0},
    ]
