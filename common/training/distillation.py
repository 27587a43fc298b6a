"""Distillation: a small network learns the masks and features that a large one predicts for each augmented image."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from monai.losses import DiceCELoss
from torch import Tensor, nn

from ..bundle.config import read_bundle_settings
from ..bundle.network import build_network
from ..bundle.paths import get_weights_path
from ..bundle.weights import load_weights
from ..errors import InputError
from ..evaluation.cases import Cases, match_digests
from ..metadata import WeightsMetadata
from ..networks.contract import SupportsDistillation
from ..utils.cuda_graphs import CudaGraphFunction
from ..utils.devices import has_bfloat16
from ..utils.distributed import get_world_size


def load_teacher(run: str | None, cases: Cases) -> nn.Module | None:
    """Return the frozen network of a teacher's run, or None if `run` is empty.

    Args:
        run: The teacher's run directory.
        cases: The student's cases. Images that the teacher was trained on are excluded from their validation split.
    """
    if not run:
        return None
    directory = Path(str(run))
    weights = get_weights_path(directory)
    if not weights.is_file():
        raise InputError(f"no teacher in {run}: train one with --config dinov2, and name it with --set teacher=RUN")
    settings = read_bundle_settings(directory, weights)
    network = build_network(directory, settings)
    if not isinstance(network, SupportsDistillation) or settings.input_transforms:
        raise InputError(f"{run} cannot teach: train a teacher with --config dinov2, and no fixed intensity transforms")
    if list(settings.labels) != list(cases.settings.labels):
        raise InputError(f"the teacher {run} has the labels {list(settings.labels)}, not {list(cases.settings.labels)}")
    metadata = cases.read_metadata(weights)
    if leaked := find_leaked_cases(cases, metadata):
        raise InputError(
            f"the teacher {run} was trained on {len(leaked)} cases that this run holds out, such as {min(leaked)}, "
            "which would inflate its scores: train the teacher with the same --fold and split_seed"
        )
    cases.add_teacher(metadata)
    return load_weights(network, weights, settings).requires_grad_(False)


def find_leaked_cases(cases: Cases, metadata: WeightsMetadata) -> set[str]:
    """Return the held-out cases whose very files the teacher was trained on: it used another split of this dataset."""
    if cases.dataset_dir is None or cases.resumed_split is not None:
        return set()
    trained = set(match_digests(metadata, cases.dataset).get("train", []))
    return trained - {case["name"] for case in cases.splits["train"]}


class InputCaptureHook:
    """Keeps a layer's latest input, in a way that neither splits a compiled graph nor is copied with the network."""

    input: Tensor

    def __init__(self, layer: nn.Module) -> None:
        def capture_input(_: nn.Module, inputs: tuple[Tensor]) -> None:
            self.input = inputs[0]

        layer.register_forward_pre_hook(capture_input)


class Distil(nn.Module):
    """A term for `AddLoss`: how far the network's output is from the teacher's, and `layer`'s input from its features.

    The features are compared through a linear map, which is no part of the network. Their weight falls to zero over
    the run, so that it ends on the masks alone. Without a teacher, as in a packed run, the term is zero.

    Args:
        layer: The network's last convolution, whose input is compared with the teacher's features.
        mask_weight: The weight of the distance between the two networks' probabilities.
        feature_weight: The initial weight of the distance between their features.
        teacher: The result of `load_teacher`.
    """

    def __init__(self, layer: nn.Conv2d, mask_weight: float, feature_weight: float, teacher: Any = None) -> None:
        super().__init__()
        self.mask_weight, self.feature_weight = mask_weight, feature_weight
        self.has_teacher = teacher is not None
        if not self.has_teacher:
            return
        device, binary = layer.weight.device, layer.out_channels == 1
        teacher.to(device)  # only its methods are kept, so that its weights are neither trained nor saved
        self.encode, self.decode = (
            CudaGraphFunction(teacher.encode) if device.type == "cuda" else teacher.encode,
            teacher.decode,
        )
        # Squared, Dice is best where the probabilities are equal, not where they are rounded.
        self.mask_loss = DiceCELoss(sigmoid=binary, softmax=not binary, squared_pred=True)
        self.project: nn.Module = nn.Conv2d(layer.in_channels, teacher.channels, 1).to(device)
        if get_world_size() > 1:
            self.project = nn.parallel.DistributedDataParallel(self.project)
        self.input_hook = InputCaptureHook(layer)

    @torch.no_grad()
    def run_teacher(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the teacher's features and probabilities."""
        with torch.autocast(images.device.type, torch.bfloat16, enabled=has_bfloat16(images.device)):
            features = self.encode(images)
            logits = self.decode(features, images.shape[2:])
        return features.float(), logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)

    def forward(self, state: Any) -> Tensor | float:
        if not self.has_teacher:
            return 0.0
        features, probabilities = self.run_teacher(state.output["image"])
        projected = self.project(self.input_hook.input.float())
        target = F.interpolate(features, projected.shape[2:], mode="bilinear")
        feature_loss = F.mse_loss(projected, target) / target.var((0, 2, 3)).mean()
        remaining_fraction = 1 - state.iteration / (state.max_epochs * state.epoch_length)
        mask_loss = self.mask_loss(state.output["pred"], probabilities)
        return self.mask_weight * mask_loss + self.feature_weight * remaining_fraction * feature_loss
