"""edgeseg: light medical segmentation networks as MONAI bundles."""

from .utils.lazy import create_lazy_getattr

__version__ = "0.2.0"

__getattr__ = create_lazy_getattr(__name__, {".errors": ["InputError"], ".inference.segmenter": ["Segmenter"]})
