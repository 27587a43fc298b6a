"""The four-direction selective scan: the operator, its reference implementation and its backends."""

from .backends.registry import BACKENDS
from .operator import selective_scan, use_backend
from .reference import scan_reference

__all__ = ["BACKENDS", "scan_reference", "selective_scan", "use_backend"]
