"""Tunes glibc's allocator. The setting is process-wide, so only the command line may apply it."""

import ctypes
import platform

# Parameter numbers for mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def tune_malloc() -> None:
    """Raise glibc's mmap and trim thresholds, so that freed memory is reused. Do nothing with another libc.

    By default glibc returns each large temporary to the kernel, and the next one causes a page fault for every 4 KiB.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)
