"""Atomic file writes."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

DISK_FULL_ERRNOS = errno.ENOSPC, errno.EDQUOT
NOT_WRITABLE_ERRNOS = errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which is synced and renamed to `path` if the block completes.

    Raises:
        OSError: With `path` as its filename, if the temporary file cannot be written.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:  # Windows cannot sync a read-only handle
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        is_failed_write = error.errno in DISK_FULL_ERRNOS and not error.filename
        if is_failed_write or error.filename == str(temporary_path):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise
    finally:
        with suppress(OSError):  # a read-only file system rejects this even if there is no file
            temporary_path.unlink()


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8 text atomically."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
