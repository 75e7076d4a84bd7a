"""Reads and writes safetensors files, which contain named arrays and text metadata, but no code."""

from collections.abc import Mapping
from pathlib import Path

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy)
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from rsic_jax.utils.errors import UserError
from rsic_jax.utils.files import write_atomically

Tensors = dict[str, np.ndarray]


def read_tensors(path: Path, *, skip_prefix: str | None = None) -> tuple[Tensors, dict[str, str]]:
    """Returns a file's arrays and metadata, or raises `UserError` if it is invalid.

    Arrays whose names start with `skip_prefix` are not read.
    """
    try:
        with safe_open(path, "numpy") as file:
            names = file.keys()
            if skip_prefix is not None:
                names = [name for name in names if not name.startswith(skip_prefix)]
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except SafetensorError as error:
        raise UserError(f"{path} is not a valid safetensors file: {error}") from error


def read_tensor_metadata(path: Path) -> dict[str, str]:
    """Reads only the header. Returns an empty dictionary if `path` is not a safetensors file."""
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except SafetensorError:
        return {}


def write_tensors(
    path: Path, tensors: Mapping[str, np.ndarray], metadata: dict[str, str] | None = None
) -> None:
    contiguous_tensors = {name: np.asarray(x, order="C") for name, x in tensors.items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(contiguous_tensors, metadata))
