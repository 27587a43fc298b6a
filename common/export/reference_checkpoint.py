"""Converts the EViT-UNet authors' published Synapse checkpoint."""

import re
from pathlib import Path

from ..bundle.paths import get_metadata_path
from ..bundle.state_dict import read_state_dict
from ..bundle.weights import load_state_strictly, save_weights
from ..errors import InputError
from ..labels import SYNAPSE_LABELS
from ..metadata import WeightsMetadata
from ..networks.evitunet import EViTUNet
from ..settings import Settings

PREFIX_MAP = {
    "patch_embed.0": "stem.conv1.conv",
    "patch_embed.1": "stem.conv1.bn",
    "patch_embed.3": "stem.conv2.conv",
    "patch_embed.4": "stem.conv2.bn",
    "up.0": "decoder.3.up.0.conv",
    "up.1": "decoder.3.up.0.bn",
    "up.3": "decoder.3.up.2.conv",
    "up.4": "decoder.3.up.2.bn",
    "output": "head",
}
for level in range(4):
    PREFIX_MAP |= {
        f"network_down_layers.{2 * level}": f"stages.{level}.blocks",
        f"network_down_layers.{2 * level - 1}": f"stages.{level}.downsample",
        f"norm{2 * level}": f"decoder.{3 - level}.skip_norm",
        f"coatt.{level}.mlp_x.1": f"decoder.{level}.gate_skip",
        f"coatt.{level}.mlp_g.1": f"decoder.{level}.gate_x",
        f"concat_back_dim.{level}": f"decoder.{level}.join",
        f"network_up_layers.{2 * level}": f"decoder.{level}.blocks",
        f"network_up_layers.{2 * level + 1}": f"decoder.{level}.up",
    }

LAYER_PATTERNS = {  # applied in order, after PARTS
    r"layer_scale_(\d)": r"ls\1.gamma",
    r"mlp\.(fc1|mid|fc2)\.": r"mlp.\1.conv.",
    r"mlp\.norm1\.": "mlp.fc1.bn.",
    r"mlp\.mid_norm\.": "mlp.mid.bn.",
    r"mlp\.norm2\.": "mlp.fc2.bn.",
    r"(downsample|up)\.(proj|conv)\.": r"\1.conv.conv.",
    r"(downsample|up)\.(norm|bn)\.": r"\1.conv.bn.",
    r"up\.attn\.q\.local\.0\.": "up.attn.q_local.",
    r"up\.attn\.q\.proj\.": "up.attn.q.",
    r"q\.local\.0\.": "q.local.",
    r"\.(q|k|v|v_local|stride_conv|q\.proj)\.0\.": r".\1.conv.",
    r"\.(q|k|v|v_local|stride_conv|q\.proj)\.1\.": r".\1.bn.",
    r"\.proj\.1\.": ".proj.conv.",
    r"\.proj\.2\.": ".proj.bn.",
}


def rename_state_key(key: str) -> str:
    key = key.removeprefix("module.")
    part = next((part for part in PREFIX_MAP if key.startswith(f"{part}.")), None)
    if part is None:
        return key
    key = PREFIX_MAP[part] + key.removeprefix(part)
    for theirs, ours in LAYER_PATTERNS.items():
        key = re.sub(theirs, ours, key)
    return key


def import_weights(source: Path, output: Path) -> None:
    """Write the authors' checkpoint as weights for `evitunet_synapse`. A key too many or too few is an error."""
    for path in (output, get_metadata_path(output)):
        if path.exists():
            raise InputError(f"{path} exists already: choose another --output")
    settings = Settings("ct", EViTUNet.__name__, SYNAPSE_LABELS, 224, "l", (-125, 275))
    state = {
        rename_state_key(key): value.flatten() if "layer_scale" in key else value
        for key, value in read_state_dict(source).items()
        if not key.endswith("attention_bias_idxs")  # follows from the image size
    }
    network = EViTUNet(settings.in_channels, settings.out_channels, "l", settings.image_size)
    load_state_strictly(network, state, source)
    save_weights(output, network.state_dict(), WeightsMetadata(settings))
