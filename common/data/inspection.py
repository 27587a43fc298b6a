"""Summarises the content of cases, with a disk cache so that unchanged files are decoded once."""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..io.images import Image, Volume
from ..labels import SYNAPSE_LABELS, Labels
from ..utils.cache import get_cache_directory
from ..utils.cpu_count import get_usable_cpu_count
from ..utils.progress import track_progress
from .anatomy import assess_anatomy
from .cases import Case, compute_case_content_hash, read_case, read_case_image
from .fingerprints import compute_fingerprint

MAX_THREADS = {"ct": 4, "picture": 8}  # Each holds one decoded case.
MAX_CACHE_ENTRIES = 50_000  # of under 1 KB each
SOURCE_PATTERNS = ("labels.py", "io/**/*.py", "data/*.py")  # the code that determines an entry

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class CaseContent:
    """Where `problem` is set, only `fingerprint` may be known."""

    fingerprint: bytes = b""
    image_hash: str = ""  # equal for one image in any lossless format and axis order
    annotation_hash: str = ""  # of the mask and the spacing
    ids: tuple[int, ...] = ()
    anatomy: str | None = None  # the result of `assess_anatomy`
    problem: str | None = None
    pixel_size: float | None = None


Contents = dict[str, CaseContent]


def inspect_cases(cases: Iterable[Case], kind: str, labels: Labels) -> Contents:
    """Return each case's content by its name."""
    directory = get_cache_directory() / "inspections"
    contents = map_cases(partial(_inspect_with_cache, kind=kind, labels=labels, directory=directory), cases, kind)
    with suppress(OSError):  # Another process may be evicting entries too.
        entries = list(os.scandir(directory))
        if len(entries) > MAX_CACHE_ENTRIES:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns)[:-MAX_CACHE_ENTRIES]:
                Path(entry).unlink()
    return contents


def map_cases(inspect: Callable[[Case], CaseContent], cases: Iterable[Case], kind: str) -> Contents:
    by_name = {case["name"]: case for case in cases}
    with ThreadPoolExecutor(min(get_usable_cpu_count(), MAX_THREADS[kind])) as pool:
        results = track_progress(pool.map(inspect, by_name.values()), len(by_name), "Checking cases")
        return dict(zip(by_name, results, strict=True))


def _inspect_with_cache(case: Case, kind: str, labels: Labels, directory: Path) -> CaseContent:
    try:
        key = json.dumps([compute_case_content_hash(case), kind, list(labels.items()), _compute_source_hash()])
    except InputError:
        return _inspect_case(case, kind, labels)
    path = directory / hashlib.sha256(key.encode()).hexdigest()
    with suppress(OSError, ValueError, TypeError, KeyError):  # A missing or damaged entry is a cache miss.
        values = json.loads(path.read_bytes())
        os.utime(path)
        return CaseContent(**values | {"fingerprint": bytes.fromhex(values["fingerprint"]), "ids": (*values["ids"],)})
    content = _inspect_case(case, kind, labels)
    if content.problem is None:  # A problem names its file.
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=directory, delete=False) as file:  # with mode 0o600
                json.dump(asdict(content) | {"fingerprint": content.fingerprint.hex()}, file)
            Path(file.name).replace(path)
        except OSError as error:
            _warn_once(f"Cannot write to {directory} ({error.strerror}), so every run decodes the dataset again.")
    return content


@cache
def _warn_once(message: str) -> None:
    logger.warning("%s", message)


@cache
def _compute_source_hash() -> str:
    paths = sorted(path for pattern in SOURCE_PATTERNS for path in Path(__file__).parents[1].glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def _inspect_case(case: Case, kind: str, labels: Labels) -> CaseContent:
    try:
        image, mask = read_case(case, kind, labels)
    except InputError as error:
        with suppress(InputError):  # The image still decides the case's split.
            return CaseContent(compute_fingerprint(read_case_image(case, kind)), problem=str(error))
        return CaseContent(problem=str(error))
    fingerprint, hashes, anatomy = compute_fingerprint(image), hash_decoded_case(image, mask), None
    pixel_size = None if isinstance(image, Volume) else image.pixel_size
    if isinstance(image, Volume) and labels.items() < SYNAPSE_LABELS.items():
        del image, mask  # The organs that the model omits are evidence too.
        with suppress(InputError):
            image, mask = read_case(case, kind, SYNAPSE_LABELS)
            anatomy = assess_anatomy(image, mask, SYNAPSE_LABELS) if isinstance(image, Volume) else None
    elif isinstance(image, Volume):
        anatomy = assess_anatomy(image, mask, labels)
    return CaseContent(fingerprint, *hashes, anatomy, pixel_size=pixel_size)


def hash_decoded_case(image: Image, mask: np.ndarray) -> tuple[str, str, tuple[int, ...]]:
    """Return the image's hash, the annotation's hash and the mask's ids. Checkpoints depend on these hashes."""
    spacing = np.round(image.axial_spacing, 3).tolist() if isinstance(image, Volume) else None
    planes = image.axial(mask) if isinstance(image, Volume) else mask[None]
    pixels, annotation = hashlib.sha256(repr(planes.shape).encode()), hashlib.sha256(repr(spacing).encode())
    present = np.zeros(256, bool)
    for index, plane in enumerate(planes):
        values = image.read_axial_slices(index, index + 1) if isinstance(image, Volume) else image.pixels
        pixels.update(np.ascontiguousarray(values).data)
        flat = plane.ravel()
        starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))  # A mask is a few long runs.
        annotation.update(np.int64(len(starts)).tobytes() + starts.astype(np.int64).tobytes() + flat[starts].tobytes())
        present[flat[starts]] = True
    return pixels.hexdigest(), annotation.hexdigest(), tuple(np.flatnonzero(present).tolist())
