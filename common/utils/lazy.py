"""Lazy imports of public names: importing torch or MONAI takes seconds."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def create_lazy_getattr(package: str, names_by_module: dict[str, list[str]]) -> Callable[[str], Any]:
    """Return a `__getattr__` for `package` that imports each name from its module, given as a relative import."""

    def import_attribute(name: str) -> Any:
        for module, names in names_by_module.items():
            if name in names:
                return getattr(import_module(module, package), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return import_attribute
