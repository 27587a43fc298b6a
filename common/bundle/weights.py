"""Weights files: bare state dicts of CPU tensors, loaded strictly."""

import json
import logging
import math
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import InputError
from ..metadata import WeightsMetadata
from ..networks.contract import SupportsClassifier
from ..settings import Settings
from ..utils.atomic import write_json
from .metadata import read_weights_metadata
from .paths import get_metadata_path
from .state_dict import read_embedded_metadata, read_state_dict, save_torch_file

logger = logging.getLogger(__name__)


def save_weights(path: Path, state: Mapping[str, Tensor], metadata: WeightsMetadata) -> None:
    """Write the weights and their metadata. The state dict embeds a copy, which ties the two together."""
    state_dict = OrderedDict(state)
    state_dict._metadata = {"edgeseg": {"record": json.dumps(metadata.to_json())}}  # type: ignore[attr-defined]
    save_torch_file(path, state_dict)
    write_json(get_metadata_path(path), metadata.to_json())


def read_weights_and_settings(path: Path) -> tuple[dict[str, Tensor], Settings]:
    """The weights and their settings, refused if the metadata beside them belongs to other weights."""
    settings = read_weights_metadata(path).settings
    state = read_state_dict(path)
    embedded = read_embedded_metadata(state, path)
    if embedded is not None and (changes := describe_settings_differences(embedded.settings, settings)):
        raise InputError(
            f"the weights {path} do not match {get_metadata_path(path).name} ({changes}): "
            "restore or delete that metadata, which must be the one written with them"
        )
    return dict(state), settings


def describe_settings_differences(trained: Settings, other: Settings) -> str:
    pairs = ((name, value, getattr(other, name)) for name, value in asdict(trained).items())
    return "; ".join(
        f"trained with {name} {old}, not {new}"
        for name, old, new in pairs
        if old != new or (name == "labels" and list(old) != list(new))
    )


def load_state_strictly(network: nn.Module, state: Mapping[str, Tensor], path: Path) -> None:
    expected = {name: value.shape for name, value in network.state_dict().items()}
    found = {name: value.shape for name, value in state.items()}
    if mismatched_keys := sorted(name for name in expected | found if expected.get(name) != found.get(name)):
        raise InputError(
            f"the weights {path} do not fit {type(network).__name__}: {len(mismatched_keys)} tensors are missing, "
            f"extra or of another shape, such as {mismatched_keys[0]}; use the bundle or run that trained them"
        )
    network.load_state_dict(state)


def load_weights(network: nn.Module, weights: str | Path, settings: Settings) -> nn.Module:
    """Load `weights` into a network that was built from `settings`, for prediction."""
    path = Path(str(weights))
    state, trained = read_weights_and_settings(path)
    if changes := describe_settings_differences(trained, settings):
        raise InputError(f"the weights {path} were {changes}")
    load_state_strictly(network, state, path)
    attach_input_transforms(network, settings)
    return network.eval()


def attach_input_transforms(network: nn.Module, settings: Settings) -> None:
    if settings.input_transforms:
        from .input_transforms import InputTransforms

        if not any(isinstance(hook, InputTransforms) for hook in network._forward_pre_hooks.values()):
            network.register_forward_pre_hook(InputTransforms(settings.input_transforms))


def load_for_fine_tuning(network: nn.Module, path: Path, settings: Settings) -> None:
    """Load `path`, with a new last layer for other labels and resized position biases for another size."""
    state, trained = read_weights_and_settings(path)
    if (trained.network, trained.variant, trained.kind) != (settings.network, settings.variant, settings.kind):
        raise InputError(
            f"cannot fine-tune the weights {path}: they were {describe_settings_differences(trained, settings)}"
        )
    initial_state = network.state_dict()
    logger.info("Fine-tuning from %s. %s", path, describe_settings_differences(trained, settings))
    has_same_labels = list(trained.labels) == list(settings.labels)
    if not has_same_labels or trained.has_objects != settings.has_objects:
        names = {module: name for name, module in network.named_modules()}
        convolutions = [module for module in names if isinstance(module, nn.Conv2d)]
        last = names[network.get_classifier() if isinstance(network, SupportsClassifier) else convolutions[-1]]
        kept_count = settings.class_channels * has_same_labels
        for name in [name for name in initial_state if name.startswith(f"{last}.")]:
            state[name] = (
                torch.cat([state[name][:kept_count], initial_state[name][kept_count:].cpu()])
                if kept_count
                else initial_state[name]
            )
        if has_same_labels:
            logger.info("The last layer %s its distance channel.", "gains" if settings.has_objects else "loses")
        else:
            logger.info("The labels differ, so the last layer is new.")
    if trained.in_channels != settings.in_channels:
        first = next(name for name, value in state.items() if value.ndim == 4)
        state[first] = state[first].sum(1, keepdim=True).expand(-1, settings.in_channels, -1, -1) / settings.in_channels
        logger.info(
            "The first layer's %d input channels are spread over %d.", trained.in_channels, settings.in_channels
        )
    biases = [name for name in state if name.endswith("attention_biases") and name in initial_state]
    if biases and trained.image_size != settings.image_size:
        state |= {name: resize_attention_biases(state[name].float(), initial_state[name].shape[1]) for name in biases}
        logger.info("The position biases are resized from size %d to %d.", trained.image_size, settings.image_size)
    load_state_strictly(network, state, path)


def resize_attention_biases(biases: Tensor, positions: int) -> Tensor:
    """Resize each head's square table over |dy| and |dx|. Aligned corners keep the bias of a position on itself."""
    old, new = math.isqrt(biases.shape[1]), math.isqrt(positions)
    tables = biases.view(1, -1, old, old)
    return F.interpolate(tables, size=(new, new), mode="bilinear", align_corners=True).view(-1, positions)
