"""Messages for operating-system errors that reach the command line."""

import argparse
import logging
import os
import sys
import warnings

from rsic_jax.utils.files import DISK_FULL_ERRNOS, NOT_WRITABLE_ERRNOS

_OUTPUT_FLAGS = "output", "report", "attention", "workdir"


def describe_os_error(error: OSError, args: argparse.Namespace) -> str:
    """Returns a message with the path, the cause and, where it is known, the fix."""
    if error.errno in DISK_FULL_ERRNOS:
        # An error from `write` has no filename.
        target = error.filename or _list_outputs(args)
        return (
            f"Cannot write {target}: the disk is full ({error.strerror}). "
            "Free some space or write to another disk, then run the same command again."
        )
    if error.errno in NOT_WRITABLE_ERRNOS and error.filename:
        return (
            f"Cannot access {error.filename}: {error.strerror}. "
            "Check the path and its permissions, or give another path."
        )
    return str(error)


def discard_standard_output() -> None:
    """Keeps Python from failing again when it flushes standard output at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def suppress_checkpoint_tracebacks() -> None:
    """Hides what Orbax prints for each pending operation when a write fails, as on a full disk.

    `CheckpointStore.write_arrays` reports the failure itself. It affects the entire process.
    """
    from absl import logging as absl_logging

    previous_hook = sys.unraisablehook

    def report_unraisable(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":  # a late TensorStore callback
            previous_hook(unraisable)

    sys.unraisablehook = report_unraisable
    absl_logging.get_absl_logger().addFilter(lambda x: "_SignalingThread.run()" not in str(x.msg))
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)  # only Orbax runs an event loop
    warnings.filterwarnings("ignore", "coroutine .* was never awaited", RuntimeWarning)


def _list_outputs(args: argparse.Namespace) -> str:
    try:
        sys.stdout.flush()
    except OSError:
        discard_standard_output()
        return "standard output"
    values = [getattr(args, name, None) for name in _OUTPUT_FLAGS]
    paths = [x for value in values for x in (value if isinstance(value, list) else [value]) if x]
    return " or ".join(map(str, paths)) or "standard output"
