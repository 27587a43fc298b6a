"""Device selection and capabilities."""

import torch

from ..errors import InputError


def select_device(device: str | torch.device | None = None) -> torch.device:
    """Validate and return `device`. The default is a GPU if there is one."""
    if device is None:
        return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=str(device)).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {device} cannot be used here: {str(error).splitlines()[0]}") from error


def has_bfloat16(device: torch.device) -> bool:
    """Whether the processor has native bfloat16. Emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))
