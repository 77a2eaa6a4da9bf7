"""The interface to fsspec: listing objects, and fetching byte ranges of one version of an object.

Libraries quote URLs, headers and keys in their errors. Neither their messages nor the errors leave this module.
"""

import contextlib
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tfh5rl.errors import DataError
from tfh5rl.io.clients import Client
from tfh5rl.io.paths import encode_listing, join_sibling_path
from tfh5rl.utils.threads import Lock

MAX_CONNECTIONS = 32

# In order of preference. Google Cloud Storage changes `etag`, but not `generation`, when metadata is edited.
_CONTENT_TAGS = ("generation", "ETag", "etag", "md5Hash", "blob_id", "sha")
_TIME_TAGS = ("mtime", "LastModified", "last_modified", "updated", "modify", "CRC")
_USERINFO = re.compile(r"(?<=://)(?:[^/?]*|[^/:?]*:(?![0-9]+[/?]|:)[^@]*)@")
_QUERY = re.compile(r"(https?://[^?#]*)[?#].*|\?[^/]*=.*", re.IGNORECASE)
_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gs", "gcs": "gs", "hf": "hf", "http": "http", "https": "http"}


class Stat(NamedTuple):
    """The size and version of an object."""

    size: int
    tag: str  # The store's best identifier of the version.
    is_exact: bool  # Whether the store guarantees that different content has a different tag.


class ObjectModifiedError(Exception):
    """The object is no longer the requested version."""


class ObjectUnavailableError(DataError):
    """The object is missing or forbidden. Not all stores distinguish the two."""


def redact_url(url: str) -> str:
    """Return `url` without its user, password and query."""
    return _QUERY.sub(lambda match: match[1] or "", _USERINFO.sub("", url))


def is_pattern(path: str) -> bool:
    """Return whether `path` contains glob wildcards and no query."""
    return bool(re.search(r"[*?\[]", path)) and not _QUERY.search(path)


class Store:
    """The objects behind a URL. This base class works with any fsspec file system.

    Attributes:
        root: The URL's path, as the file system normalises it.
    """

    def __init__(self, url: str, options: Mapping[str, Any], client: Client | None = None):
        self._url, self._client = url, client or Client(url, options)
        self._sidecar: tuple[str, bytes | None] = "", None
        self._verification_locks: dict[str, Lock] = {}
        self._verified_at: dict[tuple[str, Stat], int] = {}
        self.root: str = self._call_redacted(self._client.connect, url)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_verified_at": {}}  # Monotonic times are specific to a machine.

    def get_display_name(self, path: str) -> str:
        """Return the redacted URL of `path`, for messages."""
        return redact_url(self._get_url(path))

    def get_identity(self, path: str) -> str:
        """Return a unique name for `path`. Never display it: it keeps the query, which may select the object."""
        return _USERINFO.sub("", self._get_url(path))

    def get_sibling_path(self, path: str, name: str) -> str:
        """Return the path of the object `name` in the directory of `path`."""
        return join_sibling_path(path, name)

    def read_sidecar(self, path: str, max_bytes: int) -> bytes | None:
        """Return up to `max_bytes` of the small object `path`, or `None` if it is unavailable.

        The last result is cached, since the files of a directory share their sidecar.
        """
        if (sidecar := self._sidecar)[0] != path:
            data = None
            with contextlib.suppress(ObjectUnavailableError):
                data = self._call_redacted(lambda: self._read_sidecar(path, max_bytes), self._get_url(path))
            sidecar = self._sidecar = path, data
        return sidecar[1]

    def read_listing(self, directory: str) -> bytes | None:
        """Return the `encode_listing` of the entries of `directory`, or `None` if it is missing or cannot be listed."""
        with contextlib.suppress(ObjectUnavailableError):
            return encode_listing(self._call_redacted(lambda: self._list_names(directory), self._get_url(directory)))
        return None

    def list_objects(self) -> tuple[dict[str, Stat | None], bool]:
        """Return the paths that the URL matches, with their versions if known, and whether it names a single object."""
        return self._call_redacted(self._list_objects, self._url)

    def get_stat(self, path: str) -> Stat:
        """Request the current size and version of `path`."""
        return self._call_redacted(lambda: self._request_stat(path), self._get_url(path))

    def fetch_range(self, path: str, stat: Stat, start: int, stop: int) -> bytes:
        """Return bytes `start` to `stop` of `path`. Raise `ObjectModifiedError` if its version is no longer `stat`."""
        data = self._call_redacted(lambda: self._fetch_range(path, stat, start, stop), self._get_url(path))
        if len(data) != stop - start:
            problem = f"Expected a Range response of {stop - start:,} bytes, got {len(data):,}."
            raise DataError(f"{problem} Use another server, or download the file.", self.get_display_name(path))
        return data

    def _get_url(self, path: str) -> str:
        inner, separator, outer = self._url.partition("::")
        prefix = inner.rpartition(self.root.lstrip("/"))[0] if self.root.strip("/") else inner
        return (prefix or inner.partition("://")[0] + "://") + path.lstrip("/") + separator + outer

    def _list_objects(self) -> tuple[dict[str, Stat | None], bool]:
        with self._client.acquire() as connection:
            return _list_matches(connection.fs, self.root)

    def _list_names(self, directory: str) -> list[str]:
        with self._client.acquire() as connection:
            connection.fs.invalidate_cache(directory)
            return [path.rstrip("/").rpartition("/")[2] for path in connection.fs.ls(directory, detail=False)]

    def _request_stat(self, path: str) -> Stat:
        with self._client.acquire() as connection:
            connection.fs.invalidate_cache(path)
            info = _get_info(connection.fs, path)
        if info["type"] == "directory":
            raise FileNotFoundError
        return parse_stat(info)

    def _fetch_range(self, path: str, stat: Stat, start: int, stop: int) -> bytes:
        with self._client.acquire() as connection:
            data = connection.read_range(path, stat, start, stop)
        self._verify_version(path, stat)
        return data

    def _verify_version(self, path: str, stat: Stat) -> None:
        """Raise unless `stat` matches a request that starts after this call. Concurrent callers share one request."""
        called_at = time.monotonic_ns()
        with self._verification_locks.setdefault(path, Lock()):
            if self._verified_at.get((path, stat), 0) <= called_at:
                started_at = time.monotonic_ns()
                if self._request_stat(path) != stat:
                    raise ObjectModifiedError
                self._verified_at[path, stat] = started_at

    def _read_sidecar(self, path: str, max_bytes: int) -> bytes:
        if (stat := self._request_stat(path)).size > max_bytes:
            return self._fetch_range(path, stat, 0, max_bytes)
        with self._client.acquire() as connection:  # No range, since a store that decompresses ignores it.
            return bytes(connection.fs.cat_file(path))

    def _call_redacted[Result](self, function: Callable[[], Result], url: str) -> Result:
        """Call `function`, and replace any error with one that names `url` and contains no credentials."""
        redacted_error: Exception
        try:
            return function()
        except ObjectModifiedError:
            redacted_error = ObjectModifiedError()
        except DataError as error:
            redacted_error = DataError(error.problem, redact_url(url))
        except Exception as error:
            redacted_error = _translate_error(error, redact_url(url))
        raise redacted_error  # Outside the handler, so that it has no context.


def _list_matches(fs: Any, root: str) -> tuple[dict[str, Stat | None], bool]:
    """Implement `Store.list_objects`. Ctrl-C in these loops would skip the `__exit__` of an enclosing `with`."""
    fs.invalidate_cache()
    matches = fs.glob(root, detail=True) if is_pattern(root) else {}
    if not matches and (info := _get_info(fs, root))["type"] != "directory":
        return {root: parse_stat(info)}, True
    for directory in [path for path, info in matches.items() if info["type"] == "directory"] if matches else [root]:
        descendants = fs.find(directory, detail=True)
        matches |= {path: info for path, info in descendants.items() if "/." not in path[len(directory) :]}
    fs.invalidate_cache()
    # A listing may have fewer fields than `info` returns, and then the tags are not comparable.
    stats = {path: parse_stat(info) for path, info in matches.items() if info["type"] != "directory"}
    return {path: stat if stat.is_exact else None for path, stat in stats.items()}, False


def _get_info(fs: Any, path: str) -> dict[str, Any]:
    info = dict(fs.info(path))
    if info["type"] != "directory" and not any(map(info.get, _CONTENT_TAGS + _TIME_TAGS)):
        info["mtime"] = info.get("created")  # The last resort, since overwriting an object may not change it.
        with contextlib.suppress(NotImplementedError):
            info["mtime"] = fs.modified(path)
    return info


def parse_stat(info: Mapping[str, Any]) -> Stat:
    """Convert fsspec's `info` to a `Stat`, using the most reliable version field that it has."""
    name = next((name for name in _CONTENT_TAGS + _TIME_TAGS if info.get(name)), "")
    return Stat(int(info["size"]), str(info.get(name, "")).strip('"'), name in _CONTENT_TAGS)


def describe_error(error: Exception) -> str:
    """Return the HTTP status or the type name of `error`. Its message is omitted, since it may contain credentials."""
    status = _get_http_status(error)
    return f"HTTP status {status}" if status else type(error).__name__


def _get_http_status(error: Exception) -> int | None:
    if isinstance(error, OSError) and str(error).startswith("Forbidden:"):  # gcsfs
        return 403
    # aiohttp, gcsfs and huggingface_hub, in that order.
    sources = (error, "status"), (error, "code"), (getattr(error, "response", None), "status_code")
    statuses = (getattr(source, attribute, None) for source, attribute in sources)
    return next((status for status in statuses if isinstance(status, int)), None)


def _translate_error(error: Exception, url: str) -> DataError:
    status, type_name = _get_http_status(error), type(error).__name__
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return ObjectUnavailableError("There is no such file or directory. Check the URL.", url)
    if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type_name:
        return ObjectUnavailableError("Access is denied. Check the URL and the credentials in storage_options.", url)
    if isinstance(error, ImportError):
        extra = _EXTRAS.get(url.partition("://")[0])
        remedy = f"Run `pip install 'tfh5rl[{extra}]'`." if extra else "Install fsspec's package for the URL's scheme."
        return DataError(f"Reading this URL needs another package. {remedy}", url)
    if isinstance(error, TypeError | ValueError):
        return DataError(f"fsspec rejects the URL ({type_name}). Check its scheme and storage_options.", url)
    reason = describe_error(error)
    return DataError(f"The request failed ({reason}). Check the connection and storage_options, and try again.", url)
