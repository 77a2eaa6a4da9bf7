"""Reading from web servers, S3 and other fsspec file systems."""

import contextlib
import dis
import itertools
import json
import logging
import os
import pickle
import sys
import traceback
import zipfile

import fsspec
import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import (
    assert_batches_equal,
    concatenate_batches,
    make_counter_episodes,
    make_random_episodes,
    run_python,
    write_d4rl,
    write_minari,
)
from tests.io.servers import make_s3_options, restrict_to_loopback, run_web_server
from tfh5rl.io import remote, sources
from tfh5rl.io.stores import redact_url
from tfh5rl.rollouts import index_cache


@pytest.fixture(autouse=True)
def isolate_clients(monkeypatch):
    restrict_to_loopback(monkeypatch)
    monkeypatch.setitem(fsspec.config.conf, "http", {"retry_wait": 0.001})


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    with run_web_server(tmp_path_factory.getbasetemp()) as server:
        yield server


@pytest.fixture
def server(shared_server, tmp_path):
    """A server for `tmp_path`. s3fs can also read the subdirectory `bucket`."""
    (tmp_path / "bucket").mkdir()
    server = shared_server
    server.directory, server.get_error_status = tmp_path, lambda request: None
    server.delay_seconds, server.pending_drop_count, server.supports_range, server.has_etags = 0, 0, True, True
    server.reset_counters()
    return server


@pytest.fixture(params=["http", "s3"])
def open_remote(request, server):
    def open_remote(name, **arguments):
        if request.param == "http":
            return tfh5rl.open(f"{server.url}/bucket/{name}", **arguments)
        return tfh5rl.open(f"s3://bucket/{name}", storage_options=make_s3_options(server.url), **arguments)

    return open_remote


@pytest.fixture(scope="module")
def moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield make_s3_options(f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    server.stop()


@pytest.fixture
def bucket(moto, request):
    name = f"bucket-{abs(hash(request.node.name))}"
    fs = fsspec.filesystem("s3", **moto)
    fs.mkdir(name)
    return fs, name


def read_all_rows(data, **options):
    return concatenate_batches(tfh5rl.numpy.windows(data, 3, **{"shuffle": False} | options))


def make_large_episodes(seed=0):
    """Return episodes whose observations extend far beyond the blocks that contain headers."""
    rng = np.random.default_rng(seed)
    episodes = make_counter_episodes([20] * 6)
    return [episode | {"observations": rng.integers(0, 256, (21, 64, 64, 3), np.uint8)} for episode in episodes]


def format_traceback(error):
    """Return all text that a traceback or a debugger would show for `error` and its causes."""
    parts = traceback.format_exception(error, limit=0)
    while error:
        parts.append(repr(error))
        error = error.__cause__ or error.__context__
    return "".join(parts)


@pytest.mark.parametrize(
    ("file_options", "options"),
    [
        ({}, {}),
        ({}, {"chunks": True}),
        ({}, {"compression": "gzip", "shuffle": True}),
        ({}, {"compression": "lzf", "fletcher32": True}),
        ({"libver": "latest"}, {"compression": "gzip"}),
        ({"track_order": True}, {}),
        ({"userblock_size": 512}, {}),
    ],
)
def test_remote_batches_equal_local_batches(server, file_options, options):
    episodes = make_random_episodes(np.random.default_rng(0), count=12, longest=40, image=(48, 48, 3))
    path = write_minari(server.directory / "a.hdf5", episodes, file_options, **options)
    expected = read_all_rows(tfh5rl.open(path))
    for memory in ("1GiB", "1MiB", 0):
        with tfh5rl.open(f"{server.url}/a.hdf5", memory=memory) as data:
            assert_batches_equal(read_all_rows(data), expected)
            assert data[3].attrs == {"id": 3}
            np.testing.assert_array_equal(data[3]["actions"], episodes[3]["actions"])


def test_reads_flat_arrays_with_many_chunks(server, open_remote):
    episodes = make_counter_episodes([700, 900, 400])
    path = write_d4rl(server.directory / "bucket/a.hdf5", episodes, chunks=True, compression="gzip")
    assert_batches_equal(
        read_all_rows(open_remote("a.hdf5"), batch_size=999), read_all_rows(tfh5rl.open(path), batch_size=999)
    )


def test_s3_expands_globs_directories_and_lists(moto, bucket, tmp_path):
    fs, name = bucket
    for key, step_count in {"run_10.hdf5": 10, "run_2.hdf5": 2, "more/run_3.h5": 3, ".trash/run_4.hdf5": 4}.items():
        fs.pipe(f"{name}/runs/{key}", write_minari(tmp_path / "a", make_counter_episodes([step_count])).read_bytes())
    fs.pipe(f"{name}/runs/notes.txt", b"not HDF5")

    def get_lengths(source):
        return tfh5rl.open(source, storage_options=moto).lengths.tolist()

    runs = f"s3://{name}/runs"
    assert get_lengths(f"{runs}/*.hdf5") == [2, 10]
    assert get_lengths(f"{runs}/run_?.hdf5") == [2]
    assert get_lengths(runs) == get_lengths(f"{runs}/") == get_lengths(f"s3://{name}") == [3, 2, 10]
    assert get_lengths([f"{runs}/run_10.hdf5", tmp_path / "a", f"{runs}/more"]) == [10, 4, 3]
    data = tfh5rl.open(f"{runs}/*.hdf5", storage_options=moto)
    assert data[1].file == f"{runs}/run_10.hdf5"
    np.testing.assert_array_equal(data[1]["actions"], np.arange(10))
    fs.pipe(f"{name}/runs/run_11.hdf5", (tmp_path / "a").read_bytes())
    assert get_lengths(f"{runs}/*.hdf5") == [2, 10, 4]
    for missing_url in (f"{runs}/*.nothing", f"{runs}/gone.hdf5", "s3://no-such-bucket/a.hdf5"):
        with pytest.raises(tfh5rl.DataError, match="no such file"):
            get_lengths(missing_url)


@pytest.mark.parametrize("has_read", [False, True])
def test_replaced_s3_object_raises(moto, bucket, tmp_path, has_read):
    fs, name = bucket
    url = f"s3://{name}/a.hdf5"
    fs.pipe(url, write_minari(tmp_path / "a", make_large_episodes(0)).read_bytes())
    data = tfh5rl.open(url, storage_options=moto)
    data = data if has_read else pickle.loads(pickle.dumps(data))
    fs.pipe(url, write_minari(tmp_path / "b", make_large_episodes(1)).read_bytes())
    with pytest.raises(tfh5rl.DataError, match=r"episode_4.*observations.*has changed"):
        data[4]["observations"]
    reopened = tfh5rl.open(url, storage_options=moto)
    np.testing.assert_array_equal(reopened[4]["observations"], make_large_episodes(1)[4]["observations"])


def test_http_expands_directories_and_globs(server):
    (server.directory / "runs/more").mkdir(parents=True)
    for name, step_count in {"run 10.hdf5": 10, "run 2.hdf5": 2, "more/run_3.h5": 3}.items():
        write_minari(server.directory / "runs" / name, make_counter_episodes([step_count]))
    (server.directory / "runs/notes.txt").write_text("not HDF5")
    patterns = {"runs": [3, 2, 10], "runs/": [3, 2, 10], "runs/*.hdf5": [2, 10], "*/m*": [3], "**/*[23].h*": [3, 2]}
    for pattern, lengths in patterns.items():
        assert tfh5rl.open(f"{server.url}/{pattern}").lengths.tolist() == lengths
    server.get_error_status = lambda request: 500 if request.path.endswith("more/") else None
    with pytest.raises(tfh5rl.DataError, match="500"):
        tfh5rl.open(f"{server.url}/runs/")


def test_reads_file_zip_and_memory_urls(tmp_path):
    path = write_minari(tmp_path / "a.hdf5", make_large_episodes())
    expected = read_all_rows(tfh5rl.open(path))
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(path, "runs/a.hdf5")
    url = f"memory://{tmp_path.name}/a.hdf5"
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    for source in (f"file://{path}", f"zip://runs/*.hdf5::{tmp_path}/all.zip", url):
        assert_batches_equal(read_all_rows(tfh5rl.open(source)), expected)
    data = tfh5rl.open(url)
    assert data[0].file == url
    fsspec.filesystem("memory").pipe(url, write_minari(path, make_large_episodes(1)).read_bytes())
    with pytest.raises(tfh5rl.DataError, match="has changed"):
        read_all_rows(data)
    fsspec.filesystem("memory").rm(url)
    with pytest.raises(tfh5rl.DataError, match="scheme"):
        tfh5rl.open("nothing://a.hdf5")


def test_only_requested_keys_are_fetched(server):
    path = write_minari(server.directory / "a.hdf5", make_large_episodes())
    read_all_rows(tfh5rl.open(f"{server.url}/a.hdf5", on_error="skip"), keys=["actions"])
    assert server.sent_bytes < path.stat().st_size / 4


@pytest.mark.parametrize("file_options", [{}, {"track_order": True}, {"libver": "latest"}])
def test_headers_are_fetched_concurrently(server, file_options):
    episodes = [episode | {"observations": np.zeros((3, 10_000))} for episode in make_counter_episodes([2] * 100)]
    write_minari(server.directory / "a.hdf5", episodes, file_options)
    server.delay_seconds = 0.02
    assert len(tfh5rl.open(f"{server.url}/a.hdf5")) == 100
    assert len(server.requests) > 80
    assert server.round_trip_count < 50


def test_files_are_opened_concurrently(server):
    for index in range(64):
        write_minari(server.directory / f"{index}.hdf5", make_counter_episodes([2]))
    server.delay_seconds = 0.02
    assert len(tfh5rl.open(f"{server.url}/")) == 64
    assert server.round_trip_count < 32


def test_small_reads_are_merged(server):
    path = write_minari(server.directory / "a.hdf5", make_counter_episodes([5] * 200), chunks=True)
    tfh5rl.open(f"{server.url}/a.hdf5")
    server.reset_counters()
    assert_batches_equal(read_all_rows(tfh5rl.open(f"{server.url}/a.hdf5")), read_all_rows(tfh5rl.open(path)))
    assert len(server.requests) < 20


def test_block_cache_stays_within_budget(server, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK_CACHE_BYTES", 4 * remote.BLOCK_BYTES)
    path = write_minari(server.directory / "a.hdf5", make_counter_episodes([5] * 30), chunks=True)
    data = tfh5rl.open(f"{server.url}/a.hdf5")
    assert_batches_equal(read_all_rows(data), read_all_rows(tfh5rl.open(path)))
    blocks = data._catalog.files[0]._blocks
    assert 0 < blocks.size_bytes <= 4 * remote.BLOCK_BYTES < path.stat().st_size
    data.close()
    assert not blocks.size_bytes


@contextlib.contextmanager
def interrupt_at_backward_jump(jump_index):
    """Raise and suppress `KeyboardInterrupt` at that loop iteration in `remote`. Yield the list of jumps reached."""
    jumps, previous_trace = [], sys.gettrace()

    def trace(frame, event, _):
        if frame.f_code.co_filename != remote.__file__:
            return None
        frame.f_trace_opcodes = True
        if event == "opcode" and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "JUMP_BACKWARD":
            jumps.append(frame.f_lineno)
            if len(jumps) > jump_index:
                raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield jumps
    finally:
        sys.settrace(previous_trace)


def test_interrupt_at_any_backward_jump_releases_block_lock(server):
    (server.directory / "a.hdf5").write_bytes(contents := np.random.default_rng(0).bytes(3 * remote.BLOCK_BYTES))
    for jump_index in itertools.count():
        file = sources.open_file(*sources.find_sources(f"{server.url}/a.hdf5"))
        file.read(0, 1)  # One cached block, so that the loops take both branches.
        with interrupt_at_backward_jump(jump_index) as jumps:
            file.read(0, len(contents))
        assert not file._lock._is_owned()
        assert file.read(0, len(contents)) == contents
        if len(jumps) <= jump_index:
            break
    assert jump_index > 6


def test_cached_open_requests_only_version(server, open_remote):
    write_minari(server.directory / "bucket/a.hdf5", make_large_episodes())
    open_remote("a.hdf5")
    server.reset_counters()
    data = open_remote("a.hdf5")
    assert [path for path in server.requests if "metadata.json" not in path] == ["/bucket/a.hdf5"]
    np.testing.assert_array_equal(data[2]["observations"], make_large_episodes()[2]["observations"])
    write_minari(server.directory / "bucket/a.hdf5", make_counter_episodes([4]))
    assert open_remote("a.hdf5").lengths.tolist() == [4]


def test_index_is_not_cached_without_etag(server):
    server.has_etags = False
    for lengths in ([2, 3], [3, 2]):
        write_minari(server.directory / "a.hdf5", make_counter_episodes(lengths))
        assert tfh5rl.open(f"{server.url}/a.hdf5").lengths.tolist() == lengths
    assert not index_cache.get_cache_directory().exists()


def test_dropped_connections_are_retried(server, open_remote):
    path = write_minari(server.directory / "bucket/a.hdf5", make_large_episodes())
    server.pending_drop_count = 2
    data = open_remote("a.hdf5")
    assert not server.pending_drop_count
    server.pending_drop_count = 2
    assert_batches_equal(read_all_rows(data), read_all_rows(tfh5rl.open(path)))
    assert not server.pending_drop_count


def test_persistent_connection_drops_raise_until_server_recovers(server):
    path = write_minari(server.directory / "a.hdf5", make_large_episodes())
    data = tfh5rl.open(f"{server.url}/a.hdf5")
    server.pending_drop_count = 1 << 30
    with pytest.raises(tfh5rl.DataError, match=r"a\.hdf5.*episode_.*observations.*request failed"):
        read_all_rows(data)
    server.pending_drop_count = 0
    assert_batches_equal(read_all_rows(data), read_all_rows(tfh5rl.open(path)))


def test_server_without_range_support_raises(server, open_remote):
    write_minari(server.directory / "bucket/a.hdf5", make_large_episodes())
    data = open_remote("a.hdf5")
    server.supports_range = False
    with pytest.raises(tfh5rl.DataError, match="Range"):
        data[3]["observations"]
    with pytest.raises(tfh5rl.DataError, match="Range"):
        open_remote("a.hdf5", index_cache=False)


@pytest.mark.parametrize("replacement", [make_large_episodes(1), make_counter_episodes([1]), None])
def test_modified_or_deleted_object_raises(server, open_remote, replacement):
    path = write_minari(server.directory / "bucket/a.hdf5", make_large_episodes())
    data = open_remote("a.hdf5")
    os.replace(write_minari(server.directory / "new", replacement), path) if replacement else path.unlink()
    with pytest.raises(tfh5rl.DataError, match="has changed" if replacement else "no such file"):
        data[4]["observations"]


def test_invalid_objects_can_be_skipped(server):
    path = write_minari(server.directory / "a.hdf5", make_counter_episodes([3]))
    (server.directory / "cut.hdf5").write_bytes(path.read_bytes()[:3000])
    (server.directory / "empty.hdf5").touch()
    with pytest.warns(UserWarning, match="Left out 2"):
        data = tfh5rl.open(f"{server.url}/*.hdf5", on_error="skip")
    assert data.lengths.tolist() == [3]
    assert "cut off" in data.skipped[0].problem
    assert "not an HDF5 file" in data.skipped[1].problem


def test_siblings_and_external_links_keep_query(server):
    write_minari(server.directory / "part.hdf5", make_counter_episodes([2, 5]))
    (server.directory / "metadata.json").write_text("{}")
    with h5py.File(server.directory / "a.hdf5", "w") as file:
        file["episode_0"] = h5py.ExternalLink("part.hdf5", "episode_1")
    with h5py.File(server.directory / "loop.hdf5", "w") as file:
        file["episode_0"] = h5py.ExternalLink("loop.hdf5", "episode_0")
    server.get_error_status = lambda request: None if request.path.endswith("?token=1") else 403
    url = f"{server.url}/a.hdf5?token=1"
    np.testing.assert_array_equal(tfh5rl.open(url)[0]["actions"], 1000 + np.arange(5))
    file = sources.open_file(*sources.find_sources(url))
    assert (file.sibling("metadata.json"), file.sibling("other.json")) == (b"{}", None)
    with pytest.raises(tfh5rl.DataError, match="loop"):
        tfh5rl.open(f"{server.url}/loop.hdf5?token=1")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://me:HUSH@host:8/a@b.h5?sig=HUSH#HUSH", "https://host:8/a@b.h5"),
        ("https://host/a.h5?user=a@b&sig=HUSH", "https://host/a.h5"),
        ("https://host/a.h5?HUSH", "https://host/a.h5"),
        ("ftp://me:HU@SH@host/a.h5", "ftp://host/a.h5"),
        ("s3://key:HU/SH@bucket/run_?.h5", "s3://bucket/run_?.h5"),
        ("az://box/a.h5?sv=1&sig=HU/SH", "az://box/a.h5"),
        ("zip://a.h5::https://HUSH@host/all.zip?sig=HUSH", "zip://a.h5::https://host/all.zip"),
    ],
)
def test_redact_url_removes_credentials(url, expected):
    assert redact_url(url) == expected


@pytest.mark.parametrize("auth_method", ["userinfo", "query", "header", "s3"])
def test_credentials_are_sent_but_never_displayed(server, auth_method):
    write_minari(server.directory / "bucket/a.hdf5", make_large_episodes())
    url, options = {
        "userinfo": (server.url.replace("://", "://me:HUSH@") + "/bucket/{}", None),
        "query": (server.url + "/bucket/{}?signature=HUSH", None),
        "header": (server.url + "/bucket/{}", {"headers": {"Authorization": "Bearer HUSH"}}),
        "s3": ("s3://bucket/{}", make_s3_options(server.url)),
    }[auth_method]
    server.get_error_status = lambda request: (
        None if "Authorization" in request.headers or "HUSH" in request.path else 403
    )
    data = tfh5rl.open(url.format("a.hdf5"), storage_options=options)
    outputs = [repr(data), repr(data[0]), data[0].file, repr(sources.find_sources(url.format("a.hdf5"), options))]
    (entry,) = index_cache.get_cache_directory().iterdir()
    outputs += [entry.name, entry.read_bytes().replace(b"\0", b"").decode("latin-1")]
    for status in (400, 403, 404):
        server.get_error_status = lambda request, status=status: status
        for failing_call in (
            lambda: data[4]["observations"],
            lambda: tfh5rl.open(url.format("b"), storage_options=options),
        ):
            with pytest.raises(tfh5rl.DataError, match="bucket/") as exception_info:
                failing_call()
            outputs.append(format_traceback(exception_info.value))
    with pytest.raises(tfh5rl.DataError) as exception_info:
        tfh5rl.open(url.format("a.hdf5"), storage_options=(options or {}) | {"misspelt": "HUSH"})
    assert "HUSH" not in "".join([*outputs, format_traceback(exception_info.value)])


@pytest.mark.parametrize("scheme", ["s3", "gs", "hf"])
def test_missing_package_error_names_extra(monkeypatch, scheme):
    def raise_import_error(*_, **__):
        raise ImportError

    monkeypatch.setattr(fsspec.core, "url_to_fs", raise_import_error)
    with pytest.raises(tfh5rl.DataError, match=rf"tfh5rl\[{scheme}\]"):
        tfh5rl.open(f"{scheme}://bucket/a.hdf5")


@pytest.mark.skipif(sys.platform != "linux", reason="System libraries are not fork-safe on other platforms.")
def test_pickle_and_fork_after_reading(server):
    write_minari(server.directory / "bucket/a.hdf5", make_large_episodes())
    script = """
        import gc, json, multiprocessing, pickle, sys
        import tfh5rl
        assert "fsspec" not in sys.modules

        def sum_episode(data, index):
            return int(data[index]["observations"].sum()) + int(data[index].attrs["id"])

        def run_child(queue):
            gc.collect()
            queue.put(sum_episode(data, 1))

        for url, options in json.loads(sys.argv[1]):
            data = tfh5rl.open(url, storage_options=options)
            first, queue = sum_episode(data, 0), multiprocessing.get_context("fork").SimpleQueue()
            child = multiprocessing.get_context("fork").Process(target=run_child, args=(queue,))
            child.start()
            child.join()
            assert child.exitcode == 0
            print(first, queue.get(), sum_episode(data, 2), sum_episode(pickle.loads(pickle.dumps(data)), 3))
    """
    urls = [(f"{server.url}/bucket/a.hdf5", {}), ("s3://bucket/a.hdf5", make_s3_options(server.url))]
    expected = [int(episode["observations"].sum()) + index for index, episode in enumerate(make_large_episodes()[:4])]
    assert list(map(int, run_python(script, json.dumps(urls)).split())) == expected * 2
