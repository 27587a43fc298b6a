"""The exception for invalid input, and how a command reports errors."""

import errno
import re
import sys
import traceback
from collections.abc import Iterator

# The allocators of torch, ONNX Runtime, ITK and the C++ library raise generic exception types.
ALLOCATION_FAILURE = re.compile(
    r"(can't|cannot|failed to|unable to) allocate|out of memory|not enough memory|bad.alloc|_ALLOC_FAILED",
    re.IGNORECASE,
)


class InputError(ValueError):
    """A file, directory or option is invalid. The message names it, the cause and the remedy."""


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yield `error` and then the chain of its `__cause__`."""
    while error is not None:
        yield error
        error = error.__cause__


def find_root_cause(error: BaseException) -> BaseException:
    """Return the first `InputError` under MONAI's generic wrappers, or else the innermost cause."""
    causes = list(iterate_causes(error))
    return next((cause for cause in causes if isinstance(cause, InputError)), causes[-1])


def summarize_root_cause(error: BaseException) -> str:
    """Return the root cause's message as one line of at most 200 characters."""
    return " ".join(str(find_root_cause(error)).split())[:200]


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether `error` or one of its causes is a failed allocation, on the host or on a GPU."""
    return any(
        cause.errno == errno.ENOMEM
        if isinstance(cause, OSError)
        else isinstance(cause, MemoryError)
        or type(cause).__name__ == "OutOfMemoryError"
        or (not isinstance(cause, InputError) and ALLOCATION_FAILURE.search(str(cause)))
        for cause in iterate_causes(error)
    )


def print_error(error: BaseException) -> None:
    """Print an error so that the last line names its cause."""
    cause = find_root_cause(error)
    if isinstance(cause, InputError | OSError):
        print(f"error: {cause}", file=sys.stderr)
    elif is_out_of_memory(error):
        print(f"error: out of memory: {summarize_root_cause(error) or type(cause).__name__}", file=sys.stderr)
    elif isinstance(cause, ModuleNotFoundError) and cause.name in ("torch", "monai", "ignite"):
        print(f"error: this command needs {cause.name}, which only the full install has", file=sys.stderr)
    else:
        traceback.print_exception(error)
        print(f"error: {type(cause).__name__}: {' '.join(str(cause).split())}", file=sys.stderr)
