"""Reads Parquet tables, and extracts their embedded images to the cache."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from rsic_jax.utils.cache import get_cache_directory
from rsic_jax.utils.errors import UserError
from rsic_jax.utils.files import write_atomically

ROWS_PER_BATCH = 64


class EmbeddedImage(NamedTuple):
    """An image cell.

    Attributes:
        name: The file name stored in the cell, or else a name derived from the image's bytes.
        path: The extracted file, named by the digest of its bytes.
    """

    name: str
    path: Path


def read_parquet_rows(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each row's source location and its cells, with `EmbeddedImage` for image bytes."""
    import pyarrow
    import pyarrow.parquet

    row_number = 0
    try:
        with file.open("rb") as stream:
            table = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
            for batch in table.iter_batches(ROWS_PER_BATCH):
                for row in batch.to_pylist():
                    row_number += 1
                    cells = {name: _convert_cell(file, value) for name, value in row.items()}
                    yield f"{file}, row {row_number}", cells
    except (pyarrow.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # from the file system, not from the Parquet decoder
            raise
        raise UserError(
            f"{file} is not a valid Parquet file: {str(error).strip().rstrip('.')}. "
            "Download it again; in a Git clone, run `git lfs pull`."
        ) from error


def _convert_cell(file: Path, value: Any) -> Any:
    match value:
        case {"bytes": bytes(content)}:  # the Image feature of Hugging Face Datasets
            return _extract_image(file, content, value.get("path"))
        case {"bytes": None, "path": path}:
            return path
        case bytes():
            return _extract_image(file, value, None)
    return value


def _extract_image(file: Path, content: bytes, name: str | None) -> EmbeddedImage:
    key = hashlib.sha256(content).hexdigest()[:32]
    path = get_cache_directory("images") / key[:2] / key
    if not path.is_file() or path.read_bytes() != content:
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)
    split_prefix = file.stem.partition("-")[0]  # published splits may share an image
    return EmbeddedImage(name or f"{split_prefix}-{key[:16]}", path)
