"""Invalid input raises a `DataError` with its location, or is skipped."""

import io
import json
import os
import pickle
import struct
import zlib

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import concatenate_batches, make_counter_episodes, run_python, write_d4rl, write_minari
from tests.trees import (
    assert_open_raises,
    encode_image,
    get_first_values,
    make_solid_frame,
    make_variable_length,
    make_vectors,
    open_with_skip,
    pad_frames,
    read_full_epoch,
    write_tree,
)

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 12345\n"


def write_valid_file(path, lengths=(3, 4), **options):
    return write_minari(path, make_counter_episodes(lengths, terminated=True), **options)


BAD_FILES = {
    "not an HDF5 file": lambda path: path.write_text("episode,reward\n" * 100),
    "is not an HDF5": lambda path: path.write_bytes(b""),
    "git lfs pull": lambda path: path.write_bytes(LFS),
    "cut off": lambda path: path.write_bytes(write_valid_file(path).read_bytes()[:-40]),
    "Copy or download it again": lambda path: path.write_bytes(write_valid_file(path).read_bytes()[:700]),
    "no episodes": lambda path: write_tree(path, {}),
    "holds no episodes": lambda path: write_tree(path, {"data": {"@total": 0}}),
    r"no episodes\b": lambda path: write_tree(
        path, dict.fromkeys(["observations", "actions", "rewards", "terminals"], ())
    ),
    "link to '/gone' is broken": lambda path: write_tree(path, {"obs": h5py.SoftLink("/gone"), "act": [1]}),
    "link to 'gone.h5:/obs' is broken": lambda path: write_tree(path, {"obs": h5py.ExternalLink("gone.h5", "/obs")}),
    "cannot be opened": lambda path: path.symlink_to("gone.h5"),
}


@pytest.mark.parametrize("problem", BAD_FILES)
def test_invalid_file_raises_or_is_skipped(tmp_path, problem):
    write_valid_file(tmp_path / "a.h5")
    BAD_FILES[problem](bad_path := tmp_path / "b.h5")
    assert assert_open_raises(tmp_path, problem).file == str(bad_path)
    data = open_with_skip(tmp_path)
    assert (data.lengths.tolist(), [error.file for error in data.skipped]) == ([3, 4], [str(bad_path)])
    assert assert_open_raises(bad_path, on_error="skip").file == str(bad_path)


def test_missing_path_error_suggests_similar_names(tmp_path):
    write_valid_file(tmp_path / "demos.h5")
    assert_open_raises(tmp_path / "demo.h5", "Did you mean 'demos.h5'")


def test_error_escapes_control_characters(tmp_path):
    path = write_tree(tmp_path / "a.h5", {"\x1b[2J1": {"obs": make_vectors(1, 2, 3, 4), "act": [1, 2]}})
    assert "episode '\\x1b[2J1'" in str(assert_open_raises(path))


def test_data_error_is_picklable():
    error = pickle.loads(pickle.dumps(tfh5rl.DataError("Repair it.", "a.h5", "3", "obs")))
    assert str(error) == "file 'a.h5', episode '3', key 'obs': Repair it."


def assert_only_second_episode_fails(path, problem, key="observations"):
    """Assert that opening or reading `path` raises with the file, episode and `key`, and that skipping works."""
    with pytest.raises(tfh5rl.DataError, match=problem) as raised:
        concatenate_batches(tfh5rl.numpy.windows(tfh5rl.open(path), 2))
    assert (raised.value.file, raised.value.episode, raised.value.key) == (str(path), "episode_1", key)
    assert "on_error='skip'" in str(raised.value)
    data = open_with_skip(path)
    assert [episode.name for episode in data] == ["episode_0"]
    assert len(concatenate_batches(tfh5rl.numpy.windows(data, 2))["mask"]) == len(data[0])


@pytest.mark.parametrize("file_options", [{}, {"userblock_size": 512}], ids=["direct", "by h5py"])
@pytest.mark.parametrize("options", [{"fletcher32": True}, {"compression": "gzip"}], ids=str)
@pytest.mark.parametrize("key", ["observations", "terminations"])
def test_damaged_chunk_fails_only_its_episode(tmp_path, options, file_options, key):
    path = write_valid_file(tmp_path / "a.h5", file_options=file_options, **options)
    with h5py.File(path) as file:
        _, chunk = file[f"episode_1/{key}"].id.read_direct_chunk((0,) * file[f"episode_1/{key}"].ndim)
    content = bytearray(path.read_bytes())
    content[content.rindex(chunk) + len(chunk) - 2] ^= 0xFF
    path.write_bytes(content)
    assert_only_second_episode_fails(path, "damaged|cannot read", key)


FRAME = encode_image(np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8))
PNG = encode_image(make_solid_frame((1, 2, 3)), "PNG")


def set_declared_size(frame, height, width):
    if frame is PNG:
        header = b"IHDR" + struct.pack(">II", width, height) + frame[24:29]
        return frame[:12] + header + struct.pack(">I", zlib.crc32(header)) + frame[33:]
    offset = frame.index(b"\xff\xc0") + 5
    return frame[:offset] + struct.pack(">HH", height, width) + frame[offset + 4 :]


BAD_FRAMES = {
    "junk": b"junk" * 30,
    "empty": b"",
    "cut off": FRAME[:-150],
    "cut-off PNG": PNG[:-30],
    "gigapixels": set_declared_size(FRAME, 60_000, 60_000),
    "gigapixel PNG": set_declared_size(PNG, 10**6, 10**6),
}


def write_frames(path, pack_frames, *episodes):
    trees = [{"observations": pack_frames(frames), "actions": [0, 0], "terminations": [0, 1]} for frames in episodes]
    return write_tree(path, {f"episode_{index}": tree for index, tree in enumerate(trees)})


@pytest.mark.parametrize("pack_frames", [make_variable_length, pad_frames, np.array])
@pytest.mark.parametrize("row", [0, 1])
@pytest.mark.parametrize("name", BAD_FRAMES)
def test_undecodable_frame_fails_only_its_episode(tmp_path, name, row, pack_frames):
    frames = [BAD_FRAMES[name] if index == row else FRAME for index in range(3)]
    assert_only_second_episode_fails(write_frames(tmp_path / "a.h5", pack_frames, [FRAME] * 3, frames), "frame")


def test_dataset_of_only_damaged_frames_raises(tmp_path):
    path = write_frames(tmp_path / "a.h5", pad_frames, [FRAME[:100]] * 3)
    assert assert_open_raises(path, "cannot be decoded").key == "observations"


@pytest.mark.parametrize("size", [(8, 8), (24, 16), (32, 32)])
def test_frame_size_mismatch_fails_only_its_episode(tmp_path, size):
    frames = [FRAME, encode_image(make_solid_frame((1, 2, 3), size)), FRAME]
    assert_only_second_episode_fails(
        write_frames(tmp_path / "a.h5", make_variable_length, [FRAME] * 3, frames), "frame"
    )


@pytest.mark.parametrize("other", [np.zeros((3, 5), np.float32), np.zeros((3, 2), "S1"), None])
def test_row_specs_must_match_only_for_requested_keys(tmp_path, other):
    common = {"obs": make_vectors(1, 2, 3), "act": [1, 2, 3]}
    write_tree(tmp_path / "a.h5", common | {"force": make_vectors(1, 2, 3)})
    write_tree(tmp_path / "b.h5", common | ({} if other is None else {"force": other}))
    assert len(read_full_epoch(tfh5rl.numpy.windows, tfh5rl.open(tmp_path), 2)["obs"]) == 6
    with pytest.raises(tfh5rl.DataError, match=r"b\.h5', episode '0', key 'force'.*a\.h5"):
        tfh5rl.numpy.windows(tfh5rl.open(tmp_path), 2, keys=["force"])
    data = tfh5rl.open(tmp_path, on_error="skip")
    with pytest.warns(UserWarning, match="b.h5"):
        assert len(read_full_epoch(tfh5rl.numpy.windows, data, 2, keys="force")["force"]) == 3


def test_non_numeric_key_raises_only_with_role(tmp_path):
    records = np.zeros(2, "V8")
    path = write_tree(tmp_path / "a.h5", {"obs": records, "act": [1, 2]})
    assert assert_open_raises(path, "neither numbers").key == "obs"
    assert "log" not in tfh5rl.open(write_tree(tmp_path / "b.h5", {"obs": [1, 2], "act": [1, 2], "log": records})).spec


def make_modified_content(**options):
    episodes = make_counter_episodes([3, 4], terminated=True)
    content = write_minari(io.BytesIO(), [e | {"observations": e["observations"] + 7} for e in episodes], **options)
    return content.getvalue()


def overwrite_file(path, content):
    with path.open("r+b") as stream:
        stream.write(content)


def replace_file(path, content):
    path.with_suffix(".new").write_bytes(content)
    path.with_suffix(".new").replace(path)


CHANGES = {
    "rewritten": overwrite_file,
    "truncated": lambda path, content: os.truncate(path, 100),
    "replaced": replace_file,
    "deleted": lambda path, content: path.unlink(),
}


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}, {"file_options": {"userblock_size": 512}}], ids=str)
@pytest.mark.parametrize("has_descriptor", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_modified_file_never_returns_new_bytes(tmp_path, change, has_descriptor, options):
    path = write_valid_file(tmp_path / "a.h5", **options)
    os.utime(path, (1, 1))
    data = tfh5rl.open(path, memory=0)
    data = data if has_descriptor else pickle.loads(pickle.dumps(data))
    CHANGES[change](path, make_modified_content(**options))
    if has_descriptor and change in ("replaced", "deleted"):
        assert get_first_values(data, "observations")[0] == [0, 1, 2, 3]
    else:
        with pytest.raises(tfh5rl.DataError, match=r"a\.h5.*(has changed|cannot be opened)"):
            concatenate_batches(tfh5rl.numpy.windows(data, 2))


def test_rewrite_with_restored_mtime_is_detected(tmp_path):
    path = write_valid_file(tmp_path / "a.h5")
    data, status = tfh5rl.open(path), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        overwrite_file(path, make_modified_content())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(tfh5rl.DataError, match="has changed"):
        data[0]["observations"]


def test_chmod_and_hard_link_are_not_modifications(tmp_path):
    data = tfh5rl.open(path := write_valid_file(tmp_path / "a.h5"))
    path.chmod(0o400)
    os.link(path, tmp_path / "backup")
    assert get_first_values(data, "actions")[0] == [0, 1, 2]


def test_truncation_during_epoch_raises(tmp_path):
    path = write_d4rl(tmp_path / "a.h5", make_counter_episodes([5000] * 4))
    batches = iter(tfh5rl.numpy.windows(tfh5rl.open(path, memory=0), 4, batch_size=16, seed=0))
    next(batches)
    os.truncate(path, 5000)
    with pytest.raises(tfh5rl.DataError, match="has changed"):
        list(batches)


def write_unallocated_file(path, layout, row_count, row_shape=(2,), **options):
    keys = {
        "flat": "observations actions rewards terminals",
        "groups": "0/obs 0/act",
        "arobocar": "frontcamera actions",
    }
    with h5py.File(path, "w") as file:
        for index, key in enumerate(keys[layout].split()):
            shape = (row_count, *row_shape) if index == 0 else (row_count,)
            file.create_dataset(key, shape, "u1", chunks=True, **options)


def write_huge_virtual_dataset(path):
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("0/obs", h5py.VirtualLayout((1 << 32, 100), "f4"))


def write_many_large_datasets(path):
    with h5py.File(path, "w") as file:
        file.create_dataset("0/obs", (10**8,), "u1")
        for index in range(1, 300):
            file[str(index)] = file["0"]


def write_cyclic_link(path):
    with h5py.File(write_tree(path, {"obs": [1], "act": [1], "a": {}}), "a") as file:
        file["a/b"] = file["a"]


def write_exponential_links(path):
    with h5py.File(write_tree(path, {"obs": [1], "act": [1], "0": {}}), "a") as file:
        for level in range(1, 28):
            file[f"{level}/left"] = file[f"{level}/right"] = file[str(level - 1)]


def test_size_limits_raise_within_4_gb_address_space(tmp_path):
    for layout in "flat", "groups", "arobocar":
        write_unallocated_file(tmp_path / f"{layout} rows.h5", layout, 10**13)
        write_unallocated_file(tmp_path / f"{layout} unwritten.h5", layout, 10**9)
        write_unallocated_file(tmp_path / f"{layout} wide.h5", layout, 3, (10**5, 10**5))
    write_unallocated_file(tmp_path / "episodes.h5", "flat", 6 * 10**7, fillvalue=1)
    write_frames(tmp_path / "pixels.h5", make_variable_length, [BAD_FRAMES["gigapixels"]] * 3)
    for write_file in write_huge_virtual_dataset, write_many_large_datasets, write_cyclic_link, write_exponential_links:
        write_file(tmp_path / f"{write_file.__name__}.h5")
    code = """
        import json, pathlib, resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        import tfh5rl
        problems = {}
        for path in pathlib.Path(sys.argv[1]).iterdir():
            try:
                problems[path.stem] = repr(tfh5rl.open(path))
            except tfh5rl.DataError as error:
                problems[path.stem] = str(error) if error.file == str(path) else "no file"
        print(json.dumps(problems))
    """
    problems = json.loads(run_python(code, tmp_path, timeout=60))
    assert len(problems) == 15
    assert {name: text for name, text in problems.items() if "limit" not in text} == {}


def test_5000_files_open_and_train_under_64_descriptors(tmp_path):
    content = write_tree(io.BytesIO(), {"obs": make_vectors(1, 2, 3), "act": [1, 2], "task": ["a", "b"]}).getvalue()
    for index in range(5000):
        (tmp_path / f"episode_{index}.h5").write_bytes(content)
    code = """
        import resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        import tfh5rl
        data = tfh5rl.open(sys.argv[1], memory=0)
        total = sum(batch["obs"].sum() for batch in tfh5rl.numpy.windows(data, 1, batch_size=256))
        print(len(data), int(total), {episode["task"][1] for episode in data[:200]})
    """
    assert run_python(code, tmp_path).split() == ["5000", "30000", "{b'b'}"]
