"""Process-wide settings. The commands apply them; importing the library does not.

XLA allocates a step's temporary buffers on every call. By default glibc returns them to the kernel
each time, and the page faults of the next call can take as long as the step itself.
"""

import ctypes
import os
import platform
import sys

from rsic_jax.utils.cache import get_cache_directory
from rsic_jax.utils.compilation_cache import install_cache_recovery

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
# Larger blocks use mmap: aligned blocks fragment the heap, which can retain 2 or 3 of each size.
_MMAP_THRESHOLD_BYTES = 1 << 30
_VECTOR_WIDTH_FLAG = "--xla_cpu_prefer_vector_width"
_HAS_GLIBC = platform.libc_ver()[0] == "glibc"


def restart_with_huge_pages() -> None:
    """Re-executes the process with a setting for huge pages, which glibc reads at start-up."""
    if _HAS_GLIBC and "GLIBC_TUNABLES" not in os.environ:
        os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])


def retain_freed_memory() -> None:
    """Makes glibc reuse freed memory instead of returning it to the kernel."""
    options = {_M_TRIM_THRESHOLD: -1, _M_MMAP_THRESHOLD: _MMAP_THRESHOLD_BYTES, _M_ARENA_MAX: 1}
    if _HAS_GLIBC:
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)


def release_freed_memory() -> None:
    """Returns free memory to the kernel. Compilation leaves fragments too small for a step."""
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)


def prepare_process() -> None:
    """Configures the allocator, XLA and the compilation cache. Call it before importing JAX.

    Existing environment variables take precedence.
    """
    retain_freed_memory()
    # XLA uses at most 256-bit vectors by default. CPUs without wider ones ignore the flag.
    if _VECTOR_WIDTH_FLAG not in (xla_flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{_VECTOR_WIDTH_FLAG}=512 {xla_flags}".strip()
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(get_cache_directory("compiled")))
    if not os.environ["JAX_COMPILATION_CACHE_DIR"].isprintable():  # XLA accepts only UTF-8 paths
        os.environ.setdefault("JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES", "none")
    install_cache_recovery()
