"""A pretrained vision transformer under a small decoder: the teacher for distillation."""

from pathlib import Path
from typing import Any

import timm
from timm.optim import param_groups_layer_decay
from torch import Tensor, nn
from torch.nn import functional as F


def create_conv_block(in_channels: int, channels: int, kernel: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(in_channels, channels, kernel, padding="same"), nn.GroupNorm(8, channels), nn.GELU())


class ViTSegmenter(nn.Module):
    """Images (B, 3, H, W) in [0, 1] to logits (B, out_channels, H, W).

    Args:
        out_channels: the number of logits per pixel.
        model: the timm name of the encoder.
        size: the height and width to which images are resized for the encoder.
    """

    def __init__(self, out_channels: int, model: str, size: int) -> None:
        super().__init__()
        self.model, self.size = model, size
        self.encoder = self._create_encoder()
        self.channels = self.encoder.num_features
        for name in ("mean", "std"):
            self.register_buffer(name, Tensor(self.encoder.pretrained_cfg[name])[:, None, None], persistent=False)
        upsample = nn.Upsample(scale_factor=2, mode="bilinear")
        self.decoder = nn.Sequential(
            create_conv_block(self.channels, 128, 1),
            upsample,
            create_conv_block(128, 64, 3),
            upsample,
            create_conv_block(64, 32, 3),
        )
        self.head = nn.Conv2d(32, out_channels, 1)

    def _create_encoder(self, **options: Any) -> Any:
        return timm.create_model(self.model, img_size=self.size, num_classes=0, drop_path_rate=0.1, **options)

    def get_classifier(self) -> nn.Module:
        return self.head

    def load_pretrained(self, file: Path | None = None) -> None:
        """Load timm's weights, from the hub or a file, into the encoder."""
        source = self._create_encoder(pretrained=True, pretrained_cfg_overlay={"file": str(file)} if file else None)
        self.encoder.load_state_dict(source.state_dict())

    def parameter_groups(self, encoder_lr: float, layer_decay: float, frozen_below: float) -> list[dict[str, Any]]:
        """The encoder's last layer learns at `encoder_lr`, and each earlier one at `layer_decay` times the next.

        Layers that would get under `frozen_below` of that rate are frozen, which shortens the backward pass.
        """
        groups = param_groups_layer_decay(self.encoder, layer_decay=layer_decay, no_opt_scale=frozen_below)
        decoder_group = {"params": [*self.decoder.parameters(), *self.head.parameters()]}
        return [decoder_group, *(group | {"lr": encoder_lr * group["lr_scale"]} for group in groups)]

    def encode(self, x: Tensor) -> Tensor:
        """Features (B, channels, h, w), one for each patch."""
        x = (F.interpolate(x, self.size, mode="bilinear") - self.get_buffer("mean")) / self.get_buffer("std")
        return self.encoder.forward_intermediates(x, indices=1, norm=True, intermediates_only=True)[0]

    def decode(self, features: Tensor, size: tuple[int, ...]) -> Tensor:
        return F.interpolate(self.head(self.decoder(features)).float(), size, mode="bilinear")

    def forward(self, x: Tensor) -> Tensor:
        return self.decode(self.encode(x), x.shape[2:])
