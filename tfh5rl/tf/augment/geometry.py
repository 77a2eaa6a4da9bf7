"""Cropping, shifting and resizing."""

from typing import Any

import tensorflow as tf

from tfh5rl.tf.augment.base import Augmentation, MutableBatch, RequiredKeyNames, derive_seed, get_axis_size
from tfh5rl.tf.augment.frames import ChannelAxis, Frames, get_frames, map_frames
from tfh5rl.utils.arguments import require_int
from tfh5rl.utils.names import get_source_name, to_name_list

type _Size = tuple[int, int]

_MAX_PARTITIONS = 64
_DRAW_RANGE = 1 << 30  # Large enough that a draw modulo any offset count is practically uniform.


def crop(
    keys: RequiredKeyNames,
    height: int,
    width: int,
    top: int | None = None,
    left: int | None = None,
    channel_axis: ChannelAxis = None,
) -> Augmentation:
    """Crop every frame to the same rectangle.

    Args:
        keys: One image key or several.
        height: The height of the rectangle.
        width: The width of the rectangle.
        top: The first row of the rectangle. The default centres it.
        left: The first column of the rectangle. The default centres it.
        channel_axis: `-1` for channel-last, `0` for channel-first, or `"none"`. The default is inferred from the shape.
    """
    height, width = require_int("height", height), require_int("width", width)

    def transform(frames: Frames) -> None:
        max_top, max_left = _get_max_offsets(frames, height, width)
        row = max_top // 2 if top is None else require_int("top", top, 0, max_top)
        column = max_left // 2 if left is None else require_int("left", left, 0, max_left)
        depth = _get_plane_depth(frames)
        # TensorFlow copies a last axis as one block, so the width and the channels are merged.
        planes = tf.reshape(frames.pixels, [-1, frames.height, frames.width * depth])
        cropped = planes[:, row : row + height, column * depth : (column + width) * depth]
        frames.write_back(cropped, height=height, width=width)

    return map_frames(keys, channel_axis, transform)


def random_crop(
    keys: RequiredKeyNames,
    height: int,
    width: int,
    seed: int | None = None,
    channel_axis: ChannelAxis = None,
    independent_next: bool = False,
) -> Augmentation:
    """Crop each window's frames to `height` by `width` at a random offset. `keys` of equal size stay aligned.

    With `independent_next`, the `next/` keys and the outputs of `dynamics` get a second offset.
    """
    keys, height, width = to_name_list(keys), require_int("height", height), require_int("width", width)
    return _make_random_crop(
        keys, channel_axis, derive_seed(seed, "random_crop", keys), (height, width), 0, independent_next
    )


def random_shift(
    keys: RequiredKeyNames,
    pad: int = 4,
    seed: int | None = None,
    channel_axis: ChannelAxis = None,
    independent_next: bool = False,
) -> Augmentation:
    """Shift each window's frames by up to `pad` whole pixels in each direction, repeating the edge.

    With `independent_next`, the `next/` keys and the outputs of `dynamics` get a second shift. DrQ and DrQ-v2 shift
    the next observation independently.
    """
    keys, pad = to_name_list(keys), require_int("pad", pad, 0, 1 << 12)
    return _make_random_crop(keys, channel_axis, derive_seed(seed, "random_shift", keys), None, pad, independent_next)


def resize(
    keys: RequiredKeyNames,
    height: int,
    width: int,
    method: str = "bilinear",
    antialias: bool = True,
    channel_axis: ChannelAxis = None,
) -> Augmentation:
    """Resize every frame to `height` by `width`. `method` and `antialias` are those of `tf.image.resize`."""
    height, width = require_int("height", height), require_int("width", width)

    def transform(frames: Frames) -> None:
        pixels = tf.cast(frames.pixels, tf.uint8) if frames.dtype.is_bool else frames.pixels
        planes = tf.reshape(pixels, [-1, frames.height, frames.width, _get_plane_depth(frames)])
        resized = tf.image.resize(planes, (height, width), method, antialias=antialias)
        if frames.dtype.is_integer and method not in ("bilinear", "nearest", "area"):  # Other methods overshoot.
            resized = tf.clip_by_value(resized, frames.dtype.min, frames.dtype.max)
        resized = frames.cast(resized) if resized.dtype.is_floating else tf.cast(resized, frames.dtype)
        frames.write_back(resized, height=height, width=width)

    return map_frames(keys, channel_axis, transform)


def _make_random_crop(
    keys: list[str], axis: ChannelAxis, seed: int, size: _Size | None, pad: int, independent_next: bool
) -> Augmentation:
    """Return an augmentation that pads the frames of `keys` by `pad`, and crops them to `size` or their own size."""

    def transform(batch: MutableBatch) -> None:
        draws = batch.draw_uniform(2, high=_DRAW_RANGE, dtype=tf.int32)
        next_draws = batch.draw_uniform(2, high=_DRAW_RANGE, dtype=tf.int32) if independent_next else draws
        for frames in get_frames(batch, keys, axis):
            is_next = frames.part is not batch.parts[0] or frames.name != get_source_name(frames.name)
            _crop_windows(frames, next_draws if is_next else draws, *(size or (frames.height, frames.width)), pad)

    return Augmentation(transform, seed)


def _get_max_offsets(frames: Frames, height: int, width: int) -> tuple[int, int]:
    if height > frames.height or width > frames.width:
        frames.raise_error(f"has {frames.height}x{frames.width} frames. Pass a smaller crop than {height}x{width}.")
    return frames.height - height, frames.width - width


def _get_plane_depth(frames: Frames) -> int:
    """Return the channel count of a plane. To avoid a transpose, a channel-first image is several grey planes."""
    return frames.channels if frames.axis == 4 else 1


def _crop_windows(frames: Frames, draws: tf.Tensor, height: int, width: int, pad: int) -> None:
    """Crop each window of `frames` at the offset from its `draws`, as if the edges were repeated `pad` times."""
    top_count, left_count = (offset + 2 * pad + 1 for offset in _get_max_offsets(frames, height, width))
    top, left, depth = draws[:, 0] % top_count - pad, draws[:, 1] % left_count, _get_plane_depth(frames)
    lines = tf.reshape(frames.pixels, [-1, frames.width * depth])
    if pad:
        lines = tf.concat([tf.tile(lines[:, :depth], [1, pad]), lines, tf.tile(lines[:, -depth:], [1, pad])], 1)
    window_count = get_axis_size(frames.pixels)
    plane_count = get_axis_size(frames.pixels, 1) * (frames.channels // depth)
    rows = tf.clip_by_value(top[:, None, None] + tf.range(height), 0, frames.height - 1)
    rows += tf.reshape(tf.range(window_count * plane_count) * frames.height, [window_count, plane_count, 1])
    rows = tf.reshape(rows, [window_count, plane_count * height])

    def gather_rows(rows: tf.Tensor, left: Any) -> tf.Tensor:
        return tf.gather(lines, rows)[..., left * depth : (left + width) * depth]

    if left_count > _MAX_PARTITIONS:  # The frames are wide, so a loop iteration is cheap compared to the copy.
        cropped = tf.map_fn(lambda window: gather_rows(*window), (rows, left), fn_output_signature=lines.dtype)
    else:  # A gather along the columns would copy pixel by pixel, so the windows are grouped by offset.
        indices, groups = (tf.dynamic_partition(values, left, left_count) for values in (tf.range(window_count), rows))
        cropped = tf.dynamic_stitch(indices, [gather_rows(group, offset) for offset, group in enumerate(groups)])
    frames.write_back(cropped, height=height, width=width)
