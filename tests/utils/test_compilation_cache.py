import os
import subprocess
import sys

import pytest

PROGRAM = """
from rsic_jax.runtime import prepare_process
prepare_process()
import jax
print(jax.jit(lambda x: 2 * x + 1)(3))
"""


def compile_program(cache_directory):
    """Returns the standard error of a process that compiles PROGRAM."""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(cache_directory),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True
    )
    assert result.stdout == "7\n", result.stderr
    assert "UserWarning" not in result.stderr
    return result.stderr


def test_corrupt_entry_is_replaced(tmp_path):
    directory = tmp_path / "cache[1]"
    compile_program(directory)
    [entry] = directory.glob("*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert "Replacing the corrupt compiled program" in compile_program(directory)
    assert entry.stat().st_size > 100
    assert "corrupt" not in compile_program(directory)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems require Unicode names")
def test_cache_path_need_not_be_utf8(tmp_path):
    directory = tmp_path / os.fsdecode(b"\xff")
    compile_program(directory)
    assert list(directory.glob("*-cache"))


def test_unwritable_cache_is_reported_once(tmp_path):
    (tmp_path / "file").touch()
    assert compile_program(tmp_path / "file/cache").count("Cannot cache compiled programs") == 1
