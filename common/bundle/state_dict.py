"""Atomic writing and safe reading of torch files."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..metadata import WeightsMetadata
from ..utils.atomic import atomic_write


def save_torch_file(path: Path, content: object) -> None:
    """Save atomically, and through Python's own file: torch's writer hides a full disk behind a cryptic error."""
    buffer = io.BytesIO()
    torch.save(content, buffer)
    with atomic_write(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


def load_torch_file(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"cannot read the weights {path}: {error.strerror}") from error
    except Exception as error:
        raise InputError(f"{path} is truncated, or holds something other than weights: copy it again") from error


def read_state_dict(path: Path) -> Mapping[str, Tensor]:
    state = load_torch_file(path)
    if not isinstance(state, Mapping) or not all(isinstance(value, Tensor) for value in state.values()):
        raise InputError(f"{path} is not a bare state dict of weights: use a run's models/model.pt")
    if not is_state_finite(state):
        raise InputError(f"the weights {path} hold NaN or infinity: use those of another run")
    return state


def is_state_finite(state: Mapping[str, Tensor]) -> bool:
    return all(math.isfinite(value.sum(dtype=torch.float32)) for value in state.values())


def copy_state_to_cpu(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: value.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, value in state.items()}


def read_embedded_metadata(state: Mapping[str, Tensor], path: Path) -> WeightsMetadata | None:
    entry = getattr(state, "_metadata", {}).get("edgeseg")
    return None if entry is None else WeightsMetadata.from_json(entry["record"], path)
