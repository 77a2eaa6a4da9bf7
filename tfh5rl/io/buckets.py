"""S3 and Google Cloud Storage, which pin a request to a version, so that a range takes one round trip."""

import errno
import os
from collections.abc import Mapping
from typing import Any

from tfh5rl.io.stores import MAX_CONNECTIONS, ObjectModifiedError, Stat, Store, parse_stat


class S3Store(Store):
    """Objects in S3. s3fs makes each request of an open file conditional on the ETag, and retries on failure."""

    def __init__(self, url: str, options: Mapping[str, Any]):
        # botocore's default is 10.
        config = {"max_pool_connections": 2 * MAX_CONNECTIONS, **(options.get("config_kwargs") or {})}
        self._open_files: dict[tuple[int, str], Any] = {}
        super().__init__(url, {**options, "config_kwargs": config})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_open_files": {}}

    def _fetch_range(self, path: str, stat: Stat, start: int, stop: int) -> bytes:
        if (file := self._open_files.get((os.getpid(), path))) is None:
            self._client.fs.invalidate_cache(path)
            file = self._open_files[os.getpid(), path] = self._client.fs.open(path, "rb", cache_type="none")
        if parse_stat(file.details) != stat:
            raise ObjectModifiedError
        try:
            return bytes(file.cache.fetcher(start, stop))  # Unlike `read`, the fetcher has no file position.
        except OSError as error:
            if error.errno == errno.EBUSY:  # s3fs.FileExpired
                raise ObjectModifiedError from None
            raise


class GcsStore(Store):
    """Objects in GCS. Each request names the opened generation, which a versioned bucket keeps after an overwrite."""

    def _fetch_range(self, path: str, stat: Stat, start: int, stop: int) -> bytes:
        try:
            return bytes(self._client.fs.cat_file(path, start=start, end=stop, generation=stat.tag))
        except FileNotFoundError:
            if self._request_stat(path) != stat:
                raise ObjectModifiedError from None
            raise
