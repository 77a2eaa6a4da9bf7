"""Reads through h5py: damaged heaps, SWMR files, moved files, virtual datasets and interrupted callbacks."""

import gc
import io
import itertools
import json
import sys

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import run_python
from tests.trees import assert_open_raises, encode_image, make_solid_frame, make_variable_length, write_tree
from tfh5rl.hdf5 import handles
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import BinaryFile, LocalFile


def add_virtual_dataset(file):
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource(".", "obs", (2,))
    file.create_virtual_dataset("copy", layout)


HEAP_MEMBERS = {
    "text": lambda file: file.update(task=["lift", "wave"]),
    "frames": lambda file: file.update(camera=make_variable_length([encode_image(make_solid_frame((1, 2, 3)))] * 2)),
    "field": lambda file: file.update(log=np.array([("a",), ("b",)], [("note", h5py.string_dtype())])),
    "attribute": lambda file: file.attrs.create("task", "lift"),
    "fill value": lambda file: file.create_dataset("task", (2,), h5py.string_dtype(), fillvalue="none"),
    "virtual mapping": add_virtual_dataset,
}


def damage_heap(path, object_header):
    content = bytearray(path.read_bytes())
    first_object = content.index(b"GCOL") + 16
    content[first_object : first_object + 16] = object_header
    path.write_bytes(content)


def test_damaged_heap_raises_without_hanging(tmp_path):
    # Both objects take no space, so HDF5 never gets past them.
    object_headers = {"free": bytes(16), "overflow": b"\x01" + bytes(7) + (2**64 - 16).to_bytes(8, "little")}
    for member, damage, libver in itertools.product(HEAP_MEMBERS, object_headers, ["earliest", "latest"]):
        with h5py.File(path := tmp_path / f"{member} {damage} {libver}.h5", "w", libver=libver) as file:
            file.update(obs=[1, 2], act=[1, 2])
            HEAP_MEMBERS[member](file)
        damage_heap(path, object_headers[damage])
    code = """
        import json, pathlib, sys
        from click.testing import CliRunner
        from tfh5rl.cli.check import check
        results = {path.stem: CliRunner().invoke(check, [str(path)]) for path in pathlib.Path(sys.argv[1]).iterdir()}
        print(json.dumps({name: (result.exit_code, result.output) for name, result in results.items()}))
    """
    results = json.loads(run_python(code, tmp_path, timeout=60))
    assert len(results) == 24
    for name, (status, output) in results.items():
        assert status == 1, name
        assert "heap of variable-length values" in output, name


def write_virtual_copy(path, source_path, dtype):
    layout = h5py.VirtualLayout((2,), dtype)
    layout[:] = h5py.VirtualSource(source_path.name, "task", (2,))
    with h5py.File(write_tree(path, {"obs": [1, 2], "act": [1, 2]}), "a") as file:
        file.create_virtual_dataset("task", layout)
    return path


@pytest.mark.parametrize("depth", [1, 2])
def test_damaged_heap_in_virtual_source_raises_without_hanging(tmp_path, depth):
    path = source_path = write_tree(tmp_path / "source.h5", {"task": ["lift", "wave"]})
    for level in range(depth):
        path = write_virtual_copy(tmp_path / f"virtual{level}.h5", path, h5py.string_dtype())
    with tfh5rl.open(path) as data:
        assert data[0]["task"].tolist() == [b"lift", b"wave"]
    damage_heap(source_path, bytes(16))
    code = """
        import sys, tfh5rl
        try:
            tfh5rl.open(sys.argv[1])[0]["task"]
        except tfh5rl.DataError as error:
            print(error)
    """
    output = run_python(code, path, timeout=60)
    assert "heap of variable-length values" in output
    assert "source.h5" in output


@pytest.mark.parametrize("file_name", [".", "a.h5"])
def test_cyclic_virtual_dataset_raises_data_error(tmp_path, file_name):
    layout = h5py.VirtualLayout((2,), "i8")
    layout[:] = h5py.VirtualSource(file_name, "obs", (2,))
    with h5py.File(path := write_tree(tmp_path / "a.h5", {"act": [1, 2]}), "a") as file:
        file.create_virtual_dataset("obs", layout)
    assert_open_raises(path)


@pytest.mark.parametrize("options", [{}, {"userblock_size": 512}], ids=str)
def test_heaps_with_deleted_and_large_objects_are_valid(tmp_path, options):
    texts = [b"x" * length for length in (0, 1, 8, 4047, 4064, 70_000, *range(300))]
    with h5py.File(tmp_path / "a.h5", "w", **options) as file:
        dataset = file.create_dataset("task", data=texts[::-1], dtype=h5py.string_dtype())
        dataset[:] = texts
    assert Group.open_root(LocalFile(str(tmp_path / "a.h5")))["task"][()].tolist() == texts


@pytest.mark.parametrize("user_block_size", [0, 512])
def test_reads_unclosed_swmr_file(tmp_path, user_block_size):
    code = """
        import os, sys, h5py, numpy as np
        file = h5py.File(sys.argv[1], "w", libver="latest", userblock_size=int(sys.argv[2]))
        file.attrs["task"] = "lift"
        for key, options in {"obs": {"compression": "gzip"}, "act": {"scaleoffset": 0}}.items():
            file.create_dataset(key, (0,), "i4", maxshape=(None,), chunks=(4,), **options)
        file.swmr_mode = True
        for dataset in file.values():
            dataset.resize((50,))
            dataset[:] = np.arange(50)
            dataset.flush()
        os._exit(0)
    """
    run_python(code, path := tmp_path / "a.h5", str(user_block_size))
    with pytest.raises(OSError, match=r"already open for write|truncated"):
        h5py.File(path)
    for source in path, io.BytesIO(path.read_bytes()):
        with tfh5rl.open(source) as data:
            assert data[0]["obs"].tolist() == data[0]["act"].tolist() == list(range(50))
            assert data.attrs["task"] == "lift"


def write_virtual_series(directory, file_pattern, dataset_pattern, block_count):
    for block in range(block_count):
        file_name, name = (
            text.replace("%b", str(block)).replace("%%", "%") for text in (file_pattern, dataset_pattern)
        )
        with h5py.File(directory / file_name, "a", libver="latest") as file:
            file[name] = np.arange(3) + 3 * block
    space, properties = h5py.h5s.create_simple((0,), (h5py.h5s.UNLIMITED,)), h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    space.select_hyperslab((0,), (h5py.h5s.UNLIMITED,), (3,), (3,))
    properties.set_virtual(space, file_pattern.encode(), dataset_pattern.encode(), h5py.h5s.create_simple((3,)))
    with h5py.File(write_tree(directory / "virtual.h5", {"act": np.arange(3 * block_count)}), "a") as file:
        h5py.h5d.create(file.id, b"obs", h5py.h5t.NATIVE_INT64, space, properties)
    return directory / "virtual.h5"


@pytest.mark.parametrize("patterns", [("part%b.h5", "rows"), ("100%%.h5", "rows%b"), ("part%b.h5", "rows%b")], ids=str)
def test_reads_virtual_sources_with_block_numbers(tmp_path, patterns):
    data = tfh5rl.open(write_virtual_series(tmp_path, *patterns, block_count=7))
    assert data[0]["obs"].tolist() == list(range(21))


def test_virtual_series_without_first_block_raises(tmp_path):
    path = write_virtual_series(tmp_path, "part%b.h5", "rows", block_count=2)
    (tmp_path / "part0.h5").unlink()
    assert assert_open_raises(path, "part0.h5:rows is missing").key == "obs"


@pytest.mark.parametrize("name", ["virtual.h5", "part1.h5"])
def test_moved_virtual_dataset_or_source_raises(tmp_path, name):
    data = tfh5rl.open(write_virtual_series(tmp_path, "part%b.h5", "rows", block_count=2), memory=0)
    (tmp_path / name).rename(tmp_path / "moved")
    with pytest.raises(tfh5rl.DataError, match=name):
        data[0]["obs"]


@pytest.mark.parametrize("options", [{"libver": "latest"}, {"userblock_size": 512}], ids=str)
def test_moved_file_stays_readable_through_h5py(tmp_path, options):
    tree = {"obs": [1, 2], "act": [3, 4], "task": ["a", "b"], "@robot": "arm"}
    data = tfh5rl.open(write_tree(tmp_path / "a.h5", tree, options, chunks=(1,)), memory=0)
    (tmp_path / "a.h5").rename(tmp_path / "b.h5")
    write_tree(tmp_path / "a.h5", tree | {"obs": [8, 9]}, options)
    assert (data[0]["obs"].tolist(), data[0]["task"].tolist(), data.attrs["robot"]) == ([1, 2], [b"a", b"b"], "arm")


def read_all_members(file):
    root = Group.open_root(file)
    return {key: array[()].tolist() for key, array in root.arrays().items()} | root.attrs


def call_with_callback_hook(function, hook):
    """Call `hook` on entry to each Python function that HDF5 calls back."""

    def trace(frame, event, argument):
        name = frame.f_code.co_qualname
        is_callback = name.endswith(("_FileStream.seek", "_FileStream.tell", "_FileStream.readinto", ".add_link"))
        if is_callback or frame.f_globals.get("__name__") == "namedtuple_StoreInfo":
            hook()

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        return function()
    finally:
        sys.settrace(previous)


@pytest.fixture(params=["path", "stream"])
def open_file(request, tmp_path):
    tree = {"obs": [1, 2, 3], "info": {"task": ["a", "b", "c"]}, "@robot": "arm"}
    path = write_tree(tmp_path / "a.h5", tree, {"libver": "latest"}, chunks=(2,))
    return lambda: LocalFile(str(path)) if request.param == "path" else BinaryFile(io.BytesIO(path.read_bytes()))


@pytest.mark.parametrize("exception_type", [KeyboardInterrupt, SystemExit])
def test_interrupt_in_callback_propagates_and_file_stays_readable(open_file, exception_type):
    expected, calls = {"obs": [1, 2, 3], "info/task": [b"a", b"b", b"c"], "robot": "arm"}, []
    assert call_with_callback_hook(lambda: read_all_members(open_file()), lambda: calls.append(None)) == expected
    assert len(calls) > 20
    for call_index in range(len(calls)):
        file, counter = open_file(), itertools.count()

        def raise_interrupt(counter=counter, call_index=call_index):
            if next(counter) == call_index:
                raise exception_type

        with pytest.raises(exception_type):
            call_with_callback_hook(lambda file=file: read_all_members(file), raise_interrupt)
        assert gc.isenabled()
        assert read_all_members(file) == expected
        handles.release_handle(file)


def test_read_error_in_callback_keeps_message(tmp_path, monkeypatch):
    path = write_tree(tmp_path / "a.h5", {"task": ["a", "b"]})
    array = Group.open_root(file := LocalFile(str(path)))["task"]

    def raise_read_error(offset, size):
        raise tfh5rl.DataError("The connection was lost.")

    monkeypatch.setattr(file, "read", raise_read_error)
    with pytest.raises(tfh5rl.DataError, match=r"key 'task': The connection was lost\.$"):
        array[()]


def test_garbage_collection_is_disabled_in_callbacks(open_file):
    states = []
    call_with_callback_hook(lambda: read_all_members(open_file()), lambda: states.append(gc.isenabled()))
    assert set(states) == {False}
