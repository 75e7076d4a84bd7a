"""Writes metrics to the run's JSON-lines log, and mirrors them to TensorBoard."""

import json
import math
import os
import time
from contextlib import suppress
from typing import Any

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.summary import scalar

from rsic_jax.storage.run import Run

SYNC_INTERVAL_SECONDS = 10


class MetricsWriter:
    """Appends to the log, after truncating it to the length that the checkpoint recorded.

    Args:
        run: The run.
        initial_size: Bytes to keep. Later records are of steps that will run again.

    Attributes:
        log_size: Current length of the log in bytes.
    """

    def __init__(self, run: Run, initial_size: int) -> None:
        self._file = run.log_path.open("ab")
        last_newline = run.log_path.read_bytes().rfind(b"\n", 0, initial_size)
        self.log_size = self._file.truncate(last_newline + 1)
        events_directory = run.directory / "tensorboard"
        events_directory.mkdir(exist_ok=True)
        for path in events_directory.glob("events.out.tfevents.*"):
            path.unlink()
        # `SummaryWriter` would block forever after a full disk has ended its writer thread.
        self._events_writer = EventsWriter(str(events_directory.absolute() / "events"))
        for record in run.read_log():
            self._write_events(record)
        self.sync_files()

    def write_record(self, kind: str, step: int, metrics: dict[str, Any]) -> None:
        """Appends one line. A value that is not finite is written as null."""
        values = {name: x if math.isfinite(x) else None for name, x in metrics.items()}
        record = {"kind": kind, "step": step, **values}
        self.log_size += self._file.write(f"{json.dumps(record)}\n".encode())
        self._file.flush()
        self._write_events(record)
        if time.monotonic() > self._last_sync_time + SYNC_INTERVAL_SECONDS:
            self.sync_files()

    def sync_files(self) -> None:
        """Forces the log to disk. Call it before saving a checkpoint, which records its length."""
        os.fsync(self._file.fileno())
        self._events_writer.flush()
        self._last_sync_time = time.monotonic()

    def close(self) -> None:
        for writer in self._file, self._events_writer:
            with suppress(OSError):  # everything that a checkpoint covers has been synced
                writer.close()

    def _write_events(self, record: dict[str, Any]) -> None:
        for name, value in record.items():
            if isinstance(value, float):
                summary = scalar(f"{record['kind']}/{name}", value)
                event = Event(wall_time=time.time(), step=record["step"], summary=summary)
                self._events_writer.write_event(event)
