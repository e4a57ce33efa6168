"""How the command's own process keeps its memory. The library leaves that to the program that imports it."""

import ctypes
import os
import platform
import sys

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.


def keep_heap() -> None:
    """glibc hands each step's freed tensors back to the system, and the next step faults them in page by page.

    This keeps up to 1 GiB of them. Tensors over 32 MiB, the most that glibc allows, still come and go.
    """
    chosen = {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "GLIBC_TUNABLES"} & os.environ.keys()
    if not chosen and sys.platform == "linux" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        if libc.mallopt(_MMAP_THRESHOLD, 2**25):  # Either setting stops the other from adapting, so this one is first.
            libc.mallopt(_TRIM_THRESHOLD, 2**30)
