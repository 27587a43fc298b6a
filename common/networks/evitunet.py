"""EViT-UNet: timm's EfficientFormerV2 as the encoder, and its mirror image as the decoder.

"EViT-Unet: U-Net Like Efficient Vision Transformer for Medical Image Segmentation on Mobile and Edge Devices",
https://github.com/Retinal-Research/EVIT-UNET. It computes the same function as that reference implementation.
"""

from pathlib import Path
from typing import Any

import timm
import torch
import torch.nn.functional as F
from timm.layers import GELU
from timm.models.efficientformer_v2 import ConvNorm
from torch import Tensor, nn

from ..errors import InputError

VARIANTS = ("l", "s2", "s1", "s0")


def create_transposed_conv(in_channels: int, out_channels: int, groups: int = 1) -> nn.ConvTranspose2d:
    return nn.ConvTranspose2d(in_channels, out_channels, 3, stride=2, padding=1, output_padding=1, groups=groups)


class UpNorm(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, groups: int = 1) -> None:
        super().__init__()
        self.conv = create_transposed_conv(in_channels, out_channels, groups)
        self.bn = nn.BatchNorm2d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.conv(x))


class AttentionUp(nn.Module):
    """Doubles the size with attention: four times as many queries as keys."""

    def __init__(self, in_channels: int, out_channels: int, heads: int = 8, keys: int = 16, values: int = 64) -> None:
        super().__init__()
        self.heads = heads
        self.scale = keys**-0.5
        self.q_local = create_transposed_conv(in_channels, in_channels, groups=in_channels)
        self.q = ConvNorm(in_channels, heads * keys)
        self.k = ConvNorm(in_channels, heads * keys)
        self.v = ConvNorm(in_channels, heads * values)
        self.v_local = UpNorm(heads * values, heads * values, groups=heads * values)
        self.proj = ConvNorm(heads * values, out_channels)

    def split_heads(self, x: Tensor) -> Tensor:
        return x.flatten(2).unflatten(1, (self.heads, -1))

    def forward(self, x: Tensor) -> Tensor:
        q = self.q(self.q_local(x) + F.interpolate(x, scale_factor=2.0, mode="bilinear", align_corners=True))
        v = self.v(x)
        local = self.v_local(v)
        attention = (self.split_heads(q).transpose(2, 3) @ self.split_heads(self.k(x) * self.scale)).softmax(-1)
        attended = self.split_heads(v) @ attention.transpose(2, 3)
        return self.proj(F.gelu(local + attended.reshape_as(local)))


class Upsample(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, attention: bool) -> None:
        super().__init__()
        self.conv = UpNorm(in_channels, out_channels)
        self.attn = AttentionUp(in_channels, out_channels) if attention else None

    def forward(self, x: Tensor) -> Tensor:
        out = self.conv(x)
        if self.attn is not None:
            out = out + self.attn(x)
        return out


class DecoderLevel(nn.Module):
    """Gates the skip connection's channels, concatenates it, runs the blocks, and upsamples."""

    def __init__(self, width: int, blocks: nn.Module, upsample: nn.Module) -> None:
        super().__init__()
        self.skip_norm = nn.BatchNorm2d(width)
        self.gate_skip = nn.Linear(width, width)
        self.gate_x = nn.Linear(width, width)
        self.join = nn.Conv2d(2 * width, width, 3, padding=1)
        self.blocks = blocks
        self.up = upsample

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        skip = self.skip_norm(skip)
        gate = torch.sigmoid((self.gate_skip(skip.mean((2, 3))) + self.gate_x(x.mean((2, 3)))) / 2)
        x = self.join(torch.cat([x, F.relu(skip * gate[:, :, None, None])], dim=1))
        return self.up(self.blocks(x))


class EViTUNet(nn.Module):
    """Maps (B, in_channels, image_size, image_size) in [0, 1] to logits (B, out_channels, image_size, image_size).

    Args:
        in_channels: the number of image channels.
        out_channels: the number of logits per pixel.
        variant: the size of the EfficientFormerV2 encoder, one of `VARIANTS`.
        image_size: the only input height and width that the position biases fit. A multiple of 32, at least 64.
    """

    def __init__(self, in_channels: int = 1, out_channels: int = 9, variant: str = "l", image_size: int = 224) -> None:
        super().__init__()
        if variant not in VARIANTS:
            raise InputError(f"unknown EViT-UNet variant {variant!r}: expected one of {', '.join(VARIANTS)}")
        if image_size % 32 or image_size < 64:
            lower_size = max(image_size // 32 * 32, 64)
            raise InputError(
                f"invalid EViT-UNet image_size {image_size}: "
                f"expected a multiple of 32, such as {lower_size} or {lower_size + 32}"
            )
        self.in_channels, self.variant, self.image_size = in_channels, variant, image_size
        encoder, decoder_backbone = self._create_backbone(), self._create_backbone()
        widths = [level["num_chs"] for level in encoder.feature_info]
        first, half = widths[0], widths[0] // 2
        upsamples: list[nn.Module] = [nn.Sequential(UpNorm(first, half), GELU(), UpNorm(half, first), GELU())]
        upsamples += [Upsample(widths[level], widths[level - 1], attention=level > 1) for level in (1, 2, 3)]

        self.stem = encoder.stem
        self.stages = encoder.stages
        self.decoder = nn.ModuleList(
            DecoderLevel(widths[i], decoder_backbone.stages[i].blocks, upsamples[i]) for i in (3, 2, 1, 0)
        )
        self.head = nn.Conv2d(first, out_channels, 1, bias=False)

    def _create_backbone(self, **options: Any) -> Any:
        name = f"efficientformerv2_{self.variant}.snap_dist_in1k"
        return timm.create_model(name, in_chans=self.in_channels, img_size=self.image_size, **options)

    def get_classifier(self) -> nn.Module:
        return self.head

    def load_pretrained(self, file: Path | None = None) -> None:
        """Load timm's weights, from the hub or a file, into the encoder and the corresponding decoder stages."""
        backbone = self._create_backbone(pretrained=True, pretrained_cfg_overlay={"file": str(file)} if file else None)
        self.stem.load_state_dict(backbone.stem.state_dict())
        self.stages.load_state_dict(backbone.stages.state_dict())
        for level, stage in zip(self.decoder, reversed(backbone.stages), strict=True):
            level.get_submodule("blocks").load_state_dict(stage.blocks.state_dict())

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-2] != self.image_size or x.shape[-1] != self.image_size:
            raise ValueError(
                f"x: expected {self.image_size}x{self.image_size} images for this EViT-UNet, "
                f"found {x.shape[-2]}x{x.shape[-1]}"
            )
        x = self.stem(x)
        skips = []
        for stage in self.stages:
            x = stage(x)
            skips.append(x)
        for level in self.decoder:
            x = level(x, skips.pop())
        return self.head(x)
