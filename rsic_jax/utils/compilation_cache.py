"""Recovery from errors in JAX's persistent compilation cache.

JAX writes entries in place and never overwrites one, so a kill or a full disk leaves an entry that
fails on every later read. It reports such failures only as warnings.
"""

import glob
import logging
import os
import re
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

_CACHE_WARNING = re.compile(
    r"Error (reading|writing) persistent compilation cache entry for '(.*?)': (.*)"
)

log = logging.getLogger(__name__)


def install_cache_recovery() -> None:
    """Makes JAX's cache warnings delete the unreadable entry, which JAX then writes again."""
    warnings.filterwarnings("always", _CACHE_WARNING.pattern)
    if not isinstance(warnings.showwarning, _WarningHandler):
        warnings.showwarning = _WarningHandler(warnings.showwarning)


class _WarningHandler:
    def __init__(self, show_warning: Callable[..., None]) -> None:
        self._show_warning = show_warning
        self._has_reported = False

    def __call__(self, message: Warning | str, *args: Any, **kwargs: Any) -> None:
        if not (match := _CACHE_WARNING.match(str(message))):
            self._show_warning(message, *args, **kwargs)
            return
        operation, module_name, cause = match.groups()
        directory = Path(os.environ["JAX_COMPILATION_CACHE_DIR"])
        if operation == "reading" and _delete_entries(directory, module_name):
            log.warning("Replacing the corrupt compiled program %s in %s.", module_name, directory)
        elif not self._has_reported:
            self._has_reported = True
            log.warning(
                "Cannot cache compiled programs in %s (%s). Continuing without that cache. To "
                "start faster, set RSIC_CACHE to a writable directory with free space.",
                *(directory, cause),
            )


def _delete_entries(directory: Path, module_name: str) -> bool:
    """Deletes every entry of the module, since the warning omits the key. False if none was."""
    has_deleted = False
    with suppress(OSError):
        for path in directory.glob(f"{glob.escape(module_name)}-*-cache"):
            path.unlink(missing_ok=True)
            has_deleted = True
    return has_deleted
