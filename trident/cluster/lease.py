"""A lease that allows one driver at a time for a sweep in the storage, which has no locks."""

import json
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event, RLock, Thread
from typing import Any

from trident.cluster import logger
from trident.cluster.storage import Storage
from trident.errors import InputError, RunError
from trident.files import check_format

FORMAT = 1
LEASE_KEY = "driver.json"
ARCHIVE_KEY = "state.zip"  # the sweep's records, which the lease protects
RENEW_SECONDS = 5.0
# A lease expires when its content has not changed for this many renewal periods. Timestamps are
# never compared, because the machines' clocks may differ.
MAX_MISSED_RENEWALS = 6


class CorruptLeaseError(OSError):
    """The stored lease cannot be parsed. Writes are atomic, so no driver wrote that content."""


class Lease:
    """The right of the driver in `sweep_directory` to write to `storage`."""

    def __init__(self, storage: Storage, sweep_directory: Path) -> None:
        self.storage = storage
        self.is_lost = False
        self._holder = f"{socket.gethostname()}:{sweep_directory.resolve()}"
        self._token = uuid.uuid4().hex
        self._lock = RLock()  # the backup thread reads the lease while another thread renews it

    def acquire(self) -> None:
        """Take the lease, or raise InputError if another driver is renewing it."""
        with suppress(CorruptLeaseError):
            self._wait_for_expiry()
        self._write_record()
        time.sleep(RENEW_SECONDS / 5)  # of two drivers that start together, the last writer wins
        if (record := self._read_record()) and record["token"] != self._token:
            raise self._create_conflict_error(record["holder"])

    def is_held(self) -> bool:
        """Return whether this driver still has the lease. Raise OSError if that is unknown."""
        with self._lock:
            if not self.is_lost:
                record = self._read_record() or self._confirm_missing_record()
                self.is_lost = record is None or record["token"] != self._token
            return not self.is_lost

    def renew(self) -> None:
        with self._lock:
            try:
                if not self.is_held():
                    return
            except CorruptLeaseError as error:
                logger.warning("%s; rewriting it.", error)
            self._write_record()

    def release(self) -> None:
        with suppress(OSError):  # an unreleased lease expires
            if self.is_held():
                self.storage.remove(LEASE_KEY)

    def raise_if_lost(self) -> None:
        if self.is_lost:
            raise RunError(
                f"Another driver took over the sweep in {self.storage}, so this one has stopped. "
                "The sweep continues on that driver."
            )

    def _wait_for_expiry(self) -> None:
        if (record := self._read_record()) is None:
            return
        check_format(Path(LEASE_KEY), record["format"], FORMAT)
        # The caller has locked the sweep directory, so a lease from that directory is stale.
        if record["holder"] == self._holder:
            return
        logger.warning("Waiting for the lease of the driver at %s to expire.", record["holder"])
        for _ in range(MAX_MISSED_RENEWALS):
            time.sleep(RENEW_SECONDS)
            if (current_record := self._read_record()) is None:
                return
            if current_record != record:
                raise self._create_conflict_error(current_record["holder"])

    def _confirm_missing_record(self) -> dict[str, Any] | None:
        """Read a missing lease again, or raise OSError if the whole sweep is missing.

        A driver that took over and finished has removed the lease, but left the archive. An
        unmounted directory has neither.
        """
        if ARCHIVE_KEY not in self.storage.list_keys():
            raise OSError(f"{self.storage}/{LEASE_KEY} is missing; the storage may be unmounted")
        return self._read_record()

    def _create_conflict_error(self, holder: str) -> InputError:
        return InputError(
            f"The driver at {holder} is running the sweep in {self.storage}. "
            "Stop it first, or give this sweep another name with --out."
        )

    def _read_record(self) -> dict[str, Any] | None:
        if (content := self.storage.read(LEASE_KEY)) is None:
            return None
        with suppress(ValueError):
            record = json.loads(content)
            if isinstance(record, dict) and record.keys() >= {"format", "holder", "token"}:
                return record
        raise CorruptLeaseError(f"{self.storage}/{LEASE_KEY} is corrupt")

    def _write_record(self) -> None:
        record = {"holder": self._holder, "token": self._token, "renewed_at": time.time()}
        self.storage.write(LEASE_KEY, json.dumps({"format": FORMAT, **record}).encode())


@contextmanager
def hold_lease(lease: Lease) -> Iterator[Lease]:
    """Acquire `lease` and renew it until exit. Raise RunError on exit if it was lost."""
    lease.acquire()
    renew = log_errors(lease.renew, f"Cannot renew the lease in {lease.storage}")
    try:
        with run_periodically(renew, RENEW_SECONDS):
            yield lease
    finally:
        lease.release()
        lease.raise_if_lost()


def log_errors(function: Callable[[], None], message: str) -> Callable[[], None]:
    """Wrap `function` so that an exception is logged after `message`, and not raised.

    Consecutive failures of the same type are logged once.
    """
    previous_error_type: type | None = None

    def call_function() -> None:
        nonlocal previous_error_type
        try:
            function()
            previous_error_type = None
        except Exception as error:
            if type(error) is not previous_error_type:
                logger.warning("%s: %s", message, error, exc_info=not isinstance(error, OSError))
            previous_error_type = type(error)

    return call_function


@contextmanager
def run_periodically(function: Callable[[], None], interval_seconds: float) -> Iterator[None]:
    """Call `function`, which must not raise, from a background thread until the block exits."""
    stop_event = Event()

    def run_loop() -> None:
        while not stop_event.wait(interval_seconds):
            function()

    thread = Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
