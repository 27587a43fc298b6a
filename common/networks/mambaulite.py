"""MambaU-Lite: a 0.4M-parameter U-shaped network of selective scans and axial depthwise convolutions.

Nguyen, Tran and Pham, "MambaU-Lite: A Lightweight Model based on Mamba and Integrated Channel-Spatial Attention
for Skin Lesion Segmentation". Tensors are (B, C, H, W), except inside `VSS`.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..errors import InputError
from ..scan.operator import selective_scan


def create_depthwise_conv(channels: int, height: int, width: int, dilation: int = 1, bias: bool = True) -> nn.Conv2d:
    # Explicit padding, because padding="same" with a dilation exports to a graph that ONNX Runtime refuses.
    padding = (height // 2 * dilation, width // 2 * dilation)
    return nn.Conv2d(channels, channels, (height, width), 1, padding, dilation, groups=channels, bias=bias)


class Axial(nn.Module):
    """The input plus one depthwise convolution down the columns and one along the rows."""

    def __init__(self, channels: int, size: int) -> None:
        super().__init__()
        self.vertical = create_depthwise_conv(channels, size, 1)
        self.horizontal = create_depthwise_conv(channels, 1, size)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.vertical(x) + self.horizontal(x)


class Mean(nn.Module):
    def __init__(self, dims: list[int], keepdim: bool = True) -> None:
        super().__init__()
        self.dims = dims
        self.keepdim = keepdim

    def forward(self, x: Tensor) -> Tensor:
        return x.mean(self.dims, keepdim=self.keepdim)


class GlobalPool(nn.Module):
    """Each channel's mean and maximum, both (B, C)."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.mean((2, 3)), x.amax((2, 3))


class Stem(nn.Module):
    """A selective kernel: each channel weights an undilated (`near`) against a dilated (`far`) convolution."""

    def __init__(self, in_channels: int, channels: int, hidden: int = 32) -> None:
        super().__init__()
        self.project = nn.Conv2d(in_channels, channels, 1)
        self.near, self.far = (
            nn.Sequential(
                create_depthwise_conv(channels, 7, 7, dilation, bias=False), nn.BatchNorm2d(channels), nn.ReLU()
            )
            for dilation in (1, 2)
        )
        self.mean = Mean([2, 3], keepdim=False)
        self.squeeze = nn.Sequential(nn.Linear(channels, hidden, bias=False), nn.LayerNorm(hidden), nn.ReLU())
        self.score_near = nn.Linear(hidden, channels)
        self.score_far = nn.Linear(hidden, channels)

    def forward(self, x: Tensor) -> Tensor:
        x = self.project(x)
        near, far = self.near(x), self.far(x)
        summary = self.squeeze(self.mean(near) + self.mean(far))
        # A softmax across two scores is the sigmoid of their difference.
        score_difference = (self.score_near(summary) - self.score_far(summary))[:, :, None, None]
        return near * torch.sigmoid(score_difference) + far * torch.sigmoid(-score_difference)


class SelectiveScan2d(nn.Module):
    """The weights of a selective scan in four directions, over (B, H, W, channels)."""

    def __init__(self, channels: int, rank: int, states: int = 16) -> None:
        super().__init__()
        dt = torch.empty(4, channels).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.W_x = nn.Parameter(torch.empty(4, rank + 2 * states, channels).uniform_(-1, 1) * channels**-0.5)
        self.W_dt = nn.Parameter(torch.empty(4, channels, rank).uniform_(-1, 1) * rank**-0.5)
        self.b_dt = nn.Parameter(dt.expm1().log())
        self.A_log = nn.Parameter(torch.arange(1.0, states + 1).log().repeat(4, channels, 1))
        self.D = nn.Parameter(torch.ones(4, channels))

    def forward(self, u: Tensor) -> Tensor:
        return selective_scan(u, self.W_x, self.W_dt, self.b_dt, self.A_log, self.D)


class VSS(nn.Module):
    """The visual state-space block, over (B, H, W, width)."""

    def __init__(self, width: int) -> None:
        super().__init__()
        inner = 2 * width
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.expand = nn.Linear(width, 2 * inner, bias=False)
        self.conv = create_depthwise_conv(inner, 3, 3)
        self.act = nn.SiLU()
        self.scan = SelectiveScan2d(inner, rank=math.ceil(width / 16))
        self.out_norm = nn.LayerNorm(inner)
        self.project = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        u, z = self.expand(self.norm(x)).chunk(2, -1)
        u = self.act(self.conv(u.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        return x + self.project(self.out_norm(self.scan(u)) * self.act(z))


class PMamba(nn.Module):
    """A VSS block on each half of the channels, beside a channel gate on the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = create_depthwise_conv(channels, 3, 3)
        self.first = VSS(channels // 2)
        self.second = VSS(channels // 2)
        self.skip_scale = nn.Parameter(torch.ones(1))
        self.norm = nn.InstanceNorm2d(channels, affine=True)
        self.pool = GlobalPool()
        self.gate = nn.Linear(2 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        t = self.conv(x).permute(0, 2, 3, 1)
        first, second = t.chunk(2, -1)
        scanned = torch.cat([self.first(first), self.second(second)], -1) + self.skip_scale * t
        gate = torch.sigmoid(self.gate(torch.cat(self.pool(x), 1)))
        return F.relu(self.norm(scanned.permute(0, 3, 1, 2))) + x * gate[:, :, None, None]


class Encoder(nn.Module):
    """The paper's PE block, or without `mamba` its AE block. Returns the downsampled and the skip features."""

    def __init__(self, channels: int, mamba: bool) -> None:
        super().__init__()
        mix = [PMamba(channels), Axial(channels, 3)] if mamba else [Axial(channels, 7)]
        self.skip = nn.Sequential(*mix, nn.BatchNorm2d(channels), nn.ReLU())
        self.down = nn.Sequential(nn.Conv2d(channels, 2 * channels, 1), nn.MaxPool2d(2))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        skip = self.skip(x)
        return self.down(skip), skip


class CBAM(nn.Module):
    """A gate on the channels, then one on the positions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pool = GlobalPool()
        self.mlp = nn.Sequential(nn.Linear(channels, channels // 16), nn.ReLU(), nn.Linear(channels // 16, channels))
        self.channel_mean = Mean([1])
        self.spatial = nn.Sequential(nn.Conv2d(2, 1, 7, padding=3, bias=False), nn.BatchNorm2d(1))

    def forward(self, x: Tensor) -> Tensor:
        mean, maximum = self.pool(x)
        x = x * torch.sigmoid(self.mlp(mean) + self.mlp(maximum))[:, :, None, None]
        return x * torch.sigmoid(self.spatial(torch.cat([x.amax(1, keepdim=True), self.channel_mean(x)], 1)))


class PriorityAttention(nn.Module):
    """Favours the channels (PCA, means over (2, 3)) or positions (PSA, over (1,)) whose mean `conv` raises most."""

    def __init__(self, conv: nn.Conv2d, mean_over: list[int]) -> None:
        super().__init__()
        self.conv = conv
        self.mean = Mean(mean_over)

    def forward(self, x: Tensor) -> Tensor:
        y = self.conv(x)
        before, after = self.mean(x), self.mean(y)
        priority = (after - before).flatten(1).softmax(1).view_as(after)
        return y * torch.sigmoid(after * (1 + priority))


class Decoder(nn.Module):
    """Doubles the size of `x`, which has twice the channels of `skip`, and concatenates it with the gated skip."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.gate_x = nn.Sequential(nn.Conv2d(2 * channels, channels, 1), nn.BatchNorm2d(channels))
        self.gate_skip = nn.Sequential(nn.Conv2d(channels, channels, 1), nn.BatchNorm2d(channels))
        self.gate = nn.Sequential(nn.ReLU(), nn.Conv2d(channels, 1, 1), nn.BatchNorm2d(1), nn.Sigmoid())
        self.join = nn.Conv2d(3 * channels, channels, 1)
        self.mix = nn.Sequential(
            nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, channels, 1), Axial(channels, 7)
        )

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=2.0, mode="nearest")
        gate = self.gate(self.gate_x(x) + self.gate_skip(skip))
        return self.mix(self.join(torch.cat([gate * skip, x], 1)))


class Head(nn.Module):
    """Logits from every decoder level, merged at the size of the last."""

    def __init__(self, widths: list[int], out_channels: int) -> None:
        super().__init__()
        self.levels = nn.ModuleList(nn.Conv2d(width, out_channels, 1) for width in widths)
        self.merge = nn.Conv2d(len(widths) * out_channels, out_channels, 1)

    def forward(self, features: list[Tensor]) -> Tensor:
        size = features[-1].shape[2:]
        logits = []
        for i, level in enumerate(self.levels):
            logits.append(F.interpolate(level(features[i]), size, mode="bilinear", align_corners=False))
        return self.merge(torch.cat(logits, 1))


def _format_nearest_sizes(size: int) -> str:
    lower_size = size // 16 * 16
    if lower_size == size and size > 0:
        return f"{size}"
    return f"{lower_size} or {lower_size + 16}" if lower_size > 0 else "16"


class MambaULite(nn.Module):
    """Images (B, in_channels, H, W) in [0, 1] to logits (B, out_channels, H, W). H and W are multiples of 16.

    Args:
        in_channels: the number of image channels.
        out_channels: the number of logits per pixel.
    """

    def __init__(self, in_channels: int = 3, out_channels: int = 1) -> None:
        super().__init__()
        self.stem = Stem(in_channels, 16)
        self.pe1 = Encoder(16, mamba=True)
        self.pe2 = Encoder(32, mamba=True)
        self.pe3, self.ae3 = Encoder(32, mamba=True), Encoder(32, mamba=False)
        self.pe4, self.ae4 = Encoder(64, mamba=True), Encoder(64, mamba=False)
        self.bottleneck = nn.Sequential(
            PriorityAttention(create_depthwise_conv(256, 9, 9), mean_over=[2, 3]),
            PriorityAttention(create_depthwise_conv(256, 9, 9), mean_over=[2, 3]),
            PriorityAttention(nn.Conv2d(256, 256, 1), mean_over=[1]),
        )
        widths = [128, 64, 32, 16]
        self.skips = nn.ModuleList(CBAM(width) for width in widths)
        self.decoders = nn.ModuleList(Decoder(width) for width in widths)
        self.head = Head(widths, out_channels)

    def get_classifier(self) -> nn.Module:
        return self.head

    def no_weight_decay(self) -> set[str]:
        """The names of the parameters that take no weight decay."""
        return {name for name, _ in self.named_parameters() if name.endswith((".A_log", ".D"))}

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[-2], x.shape[-1]
        if height % 16 != 0 or width % 16 != 0:
            raise InputError(
                f"MambaU-Lite expects a height and width that are multiples of 16, found {height}x{width}. "
                f"Use a height of {_format_nearest_sizes(height)} and a width of {_format_nearest_sizes(width)}."
            )
        x, skip1 = self.pe1(self.stem(x))
        x, skip2 = self.pe2(x)
        pe, ae = x.chunk(2, 1)
        pe, pe_skip3 = self.pe3(pe)
        ae, ae_skip3 = self.ae3(ae)
        pe, pe_skip4 = self.pe4(pe)
        ae, ae_skip4 = self.ae4(ae)
        skips = [torch.cat([pe_skip4, ae_skip4], 1), torch.cat([pe_skip3, ae_skip3], 1), skip2, skip1]

        x = self.bottleneck(torch.cat([pe, ae], 1))
        features = []
        for i, (attention, decoder) in enumerate(zip(self.skips, self.decoders)):  # noqa: B905 (TorchScript has no strict)
            x = decoder(x, attention(skips[i]))
            features.append(x)
        return self.head(features)
