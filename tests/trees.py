"""Writing HDF5 files from nested dicts, and helpers to open and read them."""

import io

import h5py
import numpy as np
import pytest
from PIL import Image

import tfh5rl


def write_tree(path, tree, file_options=None, **dataset_options):
    """Write `tree` to `path`. A dict is a group, and a key that begins with `@` is an attribute."""

    def write_group(group, members):
        for key, value in members.items():
            if key.startswith("@"):
                group.attrs[key[1:]] = value
            elif isinstance(value, dict):
                write_group(group.create_group(key), value)
            elif isinstance(value, h5py.SoftLink | h5py.ExternalLink) or not np.ndim(value):
                group[key] = value
            else:
                group.create_dataset(key, data=value, **dataset_options)

    with h5py.File(path, "w", **(file_options or {})) as file:
        write_group(file, tree)
    return path


def make_vectors(*values):
    """Return one row of two equal floats for each of `values`."""
    return np.repeat(np.array(values, np.float32).reshape(-1, 1), 2, axis=1)


def get_first_values(data, key):
    """Return the first element of each row of `key`, for each episode of `data`."""
    return [episode[key].reshape(len(episode[key]), -1)[:, 0].tolist() for episode in data]


def encode_image(pixels, format="JPEG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, format)
    return stream.getvalue()


def make_solid_frame(colour, size=(16, 24)):
    return np.broadcast_to(np.array(colour, np.uint8), (*size, *np.shape(colour))).copy()


def pad_frames(frames):
    """Return the encoded `frames` as the zero-padded rows of a matrix."""
    width = max(map(len, frames)) + 3
    return np.array([np.frombuffer(frame.ljust(width, b"\0"), np.uint8) for frame in frames])


def make_variable_length(frames):
    rows = np.empty(len(frames), h5py.vlen_dtype(np.uint8))
    for index, frame in enumerate(frames):
        rows[index] = np.frombuffer(frame, np.uint8)
    return rows


def assert_open_raises(source, match=None, **options):
    """Assert that opening `source` raises a `DataError` matching `match`, and return the error."""
    with pytest.raises(tfh5rl.DataError, match=match) as raised:
        tfh5rl.open(source, **options)
    return raised.value


def open_with_skip(source, **options):
    with pytest.warns(UserWarning, match="Left out") as warnings:
        data = tfh5rl.open(source, on_error="skip", **options)
    assert len(warnings) == 1
    return data


def read_full_epoch(build, data, *arguments, **options):
    """Return one unshuffled epoch of the builder `build` over `data`, as a single batch."""
    return next(iter(build(data, *arguments, batch_size=-1, shuffle=False, **options)))
