"""Reproducible weights for the stored runs that are too large to commit."""

import math
import zlib

import numpy as np
import torch


def create_seeded_state(network):
    """Return a state dict for `network` that depends only on its keys and shapes, and gives a non-uniform mask."""
    state = {}
    for name, value in network.state_dict().items():
        noise = np.random.RandomState(zlib.crc32(name.encode())).normal(size=value.shape)
        if value.ndim > 1:
            values = noise / math.sqrt(value[0].numel())
        else:
            values = 0.1 * name.endswith("gamma") + name.endswith(("running_var", "weight")) * np.ones(value.shape)
        state[name] = torch.tensor(values).to(value.dtype)
    return state
