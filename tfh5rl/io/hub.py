"""Files on the Hugging Face Hub.

The Hub limits requests to its API and to its `resolve` URLs, and `HfFileSystem` requests the latter for each range.
So the API only lists, each file is resolved once, and its ranges go to the content server that the Hub names.
"""

import contextlib
import urllib.parse
from collections.abc import Mapping
from typing import Any

from tfh5rl.io.http_client import HttpClient
from tfh5rl.io.http_store import HttpStore
from tfh5rl.io.stores import Stat, is_pattern


class HubStore(HttpStore):
    """Objects behind an `hf://` URL."""

    def __init__(self, url: str, options: Mapping[str, Any]):
        # huggingface_hub takes its proxy from the environment too.
        super().__init__(url, options, HttpClient("https://", {"client_kwargs": {"trust_env": True}}))

    def _list_objects(self) -> tuple[dict[str, Stat | None], bool]:
        from huggingface_hub import parse_hf_uri

        if not is_pattern(self.root) and parse_hf_uri(f"hf://{self.root}").path_in_repo:
            with contextlib.suppress(FileNotFoundError):  # Then it may be a directory.
                return {self.root: self._request_stat(self.root)}, True
        stats, is_single_object = super()._list_objects()
        return dict.fromkeys(stats), is_single_object  # A listing's tags are not those that resolving returns.

    def _resolve_url(self, path: str) -> tuple[str, str | None]:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url, parse_hf_uri
        from huggingface_hub.errors import HfHubHTTPError

        fs, uri = self._client.fs, parse_hf_uri(f"hf://{path}")
        if uri.is_bucket:
            url = f"{fs.endpoint}/buckets/{uri.id}/resolve/{urllib.parse.quote(uri.path_in_repo)}"
        else:
            url = hf_hub_url(uri.id, uri.path_in_repo, repo_type=uri.type, revision=uri.revision, endpoint=fs.endpoint)
        try:
            # The default `Accept` requests the file's Xet metadata.
            metadata = get_hf_file_metadata(
                url, token=fs.token, endpoint=fs.endpoint, headers={"Accept": "*/*"}, retry_on_errors=True
            )
        except HfHubHTTPError as error:
            if error.response.status_code == 404:
                raise FileNotFoundError from None
            raise
        return metadata.location, metadata.etag

    def _get_headers(self, url: str) -> Mapping[str, str]:
        """Return the token's headers if `url` is on the Hub, which serves small files. A content server gets none."""
        from huggingface_hub.utils import build_hf_headers

        fs = self._client.fs
        is_hub = urllib.parse.urlsplit(url)[:2] == urllib.parse.urlsplit(fs.endpoint)[:2]
        return build_hf_headers(token=fs.token) if is_hub else {}
