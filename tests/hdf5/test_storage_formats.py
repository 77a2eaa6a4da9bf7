"""The same rows give the same batches, however HDF5 stores them."""

import io
import zlib

import h5py
import hdf5plugin
import numpy as np
import pytest

import tfh5rl
from tests.factories import (
    assert_batches_equal,
    concatenate_batches,
    make_random_episodes,
    run_python,
    write_d4rl,
    write_minari,
)
from tests.trees import assert_open_raises, get_first_values, make_vectors, write_tree

EPISODES = make_random_episodes(np.random.default_rng(0))
KEYS = ["observations/image", "observations/state", "actions", "rewards", "infos/cost"]

FILTERS = {
    "contiguous": {},
    "chunked": {"chunks": True},
    "gzip": {"compression": "gzip"},
    "gzip and shuffle": {"compression": "gzip", "shuffle": True},
    "lzf": {"compression": "lzf"},
    "shuffle": {"shuffle": True},
    "checksum": {"fletcher32": True},
    "all three": {"compression": "lzf", "shuffle": True, "fletcher32": True},
    "blosc": dict(hdf5plugin.Blosc("lz4")),
    "blosc with bit shuffle": dict(hdf5plugin.Blosc("zstd", shuffle=hdf5plugin.Blosc.BITSHUFFLE)),
    "zstd": dict(hdf5plugin.Zstd()),
    "lz4": dict(hdf5plugin.LZ4()),
    "bitshuffle": dict(hdf5plugin.Bitshuffle()),
}


def read_batches(data):
    return concatenate_batches(tfh5rl.numpy.windows(data, 3, keys=KEYS, batch_size=5, shuffle=False))


EXPECTED = read_batches(tfh5rl.from_episodes(EPISODES))


def assert_reads_expected_batches(source):
    for memory in "1GiB", 0:
        with tfh5rl.open(source, memory=memory) as data:
            assert_batches_equal(read_batches(data), EXPECTED)
            assert data.terminated.tolist() == [episode["terminated"] for episode in EPISODES]


def write_with_dataset_factory(tmp_path, create):
    """Write the episodes to a flat file, creating each dataset with `create(file, key, rows)`."""
    with (
        h5py.File(write_d4rl(tmp_path / "source.h5", EPISODES)) as source,
        h5py.File(tmp_path / "data.h5", "w") as file,
    ):
        source.visititems(lambda key, item: create(file, key, item[()]) and None if hasattr(item, "shape") else None)
    return tmp_path / "data.h5"


@pytest.mark.parametrize("writer", [write_minari, write_d4rl])
@pytest.mark.parametrize("name", FILTERS)
def test_reads_filtered_datasets(tmp_path, name, writer):
    assert_reads_expected_batches(writer(tmp_path / "data.h5", EPISODES, **FILTERS[name]))


def test_filter_plugins_load_automatically(tmp_path):
    for name in "blosc", "zstd", "lz4":
        write_minari(tmp_path / f"{name}.h5", EPISODES, **FILTERS[name])
    code = "import sys, tfh5rl; print(sum(int(e['observations/image'].sum()) for e in tfh5rl.open(sys.argv[1])))"
    assert int(run_python(code, tmp_path)) == 3 * sum(int(e["observations/image"].sum()) for e in EPISODES)


@pytest.mark.parametrize("name", ["contiguous", "chunked", "gzip"])
@pytest.mark.parametrize(
    "options", [{"userblock_size": 512}, {"libver": "latest"}, {"track_order": True}, {"fs_strategy": "page"}], ids=str
)
def test_reads_files_with_creation_options(tmp_path, options, name):
    assert_reads_expected_batches(write_minari(tmp_path / "data.h5", EPISODES, options, **FILTERS[name]))


def test_reads_file_with_prepended_user_block(tmp_path):
    path = write_minari(tmp_path / "data.h5", EPISODES)
    path.write_bytes(b"#" * 1024 + path.read_bytes())
    assert_reads_expected_batches(path)


@pytest.mark.parametrize("name", ["contiguous", "gzip and shuffle"])
def test_reads_swapped_byte_order(tmp_path, name):
    def create(file, key, rows):
        file.create_dataset(key, data=rows.astype(rows.dtype.newbyteorder("S")), **FILTERS[name])

    assert_reads_expected_batches(write_with_dataset_factory(tmp_path, create))


@pytest.mark.parametrize("compression", [None, "gzip"])
@pytest.mark.parametrize("chunks", [(1, 1, 2, 1), (3, 2, 4, 2), (7, 4, 3, 3), (100, 9, 9, 9)])
def test_reads_tiled_and_partial_chunks(tmp_path, chunks, compression):
    def create(file, key, rows):
        file.create_dataset(
            key, data=rows, chunks=chunks[: rows.ndim], maxshape=(None,) * rows.ndim, compression=compression
        )

    assert_reads_expected_batches(write_with_dataset_factory(tmp_path, create))


def test_reads_compact_datasets(tmp_path):
    def create(file, key, rows):
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_layout(h5py.h5d.COMPACT)
        file.create_dataset(key, data=rows, dcpl=properties)

    assert_reads_expected_batches(write_with_dataset_factory(tmp_path, create))


def create_virtual(file, key, rows):
    layout = h5py.VirtualLayout(rows.shape, rows.dtype)
    layout[:] = h5py.VirtualSource("source.h5", key, rows.shape)
    file.create_virtual_dataset(key, layout)


def create_external_link(file, key, rows):
    file[key] = h5py.ExternalLink("source.h5", key)


def create_soft_link(file, key, rows):
    file[f"metadata/{key}"], file[key] = rows, h5py.SoftLink(f"/metadata/{key}")


def create_external_storage(file, key, rows):
    file.create_dataset(key, data=rows, external=[(f"{file.filename}.{key.replace('/', '.')}", 0, rows.nbytes)])


@pytest.mark.parametrize("create", [create_virtual, create_external_link, create_soft_link, create_external_storage])
def test_reads_virtual_linked_and_external_datasets(tmp_path, create):
    assert_reads_expected_batches(write_with_dataset_factory(tmp_path, create))


@pytest.mark.parametrize("create", [create_virtual, create_external_link])
def test_missing_source_raises(tmp_path, create):
    path = write_with_dataset_factory(tmp_path, create)
    (tmp_path / "source.h5").unlink()
    assert assert_open_raises(path, "source.h5").key


@pytest.mark.parametrize("options", [{"chunks": (2, 2)}, {"chunks": (2, 1), "compression": "gzip"}, {}], ids=str)
@pytest.mark.parametrize("fill", [None, -7])
@pytest.mark.parametrize("written_count", [0, 2])
def test_unwritten_rows_have_fill_value(tmp_path, options, fill, written_count):
    with h5py.File(tmp_path / "episode_0.h5", "w") as file:
        file["act"] = np.arange(7)
        file.create_dataset("obs", (7, 2), ">f4", fillvalue=fill, **options)[3 : 3 + written_count] = 5
        expected = file["obs"][()].astype("f4")
    np.testing.assert_array_equal(tfh5rl.open(tmp_path)[0]["obs"], expected, strict=True)


def test_reads_chunk_with_filter_mask(tmp_path):
    rows = make_vectors(1, 2, 3, 4)
    with h5py.File(tmp_path / "episode_0.h5", "w") as file:
        stored = file.create_dataset("obs", rows.shape, rows.dtype, chunks=(2, 2), compression="gzip")
        stored.id.write_direct_chunk((0, 0), zlib.compress(rows[:2].tobytes()))
        stored.id.write_direct_chunk((2, 0), rows[2:].tobytes(), filter_mask=1)
    assert get_first_values(tfh5rl.open(tmp_path), "obs") == [[1, 2, 3, 4]]


@pytest.mark.parametrize("options", [{"scaleoffset": 0}, {"compression": "szip"}], ids=str)
def test_reads_scaleoffset_and_szip(tmp_path, options):
    rows = np.arange(400, dtype=np.int32).reshape(100, 4)
    np.testing.assert_array_equal(tfh5rl.open(write_tree(tmp_path / "a.h5", {"obs": rows}, **options))[0]["obs"], rows)


@pytest.mark.parametrize("name", ["contiguous", "gzip", "lz4"])
def test_reads_open_binary_file(tmp_path, name):
    path = write_minari(tmp_path / "data.h5", EPISODES, **FILTERS[name])
    with path.open("rb") as stream:
        assert_reads_expected_batches(stream)
        assert not stream.closed
    assert_reads_expected_batches([io.BytesIO(path.read_bytes())])
