"""The JPEG or PNG frames of an image key, copied from storage or encoded."""

import imagecodecs
import numpy as np
import simplejpeg

from tfh5rl.columns.base import ABSENT, Column, RowRanges
from tfh5rl.columns.image_codec import is_png
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.native.bulk_writer import FRAME_DTYPE
from tfh5rl.utils.threads import run_parallel

_JPEG_QUALITY = 95
_PNG_LEVEL = 3  # Higher levels take several times as long, for a few percent.


def read_frames(column: Column, ranges: RowRanges, codec: str) -> np.ndarray:
    """Return `ranges` as an array of `FRAME_DTYPE`. `codec` is "jpeg", "png", or "keep" to copy the stored bytes."""
    frames = np.empty(int(ranges.row_count.sum()), FRAME_DTYPE)
    if codec == "keep":
        for stored, stored_ranges in column.locate_rows(ranges.pack()):
            stored.read_encoded(stored_ranges, frames)
    else:
        images, encode = column.read_packed(ranges), _encode_jpeg if codec == "jpeg" else _encode_png

        def encode_row(row: int) -> None:
            frames[row] = encode(images[row])

        run_parallel(encode_row, range(len(frames)))
    for row, frame in enumerate(frames):
        frames[row] = np.frombuffer(frame, np.uint8)
    return frames


def find_stored_codec(column: Column, episodes: np.ndarray) -> str:
    """Return "jpeg" or "png" for the first stored frame of `episodes`, which `find_frame_order` has accepted."""
    return "png" if is_png(read_first_frame(column, episodes, "keep")) else "jpeg"


def read_first_frame(column: Column, episodes: np.ndarray, codec: str) -> bytes:
    """Return the first frame of `episodes`, as `read_frames` does."""
    first = episodes[column.row_spec_index[episodes] != ABSENT][:1]
    return bytes(read_frames(column, RowRanges(first, 0 * first, np.ones_like(first), first), codec)[0])


def find_frame_order(column: Column, episodes: np.ndarray) -> str | None:
    """Return "rgb" or "bgr" if every row of `episodes` is a stored JPEG or PNG frame in that channel order."""
    episodes = episodes[column.row_spec_index[episodes] != ABSENT]
    parts = column.locate_rows(RowRanges(episodes, 0 * episodes, column.lengths[episodes], episodes))
    orders = {order for stored, ranges in parts for order in stored.list_frame_orders(ranges.episode)}
    return orders.pop() if len(orders) == 1 and len(column.list_row_specs(episodes)) == 1 else None


def can_encode(row_spec: RowSpec, codec: str) -> bool:
    """Return whether an image of `row_spec` has the same shape and dtype after `codec` has encoded and decoded it."""
    shape, dtype = row_spec
    if codec == "png":
        return dtype in (np.uint8, np.uint16) and (len(shape) == 2 or shape[2:] in ((2,), (3,), (4,)))
    return dtype == np.uint8 and (shape[2:] == (3,) or (codec == "jpeg" and len(shape) == 2))


def _encode_jpeg(image: np.ndarray) -> bytes:
    if image.ndim == 2:
        return bytes(simplejpeg.encode_jpeg(image[..., None], _JPEG_QUALITY, "GRAY", "Gray"))
    return bytes(simplejpeg.encode_jpeg(image, _JPEG_QUALITY, "RGB", "420"))


def _encode_png(image: np.ndarray) -> bytes:
    return bytes(imagecodecs.png_encode(image, level=_PNG_LEVEL))
