"""SHA-256 digests, for cache keys and change detection. Runs and model files store them."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np


def compute_digest(*values: object) -> str:
    """Returns 32 hexadecimal digits that identify JSON-serializable values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def compute_tensors_digest(tensors: Mapping[Any, np.ndarray]) -> str:
    buffers = ((name, np.ascontiguousarray(x).data) for name, x in tensors.items())
    return compute_digest({name: hashlib.sha256(buffer).hexdigest() for name, buffer in buffers})
