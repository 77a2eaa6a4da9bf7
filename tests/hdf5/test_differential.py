"""Datasets in random storage formats have the same values as in h5py."""

import ctypes
import io

import h5py
import hdf5plugin
import numpy as np
import pytest

from tfh5rl.hdf5 import arrays
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import BinaryFile, LocalFile

NUMERIC_DTYPES = ["?", "u1", "<i2", ">u2", ">i4", "<i8", "<f2", "<f4", ">f4", "<f8", ">f8", "<c8"]
OTHER_DTYPES = [
    *["S3", "S70", h5py.string_dtype("utf-8", 4), h5py.string_dtype(), h5py.string_dtype("ascii")],
    *[h5py.enum_dtype({str(value): value for value in range(99)}, "i2"), ("<i4", (3,)), (">f4", (2, 2))],
    [("a", "<f4"), ("b", [("c", ">i2", (2,)), ("d", "S3")])],
]
COMPRESSORS = [{}, {}, {"compression": "gzip"}, {"compression": "lzf"}]
COMPRESSORS += [dict(hdf5plugin.Zstd()), dict(hdf5plugin.Blosc()), dict(hdf5plugin.BZip2()), dict(hdf5plugin.LZ4())]
DATASETS_PER_FILE = 20


def choose_option(rng, options):
    return options[rng.integers(len(options))]


def disable_partial_chunk_filters(properties):
    """h5py does not wrap `H5Pset_chunk_opts`, but its extension modules link to it."""
    assert ctypes.CDLL(h5py.h5p.__file__).H5Pset_chunk_opts(ctypes.c_int64(properties.id), 2) == 0


def make_values(rng, shape, dtype):
    values = np.zeros(shape, dtype)
    if dtype.names:
        for name in dtype.names:
            values[name] = make_values(rng, shape, dtype[name])
        return values
    numbers = rng.integers(0, 99, values.shape)
    return numbers.astype("S2" if dtype.hasobject else dtype.base).astype(dtype.base)


def choose_chunk_options(rng, shape, dtype, properties):
    maxshape = tuple(choose_option(rng, [size, size, size + 3, None]) for size in shape)
    chunks = tuple(int(rng.integers(1, (limit or size + 2) + 1)) for size, limit in zip(shape, maxshape, strict=True))
    if rng.random() < 0.3:
        chunks = (chunks[0], *shape[1:])
    options = {"chunks": chunks, "maxshape": maxshape}
    if not dtype.hasobject:
        options |= choose_option(rng, COMPRESSORS) | {"shuffle": rng.random() < 0.3, "fletcher32": rng.random() < 0.2}
    if rng.random() < 0.15:
        properties.set_chunk(chunks)
        disable_partial_chunk_filters(properties)
    return options


def add_random_dataset(file, name, rng):
    dtype = np.dtype(choose_option(rng, NUMERIC_DTYPES if rng.random() < 0.7 else OTHER_DTYPES))
    shape = (choose_option(rng, [1, 7, 10, 33]), *rng.integers(1, 6, rng.integers(0, 3)).tolist())
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    options = choose_chunk_options(rng, shape, dtype, properties) if rng.random() < 0.8 else {}
    if rng.random() < 0.15:
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    elif not dtype.hasobject:
        options["fill_time"] = choose_option(rng, ["ifset", "ifset", "alloc", "never"])
    if dtype.kind in "iufS" and rng.random() < 0.4:
        options["fillvalue"] = b"7" if dtype.kind == "S" else 7
    dataset = file.create_dataset(name, shape, dtype, dcpl=properties, **options)
    region = tuple(
        slice(*sorted(rng.integers(0, size + 1, 2))) if rng.random() < 0.25 else slice(None) for size in shape
    )
    values = make_values(rng, shape, dtype)[region]
    if values.size:
        dataset[region] = values
    if dataset.chunks and rng.random() < 0.25:
        dataset.resize([rng.integers(1, (limit or 12) + 1) for limit in dataset.maxshape])


def flatten_fields(path, values):
    if not values.dtype.names:
        yield path, values
    for name in values.dtype.names or ():
        yield from flatten_fields(f"{path}/{name}", values[name])


def compare_random_file(path, seed):
    rng = np.random.default_rng(seed)
    file_options = {"libver": choose_option(rng, ["earliest", "v108", "latest", "latest"])}
    file_options |= choose_option(
        rng, [{}, {}, {}, {"userblock_size": 512}, {"track_order": True}, {"fs_strategy": "page"}]
    )
    with h5py.File(path, "w", **file_options) as file:
        for index in range(DATASETS_PER_FILE):
            add_random_dataset(file, str(index), rng)
    with h5py.File(path) as file:
        expected = dict(field for name in file for field in flatten_fields(name, file[name][()]))
    source = LocalFile(str(path)) if rng.random() < 0.7 else BinaryFile(io.BytesIO(path.read_bytes()))
    actual = Group.open_root(source).arrays()
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        rows = slice(*sorted(rng.integers(0, len(values) + 1, 2)))
        assert (actual[key].shape, actual[key].dtype) == (values.shape, values.dtype.newbyteorder("=")), (seed, key)
        np.testing.assert_array_equal(actual[key][rows], values[rows], err_msg=f"seed {seed}, dataset {key}")
        np.testing.assert_array_equal(actual[key][()], values, err_msg=f"seed {seed}, dataset {key}")


@pytest.mark.parametrize("seed", range(25))
def test_random_storage_formats_match_h5py(tmp_path, seed):
    compare_random_file(tmp_path / "a.h5", seed)


def write_and_read(path, values, libver="latest", **options):
    with h5py.File(path, "w", libver=libver) as file:
        file.create_dataset("obs", data=values, **options)
    return Group.open_root(LocalFile(str(path)))["obs"][()]


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_reads_unlimited_second_axis(tmp_path, compression):
    values = np.arange(1, 401, dtype="f4").reshape(100, 4)
    actual = write_and_read(tmp_path / "a.h5", values, maxshape=(100, None), chunks=(10, 4), compression=compression)
    np.testing.assert_array_equal(actual, values, strict=True)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("options", [{"shuffle": True}, {"compression": "gzip"}], ids=str)
def test_reads_unfiltered_partial_chunks(tmp_path, options, libver):
    properties, values = h5py.h5p.create(h5py.h5p.DATASET_CREATE), np.arange(1000, 1010, dtype="i4")
    properties.set_chunk((4,))
    disable_partial_chunk_filters(properties)
    actual = write_and_read(tmp_path / "a.h5", values, libver, chunks=(4,), dcpl=properties, **options)
    np.testing.assert_array_equal(actual, values, strict=True)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (20, 4), "compression": "gzip"},
        {"chunks": (3, 4)},
        {"chunks": (3, 2), "maxshape": (None, 4), "compression": "lzf", "shuffle": True, "fletcher32": True},
        {"chunks": (3, 2), "maxshape": (None, None), **hdf5plugin.Zstd()},
    ],
    ids=["contiguous", "single chunk", "fixed array", "extensible array", "B-tree"],
)
def test_common_formats_are_read_directly(tmp_path, monkeypatch, options, libver):
    monkeypatch.delattr(arrays.Array, "_read_by_h5py")
    values = np.arange(80, dtype="f4").reshape(20, 4)
    np.testing.assert_array_equal(write_and_read(tmp_path / "a.h5", values, libver, **options), values, strict=True)


@pytest.mark.parametrize("first_row", [0, 5, 8, 400], ids=["duplicate", "unaligned", "repeated later", "out of range"])
def test_inconsistent_chunk_index_falls_back_to_h5py(tmp_path, monkeypatch, first_row):
    with h5py.File(stream := io.BytesIO(), "w") as file:
        file.create_dataset("obs", data=np.arange(12, dtype="u1"), chunks=(4,))
    content = bytearray(stream.getvalue())
    second_key_offset = content.index(b"TREE\x01") + 24 + 32 + 8
    assert content[second_key_offset] == 4
    content[second_key_offset : second_key_offset + 8] = first_row.to_bytes(8, "little")
    monkeypatch.setattr(arrays.Array, "_read_by_h5py", lambda self, runs: runs[0][1].fill(99))
    assert Group.open_root(BinaryFile(io.BytesIO(content)))["obs"][()].tolist() == [99] * 12
