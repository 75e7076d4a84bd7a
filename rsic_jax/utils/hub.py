"""Hub ids, and downloads from the Hugging Face hub."""

import logging
import os
import re
from pathlib import Path
from typing import Any

from rsic_jax.utils.errors import UserError
from rsic_jax.utils.files import DISK_FULL_ERRNOS, NOT_WRITABLE_ERRNOS
from rsic_jax.utils.temporary_paths import get_temporary_directory

HUB_WEIGHTS_FILENAME = "model.safetensors"
# OWNER/NAME, except weight files and runs in the default directory, which are mistyped paths.
_HUB_ID = re.compile(r"(?!runs/)\w[\w.-]*/(?!.*\.(safetensors|pth|pt|bin)$)\w[\w.-]*")

log = logging.getLogger(__name__)


class DownloadError(UserError):
    """The hub did not return a file. `__cause__` is the client's exception."""


def is_hub_id(source: str) -> bool:
    """Whether `source` has the syntax of a hub id. It does not depend on the file system."""
    return bool(_HUB_ID.fullmatch(source))


def resolve_source(source: str | Path) -> str:
    """Converts a user's input to a hub id or an absolute path, which `is_hub_id` distinguishes.

    A string that is an existing path, and any `Path`, is a path.
    """
    path = Path(source).expanduser()
    if isinstance(source, str) and is_hub_id(source) and not path.exists():
        return source
    return str(path.absolute())


def download_file(hub_id: str, filename: str, **options: Any) -> Path:
    """Returns a local copy of a file from a hub repository.

    Args:
        hub_id: Repository, such as "timm/resnet50.a1_in1k".
        filename: Path within the repository.
        **options: Keyword arguments for `hf_hub_download`.

    Raises:
        DownloadError: If the download fails. The message is a sentence with the cause and the fix.
    """
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(hub_id, filename, **options))
    except Exception as error:  # the hub client raises many types, its HTTP library's among them
        if getattr(error, "errno", None) in NOT_WRITABLE_ERRNOS and "cache_dir" not in options:
            log.warning(
                "Cannot write to %s, so %s is downloaded to a temporary directory. To keep it, "
                "set HF_HOME to a writable directory.",
                get_hub_cache_directory(),
                filename,
            )
            directory = get_temporary_directory()
            os.environ.setdefault("HF_XET_CACHE", str(directory / "xet"))  # also under HF_HOME
            return download_file(hub_id, filename, **options, cache_dir=directory / "hub")
        cache_directory = options.get("cache_dir") or get_hub_cache_directory()
        raise DownloadError(
            f"Cannot download {filename} of {hub_id} from the Hugging Face hub: "
            + _describe_failure(error, hub_id, cache_directory)
        ) from error


def get_hub_cache_directory() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _describe_failure(error: Exception, hub_id: str, cache_directory: Path) -> str:
    from huggingface_hub import errors

    login_hint = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):  # a subclass of RepositoryNotFoundError
        return (
            f"the repository is gated. Request access at https://huggingface.co/{hub_id}, "
            f"then {login_hint}."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"it does not exist or is private. Check the name; if it is private, {login_hint}."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return "the repository has no such file. Check the name."
    # The Xet client reports a full disk only in its message.
    if getattr(error, "errno", None) in DISK_FULL_ERRNOS or "No space left" in str(error):
        return (
            f"the disk of {cache_directory} is full. Free some space, or set HF_HOME to a "
            "directory on another disk."
        )
    cause = type(error.__cause__ or error).__name__
    return f"the request failed ({cause}). Check the name, the network and HF_HUB_OFFLINE."
