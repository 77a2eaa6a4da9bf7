"""Replacing the background of a frame, or the whole frame."""

from collections.abc import Callable

import tensorflow as tf

from tfh5rl.tf.augment.base import Augmentation, MutableBatch, RequiredKeyNames, derive_seed
from tfh5rl.tf.augment.frames import ChannelAxis, Frames, get_frames_in_range
from tfh5rl.tf.augment.maps import MAX_SIGMA, apply_threshold, blur_maps, compute_binary_maps
from tfh5rl.tf.augment.textures import BackgroundSampler, DirectoryPath
from tfh5rl.tf.augment.value_range import ValueRange, validate_value_range
from tfh5rl.utils.arguments import require_in_range
from tfh5rl.utils.names import to_name_list


def replace_background(
    key: str,
    textures: DirectoryPath = None,
    probability: float = 1.0,
    threshold: float = 0.5,
    invert: bool = False,
    smooth: float = 0,
    repaint: bool = False,
    seed: int | None = None,
    channel_axis: ChannelAxis = None,
    value_range: ValueRange = None,
) -> Augmentation:
    """Keep the foreground, where `binary_map` would be 1, and replace the other pixels with noise or a texture.

    Args:
        key: The image key or group.
        textures: A directory of JPEG and PNG files, which is searched recursively. The default is uniform noise.
        probability: The fraction of windows to change.
        threshold: The foreground is where the mean of the channels exceeds this fraction of white.
        invert: Whether the dark pixels are the foreground instead.
        smooth: The standard deviation, in pixels, of a Gaussian blur of the foreground's edge.
        repaint: Whether to replace the foreground with a random vertical grey gradient, which keeps only its outline.
        seed: The seed that makes the draws reproducible.
        channel_axis: `-1` for channel-last, `0` for channel-first, or `"none"`. The default is inferred from the shape.
        value_range: The values of black and white. The default is the range of uint8 and uint16, or (0, 1) for floats.
    """
    sampler, probability = BackgroundSampler(textures), require_in_range("probability", probability)
    threshold, smooth = require_in_range("threshold", threshold), require_in_range("smooth", smooth, high=MAX_SIGMA)
    value_range = validate_value_range(value_range)

    def transform(batch: MutableBatch) -> None:
        all_frames = get_frames_in_range(batch, key, channel_axis, value_range)
        selected, backgrounds = batch.draw_uniform() < probability, _draw_shared(sampler.draw_images, batch, all_frames)
        fronts = (
            _draw_shared(_draw_gradient, batch, all_frames) if repaint else [frames.pixels for frames in all_frames]
        )
        for frames, front, background in zip(all_frames, fronts, backgrounds, strict=True):
            shape = tf.shape(frames.pixels)
            back = tf.broadcast_to(background, shape)
            if smooth:
                foreground_map = compute_binary_maps(frames, threshold, invert)
                # Blend only inwards, or the old background would show as a halo.
                alpha = tf.expand_dims(blur_maps(foreground_map, smooth) * foreground_map, frames.axis)
                front, back = tf.cast(front, tf.float32), tf.cast(back, tf.float32)
                pixels = frames.cast(back + alpha * (front - back))
            else:
                is_foreground = tf.reshape(apply_threshold(frames, threshold, invert, frames.channels), shape)
                pixels = _select_values(is_foreground, tf.broadcast_to(front, shape), back)
            frames.write_back(pixels if probability == 1 else _select_windows(selected, pixels, frames.pixels))

    return Augmentation(transform, derive_seed(seed, "replace_background", key))


def empty_frames(
    key: str,
    targets: RequiredKeyNames,
    probability: float,
    textures: DirectoryPath = None,
    seed: int | None = None,
    channel_axis: ChannelAxis = None,
    value_range: ValueRange = None,
) -> Augmentation:
    """Replace the frames of some windows with background, and set their `targets` to zero.

    Args:
        key: The image key or group.
        targets: The keys to set to zero, such as a `binary_map`'s.
        probability: The fraction of windows to empty.
        textures: A directory of JPEG and PNG files, which is searched recursively. The default is uniform noise.
        seed: The seed that makes the draws reproducible.
        channel_axis: `-1` for channel-last, `0` for channel-first, or `"none"`. The default is inferred from the shape.
        value_range: The values of black and white. The default is the range of uint8 and uint16, or (0, 1) for floats.
    """
    sampler, targets = BackgroundSampler(textures), to_name_list(targets)
    probability = require_in_range("probability", probability)
    value_range = validate_value_range(value_range)

    def transform(batch: MutableBatch) -> None:
        all_frames = get_frames_in_range(batch, key, channel_axis, value_range)
        selected, backgrounds = batch.draw_uniform() < probability, _draw_shared(sampler.draw_images, batch, all_frames)
        for frames, background in zip(all_frames, backgrounds, strict=True):
            frames.write_back(
                _select_windows(selected, tf.broadcast_to(background, tf.shape(frames.pixels)), frames.pixels)
            )
        for part, name in batch.locate_keys(targets):
            part[name] = _select_windows(selected, tf.zeros_like(part[name]), part[name])

    return Augmentation(transform, derive_seed(seed, "empty_frames", key))


def _draw_shared(
    draw: Callable[[MutableBatch, Frames], tf.Tensor], batch: MutableBatch, all_frames: list[Frames]
) -> list[tf.Tensor]:
    """Return a result of `draw` for each of `all_frames`. Frames of one shape and dtype share it."""
    signatures = [(*frames.pixels.shape[2:], frames.axis, frames.dtype) for frames in all_frames]
    distinct = dict(zip(signatures, all_frames, strict=True))
    images = {signature: draw(batch, frames) for signature, frames in distinct.items()}
    return [images[signature] for signature in signatures]


def _draw_gradient(batch: MutableBatch, frames: Frames) -> tf.Tensor:
    top, bottom = tf.unstack(batch.draw_uniform(1, 1, 1, 1, 2, low=frames.min_value, high=frames.max_value), axis=-1)
    gradient = top + (bottom - top) * tf.linspace(0.0, 1, frames.height)[:, None, None]
    return frames.cast(frames.restore_channel_axis(gradient))


def _select_values(selected: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    """Return `new` where `selected`, else `old`. For uint8, modular arithmetic is exact and faster than `tf.where`."""
    return old + tf.cast(selected, tf.uint8) * (new - old) if old.dtype == tf.uint8 else tf.where(selected, new, old)


def _select_windows(selected: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    """Return `new` in the `selected` windows, else `old`. `Select` copies whole rows; `tf.where` would broadcast."""
    return tf.ensure_shape(tf.raw_ops.Select(condition=selected, x=new, y=old), old.shape)
