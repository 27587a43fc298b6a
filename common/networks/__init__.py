"""The two architectures and a teacher, under the names that configs use."""

from ..utils.lazy import create_lazy_getattr

__all__ = ["EViTUNet", "MambaULite", "ViTSegmenter"]
__getattr__ = create_lazy_getattr(
    __name__, {".evitunet": ["EViTUNet"], ".mambaulite": ["MambaULite"], ".vit": ["ViTSegmenter"]}
)
