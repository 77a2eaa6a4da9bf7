"""`hf://` and `gs://` through their real clients, and synchronous file systems."""

import json
import pickle
import sys
import threading
import time

import fsspec
import numpy as np
import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

import tfh5rl
from tests.factories import assert_batches_equal, make_counter_episodes, run_python, write_minari
from tests.io.cloud_mocks import GcsMock, HubMock
from tests.io.servers import restrict_to_loopback, run_web_server
from tests.io.test_remote import format_traceback, make_large_episodes, read_all_rows
from tfh5rl.io import sources
from tfh5rl.io.clients import MAX_SYNC_CONNECTIONS


@pytest.fixture(autouse=True)
def isolate_clients(monkeypatch):
    restrict_to_loopback(monkeypatch)
    import gcsfs
    from huggingface_hub import constants

    # Another module may have imported them under other environment variables.
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem


@pytest.fixture
def hub(tmp_path):
    with run_web_server(tmp_path) as hub_server, run_web_server(tmp_path) as content_server:
        yield HubMock(hub_server, content_server)


@pytest.fixture
def gcs(tmp_path):
    with run_web_server(tmp_path) as server:
        yield GcsMock(server)


@pytest.fixture(params=["hub", "gcs"])
def mock(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def serialize(tmp_path):
    return lambda episodes: write_minari(tmp_path / "scratch.hdf5", episodes).read_bytes()


@pytest.fixture(scope="module")
def large_file(tmp_path_factory):
    """A 25 MB file with 40 episodes."""
    rng = np.random.default_rng(0)
    episodes = make_counter_episodes([50] * 40)
    episodes = [episode | {"observations": rng.integers(0, 256, (51, 64, 64, 3), np.uint8)} for episode in episodes]
    return write_minari(tmp_path_factory.mktemp("large") / "a.hdf5", episodes)


def open_mock(mock, path="a.hdf5"):
    return tfh5rl.open(f"{mock.url}/{path}", storage_options=mock.options)


def assert_epoch_matches(data, path):
    assert_batches_equal(read_all_rows(data, batch_size=512), read_all_rows(tfh5rl.open(path), batch_size=512))


def assert_observations_match(data, index, seed=0):
    np.testing.assert_array_equal(data[index]["observations"], make_large_episodes(seed)[index]["observations"])


def test_hub_epoch_fetches_data_once_in_parallel(hub, large_file):
    hub.put_object("a.hdf5", large_file.read_bytes())
    hub.content_server.delay_seconds = 0.02
    assert_epoch_matches(open_mock(hub), large_file)
    assert 0.99 < hub.content_server.sent_bytes / large_file.stat().st_size < 1.2
    assert hub.content_server.max_active_count >= 4
    assert [path.rpartition("/")[2] for path in hub.hub_server.requests] == ["a.hdf5", "metadata.json"]


def test_hub_api_request_count_is_independent_of_file_count(hub, serialize):
    contents = serialize(make_counter_episodes([2]))
    for index in range(20):
        hub.put_object(f"runs/{index}.hdf5", contents)
    assert len(open_mock(hub, "runs")) == 20
    assert hub.count_requests("api") <= 4
    assert sum(path.endswith(".hdf5") for path in hub.hub_server.requests) == 20
    hub.hub_server.reset_counters()
    urls = [f"{hub.url}/runs/{index}.hdf5" for index in range(20)]
    assert len(tfh5rl.open(urls, storage_options=hub.options)) == 20
    assert hub.count_requests("api") == 0


@pytest.mark.parametrize(
    ("url", "expected_path"),
    [
        ("hf://datasets/org/robots@v1/a.hdf5", "/datasets/org/robots/resolve/v1/a.hdf5"),
        ("hf://buckets/org/robots/a.hdf5", "/buckets/org/robots/resolve/a.hdf5"),
        ("hf://datasets/org/robots/a.h5", "/datasets/org/robots/resolve/main/a.h5"),  # Not redirected.
    ],
)
def test_hub_revisions_buckets_and_files_without_redirect(hub, serialize, url, expected_path):
    hub.put_object(url.rpartition("/")[2], serialize(make_large_episodes()))
    assert_observations_match(tfh5rl.open(url, storage_options=hub.options), 4)
    assert hub.hub_server.requests[0] == expected_path


def test_hub_glob_preserves_revision(hub, serialize):
    hub.put_object("a.hdf5", serialize(make_counter_episodes([3])))
    assert tfh5rl.open(f"{hub.url}@v1/*.hdf5", storage_options=hub.options).lengths.tolist() == [3]
    assert "/datasets/org/robots/resolve/v1/a.hdf5" in hub.hub_server.requests


def test_hub_retries_after_rate_limit(hub, serialize):
    hub.put_object("a.hdf5", serialize(make_counter_episodes([3])))
    hub.pending_responses.append((429, {"RateLimit": '"resolvers";r=0;t=0'}, b""))
    assert open_mock(hub).lengths.tolist() == [3]
    assert not hub.pending_responses


def test_hub_expired_url_resolves_only_to_same_version(hub, serialize):
    hub.put_object("a.hdf5", serialize(make_large_episodes(0)))
    data = open_mock(hub)
    hub.signature = "second"
    assert_observations_match(data, 2)
    hub.put_object("a.hdf5", serialize(make_large_episodes(1)))
    assert_observations_match(data, 3)
    hub.signature = "third"
    with pytest.raises(tfh5rl.DataError, match="has changed"):
        data[4]["observations"]
    assert_observations_match(open_mock(hub), 4, seed=1)


def test_hub_wrong_token_is_access_denied(hub, serialize):
    hub.put_object("a.hdf5", serialize(make_large_episodes()))
    hub.token = "another"
    with pytest.raises(tfh5rl.DataError, match="Access is denied") as exception_info:
        open_mock(hub)
    assert "HUSH" not in format_traceback(exception_info.value)


def test_gcs_range_is_single_request_pinned_to_generation(gcs, large_file):
    gcs.put_object("a.hdf5", large_file.read_bytes())
    data = open_mock(gcs)
    opening_bytes = gcs.server.sent_bytes
    gcs.server.reset_counters()
    data[7]["observations"]
    assert gcs.server.requests == ["/download/storage/v1/b/robots/o/a.hdf5?alt=media&generation=1"]
    assert_epoch_matches(data, large_file)
    assert len(set(gcs.server.requests)) == 1
    assert 0.99 < (opening_bytes + gcs.server.sent_bytes) / large_file.stat().st_size < 1.2


def test_gcs_ignores_metadata_edit_and_detects_overwrite(gcs, serialize):
    gcs.put_object("a.hdf5", serialize(make_large_episodes(0)))
    data, second_data = open_mock(gcs), open_mock(gcs, "*.hdf5")
    gcs.edit_metadata("a.hdf5")
    assert_observations_match(data, 2)
    gcs.put_object("a.hdf5", serialize(make_large_episodes(1)))
    gcs.is_versioned = True
    assert_observations_match(data, 3)
    gcs.is_versioned = False
    with pytest.raises(tfh5rl.DataError, match="has changed"):
        data[4]["observations"]
    del gcs.objects["a.hdf5"]
    with pytest.raises(tfh5rl.DataError, match="no such file"):
        second_data[4]["observations"]


@pytest.mark.parametrize("status", [401, 403])
def test_gcs_access_is_denied(gcs, serialize, status):
    gcs.put_object("runs/a.hdf5", serialize(make_large_episodes()))
    data = open_mock(gcs, "runs/a.hdf5")
    gcs.error_status = status
    with pytest.raises(tfh5rl.DataError, match="Access is denied"):
        data[4]["observations"]
    for path in ("runs/a.hdf5", "runs", "runs/*.hdf5"):
        with pytest.raises(tfh5rl.DataError, match="Access is denied") as exception_info:
            open_mock(gcs, path)
        assert "HUSH" not in format_traceback(exception_info.value)


def test_globs_directories_and_sidecars(mock, serialize):
    for name, length in {"run_10.hdf5": 10, "run 2.hdf5": 2, "more/run_3.hdf5": 3}.items():
        mock.put_object(f"runs/{name}", serialize(make_counter_episodes([length])))
    mock.put_object("runs/metadata.json", b"{}")
    for path, expected in {"runs": [3, 2, 10], "runs/*.hdf5": [2, 10], "**/*_3.hdf5": [3], "": [3, 2, 10]}.items():
        assert open_mock(mock, path).lengths.tolist() == expected
    file = sources.open_file(*sources.find_sources(f"{mock.url}/runs/run_10.hdf5", mock.options))
    assert file.name == f"{mock.url}/runs/run_10.hdf5"
    assert (file.sibling("metadata.json"), file.sibling("other.json")) == (b"{}", None)
    with pytest.raises(tfh5rl.DataError, match="no such file"):
        open_mock(mock, "runs/missing.hdf5")


@pytest.mark.skipif(sys.platform != "linux", reason="System libraries are not fork-safe on other platforms.")
def test_pickle_and_fork(hub, gcs, serialize):
    script = """
        import json, multiprocessing, pickle, sys
        import tfh5rl

        def sum_observations(data, index):
            return int(data[index]["observations"].sum())

        context = multiprocessing.get_context("fork")
        for url, options in json.loads(sys.argv[1]):
            data, results = tfh5rl.open(url, storage_options=options), context.SimpleQueue()
            child = context.Process(target=lambda: results.put(sum_observations(data, 1)))
            child.start()
            child.join()
            assert child.exitcode == 0
            print(results.get(), sum_observations(data, 2), sum_observations(pickle.loads(pickle.dumps(data)), 3))
    """
    for mock in (hub, gcs):
        mock.put_object("a.hdf5", serialize(make_large_episodes()))
    arguments = json.dumps([(f"{mock.url}/a.hdf5", mock.options) for mock in (hub, gcs)])
    expected = [int(episode["observations"].sum()) for episode in make_large_episodes()[1:4]]
    assert list(map(int, run_python(script, arguments).split())) == expected * 2


class SyncServer:
    def __init__(self):
        self.contents, self.version, self.connection_limit = b"", 1, 100
        self.connection_count, self.info_count, self.range_sizes = 0, 0, []
        self.lock, self.active_count, self.max_active_count = threading.Lock(), 0, 0


class SyncFile(AbstractBufferedFile):
    def _fetch_range(self, start, end):
        server = self.fs.server
        assert self.fs.in_use.acquire(blocking=False), "Two threads share a connection."
        with server.lock:
            server.active_count += 1
            server.max_active_count = max(server.max_active_count, server.active_count)
        time.sleep(0.02)
        with server.lock:
            server.active_count -= 1
            server.range_sizes.append(min(end, self.size) - start)
        self.fs.in_use.release()
        return server.contents[start:end]


@pytest.fixture
def sync_server():
    class SyncFileSystem(AbstractFileSystem):
        protocol, server = "synctest", SyncServer()

        def __init__(self):
            super().__init__()
            with self.server.lock:
                if self.server.connection_count == self.server.connection_limit:
                    raise ConnectionRefusedError
                self.server.connection_count += 1
            self.in_use = threading.Lock()

        def info(self, path):
            if not path.endswith(".hdf5"):
                raise FileNotFoundError
            self.server.info_count += 1
            time.sleep(0.005)
            return {"name": path, "type": "file", "size": len(self.server.contents), "sha": self.server.version}

        def _open(self, path, mode="rb", **_):
            return SyncFile(self, path, mode)

    fsspec.register_implementation("synctest", SyncFileSystem, clobber=True)
    return SyncFileSystem.server


@pytest.mark.parametrize("connection_limit", [100, 2])
def test_sync_file_system_reads_in_parallel_without_read_ahead(sync_server, large_file, connection_limit):
    sync_server.contents, sync_server.connection_limit = large_file.read_bytes(), connection_limit
    assert_epoch_matches(tfh5rl.open("synctest://a.hdf5"), large_file)
    assert 0.99 < sum(sync_server.range_sizes) / len(sync_server.contents) < 1.2
    assert 2 <= sync_server.max_active_count <= sync_server.connection_count <= MAX_SYNC_CONNECTIONS
    assert sync_server.info_count < len(sync_server.range_sizes)


def test_sync_urls_share_connections(sync_server, serialize):
    sync_server.contents = serialize(make_counter_episodes([2]))
    assert len(tfh5rl.open([f"synctest://{index}.hdf5" for index in range(30)])) == 30
    assert sync_server.connection_count <= MAX_SYNC_CONNECTIONS


def test_sync_file_system_detects_new_version(sync_server, serialize):
    sync_server.contents = serialize(make_large_episodes(0))
    data = tfh5rl.open("synctest://a.hdf5")
    copy = pickle.loads(pickle.dumps(data))
    assert_observations_match(copy, 2)
    sync_server.contents, sync_server.version = serialize(make_large_episodes(1)), 2
    for stale in (data, copy):
        with pytest.raises(tfh5rl.DataError, match="has changed"):
            stale[4]["observations"]
    assert_observations_match(tfh5rl.open("synctest://a.hdf5"), 4, seed=1)
