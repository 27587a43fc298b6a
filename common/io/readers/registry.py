"""The table of readers by extension. A decoder is imported when a file needs it, which keeps start-up short."""

from importlib import import_module
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..images import Volume
from ..paths import (
    ITK_EXTENSIONS,
    NIFTI_EXTENSIONS,
    OUTLINE_EXTENSIONS,
    RASTER_EXTENSIONS,
    TRANSUNET_EXTENSIONS,
    get_extension,
    is_dicom,
)


class Reader(NamedTuple):
    content: Literal["raster", "volume", "outlines"]  # The function returns a Raster, a Volume or a bool array.
    module: str
    function: str
    option_names: tuple[str, ...] = ()

    def read(self, path: Path, **options: Any) -> Any:
        """Call the function with `path` and those of `options` that it takes."""
        function = getattr(import_module(f".{self.module}", __package__), self.function)
        return function(path, **{name: options[name] for name in self.option_names})


RASTER_READER = Reader("raster", "raster", "decode_raster")
READERS = {
    **dict.fromkeys(RASTER_EXTENSIONS, RASTER_READER),
    **dict.fromkeys(NIFTI_EXTENSIONS, Reader("volume", "nifti", "read_nifti")),
    **dict.fromkeys(ITK_EXTENSIONS, Reader("volume", "itk", "read_itk")),
    **dict.fromkeys(TRANSUNET_EXTENSIONS, Reader("volume", "transunet", "read_transunet", ("key",))),
    **dict.fromkeys(OUTLINE_EXTENSIONS, Reader("outlines", "outlines", "read_outlines", ("shape",))),
}
# DICOM is recognized by content, and the bundle's kind selects its reader.
DICOM_READERS = {
    "picture": Reader("raster", "dicom_photograph", "decode_dicom_photograph"),
    "ct": Reader("volume", "dicom", "read_dicom", ("series",)),
}


def find_image_reader(path: Path, kind: str) -> Reader | None:
    return DICOM_READERS[kind] if path.is_dir() or is_dicom(path) else READERS.get(get_extension(path))


def find_mask_reader(path: Path) -> Reader | None:
    return READERS.get(get_extension(path))


def read_volume(path: Path, key: str) -> Volume:
    """Read a volume file without validating its values. `key` is "image" or "label", for formats that hold both."""
    return READERS[get_extension(path)].read(path, key=key)
