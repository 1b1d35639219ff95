import os
import signal
import time

import pytest

from trident.cli import review
from trident.cli.main import main
from trident.interrupts import defer_interrupts, interrupt_on_signals, is_interrupt_deferred

TIMEOUT_SECONDS = 60


class InterruptedFinalizer:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)


def interrupt_fork_hook():
    signals = [signal.SIGINT]  # a hook cannot be unregistered, so it acts once
    os.register_at_fork(after_in_parent=lambda: signals and signal.raise_signal(signals.pop()))
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)


@pytest.mark.filterwarnings("ignore:This process")
@pytest.mark.parametrize("interrupt", [InterruptedFinalizer, interrupt_fork_hook])
def test_command_stops_when_python_discards_the_interrupt(interrupt, monkeypatch):
    def run_status(args):
        interrupt()
        time.sleep(TIMEOUT_SECONDS)

    monkeypatch.setattr(review, "run_status", run_status)
    assert main(["status", "."]) == 130


def test_deferred_interrupt_is_raised_after_the_block_and_handlers_are_restored():
    handler, observations = signal.getsignal(signal.SIGTERM), []
    with pytest.raises(KeyboardInterrupt), interrupt_on_signals(), defer_interrupts():
        signal.raise_signal(signal.SIGTERM)
        observations.append(is_interrupt_deferred())
    assert observations == [True]
    assert not is_interrupt_deferred()
    assert signal.getsignal(signal.SIGTERM) is handler
