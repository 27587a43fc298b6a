"""A memory-mapped cache on disk of preprocessed cases. It holds patients' images, so only its owner can read it."""

import hashlib
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, cast

import monai
import torch

from ..bundle.copying import compute_package_name
from ..bundle.state_dict import save_torch_file
from ..data.cases import Case, compute_case_content_hash
from ..errors import InputError
from ..utils.cache import get_cache_directory
from ..utils.cpu_count import get_usable_cpu_count
from ..utils.progress import track_progress
from .pickling import hash_with_source

DEFAULT_MAX_GIGABYTES = 50
MAX_THREADS = 4  # each holds one decoded case
MAX_MAPPED_FILES = 4096  # Linux allows 65,530 mappings
OPEN_CACHES: "weakref.WeakSet[SampleCache]" = weakref.WeakSet()

logger = logging.getLogger(__name__)


class SampleCache:
    """`transform(case)` for each of `cases`, computed on first use and read back memory-mapped.

    An entry is keyed by the case's content and by the transform's arguments and code. A dataset that exceeds the size
    limit stays whole while it is in use, and is evicted down to the limit afterwards.
    """

    def __init__(self, cases: Sequence[Any], transform: Callable[[Any], Any]) -> None:
        self.cases, self.transform = cases, transform
        self.directory = get_cache_directory() / "samples"
        self.code_hash = hash_with_source(transform) + get_library_key() if cases else ""
        self.paths: list[Path] = []

    def fill(self, description: str) -> Iterator[Any]:
        """Compute the missing entries in threads, and yield every entry in order."""
        if not self.cases:
            return
        try:
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.directory.chmod(0o700)
        except OSError as error:
            logger.warning("Samples are cached for this run only. Set EDGESEG_CACHE to a writable directory: %s", error)
            self.directory = Path(tempfile.mkdtemp(prefix="edgeseg-"))
            weakref.finalize(self, shutil.rmtree, self.directory, ignore_errors=True)
        max_bytes = read_size_limit()
        OPEN_CACHES.add(self)
        weakref.finalize(self, evict_entries, self.directory, max_bytes, keep_open=False)
        with ThreadPoolExecutor(min(get_usable_cpu_count(), MAX_THREADS)) as pool:
            for path in track_progress(pool.map(self.store_case, self.cases), len(self.cases), description):
                self.paths.append(path)
                yield self[len(self.paths) - 1]
        evict_entries(self.directory, max_bytes, keep_open=True)

    def store_case(self, case: Any) -> Path:
        key = hashlib.sha256(f"{self.code_hash} {hash_case(case)}".encode()).hexdigest()
        path = self.directory / f"{key}.pt"
        try:
            os.utime(path)  # the least recently used entries are evicted first
        except FileNotFoundError:
            save_torch_file(path, self.transform(case))
            path.chmod(0o600)
        return path

    def __getitem__(self, index: int) -> Any:
        try:
            return map_entry(self.paths[index])
        except FileNotFoundError:  # evicted by another run, or deleted by the user
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            return map_entry(self.store_case(self.cases[index]))


def hash_case(case: Any) -> str:
    """Hash the content of a case's files, and its other fields. Moving or renaming the files changes nothing."""
    if not (isinstance(case, dict) and all(isinstance(case.get(key), str | Path) for key in ("image", "label"))):
        return hash_with_source(case)
    fields = {key: case[key] for key in sorted(case.keys() - {"name", "patient", "image", "label", "slices"})}
    return f"{compute_case_content_hash(cast(Case, case))} {fields!r}"


@cache
def get_library_key() -> str:
    return f"{compute_package_name()} {monai.__version__} {torch.__version__}"


@lru_cache(MAX_MAPPED_FILES)
def map_entry(path: Path) -> Any:
    # Entries hold MetaTensors, and only their owner can write to the directory.
    return torch.load(path, mmap=True, weights_only=False)


def read_size_limit() -> float:
    """Return the size limit in bytes."""
    text = os.environ.get("EDGESEG_CACHE_GB") or str(DEFAULT_MAX_GIGABYTES)
    if not text.replace(".", "", 1).isdecimal():
        raise InputError(f"EDGESEG_CACHE_GB must be a number of gigabytes, not {text!r}")
    return float(text) * 1e9


def evict_entries(directory: Path, max_bytes: float, keep_open: bool) -> None:
    """Delete the least recently used entries until `max_bytes` are left, with `keep_open` none that are in use."""
    in_use = {path for open_cache in OPEN_CACHES for path in open_cache.paths} if keep_open else set()
    entries = {}
    for path in directory.glob("*.pt"):
        with suppress(FileNotFoundError):  # another process evicts too
            entries[path] = path.stat()
    total = sum(status.st_size for status in entries.values())
    for path in sorted(entries.keys() - in_use, key=lambda path: entries[path].st_mtime_ns):
        if total > max_bytes:
            path.unlink(missing_ok=True)
            total -= entries[path].st_size
