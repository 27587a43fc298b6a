"""Batch prediction: reading and writing overlap with inference, and a failed input does not stop the others."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from ..errors import InputError, find_root_cause, is_out_of_memory
from ..io.images import Image
from ..io.paths import is_dicom, is_tiff, list_inputs
from ..io.reading import read_image
from ..io.regions import Region, crop_image
from ..io.validation import FileError
from ..settings import Settings
from ..utils.manifest import Source
from .outputs import PredictionWriter, get_pyramid_name
from .segmentation import Segmentation

if TYPE_CHECKING:
    from .segmenter import Segmenter


@contextmanager
def collect_failure(path: object, failures: list[str]) -> Iterator[None]:
    """Append to `failures`, instead of raising, if the input `path` is invalid or exhausts the memory."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            failures.append(f"{path}: out of memory. Free some memory, use another device, or crop the input.")
        elif isinstance(cause := find_root_cause(error), InputError):
            failures.append(str(cause))
        else:
            raise


@contextmanager
def prefix_input_errors(path: object) -> Iterator[None]:
    """Name the input in the errors of a step that sees only its pixels."""
    try:
        yield
    except FileError:  # It names its file.
        raise
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def raise_failures(failures: list[str], input_count: int) -> None:
    if input_count == len(failures) == 1:
        raise InputError(failures[0])
    if failures:
        raise InputError("\n  ".join([f"{len(failures)} of {input_count} inputs failed:", *failures]))


def prefetch_items[Item, Result](
    read: Callable[[Item], Result], items: Iterable[Item], failures: list[str], get_path: Callable[[Item], object] = str
) -> Iterator[Result]:
    """Yield `read(item)` while the next item is read in a thread. Items that fail are appended to `failures`."""

    def read_item(item: Item) -> list[Result]:
        with collect_failure(get_path(item), failures):
            return [read(item)]
        return []

    with ThreadPoolExecutor(1) as executor:
        for future, _ in pairwise(chain((executor.submit(read_item, item) for item in items), [None])):
            assert future is not None
            yield from future.result()


def get_dicom_seg_names(mask_names: dict[Path, str], kind: str) -> dict[Path, str]:
    """Return the masks' names as DICOM Segmentations, or raise if any cannot be written as one."""
    if kind != "ct":
        raise InputError("--format dicom-seg is for CT bundles, and this one takes 2D images: omit the option")
    for path in mask_names:
        if not (path.is_dir() or is_dicom(path)):
            raise InputError(
                f"{path} is not DICOM, and a DICOM Segmentation refers to its source series: "
                "give the series, or omit --format dicom-seg"
            )
    if find_spec("highdicom") is None:
        raise InputError("--format dicom-seg needs highdicom, from the extra dicom-seg: pip install highdicom")
    return {path: name.removesuffix(".nii.gz") + ".dcm" for path, name in mask_names.items()}


def get_slide_names(mask_names: dict[Path, str], settings: Settings) -> dict[Path, str]:
    """Return the masks' names for the inputs to read as slides. A slide that is an ordinary image too keeps its PNG."""
    names = {}
    for path in filter(is_tiff, mask_names) if settings.kind == "picture" and settings.scale is not None else ():
        from ..io.readers.slide import classify_tiff

        with suppress(InputError, MemoryError):  # It fails again when it is read, as that input's failure.
            is_slide, is_image = classify_tiff(path)
            if is_slide:
                names[path] = mask_names[path] if is_image else get_pyramid_name(mask_names[path])
    return names


def predict_slide(path: Path, name: str, segmenter: "Segmenter", writer: PredictionWriter) -> None:
    from ..io.readers.slide import open_slide
    from .slides import segment_slide

    source = writer.identify_input(path)
    with open_slide(path) as slide, ExitStack() as stack:
        with prefix_input_errors(path):
            results = stack.enter_context(segment_slide(slide, segmenter, writer.region, writer.directory))
        writer.write_slide(source, name, results)


def predict_files(
    segmenter: "Segmenter",
    inputs: list[Path],
    output_directory: Path,
    series: str | None = None,
    preview: bool = False,
    dicom_seg: bool = False,
    overwrite: bool = False,
    region: Region | None = None,
) -> list[Path]:
    """Write a mask and its measurements for each unfinished input, and then raise if any input failed.

    Returns the paths of the masks that were written.
    """
    settings = segmenter.settings
    if region is not None and settings.kind != "picture":
        raise InputError("--region is for 2D images and slides, and this bundle takes CT: omit the option")
    mask_names = list_inputs(inputs, settings.kind)
    if dicom_seg:
        mask_names = get_dicom_seg_names(mask_names, settings.kind)
    slide_names = get_slide_names(mask_names, settings)
    writer = PredictionWriter(
        output_directory,
        settings,
        segmenter.fingerprint,
        series,
        preview,
        overwrite,
        region=region,
        slide_masks=set(slide_names.values()),
    )
    pending = writer.start(mask_names | slide_names)
    image_paths = [path for path in pending if path not in slide_names]
    output_directory.mkdir(parents=True, exist_ok=True)
    failures: list[str] = []

    def read_input(path: Path) -> tuple[Path, Source, Image]:
        return path, writer.identify_input(path), segmenter.apply_pixel_size(read_image(path, settings.kind, series))

    def write_outputs(path: Path, source: Source, image: Image, segmentation: Segmentation) -> None:
        with collect_failure(path, failures):
            writer.write(source, pending[path], image, *segmentation)

    images = prefetch_items(read_input, image_paths, failures)
    if len(image_paths) > 1:  # Importing tqdm would slow down the start for a single image.
        from tqdm import tqdm

        images = iter(tqdm(images, total=len(image_paths), unit="image", disable=None, leave=False))
    last_write: Future[None] | None = None
    try:
        with ThreadPoolExecutor(1) as executor:
            for path, source, image in images:
                with collect_failure(path, failures):
                    with prefix_input_errors(path):
                        segmentation = segmenter.segment_checked(crop_image(image, region))
                    if last_write is not None:
                        last_write.result()
                    last_write = executor.submit(write_outputs, path, source, image, segmentation)
        for path in filter(slide_names.__contains__, pending):
            with collect_failure(path, failures):
                predict_slide(path, pending[path], segmenter, writer)
    finally:
        writer.save_tables()
    if last_write is not None:
        last_write.result()
    raise_failures(failures, len(mask_names))
    return [output_directory / name for name in pending.values()]
