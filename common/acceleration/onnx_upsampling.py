"""EViT-UNet's narrow transposed convolutions as regular ones, which ONNX Runtime runs faster and supports in int8."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MAX_OUTPUT_CHANNELS = 48  # The rewrite has 16 weights for every 9, so wide layers would enlarge the file.


def replace_transposed_convolutions(network: nn.Module) -> None:
    for parent in list(network.modules()):
        for name, conv in parent.named_children():
            if type(conv) is nn.ConvTranspose2d and conv.groups == 1 and conv.out_channels <= MAX_OUTPUT_CHANNELS:
                shape = (conv.kernel_size, conv.stride, conv.padding, conv.output_padding, conv.dilation)
                if shape == ((3, 3), (2, 2), (1, 1), (1, 1), (1, 1)):
                    parent.add_module(name, PixelShuffleUpsample(conv))


class PixelShuffleUpsample(nn.Module):
    """Each pixel of a 2x2 block of the output is a 2x2 convolution of the input."""

    @torch.no_grad()
    def __init__(self, conv: nn.ConvTranspose2d) -> None:
        super().__init__()
        taps = torch.tensor([[1, 3], [2, 0]])  # for even and odd outputs; tap 3 is a zero
        weight = F.pad(conv.weight, [0, 1, 0, 1])[:, :, taps][..., taps]
        self.weight = nn.Buffer(weight.permute(1, 2, 4, 0, 3, 5).flatten(0, 2).contiguous())
        self.bias = None if conv.bias is None else nn.Buffer(conv.bias.repeat_interleave(4))

    def forward(self, x: Tensor) -> Tensor:
        return F.pixel_shuffle(F.conv2d(F.pad(x, [0, 1, 0, 1]), self.weight, self.bias), 2)
