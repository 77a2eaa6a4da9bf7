"""Authentication, retries, redirects, sidecars and index pages over HTTP."""

import asyncio
import base64
import gzip
import logging
import pickle

import aiohttp
import fsspec
import numpy as np
import pytest

import tfh5rl
from tests.factories import make_counter_episodes, write_minari
from tests.io.servers import restrict_to_loopback, run_web_server
from tests.io.test_remote import make_large_episodes
from tfh5rl.io import files, sources

BASIC_AUTH_HEADER = "Basic " + base64.b64encode(b"me:HUSH").decode()
HTML_HEADERS = {"Content-Type": "text/html"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    restrict_to_loopback(monkeypatch)
    write_minari(tmp_path / "a.hdf5", make_large_episodes())
    with run_web_server(tmp_path) as server:
        yield server


@pytest.fixture
def second_server(tmp_path):
    with run_web_server(tmp_path) as server:
        yield server


@pytest.fixture(params=["client_auth", "request_auth", "userinfo", "client_header", "request_header"])
def open_authenticated(request, server):
    auth, headers = aiohttp.BasicAuth("me", "HUSH"), {"Authorization": BASIC_AUTH_HEADER, "X-Api-Key": "HUSH"}
    options = {
        "client_auth": {"client_kwargs": {"auth": auth}},
        "request_auth": {"auth": auth},
        "client_header": {"client_kwargs": {"headers": headers}},
        "request_header": {"headers": headers},
    }.get(request.param, {})
    origin = server.url.replace("://", "://me:HUSH@") if request.param == "userinfo" else server.url
    server.get_error_status = lambda request: None if request.headers.get("Authorization") == BASIC_AUTH_HEADER else 401
    return lambda path, **extra_options: tfh5rl.open(origin + path, storage_options=options | extra_options)


def assert_all_episodes_match(data):
    for index, expected in enumerate(make_large_episodes()):
        np.testing.assert_array_equal(data[index]["observations"], expected["observations"])


def set_redirect(server, path, location):
    server.intercept = lambda request: (302, {"Location": location}, b"") if request.path == path else None


@pytest.mark.parametrize("path", ["/a.hdf5", "/", "/*.hdf5"])
def test_credentials_are_sent(open_authenticated, path):
    assert_all_episodes_match(open_authenticated(path))


def test_same_origin_redirect_is_resolved_once_and_keeps_credentials(server, open_authenticated):
    set_redirect(server, "/latest.hdf5", "/a.hdf5")
    assert_all_episodes_match(open_authenticated("/latest.hdf5"))
    assert server.requests.count("/latest.hdf5") == 1


def test_cross_origin_redirect_is_resolved_once_and_drops_credentials(server, second_server, open_authenticated):
    set_redirect(server, "/latest.hdf5", f"{second_server.url}/a.hdf5")
    received_headers = set()
    second_server.intercept = lambda request: received_headers.update(map(str.lower, request.headers))
    assert_all_episodes_match(pickle.loads(pickle.dumps(open_authenticated("/latest.hdf5"))))
    assert server.requests.count("/latest.hdf5") == 1
    assert len(second_server.requests) > 6
    assert not received_headers & {"authorization", "x-api-key"}


def test_expired_redirect_resolves_only_to_same_version(server, second_server):
    def set_signed_redirect(name, signature):
        set_redirect(server, "/latest.hdf5", f"{second_server.url}/{name}?{signature}")
        second_server.get_error_status = lambda request: None if request.path.endswith(signature) else 403

    set_signed_redirect("a.hdf5", "first")
    data, second_data = (tfh5rl.open(f"{server.url}/latest.hdf5") for _ in range(2))
    set_signed_redirect("a.hdf5", "second")
    assert_all_episodes_match(data)
    assert server.requests.count("/latest.hdf5") == 3
    write_minari(server.directory / "b.hdf5", make_large_episodes(1))
    set_signed_redirect("b.hdf5", "third")
    with pytest.raises(tfh5rl.DataError, match="has changed"):
        second_data[4]["observations"]


@pytest.mark.parametrize("path", ["/a.hdf5", "/"])
def test_retry_after_is_honoured(server, monkeypatch, path):
    delays, sleep = [], asyncio.sleep
    monkeypatch.setattr(asyncio, "sleep", lambda delay: sleep(delays.append(delay) or 0))
    server.intercept = lambda request: None if 6 in delays else (429, {"Retry-After": 6}, b"")
    assert_all_episodes_match(tfh5rl.open(server.url + path))
    assert delays.count(6) == 1


@pytest.mark.parametrize("retry_count", [0, 5])
def test_retry_options_apply_and_logs_are_redacted(server, open_authenticated, caplog, retry_count):
    caplog.set_level(logging.DEBUG)
    server.get_error_status = lambda request: 503
    with pytest.raises(tfh5rl.DataError, match="HTTP status 503"):
        open_authenticated("/a.hdf5?signature=HUSH", retries=retry_count, retry_wait=0)
    assert len(server.requests) == retry_count + 1
    assert caplog.text.count("HTTP status 503") == retry_count
    assert "HUSH" not in caplog.text
    assert BASIC_AUTH_HEADER not in caplog.text


def test_client_options_in_fsspec_config_apply(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"client_kwargs": {"headers": {"X-Api-Key": "1"}}})
    server.get_error_status = lambda request: None if "X-Api-Key" in request.headers else 401
    assert_all_episodes_match(tfh5rl.open(f"{server.url}/a.hdf5"))


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ((200, {}, b'{"a": 1}'), b'{"a": 1}'),
        ((200, {"Content-Encoding": "gzip"}, gzip.compress(b'{"a": 1}')), b'{"a": 1}'),
        ((200, {"Content-Length": None, "Connection": "close"}, b'{"a": 1}'), b'{"a": 1}'),
        ((200, HTML_HEADERS, b"<!doctype html>Not found"), None),
    ],
)
def test_sidecar_is_read_without_range_support(server, response, expected):
    server.intercept = lambda request: response if request.path == "/metadata.json" else None
    assert_all_episodes_match(tfh5rl.open(f"{server.url}/a.hdf5"))
    assert sources.open_file(*sources.find_sources(f"{server.url}/a.hdf5")).sibling("metadata.json") == expected


def test_oversized_sidecar_is_rejected(server):
    (server.directory / "metadata.json").write_bytes(b" " * (files.MAX_SIBLING_BYTES + 100))
    with pytest.raises(tfh5rl.DataError, match=r"metadata\.json.*larger than"):
        tfh5rl.open(f"{server.url}/a.hdf5")


def test_index_page_link_variants_are_resolved(server):
    (server.directory / "runs/http_more").mkdir(parents=True)
    links = {
        "http_run.h5": '<a href="http_run.h5">',
        "a&b.h5": '<a href="a&amp;b.h5">',
        "unquoted.h5": "<A HREF=unquoted.h5>",
        "it's é.h5": '<a href="it\'s é.h5">',
        "100%.h5": '<a href="./100%25.h5">',
        "rooted.h5": '<a href="/runs/rooted.h5#top">',
        "absolute.h5": f'<a href="{server.url}/runs/absolute.h5">',
        "signed.h5": '<a href="signed.h5?a=1&amp;sig=2">',
        "twice.h5": '<a href="twice.h5?preview"><a href="twice.h5"><a href="twice.h5?edit">',
        "http_more/nested.h5": '<a href="http_more/">',
    }
    for length, name in enumerate(links, 1):
        write_minari(server.directory / "runs" / name, make_counter_episodes([length]))
    page = "".join(links.values()) + '<a href="../a.hdf5"><a href="?C=N"><a href="//[bad"><!-- <a href="old.h5"> -->'
    server.intercept = lambda request: (200, HTML_HEADERS, page.encode()) if request.path == "/runs/" else None
    assert sorted(tfh5rl.open(f"{server.url}/runs/").lengths) == list(range(1, len(links) + 1))
    assert {path for path in server.requests if "?" in path and ".h5" in path} == {"/runs/signed.h5?a=1&sig=2"}
    assert tfh5rl.open(f"{server.url}/runs/a&*.h5").lengths.tolist() == [2]


@pytest.mark.parametrize("is_redirected", [False, True])
def test_signed_url_is_sent_verbatim(server, is_redirected):
    (server.directory / "a.hdf5").rename(server.directory / "seed=1~.hdf5")
    signed_path = "/seed%3D1%7e.hdf5?credential=a%2Fb%3D&signature=%2B"
    set_redirect(server, "/latest.hdf5", signed_path)
    server.get_error_status = lambda request: None if request.path == signed_path else 403
    assert_all_episodes_match(tfh5rl.open(server.url + ("/latest.hdf5" if is_redirected else signed_path)))
