"""Derives a `Program` from a torch module, by recording the torch functions that one forward pass calls."""

import copy
import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function, has_torch_function
from torch.utils._pytree import tree_leaves, tree_map

from ..kernels.builder import Value
from ..kernels.program import Program, UnsupportedOperationError
from ..networks.mambaulite import SelectiveScan2d
from .inspection import is_unmodified_module
from .lowering_rules import LoweringRules, require_support


@torch.no_grad()
def lower_network(network: nn.Module, image_size: int | Sequence[int]) -> Program:
    """Lower `network`, in eval mode and float32, for one `image_size`: an int or (height, width). It is unchanged.

    Raises `UnsupportedOperationError` if `LoweringRules` lacks a function, or if the program's logits differ.
    """
    height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
    channels = next((module.in_channels for module in network.modules() if isinstance(module, nn.Conv2d)), 0)
    image = torch.rand(1, channels, height, width, generator=torch.Generator().manual_seed(0))
    try:
        network = copy.deepcopy(network).cpu().float().eval()
        for module in network.modules():
            if type(module) is SelectiveScan2d and is_unmodified_module(module):
                module.forward = partial(scan, module)  # type: ignore[method-assign]
        with torch.autocast("cpu", enabled=False), _Recorder(image) as recorder:
            logits = network(image)
    except (RuntimeError, TypeError) as error:
        raise UnsupportedOperationError(
            f"The network cannot be copied and run on an image of {channels} channels."
        ) from error
    require_support(id(logits) in recorder.nodes, "an output that is not one tensor")

    rules = LoweringRules()
    source = rules.allocate(1, height, width, channels)
    values = {recorder.input: Value.from_array("bchw", source)}
    for name, args, kwargs, outputs in recorder.calls:
        args, kwargs = tree_map(lambda x: values[x] if isinstance(x, _Node) else _convert_to_numpy(x), (args, kwargs))
        results = getattr(rules, name)(*args, **kwargs)
        for node, value in zip(outputs, results if isinstance(results, list) else [results], strict=True):
            if recorder.uses[node] > 1 and value.source is None and not value.parts:
                rules.materialize(value)
            values[node] = value
    result = values[recorder.nodes[id(logits)]]
    require_support(result.axes == "bchw", "an output that is not an image")
    program = rules.build_program(source, rules.materialize(result))

    found, expected = program(image.permute(0, 2, 3, 1).numpy()), logits.permute(0, 2, 3, 1).numpy()
    logits_match = found.shape == expected.shape and np.abs(found - expected).max() <= 1e-3 * np.abs(expected).max()
    require_support(logits_match, "this network: the program's logits differ")
    return program


def scan(module: SelectiveScan2d, u: Tensor) -> Tensor:
    """`module(u)`, which a recorder sees as one torch function."""
    return (
        handle_torch_function(scan, [u], module, u) if has_torch_function([u]) else SelectiveScan2d.forward(module, u)
    )


def _convert_to_numpy(x: Any) -> Any:
    return x.detach().numpy() if isinstance(x, Tensor) else x


@dataclass(eq=False)
class _Node:
    """A tensor that depends on the image. Holding it prevents the reuse of its id."""

    tensor: Tensor


class _Recorder(TorchFunctionMode):
    def __init__(self, image: Tensor) -> None:
        self.input = _Node(image)
        self.nodes = {id(image): self.input}
        self.calls: list[tuple[str, tuple, dict, list[_Node]]] = []
        self.uses: Counter[_Node] = Counter()

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        args, kwargs = tree_map(lambda x: self.nodes.get(id(x), x), (args, kwargs or {}))
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, _Node)]
        outputs = [_Node(x) for x in tree_leaves(result) if isinstance(x, Tensor)]
        name = func.__name__
        if inputs and (outputs or name not in ("__get__", "dim", "size")):
            name = name.strip("_") if name.startswith("__") else name
            require_support(name in vars(LoweringRules), name)
            try:
                inspect.signature(getattr(LoweringRules, name)).bind(None, *args, **kwargs or {})
            except TypeError as error:
                raise UnsupportedOperationError(f"The CPU kernels cannot run this form of {name}.") from error
            self.calls.append((name, args, kwargs or {}, outputs))
            self.uses.update(inputs)
            self.nodes |= {id(node.tensor): node for node in outputs}
        return result
