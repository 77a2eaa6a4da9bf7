"""The direct reading of HDF5's metadata, against h5py on random files."""

import contextlib
import io

import h5py
import numpy as np
import pytest

from tfh5rl import DataError
from tfh5rl.hdf5 import headers
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import BinaryFile

DTYPES = ["?", "u1", "<i2", ">i4", "<i8", "<f2", ">f4", "<f8", "<c8", "S2", "S5", "S70"]
OPTIONS = [{}, {"compression": "gzip"}, {"compression": "lzf", "shuffle": True}, {"fletcher32": True}]


def add_dataset(group, name, rng):
    shape = tuple(rng.integers(1, 5, rng.integers(0, 4)).tolist())
    shape = shape and (int(rng.choice([0, 3, 20, 150])), *shape[1:])
    options, dtype = {}, np.dtype(rng.choice(DTYPES))
    if shape and rng.random() < 0.6:
        chunks = tuple(rng.integers(1, 5, len(shape)).tolist())
        options = OPTIONS[rng.integers(len(OPTIONS))] | {"chunks": chunks, "maxshape": (None,) * len(shape)}
    if dtype.kind in "iuf" and rng.random() < 0.3:
        options["fillvalue"] = int(rng.integers(1, 9))
    dataset, values = group.create_dataset(name, shape, dtype, **options), rng.integers(0, 99, shape).astype(dtype)
    if not shape:
        dataset[()] = values
    elif rng.random() < 0.9:
        written = slice(*sorted(rng.integers(0, shape[0] + 1, 2))) if rng.random() < 0.3 else slice(None)
        dataset[written] = values[written]
    if "chunks" in options and rng.random() < 0.2:
        dataset.resize(int(rng.integers(0, 30)), axis=0)


def make_random_file(rng, member_count):
    """Return a random file's bytes. Many members split a group's B-tree, and late attributes add continuations."""
    with h5py.File(stream := io.BytesIO(), "w") as file:
        groups, paths = [file], []
        for index in range(member_count):
            parent = groups[0 if rng.random() < 0.5 else rng.integers(len(groups))]
            name = f"{rng.choice(['a', 'demo_', 'long ' * 12])}{index}"
            if parent != file and rng.random() < 0.05:
                name += "é"  # HDF5 turns the group into one of the newer kind.
            if rng.random() < 0.2:
                groups.append(parent.create_group(name, track_order=rng.random() < 0.2))
            elif paths and rng.random() < 0.1:
                parent[name] = h5py.SoftLink(paths[-1]) if rng.random() < 0.5 else file[paths[-1]]
            else:
                add_dataset(parent, name, rng)
                paths.append(parent[name].name)
                if rng.random() < 0.1:
                    del file[paths.pop()]
        for index, path in enumerate(rng.choice([*paths, *(group.name for group in groups)], member_count)):
            file[path].attrs[f"note {index}"] = np.zeros(rng.integers(1, 80))
    return stream.getvalue()


def iter_h5py_datasets(group, prefix=""):
    for name, member in group.items():
        if isinstance(member, h5py.Group):
            yield from iter_h5py_datasets(member, f"{prefix}{name}/")
        else:
            yield prefix + name, np.asarray(member[()], member.dtype.newbyteorder("="))


@pytest.mark.parametrize("seed", range(12))
def test_random_files_match_h5py(seed):
    content = make_random_file(np.random.default_rng(seed), 400 if seed == 0 else 40)
    file = BinaryFile(io.BytesIO(content))
    arrays = Group.open_root(file).arrays()
    with h5py.File(io.BytesIO(content)) as reference:
        expected = dict(iter_h5py_datasets(reference))
        assert headers.read_object(file, headers.read_root_address(file)).keys() == set(reference)
    assert arrays.keys() == expected.keys()
    for key, array in arrays.items():
        assert (array.shape, array.dtype) == (expected[key].shape, expected[key].dtype)
        np.testing.assert_array_equal(array[()], expected[key], err_msg=key)


def corrupt_bytes(content, rng):
    """Return `content` with a few bytes changed at or near non-zero bytes, since most of the rest is free space."""
    data = np.frombuffer(content, np.uint8).copy()
    offsets = rng.choice(np.flatnonzero(data), rng.integers(1, 4)) + rng.integers(0, 2) * rng.integers(0, 8)
    data[np.minimum(offsets, len(data) - 1)] = rng.choice([0, 1, 0x80, 0xFF, rng.integers(256)], len(offsets))
    return data.tobytes()


def count_parsed_datasets(file, address, depth=0):
    header = headers.read_object(file, address)
    if isinstance(header, dict):
        return sum(
            count_parsed_datasets(file, child, depth + 1)
            for child in header.values()
            if child is not None and depth < 4
        )
    if header.chunks and header.address != -1:
        list(headers.read_chunks(file, header.address, len(header.shape)))
    return 1


def make_small_file():
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file["a/plain"] = np.zeros((4, 3), np.float32)
        file.create_dataset("a/tiled", data=np.zeros((6, 3), np.int16), chunks=(2, 2), compression="gzip")
        file.create_dataset("b", data=np.zeros(5, bool), chunks=(2,))
    return stream.getvalue()


def test_parser_raises_only_parse_errors_on_corrupt_bytes():
    rng, content, parsed_count = np.random.default_rng(0), make_small_file(), 0
    for _ in range(3000):
        file = BinaryFile(io.BytesIO(corrupt_bytes(content, rng)))
        with contextlib.suppress(*headers.PARSE_ERRORS):
            parsed_count += count_parsed_datasets(file, headers.read_root_address(file)) == 3
    assert 300 < parsed_count < 2700


def test_corrupt_bytes_are_read_or_raise_data_error():
    rng, content, error_count = np.random.default_rng(1), make_small_file(), 0
    for _ in range(600):
        try:
            for array in Group.open_root(BinaryFile(io.BytesIO(corrupt_bytes(content, rng)))).arrays().values():
                assert np.shape(array[()]) == array.shape
        except DataError:
            error_count += 1
    assert 60 < error_count < 540
