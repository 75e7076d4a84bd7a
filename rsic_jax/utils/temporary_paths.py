"""The process's temporary directory, and aliases for paths that libraries would misinterpret."""

import atexit
import os
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

from rsic_jax.utils.hashing import compute_digest

# etils passes whole paths to `glob` and maps /gs/, /s3/, /az/ and /hf/ to cloud storage.
# TensorStore splits at backslashes, reserves the suffix .__lock and requires UTF-8.
_LITERAL_PATH = re.compile(r"(?!/(gs|s3|az|hf)/)(?!.*\.__lock)[\w ./-]*", re.ASCII)


@cache
def get_temporary_directory() -> Path:
    """Returns a private directory that is removed when the process exits."""
    parent = tempfile.gettempdir()
    directory = tempfile.mkdtemp(prefix="rsic-", dir="/tmp" if _needs_alias(parent) else parent)
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


def get_literal_path(directory: Path) -> Path:
    """Returns a path to `directory` that Orbax, TensorStore and TFDS interpret literally.

    Args:
        directory: Absolute path of an existing directory.

    Returns:
        `directory` if it has no special character, or else a symbolic link to it that lasts until
        the process exits.
    """
    if ".." in directory.parts:  # TensorStore rejects it, and Orbax removes it ignoring links
        directory = directory.resolve()
    if not _needs_alias(str(directory)):
        return directory
    try:
        alias = get_temporary_directory() / compute_digest(str(directory))
        if not alias.is_symlink():
            alias.parent.mkdir(mode=0o700, exist_ok=True)  # systems purge old temporary files
            alias.symlink_to(directory)
    except OSError:  # most such paths work without an alias, and checkpoints are verified
        return directory
    return alias


def _needs_alias(path: str) -> bool:
    # Links need a privilege on Windows, which only reads checkpoints, and reading needs no glob.
    return os.name == "posix" and not _LITERAL_PATH.fullmatch(path)
