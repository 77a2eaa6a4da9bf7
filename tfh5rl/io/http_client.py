"""GET requests on the aiohttp session of fsspec's `HTTPFileSystem`, which takes the user's storage options.

fsspec's `cat_file` returns neither status nor headers. Before fsspec 2027.1, which LeRobot excludes, it also does not
retry, and forwards credentials to another origin.
"""

import asyncio
import logging
import random
import re
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

from tfh5rl.errors import DataError
from tfh5rl.io.clients import Client
from tfh5rl.io.stores import ObjectModifiedError, Stat, describe_error, redact_url
from tfh5rl.utils.arguments import require_int

_TIMEOUT_SECONDS = 30  # For connecting, and for each socket read.
_MAX_RETRY_DELAY_SECONDS = 60
_RETRY_STATUSES = (408, 425, 429, 500, 502, 503, 504)
_CROSS_ORIGIN_HEADERS = {"accept", "accept-encoding", "range", "user-agent"}  # Any other may hold a credential.
_CONTENT_RANGE = re.compile(r"bytes ([0-9]+)-[0-9]+/([0-9]+)")
_URL_PARTS = re.compile(r"(.*?://[^/?#]*)(.*)", re.DOTALL)

_logger = logging.getLogger(__name__)


class WebPageError(DataError):
    """The URL returns a web page, which may be a directory index."""


class Target(NamedTuple):
    """The URL of a request, and the headers that may be sent to it."""

    url: str
    allowed_headers: frozenset[str] | None = None
    """The lower-case names of the headers that a redirect forwarded, which may exclude credentials."""


class Response(NamedTuple):
    """The response to a range request."""

    target: Target  # The target after redirects.
    stat: Stat
    body: bytes


class Document(NamedTuple):
    """The response to a request for a whole resource."""

    url: str  # The URL after redirects.
    content_type: str
    body: bytes


class HttpClient(Client):
    """A client for `http://` and `https://` URLs that validates each response."""

    def connect(self) -> str:
        import aiohttp
        from fsspec.config import apply_config
        from fsspec.implementations.http import HTTPFileSystem

        options = apply_config(HTTPFileSystem, self._options)
        timeout = aiohttp.ClientTimeout(sock_connect=_TIMEOUT_SECONDS, sock_read=_TIMEOUT_SECONDS)
        # Requoting a URL or a redirect decodes `%3D` and the like, which invalidates a signature.
        client_options = {"timeout": timeout, "requote_redirect_url": False, **(options.get("client_kwargs") or {})}
        # aiohttp sends a session's `auth` to every origin, so it becomes a header of each request.
        auth = {"auth": client_options.pop("auth")} if "auth" in client_options else {}
        self._options = auth | options | {"client_kwargs": client_options, "encoded": True}
        self._retry_count = require_int("retries", options.get("retries", 3), 0)
        self._retry_wait = float(options.get("retry_wait", 1))
        return super().connect()

    def read_range(
        self, target: Target, start: int, stop: int, headers: Mapping[str, str], expected: Stat | None = None
    ) -> Response:
        """Request bytes `start` to `stop`. Raise `ObjectModifiedError` if the version differs from `expected`."""

        async def read_body(response: Any) -> Response:
            stat = _parse_range_response(response, start, stop)
            if expected not in (None, stat):
                raise ObjectModifiedError
            return Response(_get_final_target(target, response), stat, await response.read() if stat.size else b"")

        range_headers = {"Accept-Encoding": "identity", "Range": f"bytes={start}-{stop - 1}"}
        return self._send_request(target, {**headers, **range_headers}, read_body)

    def read_document(self, url: str, max_bytes: int, headers: Mapping[str, str]) -> Document:
        """Read the first `max_bytes` of `url`, which may be compressed, chunked or generated on demand."""

        async def read_body(response: Any) -> Document:
            body = bytearray()
            while len(body) < max_bytes and (chunk := await response.content.read(max_bytes - len(body))):
                body += chunk
            return Document(str(response.url), response.content_type, bytes(body))

        return self._send_request(Target(url), headers, read_body)

    def _send_request[T](
        self, target: Target, headers: Mapping[str, str], read_body: Callable[[Any], Awaitable[T]]
    ) -> T:
        from fsspec.asyn import sync

        fs = self.fs
        url = fs.encode_url(_quote_url(target.url))
        options = _make_request_options(fs, url, headers, target.allowed_headers)

        async def send_with_retries() -> Any:
            session, attempt = await fs.set_session(), 0
            while True:
                try:
                    async with session.get(url, **options) as response:
                        if response.status == 404:
                            raise FileNotFoundError
                        if response.status != 416:
                            response.raise_for_status()
                        return await read_body(response)
                except Exception as error:
                    if attempt == self._retry_count or not _is_transient(error):
                        raise
                    delay = _compute_retry_delay(error, self._retry_wait * 2**attempt)
                    _logger.warning("%s: %s. Retrying in %.1f s.", redact_url(target.url), describe_error(error), delay)
                await asyncio.sleep(delay)
                attempt += 1

        return sync(fs.loop, send_with_retries)


def _make_request_options(
    fs: Any, url: Any, headers: Mapping[str, str], allowed_headers: frozenset[str] | None
) -> dict[str, Any]:
    """Return aiohttp's arguments for a GET of `url`, with a middleware that keeps credentials on its origin."""
    options = {name: value for name, value in fs.kwargs.items() if not name.startswith("retr")}
    headers = {**(options.get("headers") or {}), **headers}
    if (auth := options.pop("auth", None)) and not (url.user or url.password):
        headers.setdefault("Authorization", auth.encode())
    configured = {name.lower() for name in (*headers, *dict(fs.client_kwargs.get("headers") or {}))}

    async def remove_headers(request: Any, send: Any) -> Any:
        names = {name.lower() for name in request.headers}
        removed = set() if allowed_headers is None else names - allowed_headers
        if request.url.origin() != url.origin():
            removed |= (names & configured) - _CROSS_ORIGIN_HEADERS
        for name in removed:
            del request.headers[name]
        return await send(request)

    if allowed_headers is not None:
        options.pop("params", None)
    middlewares = options.get("middlewares") or fs.client_kwargs.get("middlewares") or ()
    return options | {"headers": headers, "middlewares": (remove_headers, *middlewares), "raise_for_status": False}


def _is_transient(error: Exception) -> bool:
    import aiohttp

    if isinstance(error, aiohttp.ClientResponseError):
        return error.status in _RETRY_STATUSES
    is_network_error = isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError | TimeoutError)
    return is_network_error and not isinstance(error, aiohttp.ClientSSLError)


def _compute_retry_delay(error: Exception, backoff_seconds: float) -> float:
    """Return the seconds in the `Retry-After` header of `error`, or else `backoff_seconds` with jitter."""
    header = (getattr(error, "headers", None) or {}).get("Retry-After", "")
    jitter = random.SystemRandom().uniform(0.5, 1.5)  # The global generator belongs to the user's seeded program.
    return min(float(header) if header.isdecimal() else backoff_seconds * jitter, _MAX_RETRY_DELAY_SECONDS)


def _parse_range_response(response: Any, start: int, stop: int) -> Stat:
    """Return the object's version. Raise `DataError` unless `response` is the range `start` to `stop`."""
    content_range = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    if response.status == 416:  # Past the end, so the file is empty or has shrunk.
        size = 0
    elif response.content_type == "text/html" and (response.status == 200 or response.url.path.endswith("/")):
        raise WebPageError("The URL returns a web page, not a file. Use the link that downloads the file.")
    elif response.status == 206 and content_range and int(content_range[1]) == start:
        size = int(content_range[2])
    elif response.status == 200 and start == 0 and response.content_length in (0, stop):
        size = response.content_length
    else:
        raise DataError("The server ignores Range requests. Use a server that supports them, or download the file.")
    etag = response.headers.get("ETag", "")
    return Stat(size, etag or response.headers.get("Last-Modified", ""), etag.startswith('"'))


def _get_final_target(target: Target, response: Any) -> Target:
    """Return the target that `response` came from, after any redirects from `target`."""
    import yarl

    if not response.history:
        return target
    requested, final = yarl.URL(target.url), response.url
    if final.origin() == requested.origin():  # aiohttp moves a user and a password from the URL into a header.
        final = final.with_user(requested.user).with_password(requested.password)
    return Target(str(final), frozenset(name.lower() for name in response.request_info.headers))


def _quote_url(url: str) -> str:
    """Percent-encode the characters that a URL cannot contain, and leave existing escapes as they are."""
    import yarl

    _, origin, rest, _ = _URL_PARTS.split(url)
    rest = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", rest)
    return str(yarl.URL(origin)) + urllib.parse.quote(rest, safe="%/:?#[]@!$&'()*+,;=")
