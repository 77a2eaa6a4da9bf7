"""Servers on loopback, for the tests of remote files."""

import contextlib
import hashlib
import http.server
import os
import re
import threading
import time
import urllib.parse

LOOPBACK_ENVIRONMENT = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # Otherwise gcsfs asks a gRPC service for each bucket's type.
    "GCSFS_NO_TELEMETRY": "1",
    "NO_GCE_CHECK": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_TOKEN_PATH": os.devnull,
    "NETRC": os.devnull,
    "no_proxy": "127.0.0.1",
}
"""The variables that disable credential discovery and telemetry. Some are read on import."""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        server = self.server
        with server.lock:
            server.requests.append(self.path)
            server.active_count += 1
            server.round_trip_count += server.active_count == 1
            server.max_active_count = max(server.max_active_count, server.active_count)
        try:
            time.sleep(server.delay_seconds)
            status, headers, body = server.intercept(self) or self._create_response()
        finally:
            with server.lock:
                server.active_count -= 1
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        with server.lock:
            is_dropped = len(body) > 1 and self.command == "GET" and server.pending_drop_count > 0
            server.pending_drop_count -= is_dropped
            server.sent_bytes += len(body) * (self.command == "GET")
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if is_dropped else body)
        self.close_connection = is_dropped or headers.get("Connection") == "close"

    def _create_response(self):
        server = self.server
        path = server.directory / urllib.parse.unquote(urllib.parse.urlsplit(self.path).path).lstrip("/")
        if status := server.get_error_status(self):
            return status, {}, f"{self.path} {self.headers}".encode()
        if "list-type=2" in self.path:  # s3fs asks whether a missing object is a directory.
            return 200, {}, b"<ListBucketResult><KeyCount>0</KeyCount></ListBucketResult>"
        if path.is_dir():
            names = [urllib.parse.quote(entry.name) + "/" * entry.is_dir() for entry in path.iterdir()]
            links = "".join(f'<a href="{name}">{name}</a>' for name in ["../", "?C=N;O=D", *names])
            return 200, {"Content-Type": "text/html"}, links.encode()
        if not path.exists():
            return 404, {}, b""
        data, etag = server.read_with_etag(path)
        headers = {"ETag": etag} if server.has_etags else {}
        if self.headers.get("If-Match", etag) != etag:
            return 412, {}, b"<Error><Code>PreconditionFailed</Code><Message>pre-conditions</Message></Error>"
        return self.create_range_response(data, headers)

    def create_range_response(self, data, headers):
        byte_range = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not byte_range or not self.server.supports_range:
            return 200, headers, data
        start, stop = int(byte_range[1]), min(int(byte_range[2]) + 1, len(data))
        if start >= len(data):
            return 416, headers, b""
        return 206, headers | {"Content-Range": f"bytes {start}-{stop - 1}/{len(data)}"}, data[start:stop]


class WebServer(http.server.ThreadingHTTPServer):
    """Serves `directory`, counts requests, and injects failures.

    `round_trip_count` counts overlapping requests as one, so it is meaningful only with `delay_seconds`.
    `intercept` may return the status, headers and body of a response, to override the file's.
    `get_error_status` may return a status with which to reject a request.
    """

    request_queue_size = 256

    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), Handler)
        self.directory, self.url, self.lock = directory, f"http://127.0.0.1:{self.server_port}", threading.Lock()
        self.delay_seconds, self.pending_drop_count, self.supports_range, self.has_etags = 0, 0, True, True
        self.get_error_status = self.intercept = lambda request: None
        self.max_active_count = 0
        self.requests, self.sent_bytes, self.active_count, self.round_trip_count, self._file_cache = [], 0, 0, 0, {}

    def handle_error(self, *_):
        """Ignore errors, since clients close the connection on responses that they reject."""

    def read_with_etag(self, path):
        key = path, path.stat().st_ino, path.stat().st_ctime_ns
        with self.lock:
            if key not in self._file_cache:
                data = path.read_bytes()
                self._file_cache[key] = data, f'"{hashlib.sha1(data).hexdigest()}"'
            return self._file_cache[key]

    def reset_counters(self):
        self.requests, self.sent_bytes, self.round_trip_count, self.max_active_count = [], 0, 0, 0


@contextlib.contextmanager
def run_web_server(directory):
    with WebServer(directory) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def restrict_to_loopback(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
        monkeypatch.delenv(name)
    for name, value in LOOPBACK_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)


def make_s3_options(endpoint):
    """Return dummy credentials, a region and `endpoint`, so that the client contacts no other host."""
    return {
        "key": "dummy-key-HUSH",
        "secret": "dummy-secret-HUSH",
        "endpoint_url": endpoint,
        "client_kwargs": {"region_name": "eu-west-1"},
    }
