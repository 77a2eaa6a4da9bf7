import io
import pickle

import numpy as np
import pytest
from PIL import Image

from tests.videos import decode_video, encode_video, make_frames
from tfh5rl.columns.base import RowRanges
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.columns.video import Clip, VideoColumn
from tfh5rl.columns.video_index import Video
from tfh5rl.errors import DataError
from tfh5rl.io.files import BinaryFile

ENCODINGS = {
    "b_frames": {"bf": "3", "g": "12", "x264-params": "b-adapt=0"},
    "open_gop": {"bf": "3", "g": "8", "x264-params": "open-gop=1:b-adapt=0:scenecut=0"},
    "intra_refresh": {"g": "8", "x264-params": "intra-refresh=1"},
    "late_start": {"first_pts": 37},
    "edit_list": {"first_pts": -3},
    "fragmented": {"movflags": "frag_keyframe+empty_moov"},
    "hevc": {"codec": "libx265", "g": "8", "x265-params": "log-level=none:b-adapt=0:pools=none"},
    "av1": {"codec": "libsvtav1", "g": "16", "preset": "12"},
}


def make_column(data, row_count):
    return VideoColumn("camera", [Clip(Video(data.__bytes__), row_count, "a.mp4", "0")])


def read_rows(column, start, row_count):
    return column.read_packed(RowRanges(*np.array([[0], [start], [row_count], [0]])))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_rows_equal_sequential_decoding_after_any_seek(encoding):
    expected = decode_video(data := encode_video(make_frames(45), **ENCODINGS[encoding]))
    column, rng = pickle.loads(pickle.dumps(make_column(data, len(expected)))), np.random.default_rng(0)
    np.testing.assert_array_equal(read_rows(column, 0, len(expected)), expected)
    for row in rng.permutation(len(expected)):
        np.testing.assert_array_equal(read_rows(column, row, 1)[0], expected[row])
    rows = rng.integers(0, len(expected), (4, 5))
    column.take(np.zeros(4, int), rows, out := np.empty_like(expected[rows]))
    np.testing.assert_array_equal(out, expected[rows])


def test_byte_range_of_a_file():
    data = encode_video(make_frames(9))
    video = Video(BinaryFile(io.BytesIO(b"x" * 100 + data + b"y" * 50)), 100, len(data))
    np.testing.assert_array_equal(read_rows(VideoColumn("c", [Clip(video, 9, "a", "0")]), 0, 9), decode_video(data))


def test_resize_is_close_to_pillow():
    data = encode_video(make_frames(2))
    resized = read_rows(make_column(data, 2).resize_rows(RowSpec((24, 30, 3), np.dtype("u1"))), 1, 1)[0]
    expected = Image.fromarray(decode_video(data)[1]).resize((30, 24), Image.Resampling.BILINEAR)
    assert np.abs(resized - np.asarray(expected, float)).mean() < 3


@pytest.mark.parametrize(
    ("damage", "row_count", "message"),
    [
        (lambda data: data[: len(data) // 2], 9, "cut off"),
        (lambda data: data[:900] + bytes(600) + data[1500:], 9, "cannot be decoded"),
        (lambda data: b"ffconcat version 1.0\nfile other.mp4\n", 9, "MP4"),
        (bytes, 10, "9 frames for the episode's 10 rows"),
        (bytes, 8, "9 frames for the episode's 8 rows"),
    ],
)
def test_bad_video_names_file_and_camera(damage, row_count, message):
    with pytest.raises(DataError, match=f"'a.mp4'.*'camera'.*{message}"):
        read_rows(make_column(damage(encode_video(make_frames(9))), row_count), 0, row_count)
