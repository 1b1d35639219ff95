"""Request workers from Ray's autoscaler, wait for them with a timeout, and report its status."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import ray
from ray.autoscaler.sdk import request_resources

from trident.cluster import logger
from trident.cluster.nodes import (
    JOIN_TIMEOUT_SECONDS,
    Nodes,
    Resources,
    format_resources,
    run_on_head,
)
from trident.errors import RunError
from trident.interrupts import is_interrupt_deferred

REPORT_SECONDS = 30.0
_STATUS_TIMEOUT_SECONDS = 60
_MAX_STATUS_LINES = 8
_ATTEMPT_DETAILS = re.compile(r" \(latest_attempt: .*?\)| -( launch failed with .*|\s*$)")
_TIMEOUT_ADVICE = (
    "On AWS, a new account's quota 'All G and VT Spot Instance Requests' is 0: raise it in "
    "Service Quotas, or choose another InstanceType or region in cluster.yaml. Elsewhere, start a "
    "worker. Then run the same command to resume. The head is billed until `ray down`."
)
# A resource request outlives a killed driver, and its workers would be billed indefinitely. The
# watchdog cancels the request when its stdin, a pipe from the driver, is closed.
_WATCHDOG_SCRIPT = """
import sys
sys.stdin.read()
import ray.autoscaler.sdk
ray.init(sys.argv[1])
ray.autoscaler.sdk.request_resources(bundles=[])
"""


class Autoscaler:
    """`check_lease` is called while waiting for a worker, and raises if the sweep must stop."""

    def __init__(self, nodes: Nodes, check_lease: Callable[[], None]) -> None:
        self._nodes, self._check_lease = nodes, check_lease
        self._bundles: list[dict[str, float]] = []
        self._sent_at = 0.0
        self._watchdog: subprocess.Popen[bytes] | None = None

    def request_workers(self, required: Resources, run_count: int) -> None:
        """Replace the previous request. Repeating the same request is cheap."""
        # Autoscaler v2 starts no node at all if a request exceeds the cluster's maximum size.
        self._send_request([dict(required)] * min(run_count, self._nodes.count_max_slots(required)))

    def wait_for_worker(self, required: Resources, unusable_slots: int = 0) -> None:
        """Block until there are more than `unusable_slots` slots, or a deferred Ctrl-C arrives."""
        self._check_lease()
        if self._nodes.count_slots(required) > unusable_slots:
            return
        description, timeout_minutes = format_resources(required), JOIN_TIMEOUT_SECONDS / 60
        logger.warning(
            "Waiting up to %g minutes for a worker with %s.", timeout_minutes, description
        )
        started_at = reported_at = time.monotonic()
        previous_report = ""
        with self.reserve_worker(required):
            while self._nodes.count_slots(required) <= unusable_slots:
                self._check_lease()
                if is_interrupt_deferred():
                    return
                if time.monotonic() - started_at > JOIN_TIMEOUT_SECONDS:
                    raise RunError(
                        f"No worker with {description} joined in {timeout_minutes:g} minutes. "
                        f"{_build_report()}\n{_TIMEOUT_ADVICE}"
                    )
                if time.monotonic() - reported_at > REPORT_SECONDS:
                    if (report := _build_report()) != previous_report:
                        logger.warning("%s", report)
                    previous_report, reported_at = report, time.monotonic()
                self._send_request(self._bundles)
                time.sleep(0.2)

    @contextmanager
    def reserve_worker(self, required: Resources) -> Iterator[None]:
        """Request at least one worker with `required`, so that it is not terminated as idle."""
        previous_bundles = self._bundles
        self._send_request(previous_bundles if required in previous_bundles else [dict(required)])
        try:
            yield
        finally:
            self._send_request(previous_bundles)

    def close(self) -> None:
        self._send_request([])
        if self._watchdog:
            with self._watchdog:
                self._watchdog.kill()

    def _send_request(self, bundles: list[dict[str, float]]) -> None:
        # A cluster stores one request, which another sweep may replace, so resend it periodically.
        is_stale = bundles and time.monotonic() - self._sent_at > REPORT_SECONDS
        if not (self._nodes.joined and (is_stale or bundles != self._bundles)):
            return
        self._watchdog = self._watchdog or subprocess.Popen(
            [sys.executable, "-P", "-c", _WATCHDOG_SCRIPT, ray.get_runtime_context().gcs_address],
            # Under `uv run`, the watchdog's ray.init would upload the working directory.
            env=os.environ | {"RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        request_resources(bundles=bundles)
        self._bundles, self._sent_at = bundles, time.monotonic()


def _build_report() -> str:
    """Describe the pending and failed launches. Timestamps are removed, so repeats are equal."""
    status_lines = _read_pending_status().strip().splitlines()
    unique_lines = list(dict.fromkeys(_ATTEMPT_DETAILS.sub("", line) for line in status_lines))
    lines = [*unique_lines[:_MAX_STATUS_LINES], *run_on_head(_read_last_launch_error)]
    if not lines:
        return "The cluster has no autoscaler, or its autoscaler reports nothing."
    return "\n  ".join(["The autoscaler reports:", *lines])


def _read_pending_status() -> str:
    """Return the launches in `ray status`, the only public interface of both Ray autoscalers."""
    command = [sys.executable, "-P", "-m", "ray.scripts.scripts", "status", "--verbose"]
    command += ["--address", ray.get_runtime_context().gcs_address]
    with suppress(subprocess.TimeoutExpired):
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=_STATUS_TIMEOUT_SECONDS
        )
        if match := re.search(r"^Pending:.*?(?=^Resources$)", result.stdout, re.S | re.M):
            return match[0]
    return ""


def _read_last_launch_error() -> list[str]:
    """Autoscaler v2 writes the cloud provider's error to its log, and omits it from its status."""
    context = ray.get_runtime_context()
    path = Path(context.get_temp_dir(), context.get_session_name(), "logs", "monitor.log")
    text = path.read_text(errors="replace") if path.exists() else ""
    causes = re.findall(r"Failed to launch \d+ nodes of type \S+: (.+)", text)
    return [f"The last failed launch: {cause}" for cause in causes[-1:]]
