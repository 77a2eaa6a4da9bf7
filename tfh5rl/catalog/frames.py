"""Detects datasets whose rows are JPEG or PNG frames, and builds the columns of cameras that are stored as video."""

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.columns import image_codec
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.columns.video import VideoColumn
from tfh5rl.hdf5.arrays import Array, get_encoded_rows
from tfh5rl.hdf5.formats import StorageFormat

_MIN_FRAME_BYTES = 60  # No JPEG or PNG is shorter.


def add_video_columns(builder: Listing, steps: np.ndarray) -> None:
    """Add one column per key of `builder.clips`, so that the videos of all files are decoded in parallel.

    A camera that only some robots have becomes an extra, so that the default keys are in every episode.
    """
    recorded_episodes = {episode for clips in builder.clips.values() for episode in clips if steps[episode]}
    for key, clips in builder.clips.items():
        episode_clips = [clips.get(episode) if step_count else None for episode, step_count in enumerate(steps)]
        if any(episode_clips):
            builder.added_columns.setdefault(key, []).append((0, VideoColumn(key, episode_clips)))
        if not recorded_episodes <= clips.keys() and key not in builder.segments:
            builder.roles["observations"].pop(key, None)


def may_store_frames(format: StorageFormat) -> bool:
    """Return whether a row of `format` is a byte string that is long enough for an encoded frame."""
    stored = format.stored
    is_long_enough = stored.nbytes >= _MIN_FRAME_BYTES
    if stored.dtype.kind == "S" or format.variable_length_kind == "bytes":
        return stored.shape in ((), (1,)) and (bool(format.variable_length_kind) or is_long_enough)
    return stored == format.decoded and stored.dtype == np.uint8 and len(stored.shape) == 1 and is_long_enough


def probe_frames(array: Array, first_row: int, last_row: int) -> tuple[RowSpec | None, bool]:
    """Return the row spec of the image at `first_row` or else `last_row`, and whether only a signature was found."""
    frame, read_spec = _read_stored_row(array, first_row), image_codec.read_image_spec
    image_spec = read_spec(frame) or read_spec(_read_stored_row(array, last_row))
    return (RowSpec(*image_spec), False) if image_spec else (None, image_codec.is_encoded(frame))


def _read_stored_row(array: Array, row: int) -> bytes:
    stored = array.format.stored.allocate(1)
    array.with_format(is_flipped=False).read([(row, stored)])
    return bytes(get_encoded_rows(stored)[0].tobytes())
