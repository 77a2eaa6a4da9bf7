"""Mocks of the read endpoints of the Hugging Face Hub and of Google Cloud Storage.

Each mock is the `intercept` function of a `WebServer`.
"""

import hashlib
import json
import re
import urllib.parse

COMMIT = "c" * 40


def create_json_response(value, status=200):
    return status, {"Content-Type": "application/json"}, json.dumps(value).encode()


def parse_request(request):
    parts = urllib.parse.urlsplit(request.path)
    return urllib.parse.unquote(parts.path), dict(urllib.parse.parse_qsl(parts.query))


class HubMock:
    """The dataset `org/robots`. HDF5 files redirect to signed URLs on `content_server`, and the Hub serves the rest."""

    def __init__(self, hub_server, content_server):
        self.files, self.token, self.signature = {}, "dummy-token-HUSH", "HUSH%3D1"
        self.pending_responses, self.blobs = [], {}
        self.hub_server, self.content_server = hub_server, content_server
        self.url = "hf://datasets/org/robots"
        self.options = {"endpoint": hub_server.url, "token": self.token}
        hub_server.intercept, content_server.intercept = self.handle_hub_request, self.handle_content_request

    def put_object(self, name, data):
        digest = hashlib.sha256(data).hexdigest()
        self.files[name], self.blobs[digest] = digest, data

    def count_requests(self, path_segment):
        return sum(f"/{path_segment}/" in path for path in self.hub_server.requests)

    def handle_hub_request(self, request):
        path, query = parse_request(request)
        if self.pending_responses:
            return self.pending_responses.pop()
        if request.headers.get("Authorization") != f"Bearer {self.token}":
            return 401, {}, b""
        if match := re.fullmatch(r"/api/datasets/org/robots/tree/\w+/?(.*)", path):
            return self.list_tree(match[1], query.get("recursive", "").lower() == "true")
        if re.fullmatch(r"/api/datasets/org/robots(/revision/\w+)?", path):
            return create_json_response({"id": "org/robots", "sha": COMMIT})
        match = re.fullmatch(r"/(?:datasets|buckets)/org/robots/resolve/(?:main/|v1/)?(.*)", path)
        if not match or match[1] not in self.files:
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        digest = self.files[match[1]]
        if not path.endswith(".hdf5"):
            return request.create_range_response(self.blobs[digest], {"ETag": f'"{digest}"', "X-Repo-Commit": COMMIT})
        headers = {"X-Linked-Etag": f'"{digest}"', "X-Linked-Size": len(self.blobs[digest]), "X-Repo-Commit": COMMIT}
        return 302, headers | {"Location": f"{self.content_server.url}/{digest}?sig={self.signature}"}, b""

    def list_tree(self, directory, is_recursive):
        prefix, entries = f"{directory}/" * bool(directory), {}
        for name, digest in self.files.items():
            segments = name.removeprefix(prefix).split("/") if name.startswith(prefix) else []
            for depth in range(1, (len(segments) if is_recursive else min(len(segments), 1)) + 1):
                path = prefix + "/".join(segments[:depth])
                entry_type = "file" if path == name else "directory"
                entries[path] = {"type": entry_type, "path": path, "oid": digest[:40], "size": len(self.blobs[digest])}
        return create_json_response([*entries.values()]) if entries else (404, {"X-Error-Code": "EntryNotFound"}, b"")

    def handle_content_request(self, request):
        digest, _, signature = request.path[1:].partition("?sig=")
        if signature != self.signature or "Authorization" in request.headers:
            return 403, {}, b""
        return request.create_range_response(self.blobs[digest], {"ETag": f'"content-{digest}"'})


class GcsMock:
    """The bucket `robots`."""

    def __init__(self, server):
        self.objects, self.generations = {}, {}
        self.is_versioned, self.error_status, self.server = False, None, server
        self.url = "gs://robots"
        self.options = {"endpoint_url": server.url, "token": "anon", "project": "dummy"}
        server.intercept = self.handle_request

    def put_object(self, name, data):
        generation = str(len(self.generations) + 1)
        self.generations[generation] = data
        self.objects[name] = {"name": name, "bucket": "robots", "size": str(len(data)), "generation": generation}
        self.edit_metadata(name)

    def edit_metadata(self, name):
        resource = self.objects[name]
        revision = int(resource.get("metageneration", 0)) + 1
        resource["metageneration"], resource["etag"] = str(revision), f"{resource['generation']}.{revision}"
        resource["updated"] = f"2026-01-01T00:00:{revision:02}.000Z"

    def handle_request(self, request):
        path, query = parse_request(request)
        if self.error_status:
            return create_json_response({"error": {"code": self.error_status, "message": "HUSH"}}, self.error_status)
        if path == "/storage/v1/b/robots/o":
            return self.list_objects(query.get("prefix", ""), query.get("delimiter"))
        match = re.fullmatch(r"(/download)?/storage/v1/b/robots/o/(.+)", path)
        if not match or not (resource := self.objects.get(match[2])):
            return 404, {}, b""
        if not match[1]:
            return create_json_response(resource)
        generation = query.get("generation", resource["generation"])
        if generation != resource["generation"] and not self.is_versioned:
            return 404, {}, b""
        return request.create_range_response(self.generations[generation], {})

    def list_objects(self, prefix, delimiter):
        suffixes = {name: name.removeprefix(prefix) for name in sorted(self.objects) if name.startswith(prefix)}
        nested = {name: suffix for name, suffix in suffixes.items() if delimiter and "/" in suffix}
        items = [self.objects[name] for name in suffixes if name not in nested]
        prefixes = sorted({prefix + suffix.partition("/")[0] + "/" for suffix in nested.values()})
        return create_json_response({"kind": "storage#objects", "items": items, "prefixes": prefixes})
