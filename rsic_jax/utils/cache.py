"""The on-disk cache, whose contents can always be regenerated."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

_LISTING_FILENAME = "contents.txt"


def get_cache_directory(category: str) -> Path:
    """Returns the subdirectory `category` of `RSIC_CACHE`, or of the default cache directory."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rsic-jax"
    return Path(os.environ.get("RSIC_CACHE") or default).absolute() / category


@contextmanager
def build_cache_entry(directory: Path) -> Iterator[Path | None]:
    """Holds a lock while one process builds a cache entry.

    Yields:
        An empty directory that is renamed to `directory` if the block completes, or None if the
        entry is already complete.
    """
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if is_complete_entry(directory):
            yield None
            return
        temporary_directory = directory.with_suffix(".tmp")
        for stale_directory in directory, temporary_directory:
            shutil.rmtree(stale_directory, ignore_errors=True)
        temporary_directory.mkdir()
        try:
            yield temporary_directory
            listing = _list_file_sizes(temporary_directory)
            (temporary_directory / _LISTING_FILENAME).write_text(listing, "utf-8")
            temporary_directory.rename(directory)
        finally:
            shutil.rmtree(temporary_directory, ignore_errors=True)


def is_complete_entry(directory: Path) -> bool:
    """Whether `build_cache_entry` finished `directory`, and its files still have their sizes."""
    listing_path = directory / _LISTING_FILENAME
    # Unlike `Path.exists`, this returns False below a directory without search permission.
    exists = os.path.exists(listing_path)  # noqa: PTH110
    return exists and listing_path.read_text("utf-8", "replace") == _list_file_sizes(directory)


def _list_file_sizes(directory: Path) -> str:
    paths = sorted(filter(Path.is_file, directory.glob("*/**/[!.]*")))
    return "".join(f"{path.relative_to(directory)} {path.stat().st_size}\n" for path in paths)
