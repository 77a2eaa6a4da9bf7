"""Compound, array, enum and string datatypes."""

import h5py
import hdf5plugin
import numpy as np
import pytest

import tfh5rl
from tests.trees import write_tree
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import LocalFile

STORAGE_OPTIONS = [{}, {"chunks": True, "compression": "gzip", "shuffle": True}]


def open_root(path):
    return Group.open_root(LocalFile(str(path)))


def make_records():
    pose = np.dtype([("position", ">f4", (3,)), ("valid", "?")])
    fields = [("time", "f8"), ("pose", pose), ("arms", [("angle", "i2")], (2,)), ("m/s", "u1")]
    fields += [("label", h5py.string_dtype(length=4)), ("note", h5py.string_dtype())]
    records = np.zeros(4, [*fields, ("contacts", h5py.vlen_dtype("f4"))])
    records["time"], records["m/s"] = [0.5, 1.5, 2.5, 3.5], [9, 8, 7, 6]
    records["pose"]["position"], records["pose"]["valid"] = np.arange(12).reshape(4, 3), [True, False, True, True]
    records["arms"]["angle"] = np.arange(8).reshape(4, 2)
    records["label"], records["note"] = ["é".encode(), b"b", b"c", b"d"], [b"w", b"xx", b"", b"z"]
    records["contacts"] = [np.ones(count, "f4") for count in (1, 2, 3, 4)]
    return records


@pytest.mark.parametrize("libver", ["earliest", "latest"])
@pytest.mark.parametrize("options", STORAGE_OPTIONS, ids=str)
def test_compound_fields_are_arrays(tmp_path, options, libver):
    records = make_records()
    path = write_tree(
        tmp_path / "a.h5", {"obs": np.arange(4), "act": np.arange(4), "log": records}, {"libver": libver}, **options
    )
    expected = {f"log/{name}": records[name] for name in ("time", "m/s", "label", "note")}
    expected |= {f"log/pose/{name}": records["pose"][name] for name in ("position", "valid")}
    expected["log/arms/angle"] = records["arms"]["angle"]
    root = open_root(path)
    assert root.arrays().keys() == {"obs", "act", "log/contacts", *expected}
    assert root["log/contacts"].format.variable_length_kind == "other"
    for _ in range(2):  # The second open may come from the index cache.
        episode = tfh5rl.open(path)[0]
        for key, values in expected.items():
            assert (root[key].path, root[key].shape) == (key, values.shape)
            assert root[key][1:3].tolist() == values[1:3].tolist()
            assert episode[key].tolist() == values.tolist()


def test_compound_observation_has_one_key_per_field(tmp_path):
    records = np.array([(1, 2), (3, 4)], [("x", "f4"), ("y", "i4")])
    data = tfh5rl.open(write_tree(tmp_path / "a.h5", {"obs": records, "act": [1, 2]}))
    assert {key: data[0][key].tolist() for key in data.spec.observation_names} == {"obs/x": [1, 3], "obs/y": [2, 4]}


def test_reads_scalar_datasets_with_compound_and_array_dtypes(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["config"] = np.array(
            (2.5, [1, 2, 3], "on"), [("gain", "f4"), ("size", "i4", 3), ("mode", h5py.string_dtype())]
        )
        file["config"].attrs["version"] = 3
    root = open_root(tmp_path / "a.h5")
    assert (root["config/gain"].shape, root["config/gain"][()], root["config/mode"][()]) == ((), 2.5, b"on")
    assert root["config/size"][1:].tolist() == [2, 3]
    assert root["config"].read_attr("version") == root["config/gain"].attrs["version"] == 3


@pytest.mark.parametrize("options", STORAGE_OPTIONS, ids=str)
def test_array_dtype_extends_row_shape(tmp_path, options):
    values = np.arange(60, dtype="f4").reshape(5, 2, 3, 2)
    with h5py.File(write_tree(tmp_path / "a.h5", {"act": np.arange(5)}), "a") as file:
        file.create_dataset("obs", (5, 2), np.dtype((">f4", (3, 2))), **options)[...] = values
    np.testing.assert_array_equal(tfh5rl.open(tmp_path / "a.h5")[0]["obs"], values, strict=True)


@pytest.mark.parametrize(
    ("file_options", "options"), [({}, {}), ({"userblock_size": 512}, {}), ({}, dict(hdf5plugin.BZip2()))], ids=str
)
def test_reads_enums_and_fixed_width_utf8_strings(tmp_path, file_options, options):
    tasks = np.array(["wäve".encode(), b"lift"], h5py.string_dtype("utf-8", 6))
    modes = np.array([7, 2], h5py.enum_dtype({"idle": 2, "move": 7}, ">i2"))
    tree = {"obs": [1, 2], "act": modes, "task": tasks}
    episode = tfh5rl.open(write_tree(tmp_path / "a.h5", tree, file_options, **options))[0]
    assert (episode["task"].tolist(), episode["act"].tolist()) == (["wäve".encode(), b"lift"], [7, 2])


def test_unrepresentable_datatype_is_listed_and_file_opens(tmp_path):
    with h5py.File(write_tree(tmp_path / "a.h5", {"obs": [1, 2], "act": [3, 4]}), "a") as file:
        h5py.h5d.create(file.id, b"clock", h5py.h5t.UNIX_D32LE, h5py.h5s.create_simple((2,)))
    assert open_root(tmp_path / "a.h5").arrays()["clock"].format.variable_length_kind == "other"
    assert tfh5rl.open(tmp_path / "a.h5")[0]["act"].tolist() == [3, 4]
