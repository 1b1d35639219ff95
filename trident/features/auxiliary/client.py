"""A client for OpenAI-compatible servers. Its error messages never contain the API key."""

import os
import re
from typing import Any

from trident.errors import InputError, RunError

DEFAULT_MODEL = "gpt-5.4-mini"
API_KEY_VARIABLE = "OPENAI_API_KEY"
MAX_RETRIES = 6  # by the openai library, with back-off that respects Retry-After
_TIMEOUT_SECONDS = 300  # allows for reasoning models

# Searched for in `error.code` and `error.type`.
_BILLING_ERROR = re.compile(r"(insufficient|current)_quota|balance|billing|(spend|usage)_limit")
_MODEL_ERROR = re.compile(r"model_(not_found|decommissioned|deprecated|retired)")


def get_api_key() -> str:
    return os.environ.get(API_KEY_VARIABLE, "").strip()


class ChatClient:
    """Sends single-turn questions to `model` at `base_url`, which defaults to OpenAI."""

    def __init__(self, model: str, base_url: str | None) -> None:
        import openai  # Imported on demand: it takes a second, and most commands send no request.

        api_key = get_api_key()
        if not (api_key.isascii() and api_key.isprintable()):
            raise InputError(f"{API_KEY_VARIABLE} must contain only printable ASCII. Set it again.")
        self.model, self.server = model, base_url or "OpenAI"
        self._client = openai.OpenAI(
            api_key=api_key or "none",
            base_url=base_url,
            max_retries=MAX_RETRIES,
            timeout=_TIMEOUT_SECONDS,
            http_client=openai.DefaultHttpxClient(
                event_hooks={"response": [_disable_retry_on_billing_error]}
            ),
        )

    def request_reply(self, question: str) -> str:
        """Return the text of the reply to `question`, which may be empty."""
        import openai

        try:
            # No token limit: servers disagree on the parameter's name, and it counts reasoning.
            response = self._client.chat.completions.with_raw_response.create(
                model=self.model, messages=[{"role": "user", "content": question}]
            )
        except openai.APIStatusError as error:
            raise self._create_error(error.response) from None
        except openai.APIConnectionError:
            raise RunError(
                f"Cannot reach {self.server}. Check the server or the network, and run again."
            ) from None
        match body := _read_json(response.http_response):
            case {"choices": []}:
                return ""
            case {"choices": [{"message": dict(message)}, *_]}:
                return _get_text(message.get("content")).strip()
        if isinstance(body, dict) and body.get("error"):  # some gateways send these with status 200
            raise self._create_error(response.http_response)
        raise InputError(f"{self.server} did not return a chat completion. Check --aux-url.")

    def close(self) -> None:
        self._client.close()

    def _create_error(self, response: Any) -> Exception:
        status = response.status_code
        error_code, message = _parse_error(response)
        message = (message.replace(get_api_key(), "***") if get_api_key() else message)[:300]
        if status == 401:  # omit the message, in which servers quote part of the key
            return InputError(f"{self.server} rejected the API key. Check {API_KEY_VARIABLE}.")
        if status == 402 or _BILLING_ERROR.search(error_code):
            return InputError(
                f"The quota or balance at {self.server} is exhausted ({status}: {message}). "
                "Add credit or raise the spending limit, and run again."
            )
        if _MODEL_ERROR.search(error_code):
            return InputError(
                f"{self.server} does not serve the model {self.model!r} ({status}: {message}). "
                "It may be retired or misspelt: choose another with --aux-model."
            )
        if status == 429 or status >= 500:
            return RunError(
                f"{self.server} still returns {status} after retries ({message}). "
                "Run again later, or with a lower --aux-concurrency."
            )
        return InputError(
            f"{self.server} rejected the request to {self.model!r} ({status}: {message})."
            + (" Check --aux-url and --aux-model." if status == 404 else "")
        )


def _get_text(content: object) -> str:
    """Return the text of a message's `content`: a string, or a list of typed parts."""
    match content:
        case str(text) | {"type": "text" | "output_text", "text": str(text)}:
            return text
        case list(parts):
            return "".join(map(_get_text, parts))
    return ""  # null, or a part such as reasoning


def _read_json(response: Any) -> object:
    """Return the parsed body of an HTTP `response`, or None if it is not JSON."""
    response.read()
    try:
        return response.json()
    except ValueError:
        return None


def _parse_error(response: Any) -> tuple[str, str]:
    """Return `error.code` and `error.type` as one string, and the error message."""
    match _read_json(response):
        case {"error": dict(error)} | dict(error):
            error_code = f"{error.get('code')} {error.get('type')}".lower()
            return error_code, str(error.get("message") or response.text)
    return "", response.text


def _disable_retry_on_billing_error(response: Any) -> None:
    """An exhausted balance has status 429, like a rate limit, so openai would retry it."""
    if response.is_error and _BILLING_ERROR.search(_parse_error(response)[0]):
        response.headers["x-should-retry"] = "false"
