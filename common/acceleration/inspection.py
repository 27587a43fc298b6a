"""Whether a module may be replaced by an optimized implementation."""

from torch import nn

from ..utils.package import PACKAGE

KNOWN_PACKAGES = ("torch.nn.", "timm.", "monai.networks.", f"{PACKAGE}.networks.")


def is_unmodified_module(module: nn.Module) -> bool:
    """Whether `module` itself has a class from KNOWN_PACKAGES, no hooks, and no `forward` of its own."""
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return type(module).__module__.startswith(KNOWN_PACKAGES) and not any(hooks) and "forward" not in vars(module)


def is_unmodified_network(network: nn.Module) -> bool:
    return all(map(is_unmodified_module, network.modules()))
