"""Losses that MONAI lacks. Labels are (B, 1, H, W) class indices, as for MONAI's."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..labels import IGNORE_CLASS
from ..settings import Settings
from ..transforms.distance_targets import DISTANCE_LEVELS

CERTAIN_LOGIT = 30


class SumLoss(nn.Module):
    """A weighted sum of any losses.

    Args:
        losses: modules that take logits and labels.
        weights: one factor for each loss. A loss with factor 0 is skipped.
    """

    def __init__(self, losses: Sequence[nn.Module], weights: Sequence[float]) -> None:
        super().__init__()
        self.terms = list(zip(weights, losses, strict=True))

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return torch.stack([weight * loss(logits, labels).mean() for weight, loss in self.terms if weight]).sum()


class CrossEntropy(nn.Module):
    """Cross-entropy for a softmax or for one sigmoid channel. `DiceCELoss` would weight its Dice term as well.

    Args:
        class_weights: one weight for each class, background first, or None.
    """

    def __init__(self, class_weights: Tensor | None = None) -> None:
        super().__init__()
        self.class_weights = class_weights

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.class_weights is not None:
            self.class_weights = self.class_weights.to(logits.device)
        if logits.shape[1] > 1:
            return F.cross_entropy(logits, labels[:, 0].long(), self.class_weights)
        weights = None if self.class_weights is None else self.class_weights[labels.long()]
        return F.binary_cross_entropy_with_logits(logits, labels, weights)


class MaskedLoss(nn.Module):
    """Leaves ignored pixels out of any `loss`, by making them background that is predicted with certainty."""

    def __init__(self, loss: Callable[[Tensor, Tensor], Tensor], has_objects: bool = False) -> None:
        super().__init__()
        self.loss, self.has_objects = loss, has_objects

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        is_ignored = labels == IGNORE_CLASS
        background = logits.new_full((logits.shape[1], 1, 1), -CERTAIN_LOGIT)
        if len(background) > 1 and not self.has_objects:  # a softmax
            background[0] = 0
        return self.loss(torch.where(is_ignored, background, logits), labels.masked_fill(is_ignored, 0))


class InstanceLoss(nn.Module):
    """Adds the loss of the distance channel to `loss`. Without that channel it is `loss`.

    Args:
        loss: the loss of the class channels.
        settings: the model's settings. With `instance_radius`, the labels are distance targets.
        distance_weight: the weight of the distance channel's cross-entropy.
    """

    def __init__(self, loss: nn.Module, settings: Settings, distance_weight: float) -> None:
        super().__init__()
        self.loss, self.distance_weight, self.has_objects = loss, distance_weight, settings.has_objects

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if not self.has_objects:
            return self.loss(logits, labels)
        distance_loss = F.binary_cross_entropy_with_logits(logits[:, 1:], (labels - 1).relu() / DISTANCE_LEVELS)
        return self.loss(logits[:, :1], labels.clamp(max=1)) + self.distance_weight * distance_loss
