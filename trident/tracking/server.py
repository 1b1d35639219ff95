"""MLflow's UI, served on loopback by this process, so that no server outlives it."""

import os
import socket
import warnings
from collections.abc import Callable
from contextlib import chdir, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from trident.errors import InputError
from trident.tracking.background import MLFLOW_ENVIRONMENT
from trident.tracking.location import ARTIFACT_DIRECTORY, EMBEDDED_URI

HOST, DEFAULT_PORT = "127.0.0.1", 5000

# The UI writes a view's filter and order into the URL, and after a reload ignores the view if they
# are there. The script removes them, and keeps the assistant's panel closed on a first visit.
_SCRIPT = """{
  localStorage.setItem("mlflow.assistant.fab.autoOpenedOnFirstLoad_v1", "true");
  const restoreView = () => {
    const [route, query] = location.hash.split("?"), params = new URLSearchParams(query);
    if (!params.has("viewStateShareKey")) return;
    for (const name of ["searchFilter", "orderByKey", "orderByAsc", "startTime", "lifecycleFilter",
                        "modelVersionFilter", "datasetsFilter"]) params.delete(name);
    history.replaceState(history.state, "", `${route}?${params}`);
  };
  restoreView();
  addEventListener("popstate", restoreView);
}"""


def open_listener(port: int | None) -> socket.socket:
    """Listen on `port`, or if it is None on MLflow's default port or else any free port."""
    if port is None:
        with suppress(OSError):
            return socket.create_server((HOST, DEFAULT_PORT))
    try:
        return socket.create_server((HOST, port or 0))
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on --port={port}: {error}. Pass another port.") from None


def serve_ui(
    directory: Path,
    database_uri: str | None,
    listener: socket.socket,
    on_ready: Callable[[str], None],
) -> None:
    """Serve until a signal arrives. `on_ready` is called with the server's URL."""
    os.environ.update(MLFLOW_ENVIRONMENT, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")  # it logs ordinary requests as errors
    # `mlflow server` configures its workers through these variables.
    os.environ["_MLFLOW_SERVER_FILE_STORE"] = database_uri or EMBEDDED_URI
    os.environ["_MLFLOW_SERVER_ARTIFACT_ROOT"] = str(directory / ARTIFACT_DIRECTORY)
    with chdir(Path.cwd() if database_uri else directory):
        import uvicorn

        with warnings.catch_warnings(action="ignore"):
            from mlflow.server.fastapi_app import app
        config = uvicorn.Config(_wrap_app(app), log_level="error", timeout_graceful_shutdown=2)
        on_ready(f"http://{HOST}:{listener.getsockname()[1]}")
        uvicorn.Server(config).run([listener])


def _wrap_app(app: Any) -> Any:
    """Return MLflow's ASGI `app` with `_SCRIPT` injected and its assistant disabled."""
    from starlette.responses import HTMLResponse, Response

    page = files("mlflow.server").joinpath("js/build/index.html").read_text()
    page = page.replace("<head>", f"<head><script>{_SCRIPT}</script>", 1)

    async def handle_request(scope: Any, receive: Any, send: Any) -> None:
        path, handler = scope.get("path", ""), app
        if path == "/":
            handler = HTMLResponse(page, headers={"X-Frame-Options": "SAMEORIGIN"})
        elif "/mlflow/assistant" in path:  # it probes ports and runs agents without a login
            handler = Response(status_code=404)
        await handler(scope, receive, send)

    return handle_request
