"""File extensions, the listing of inputs in a directory, and the file names of their masks."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ..errors import InputError
from ..utils.text import normalize_name

SLIDE_EXTENSIONS = (".svs", ".ndpi", ".ptif", ".tf2", ".tf8")
IMAGE_EXTENSIONS = (".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".btf", ".webp")
RASTER_EXTENSIONS = IMAGE_EXTENSIONS + SLIDE_EXTENSIONS
NIFTI_EXTENSIONS = (".nii.gz", ".nii")
ITK_EXTENSIONS = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
TRANSUNET_EXTENSIONS = (".npy.h5", ".h5", ".npz")
VOLUME_EXTENSIONS = NIFTI_EXTENSIONS + ITK_EXTENSIONS + TRANSUNET_EXTENSIONS
DICOM_EXTENSIONS = (".dcm", ".dicom", ".ima")
OUTLINE_EXTENSIONS = (".xml", ".geojson")
KNOWN_EXTENSIONS = RASTER_EXTENSIONS + VOLUME_EXTENSIONS + DICOM_EXTENSIONS + OUTLINE_EXTENSIONS
HEADER_EXTENSIONS = (".mhd", ".nhdr", ".hdr", ".hdr.gz", ".par")
DATA_FILE_EXTENSIONS = (".raw", ".raw.gz", ".zraw", ".img", ".img.gz", ".rec")  # The voxels of a detached header.
# Formats with no reader. They are listed as inputs, so that they fail with a cause and are never skipped silently.
UNSUPPORTED_EXTENSIONS = {
    "picture": (
        ".heic", ".heif", ".hif", ".avif", ".gif", ".apng", ".jp2", ".j2k", ".j2c", ".jpf", ".jpx", ".jph", ".jxl",
        ".jxr", ".wdp", ".jls", ".jif", ".dib", ".pbm", ".pgm", ".ppm", ".pnm", ".pam", ".pfm", ".tga", ".pcx", ".psd",
        ".psb", ".xcf", ".exr", ".qoi", ".sgi", ".ras", ".dds", ".fits",
        # Slide scanners and microscopes
        ".mrxs", ".scn", ".vms", ".vmu", ".bif", ".svslide", ".isyntax", ".qptiff", ".kfb", ".sdpc", ".czi", ".zvi",
        ".lif", ".lsm", ".nd2", ".oib", ".oif", ".oir", ".vsi", ".ims", ".stk", ".zarr",
        # Camera raw
        ".raw", ".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2", ".srf", ".raf", ".orf", ".rw2", ".rwl",
        ".pef", ".srw", ".x3f", ".3fr", ".iiq", ".erf", ".mrw",
    ),
    "ct": (
        *DATA_FILE_EXTENSIONS, ".hdr", ".hdr.gz", ".par", ".mgz", ".mgh", ".mnc", ".mnc.gz", ".mnc2", ".gipl",
        ".gipl.gz", ".vtk", ".vti", ".vtkhdf", ".mrc", ".mrb", ".npy", ".hdf5", ".zarr", ".nii.bz2", ".nii.zst",
        ".nii.xz", ".nii.zip", ".nrrd.gz", ".mha.gz", ".dcm.gz", ".am", ".aim", ".isq", ".ims", ".vol", ".vff", ".vgi",
        ".mif", ".brik",
    ),
}  # fmt: skip
FORMAT_NAMES = {"picture": "JPEG, PNG, BMP, TIFF, WebP or a DICOM photograph", "ct": "NIfTI, NRRD, MHA or DICOM"}
MASK_SUFFIX = re.compile(r"[_-](mask|seg|segmentation|anno)$", re.IGNORECASE)
OUTPUT_SUFFIXES = ("_seg.png", "_seg.nii.gz", "_seg.nrrd", "_seg.dcm", "_seg.tif", "_instances.tif")
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
RASTER_SIGNATURES = (b"\xff\xd8\xff", b"\x89PNG", *TIFF_SIGNATURES)
PNG_COLOUR_TYPE_OFFSET = 25


def get_extension(path: Path) -> str:
    """Return the file's extension in lower case if it has a reader, else ''."""
    return _match_extension(path, KNOWN_EXTENSIONS)


def get_unsupported_extension(path: Path, kind: str | None = None) -> str:
    """Return the file's extension in lower case if it is an image format of `kind` with no reader, else ''."""
    kinds = [kind] if kind else UNSUPPORTED_EXTENSIONS
    return _match_extension(path, (extension for name in kinds for extension in UNSUPPORTED_EXTENSIONS[name]))


def _match_extension(path: Path, extensions: Iterable[str]) -> str:
    return next(filter(path.name.lower().endswith, extensions), "")


def get_stem(path: str | Path) -> str:
    """Return the name without an image extension. Other dots stay, since DICOM is often named by UID."""
    path = Path(os.path.abspath(path))  # noqa: PTH100 (names "." without following links, as resolve() would)
    extension = "" if path.is_dir() else get_extension(path) or get_unsupported_extension(path)
    return path.name[: len(path.name) - len(extension)]


def list_visible_entries(directory: Path) -> list[Path]:
    """Return a directory's sorted entries, without hidden files, archivers' metadata and ISIC's superpixel maps."""
    try:
        names = sorted(entry.name for entry in directory.iterdir())
    except OSError as error:
        raise InputError(f"{directory}: cannot list the directory ({error.strerror}). Check its permissions.") from None
    excluded = re.compile(r"\..*|__MACOSX|lost\+found|.*_superpixels\.png", re.IGNORECASE)
    return [directory / name for name in names if not excluded.fullmatch(name)]


def _read_header(path: Path) -> bytes:
    """Return the file's first bytes, or none if it is unreadable: its reader reports that."""
    with suppress(OSError), path.open("rb") as file:
        return file.read(32)
    return b""


def is_tiff(path: Path) -> bool:
    """Return whether the file starts with the signature of TIFF or BigTIFF, whatever its extension."""
    return _read_header(path).startswith(TIFF_SIGNATURES)


def is_dicom(path: Path) -> bool:
    """Test the content, since scanners write DICOM without extensions, and old ones without the preamble."""
    if get_extension(path) not in ("", *DICOM_EXTENSIONS) or path.name.upper() == "DICOMDIR" or not path.is_file():
        return False
    if get_extension(path):
        return True
    try:
        with path.open("rb") as file:
            header = file.read(132)
    except OSError:
        return True  # It may be a slice, so reading its series has to fail.
    return header[128:] == b"DICM" or (header[:2] in (b"\x02\x00", b"\x08\x00") and header[3:4] == b"\x00")


def is_predicted_mask(path: Path) -> bool:
    """Return whether the file is named like a mask that `predict` writes. Those are never in colour."""
    if not path.name.endswith(OUTPUT_SUFFIXES):
        return False
    if path.suffix == ".tif":
        from .readers.tiff import is_greyscale

        with suppress(InputError):  # A damaged file is listed, and its reader reports it.
            return is_greyscale(path)
        return False
    return path.suffix != ".png" or not any(_read_header(path)[PNG_COLOUR_TYPE_OFFSET:][:1])


def detect_input_kind(path: Path) -> str:
    """Return the kind of bundle that takes the input: "picture" or "ct"."""
    if is_dicom(path):
        from .readers.dicom_photograph import is_ct_file

        with suppress(InputError):  # The reader reports a damaged file.
            return "ct" if is_ct_file(path) else "picture"
        return "picture"
    is_image = get_extension(path) in RASTER_EXTENSIONS or get_unsupported_extension(path, "picture")
    return "picture" if is_image or _is_raster_without_extension(path) else "ct"


def list_image_files(directory: Path, kind: str) -> list[Path]:
    """Return the images of `kind` directly in a directory, supported or not. DICOM series are listed separately."""
    entries = list_visible_entries(directory)
    has_header = any(_match_extension(path, HEADER_EXTENSIONS) for path in entries)

    def is_image(path: Path) -> bool:
        if path.is_dir():
            return get_unsupported_extension(path, kind) == ".zarr"
        if is_dicom(path):
            return kind == "picture"
        if extension := get_unsupported_extension(path, kind):
            return not (has_header and extension in DATA_FILE_EXTENSIONS)
        if kind == "picture":
            return get_extension(path) in RASTER_EXTENSIONS or _is_raster_without_extension(path)
        return get_extension(path) in VOLUME_EXTENSIONS or is_tiff_stack(path)

    return [path for path in entries if is_image(path) and not is_predicted_mask(path)]


def _is_raster_without_extension(path: Path) -> bool:
    has_extension = any(character.isalpha() for character in path.suffix)
    return not has_extension and path.is_file() and _read_header(path).startswith(RASTER_SIGNATURES)


def is_tiff_stack(path: Path) -> bool:
    if get_extension(path) not in RASTER_EXTENSIONS or not is_tiff(path):
        return False
    from .readers.tiff import has_several_pages

    with suppress(InputError):  # A damaged TIFF is not known to be a volume.
        return has_several_pages(path)
    return False


def find_dicom_directories(directory: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield every directory at or below this one that holds DICOM files."""
    if directory.resolve() in ancestors:  # A symbolic link cycle.
        return
    entries = list_visible_entries(directory)
    if any(is_dicom(entry) and not is_predicted_mask(entry) for entry in entries):
        yield directory
    for entry in entries:
        if entry.is_dir():
            yield from find_dicom_directories(entry, ancestors | {directory.resolve()})


def list_inputs(paths: Iterable[str | Path], kind: str) -> dict[Path, str]:
    """Expand files and directories into inputs, each with a unique file name for its mask."""
    inputs: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not path.exists():
            raise InputError(f"{path}: there is no such file or directory. Check the path.")
        is_container = path.is_dir() and get_unsupported_extension(path, kind) != ".zarr"
        for input_path in _list_directory_inputs(path, kind) if is_container else [path]:
            inputs.setdefault(input_path.parent.resolve() / input_path.name, input_path)
    if not inputs:
        raise InputError(f"No input was given. Name a file ({FORMAT_NAMES[kind]}), or a directory of them.")
    suffix = "_seg.png" if kind == "picture" else "_seg.nii.gz"
    return {path: name + suffix for path, name in zip(inputs.values(), _make_unique_stems(list(inputs)), strict=True)}


def _list_directory_inputs(directory: Path, kind: str) -> list[Path]:
    paths = list_image_files(directory, kind) + (list(find_dicom_directories(directory)) if kind == "ct" else [])
    stems = {normalize_name(get_stem(path)) for path in paths}

    def is_mask(path: Path) -> bool:
        name = normalize_name(get_stem(path))
        has_image = MASK_SUFFIX.search(name) and MASK_SUFFIX.sub("", name) in stems
        has_mask_name = kind == "ct" and name in ("label", "labels", "mask", "segmentation")
        return path.is_file() and bool(has_image or has_mask_name or get_extension(path) == ".seg.nrrd")

    inputs = [path for path in paths if not is_mask(path)]
    if inputs and (kind == "ct" or any(detect_input_kind(path) == kind for path in inputs)):
        return inputs
    other_kind = "ct" if kind == "picture" else "picture"
    advice = "Name the directory that directly contains the files."
    if inputs or list_image_files(directory, other_kind):
        advice = f"Its files need a {'CT' if other_kind == 'ct' else '2D'} bundle."
    raise InputError(f"{directory}: found no {FORMAT_NAMES[kind]} in the directory. {advice}")


def _make_unique_stems(paths: list[Path]) -> list[str]:
    """Return stems, where those that collide gain their directory's name, or else their extension, or else a number."""
    # An unsupported file keeps its extension, so that a.cr2 does not change the name of the mask of a.jpg.
    names = [get_stem(path) if get_extension(path) or path.is_dir() else path.name for path in paths]
    for qualify_stem in (
        lambda path: f"{path.parent.name}_{get_stem(path)}",
        lambda path: get_stem(path) + get_extension(path).replace(".", "_"),
        lambda path: f"{path.parent.parent.name}_{path.parent.name}_{get_stem(path)}",
    ):
        counts = Counter(map(normalize_name, names))
        candidates = [
            qualify_stem(path) if counts[normalize_name(name)] > 1 else name
            for path, name in zip(paths, names, strict=True)
        ]
        counts = Counter(map(normalize_name, candidates))
        names = [new if counts[normalize_name(new)] == 1 else old for old, new in zip(names, candidates, strict=True)]
    counts = Counter(map(normalize_name, names))
    for index, name in enumerate(names):
        if counts[normalize_name(name)] > 1:
            number = 1
            while normalize_name(f"{name}_{number}") in counts:
                number += 1
            names[index] = f"{name}_{number}"
            counts[normalize_name(names[index])] = 1
    return names
