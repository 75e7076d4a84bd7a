"""Defers Ctrl-C and SIGTERM until the training loop can save a checkpoint."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def defer_stop_signals() -> Iterator[threading.Event]:
    """Yields an event that SIGINT or SIGTERM sets. A second SIGINT raises `KeyboardInterrupt`.

    Only the main thread can install signal handlers, so in other threads the event is never set.
    """
    stop_event = threading.Event()

    def handle_signal(signal_number: int, frame: object) -> None:
        if stop_event.is_set() and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        stop_event.set()

    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    previous_handlers = {number: signal.signal(number, handle_signal) for number in signals}
    try:
        yield stop_event
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
