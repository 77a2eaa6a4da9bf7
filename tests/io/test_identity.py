"""Distinguishing a change to a file's metadata from a change to its content."""

import os

import h5py
import pytest

import tfh5rl
from tests.factories import concatenate_batches, make_counter_episodes, write_d4rl
from tfh5rl.io.files import LocalFile


def link_and_unlink(path):
    os.link(path, path.with_name("link"))
    os.unlink(path.with_name("link"))


def set_extended_attribute(path):
    try:
        os.setxattr(path, "user.label", b"x")
    except OSError, AttributeError:
        pytest.skip("The file system has no extended attributes.")


METADATA_CHANGES = {
    "chmod": lambda path: path.chmod(path.stat().st_mode),
    "rename": lambda path: path.rename(path.with_name("moved.h5")),
    "atime": lambda path: os.utime(path, ns=(5, path.stat().st_mtime_ns)),
    "xattr": set_extended_attribute,
    "link": link_and_unlink,
}


def wait_for_next_ctime_tick(path):
    probe = path.with_name("probe")
    probe.touch()
    while probe.stat().st_ctime_ns <= path.stat().st_ctime_ns:
        probe.touch()


@pytest.mark.parametrize("change", METADATA_CHANGES)
def test_metadata_change_does_not_interrupt_epoch(tmp_path, change):
    path = write_d4rl(tmp_path / "a.h5", make_counter_episodes([900] * 4))
    batches = iter(tfh5rl.numpy.windows(tfh5rl.open(path, memory=0), 1, batch_size=1, shuffle=False))
    first_batch = next(batches)
    wait_for_next_ctime_tick(path)
    METADATA_CHANGES[change](path)
    actions = concatenate_batches([first_batch, *batches])["actions"][:, 0]
    assert actions.tolist() == [1000 * episode + step for episode in range(4) for step in range(900)]


def test_metadata_change_before_first_read_with_cached_index_is_ignored(tmp_path, monkeypatch):
    path = write_d4rl(tmp_path / "a.h5", make_counter_episodes([50_000] * 2))
    tfh5rl.open(path)
    monkeypatch.delattr(tfh5rl.layouts, "detect_layout")  # The second open must not scan.
    data = tfh5rl.open(path)
    wait_for_next_ctime_tick(path)
    path.chmod(0o400)
    assert data[1]["actions"][0] == 1000


@pytest.mark.parametrize("also_chmod", [False, True])
def test_edit_with_restored_mtime_is_detected(tmp_path, also_chmod):
    path = write_d4rl(tmp_path / "a.h5", make_counter_episodes([900] * 4))
    data, status = tfh5rl.open(path), path.stat()
    wait_for_next_ctime_tick(path)
    with h5py.File(path, "r+") as file:
        file["actions"][1234] = -1
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    if also_chmod:
        path.chmod(0o400)
    with pytest.raises(tfh5rl.DataError, match="has changed"):
        data[1]["actions"]


def test_growing_file_is_identified_by_expected_bytes(tmp_path):
    (path := tmp_path / "log").write_bytes(b"id=1")
    file = LocalFile(str(path))
    file.is_growing = True
    file.expect_bytes(3, b"1")
    path.write_bytes(b"id=1 and more")
    file.verify()
    path.write_bytes(b"id=2 and more")
    with pytest.raises(tfh5rl.DataError, match="has changed"):
        file.verify()
