"""Binary maps of the bright pixels of a frame."""

import math

import numpy as np
import tensorflow as tf

from tfh5rl.tf.augment.base import Augmentation, MutableBatch, get_axis_size
from tfh5rl.tf.augment.color import mix_channels
from tfh5rl.tf.augment.frames import ChannelAxis, Frames, get_frames_in_range
from tfh5rl.tf.augment.value_range import ValueRange, validate_value_range
from tfh5rl.utils.arguments import require_in_range
from tfh5rl.utils.names import filter_by_prefix, get_source_name, make_mask_name, make_next_name

MAX_SIGMA = 64


def binary_map(
    key: str,
    target: str = "map",
    threshold: float = 0.5,
    invert: bool = False,
    smooth: float = 0,
    channel_axis: ChannelAxis = None,
    value_range: ValueRange = None,
) -> Augmentation:
    """Add a key that is 1 where a frame is bright and 0 elsewhere, as float32 with one channel.

    The map takes its image's mask, for `for_fit`. In a `dynamics` pair it is an output: of the output frames if the
    image is among them, and otherwise of the input frame.

    Args:
        key: The image key, or a group, whose maps form the group `target`.
        target: The map's name. A key of that name is replaced.
        threshold: A pixel is bright if the mean of its channels exceeds this fraction of white.
        invert: Whether dark pixels are 1 instead.
        smooth: The standard deviation, in pixels, of a Gaussian blur of the map.
        channel_axis: `-1` for channel-last, `0` for channel-first, or `"none"`. The default is inferred from the shape.
        value_range: The values of black and white. The default is the range of uint8 and uint16, or (0, 1) for floats.
    """
    threshold, smooth = require_in_range("threshold", threshold), require_in_range("smooth", smooth, high=MAX_SIGMA)
    value_range = validate_value_range(value_range)

    def transform(batch: MutableBatch) -> None:
        outputs = batch.parts[-1]
        for frames in {
            frames.name: frames for frames in get_frames_in_range(batch, key, channel_axis, value_range)
        }.values():
            is_input = frames.part is not outputs
            mask = (
                tf.ones([batch.size], tf.bool)
                if is_input
                else outputs.get(make_mask_name(frames.name), outputs.get("mask"))
            )
            is_next = not filter_by_prefix([key], [frames.name])
            suffix = (get_source_name(frames.name) if is_next else frames.name).removeprefix(key)
            name, frames.part = (make_next_name(target) if is_next else target) + suffix, outputs
            frames.write_back(blur_maps(compute_binary_maps(frames, threshold, invert), smooth), name, channels=1)
            outputs.pop(make_mask_name(name), None)
            if mask is not None:
                outputs[make_mask_name(name)] = mask

    return Augmentation(transform)


def apply_threshold(frames: Frames, threshold: float, invert: bool, copies: int = 1) -> tf.Tensor:
    """Return whether each pixel passes `threshold`, repeated in `copies` channels, in the layout of `mix_channels`."""
    total = mix_channels(frames, np.ones((1, copies, frames.channels), np.float32))
    return (tf.less_equal if invert else tf.greater)(total, frames.interpolate_range(threshold) * frames.channels)


def compute_binary_maps(frames: Frames, threshold: float, invert: bool) -> tf.Tensor:
    """Return the binary maps of `frames`, as float32 `[windows, frames, height, width]`."""
    shape = [get_axis_size(frames.pixels), get_axis_size(frames.pixels, 1), frames.height, frames.width]
    return tf.reshape(tf.cast(apply_threshold(frames, threshold, invert), tf.float32), shape)


def blur_maps(maps: tf.Tensor, sigma: float) -> tf.Tensor:
    """Blur the last two axes of `maps` by `sigma`. Weights are renormalised at the edges, so a flat map stays flat."""
    if not sigma:
        return maps

    def make_blur_matrix(size: int) -> np.ndarray:
        distance = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
        kernel = np.exp(-0.5 * (distance / sigma) ** 2) * (distance <= math.ceil(3 * sigma))
        return (kernel / kernel.sum(axis=1, keepdims=True)).astype(np.float32)

    # For frames of the sizes that models take, two matrix products are faster than two convolutions.
    vertical, horizontal = (make_blur_matrix(size) for size in maps.shape[-2:])
    return tf.minimum(tf.matmul(vertical, tf.matmul(maps, horizontal.T)), 1)
