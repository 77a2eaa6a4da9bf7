"""Files on a web server."""

import contextlib
import fnmatch
import html.parser
import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any

from tfh5rl.errors import DataError
from tfh5rl.io.http_client import HttpClient, Response, Target, WebPageError
from tfh5rl.io.stores import ObjectModifiedError, Stat, Store

_MAX_DEPTH = 32
_MAX_INDEX_PAGE_BYTES = 256 << 20


class HttpStore(Store):
    """Resolves each path once, and requests its ranges directly from the target until that fails."""

    def __init__(self, url: str, options: Mapping[str, Any], http_client: HttpClient, client: HttpClient | None = None):
        self._http_client = http_client
        # For each path: its version, its target, and the version as the target reports it.
        self._resolutions: dict[str, tuple[Stat, Target, Stat]] = {}
        super().__init__(url, options, client)

    def _resolve_url(self, path: str) -> tuple[str, str | None]:
        """Return the URL to request for `path`, and the object's tag, or `None` to take it from the response."""
        return path, None

    def _get_headers(self, url: str) -> Mapping[str, str]:
        return {}

    def _request_stat(self, path: str) -> Stat:
        return self._resolve_and_read(path, 0, 1).stat

    def _fetch_range(self, path: str, stat: Stat, start: int, stop: int) -> bytes:
        if (resolution := self._resolutions.get(path)) and resolution[0] == stat:
            _, target, target_stat = resolution
            headers = self._get_headers(target.url)
            try:
                return self._http_client.read_range(target, start, stop, headers, target_stat).body
            except Exception:
                if target.url == path:  # Otherwise the target may be a signed URL that has expired.
                    raise
        response = self._resolve_and_read(path, start, stop)
        if response.stat != stat:
            raise ObjectModifiedError
        return response.body

    def _resolve_and_read(self, path: str, start: int, stop: int) -> Response:
        url, tag = self._resolve_url(path)
        response = self._http_client.read_range(Target(url), start, stop, self._get_headers(url))
        stat = Stat(response.stat.size, tag, True) if tag else response.stat
        self._resolutions[path] = stat, response.target, response.stat
        return response._replace(stat=stat)

    def _read_sidecar(self, path: str, max_bytes: int) -> bytes:
        url = self._resolve_url(path)[0]
        document = self._http_client.read_document(url, max_bytes, self._get_headers(url))
        if document.content_type == "text/html" and document.body.lstrip().startswith(b"<"):
            raise FileNotFoundError  # A "not found" page with status 200.
        return document.body


class WebStore(HttpStore):
    """Objects on a web server. Only GET is used, since a signed URL allows no other method."""

    def __init__(self, url: str, options: Mapping[str, Any]):
        client = HttpClient(url, options)
        super().__init__(url, options, client, client)

    def get_sibling_path(self, path: str, name: str) -> str:
        path, separator, query = path.partition("?")
        # `urljoin` also collapses "//", so it is used only where it is needed.
        join = urllib.parse.urljoin if name.startswith("../") else super().get_sibling_path
        return join(path, urllib.parse.quote(name)) + separator + query

    def _get_url(self, path: str) -> str:
        return path

    def _list_objects(self) -> tuple[dict[str, Stat | None], bool]:
        parts = urllib.parse.urlsplit(self.root)
        if not parts.query and (wildcard := re.search(r"[*\[]", parts.path)):
            pattern = parts.path[parts.path.rindex("/", 0, wildcard.start()) + 1 :]
            segments = urllib.parse.unquote(pattern).rstrip("/").split("/")
            return dict.fromkeys(self._walk_directory(self.root.removesuffix(pattern), segments)), False
        try:
            if not parts.path.endswith("/"):
                return {self.root: self._request_stat(self.root)}, True
        except WebPageError:
            if parts.query:
                raise
        return dict.fromkeys(self._walk_directory(self.root.rstrip("/") + "/", [])), False

    def _walk_directory(self, directory: str, segments: list[str]) -> Iterator[str]:
        """Yield the URLs that the index pages under `directory` link to, at or below the pattern `segments`."""
        if directory.count("/") > _MAX_DEPTH:
            raise DataError(f"The directories are nested more than {_MAX_DEPTH} levels deep. List the file URLs.")
        is_recursive = segments[:1] == ["**"]
        segment, *rest = segments[is_recursive:] or ["*"]
        for name, url in self._list_directory(directory).items():
            matches = fnmatch.fnmatchcase(name.rstrip("/"), segment)
            if not name.endswith("/"):
                yield from [url] if matches and not rest else []
            elif matches:
                yield from self._walk_directory(url, rest)
            if name.endswith("/") and is_recursive and (rest or not matches):
                yield from self._walk_directory(url, segments)

    def _list_names(self, directory: str) -> list[str]:
        with contextlib.suppress(Exception):  # Servers without index pages refuse with any status.
            return list(self._list_directory(directory))
        return []

    def _list_directory(self, directory: str) -> dict[str, str]:
        """Return the URL of each visible entry of `directory` by decoded name. A subdirectory's name ends in "/".

        fsspec's `ls` drops names that begin with "http", leaves `&amp;` undecoded and does not retry.
        """
        prefix, separator, query = directory.partition("?")
        page = self._http_client.read_document(directory, _MAX_INDEX_PAGE_BYTES, {})
        parser = _LinkParser()
        parser.feed(page.body.decode(errors="replace"))
        parents = {_split_url(url)[0] for url in (prefix, page.url)}
        entries: dict[str, str] = {}
        for link in parser.links:
            try:
                parent, name, link_query = _split_url(urllib.parse.urljoin(page.url, link), is_entry=True)
            except ValueError:  # A malformed host, so the link is not an entry.
                continue
            decoded_name = urllib.parse.unquote(name)
            is_listed = parent in parents and decoded_name[:1] not in ("", ".", "/")
            if is_listed and (decoded_name not in entries or not link_query):  # Prefer `a.h5` to `a.h5?preview`.
                entries[decoded_name] = prefix + name + (f"?{link_query}" if link_query else separator + query)
        return entries


class _LinkParser(html.parser.HTMLParser):
    """Collects the `href` of each anchor in `links`."""

    def __init__(self) -> None:
        super().__init__()
        self.links: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if tag == "a" and (link := dict(attrs).get("href")):
            self.links.append(link.strip())


def _split_url(url: str, is_entry: bool = False) -> tuple[str, str, str]:
    """Split `url` into host with decoded directory, last segment and query. If `is_entry`, keep a trailing "/"."""
    parts = urllib.parse.urlsplit(url)
    index = parts.path.rfind("/", 0, -1 if is_entry else None) + 1
    host = parts.netloc.rpartition("@")[2].lower()
    return host + urllib.parse.unquote(parts.path[:index]), parts.path[index:], parts.query
