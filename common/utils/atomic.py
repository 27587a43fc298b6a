"""Atomic file writes: a killed process or a full disk never leaves a partial file under its final name."""

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from ..errors import InputError

TEMPORARY_PREFIX = ".draft-"
WRITER_ID_LENGTH = 8
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
MIN_FREE_BYTES = 2**16

_commit_function: ContextVar[Callable[[Path, Path], object]] = ContextVar("commit_function", default=Path.replace)


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a hidden temporary path with the same extensions. It replaces `path` if the block succeeds."""
    writer_id = os.urandom(WRITER_ID_LENGTH // 2).hex()
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{writer_id}-{path.name[-40:]}")
    with wrap_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with _lock_temporary_file(temporary_path, blocking=True):
            try:
                # Before the unlink frees the space that tells a full disk from another error.
                with wrap_write_errors(path):
                    yield temporary_path
                with temporary_path.open("rb+") as file:
                    os.fsync(file.fileno())
                _commit_function.get()(temporary_path, path)
            finally:
                temporary_path.unlink(missing_ok=True)


@contextmanager
def intercept_commits(commit: Callable[[Path, Path], object]) -> Iterator[None]:
    """In this thread, make `atomic_write` call `commit(temporary_path, path)` instead of renaming the file."""
    token = _commit_function.set(commit)
    try:
        yield
    finally:
        _commit_function.reset(token)


@contextmanager
def wrap_write_errors(path: Path) -> Iterator[None]:
    """Raise an `OSError` that names `path` if the disk is full, or if the error names only a temporary file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        for cause in (error, error.__context__):
            if isinstance(cause, OSError) and cause.errno:
                is_temporary = Path(str(cause.filename)).name.startswith(TEMPORARY_PREFIX)
                if cause.errno in DISK_FULL_ERRNOS or is_temporary:
                    raise OSError(cause.errno, cause.strerror, str(path)) from None
        # torch, NumPy and ITK report a failed write without its errno.
        if os.access(path.parent, os.W_OK) and shutil.disk_usage(path.parent).free < MIN_FREE_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from None
        raise


@contextmanager
def _lock_temporary_file(path: Path, blocking: bool) -> Iterator[None]:
    """Hold the lock that marks the writer of `path` as alive. The operating system releases it if that one dies."""
    from filelock import FileLock

    lock_path = path.with_name(path.name[: len(TEMPORARY_PREFIX) + WRITER_ID_LENGTH] + ".lock")
    lock = FileLock(lock_path).acquire(blocking=blocking)
    try:
        with lock:
            yield
    finally:
        with suppress(FileNotFoundError, PermissionError):  # Windows, while another process has it open
            lock_path.unlink()


def remove_temporary_files(directory: Path) -> None:
    """Remove the temporary files of dead writers. Those of running processes, and of other users, stay."""
    for path in directory.glob(TEMPORARY_PREFIX + "[0-9a-f]" * WRITER_ID_LENGTH + "[-.]*"):
        with suppress(OSError), _lock_temporary_file(path, blocking=False):  # filelock.Timeout is an OSError
            if path.suffix != ".lock":
                path.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")


def format_json(content: object) -> str:
    return json.dumps(content, indent=4, allow_nan=False) + "\n"


def write_json(path: Path, content: object) -> None:
    write_text(path, format_json(content))


def copy_file(source: Path, target: Path) -> None:
    with atomic_write(target) as temporary_path:
        shutil.copyfile(source, temporary_path)
