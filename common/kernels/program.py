"""A network as a list of kernel calls, which loads and runs without torch. `lower_network` creates one."""

import json
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import numpy as np

from ..utils.atomic import atomic_write
from . import layers
from .launch import SOURCE_HASH, Kernel, allocate_aligned, run_kernels
from .scan import scan_forward

_KERNELS = {kernel.name: kernel for kernel in (*vars(layers).values(), scan_forward) if isinstance(kernel, Kernel)}


class UnsupportedOperationError(Exception):
    """The kernels cannot express this network, or this file is not a program for them."""


class Program:
    """Float32 images (B, H, W, C) to logits (B, H, W, K). Any number of threads may call it.

    `plan` holds `steps` as [kernel, tasks, arguments], the `input` and `output`, and the size of the `scratch` memory.
    An array in it is [memory, offset in floats, shape, strides in bytes], in the memory "scratch" or "constants".
    """

    def __init__(self, plan: dict[str, Any], constants: np.ndarray) -> None:
        self._plan = plan
        self._constants = allocate_aligned(len(constants))
        self._constants[:] = constants
        self._idle_bindings: list[tuple[np.ndarray, list, np.ndarray]] = []

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        expected_shape = tuple(self._plan["input"][2][1:])
        if batch.shape[1:] != expected_shape:
            raise ValueError(f"batch: expected images of shape {expected_shape}, found a batch of shape {batch.shape}")
        try:
            binding = self._idle_bindings.pop()
        except IndexError:
            binding = self._bind_memory()
        source, calls, target = binding
        logits = np.empty((len(batch), *target.shape[1:]), np.float32)
        # One image at a time stays in the cache.
        for image, result in zip(batch, logits, strict=True):
            source[0] = image
            run_kernels(calls)
            result[:] = target[0]
        self._idle_bindings.append(binding)
        return logits

    def _bind_memory(self) -> tuple[np.ndarray, list, np.ndarray]:
        """Return the input, the calls and the output, bound to newly allocated scratch memory."""
        memory = {"constants": self._constants, "scratch": allocate_aligned(self._plan["scratch"])}

        def resolve_argument(item: Any) -> Any:
            if not isinstance(item, list):
                return item
            name, offset, shape, strides = item
            return np.ndarray(shape, np.float32, memory[name].data, 4 * offset, strides)

        calls = [
            (_KERNELS[name], tasks, tuple(map(resolve_argument, items))) for name, tasks, items in self._plan["steps"]
        ]
        return resolve_argument(self._plan["input"]), calls, resolve_argument(self._plan["output"])

    def save(self, path: str | Path) -> None:
        plan = json.dumps({"kernels": SOURCE_HASH, **self._plan}).encode()
        with atomic_write(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            np.savez(file, plan=np.frombuffer(plan, np.uint8), constants=self._constants)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read what `save` wrote. Kernels check no bounds, so trust the file as you would a compiled library."""
        with Path(path).open("rb") as file, suppress(zipfile.BadZipFile, EOFError, KeyError, ValueError):
            arrays = np.load(file, allow_pickle=False)
            plan = json.loads(arrays["plan"].tobytes())
            if plan.pop("kernels") == SOURCE_HASH:
                return cls(plan, arrays["constants"])
        raise UnsupportedOperationError(f"{path} is corrupt, or was compiled for other kernels.")
