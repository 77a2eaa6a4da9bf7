"""Transformations of pixel values."""

import math

import numpy as np
import tensorflow as tf

from tfh5rl.errors import DataError
from tfh5rl.tf.augment.base import Augmentation, MutableBatch, RequiredKeyNames, derive_seed, get_axis_size
from tfh5rl.tf.augment.frames import ChannelAxis, Frames, get_frames_in_range, map_frames
from tfh5rl.tf.augment.value_range import ValueRange, assert_in_unit_range, infer_max_value, validate_value_range
from tfh5rl.utils.arguments import require_in_range
from tfh5rl.utils.names import to_name_list

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_YIQ = np.array([_LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
# RGB matrices that extract a colour's luma, its chroma, and its chroma rotated by 90 degrees.
_GREY, _CHROMA, _ROTATED_CHROMA = (
    (np.linalg.inv(_YIQ) @ in_yiq @ _YIQ).astype(np.float32)
    for in_yiq in (np.diag([1, 0, 0]), np.diag([0, 1, 1]), np.array([[0, 0, 0], [0, 0, -1], [0, 1, 0]]))
)


def scale(
    keys: RequiredKeyNames, low: float = 0, high: float | None = None, value_range: ValueRange = None
) -> Augmentation:
    """Map the values of `keys` from [`low`, `high`] to [0, 1], as float32.

    `high` defaults to the maximum of uint8 or uint16, and to 1 for floats. `value_range` gives both limits as a pair.
    """
    if value_range is not None and (low, high) != (0, None):
        raise ValueError(f"Pass value_range or low and high, but got {value_range=}, {low=} and {high=}.")
    keys, (low, high) = to_name_list(keys), validate_value_range(value_range) or (low, high)

    def transform(batch: MutableBatch) -> None:
        for part, name in batch.locate_keys(keys):
            dtype = part[name].dtype
            if dtype == tf.string:
                raise DataError(f"Key {name!r} is text, which cannot be scaled. Pass a numeric key.", key=name)
            max_value = infer_max_value(dtype, name) if high is None else high
            if not low < max_value:
                raise ValueError(f"low must be less than high, but they are {low} and {max_value}.")
            if high is None:
                part[name] = assert_in_unit_range(part[name], name, low)
            if dtype == tf.uint8 and (low, max_value) == (0, 255):  # One pass, where a cast and a product take two.
                part[name] = tf.quantization.dequantize(tf.bitcast(part[name], tf.quint8), 0.0, 1.0)
            else:
                part[name] = (tf.cast(part[name], tf.float32) - low) * (1 / (max_value - low))

    return Augmentation(transform)


def grayscale(keys: RequiredKeyNames, channel_axis: ChannelAxis = None) -> Augmentation:
    """Convert the RGB frames of `keys` to one grey channel. Grey frames are unchanged."""

    def transform(frames: Frames) -> None:
        if _is_rgb(frames):
            frames.write_back(frames.cast(mix_channels(frames, _LUMA[None, None])), channels=1)

    return map_frames(keys, channel_axis, transform)


def color_jitter(
    keys: RequiredKeyNames,
    brightness: float = 0.2,
    contrast: float = 0.2,
    saturation: float = 0.2,
    hue: float = 0.05,
    seed: int | None = None,
    channel_axis: ChannelAxis = None,
    value_range: ValueRange = None,
) -> Augmentation:
    """Change each window's colours at random, with one colour transform for the whole window.

    Args:
        keys: One image key or several, RGB or grey.
        brightness: The maximum distance from 1 of the factor that multiplies each value.
        contrast: The same, for the factor that multiplies a value's distance from mid-grey.
        saturation: The same, for the factor that multiplies a colour's chroma.
        hue: The maximum hue rotation in each direction, as a fraction of the circle, up to 0.5.
        seed: The seed that makes the draws reproducible.
        channel_axis: `-1` for channel-last, `0` for channel-first, or `"none"`. The default is inferred from the shape.
        value_range: The values of black and white. The default is the range of uint8 and uint16, or (0, 1) for floats.
    """
    keys, value_range = to_name_list(keys), validate_value_range(value_range)
    arguments = {"brightness": brightness, "contrast": contrast, "saturation": saturation}
    factors = [require_in_range(name, value) for name, value in arguments.items()]
    amplitudes = np.array([*factors, 2 * math.pi * require_in_range("hue", hue, high=0.5)], np.float32)

    def transform(batch: MutableBatch) -> None:
        draws = batch.draw_uniform(1, 1, 4, low=-1) * amplitudes + [1, 1, 1, 0]
        brightness, contrast, saturation, angle = tf.unstack(draws, axis=-1)
        color_matrix = _GREY + saturation * (tf.cos(angle) * _CHROMA + tf.sin(angle) * _ROTATED_CHROMA)
        for frames in get_frames_in_range(batch, keys, channel_axis, value_range):
            pixels = mix_channels(frames, brightness * contrast * (color_matrix if _is_rgb(frames) else 1))
            # The matrix multiplies grey by `brightness * contrast`. Brightness pivots on black, contrast on mid-grey.
            pixels += (1 - contrast) * frames.interpolate_range(0.5) + contrast * (1 - brightness) * frames.min_value
            frames.write_back(
                frames.cast(tf.clip_by_value(tf.reshape(pixels, [-1]), frames.min_value, frames.max_value))
            )

    return Augmentation(transform, derive_seed(seed, "color_jitter", keys))


def mix_channels(frames: Frames, weights: tf.Tensor | np.ndarray) -> tf.Tensor:
    """Return each pixel of `frames` times a matrix, as `[windows, 1, values]` in the frames' own value order.

    `weights` is `[1 or windows, new channels, channels]`.
    """
    frames.require_channels()
    window_count, area = get_axis_size(frames.pixels), frames.height * frames.width
    pixels = tf.cast(frames.pixels, tf.float32)
    if frames.axis == 4:
        result = tf.matmul(tf.reshape(pixels, [window_count, -1, frames.channels]), weights, transpose_b=True)
    else:
        result = tf.matmul(weights[:, None], tf.reshape(pixels, [window_count, -1, frames.channels, area]))
    return tf.reshape(result, [window_count, 1, -1])


def _is_rgb(frames: Frames) -> bool:
    frames.require_channels()
    if frames.channels not in (1, 3):
        frames.raise_error(f"has {frames.channels} channels, not 1 or 3. If it has none, pass channel_axis='none'.")
    return frames.channels == 3
