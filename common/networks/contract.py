"""The model contract. Any module from (B, C, H, W) images to (B, K, H, W) logits trains and predicts.

Each protocol is one optional capability, so that a MONAI network or a custom one implements only what it has.
A network's optimized implementations are in `acceleration/registry.py`.
"""

from pathlib import Path
from typing import Protocol, runtime_checkable

from torch import Tensor, nn


@runtime_checkable
class SupportsPretrained(Protocol):
    def load_pretrained(self, file: Path | None = None) -> None:
        """Load pretrained backbone weights from `file`, or from the Hugging Face hub if it is None."""


@runtime_checkable
class SupportsNoWeightDecay(Protocol):
    def no_weight_decay(self) -> set[str]:
        """Return the names of the parameters that take no weight decay."""


@runtime_checkable
class SupportsClassifier(Protocol):
    def get_classifier(self) -> nn.Module:
        """Return the submodule whose shape depends on the labels. Without this, it is the last convolution."""


@runtime_checkable
class SupportsDistillation(Protocol):
    def encode(self, x: Tensor) -> Tensor:
        """Return the (B, channels, h, w) features that a student learns."""

    def decode(self, features: Tensor, size: tuple[int, ...]) -> Tensor:
        """Return the logits of `features` at `size`."""
