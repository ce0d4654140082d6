"""The allocator setting that the commands apply to their process."""

import ctypes
import platform


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory instead of returning it to the system.

    This avoids page faults on large tensors, so training and embedding on a CPU are faster. It
    applies for the rest of the process, and does nothing on other C libraries. The commands call
    it; library functions do not.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        for parameter in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(parameter, 2**31 - 1)
