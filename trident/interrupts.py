"""Handling Ctrl-C and SIGTERM, so that an interrupted sweep can be resumed."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_REDELIVERY_SECONDS = 0.05
_deferred_signals: list[int] = []


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on both signals. Only the CLI does this; a library must not."""
    previous_hook = sys.unraisablehook

    def redeliver_interrupt(unraisable: Any) -> None:
        # Python discards an exception that is raised in a finaliser or a fork hook. The signal
        # is sent again after a delay, or it would be raised, and discarded, inside this hook.
        if not isinstance(unraisable.exc_value, KeyboardInterrupt):
            previous_hook(unraisable)
            return
        arguments = threading.main_thread().ident, signal.SIGINT
        threading.Timer(_REDELIVERY_SECONDS, signal.pthread_kill, arguments).start()

    sys.unraisablehook = redeliver_interrupt
    try:
        with _set_handlers(_SIGNALS, signal.default_int_handler):
            yield
    finally:
        sys.unraisablehook = previous_hook


def is_interrupt_deferred() -> bool:
    """Return whether a signal arrived inside `defer_interrupts`, so a long wait should end."""
    return bool(_deferred_signals) and _is_main_thread()


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Postpone a KeyboardInterrupt to the end of the block. A second signal raises at once."""

    def record_signal(number: int, frame: object) -> None:
        _deferred_signals.append(number)
        if len(_deferred_signals) > 1:
            raise KeyboardInterrupt

    numbers = [
        number for number in _SIGNALS if signal.getsignal(number) is signal.default_int_handler
    ]
    try:
        with _set_handlers(numbers, record_signal):
            yield
    finally:
        if is_interrupt_deferred():
            _deferred_signals.clear()
            raise KeyboardInterrupt


@contextmanager
def _set_handlers(numbers: Any, handler: Any) -> Iterator[None]:
    """Only the main thread can set handlers, and only it receives KeyboardInterrupt."""
    previous = {number: signal.signal(number, handler) for number in numbers if _is_main_thread()}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
