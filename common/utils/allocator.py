"""Stops the allocator from returning large blocks to the operating system between training steps."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def disable_heap_trimming() -> None:
    """Make this process reuse what it frees, instead of faulting it in again. It then stays at its peak size.

    Only glibc has these settings. Elsewhere this does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
