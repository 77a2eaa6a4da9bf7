"""The images of a key as one rank-5 tensor, for any time axes and any channel axis."""

import math
from collections.abc import Callable
from typing import Literal, NoReturn

import tensorflow as tf

from tfh5rl import spec
from tfh5rl.errors import DataError
from tfh5rl.tf.augment.base import Augmentation, MutableBatch, RequiredKeyNames, TensorDict, get_axis_size
from tfh5rl.tf.augment.value_range import ValueRange, assert_in_unit_range, infer_max_value
from tfh5rl.utils.names import get_source_name, make_mask_name, to_name_list

type ChannelAxis = Literal[0, -1, "none"] | None


class Frames:
    """The images of the key `name` in one `part` of a batch.

    Attributes:
        pixels: The images as `[windows, frames, height, width, channels]` or `[windows, frames, channels, height,
            width]`.
        axis: The channel axis of `pixels`.
        min_value: The value of black. `set_value_range` sets it.
        max_value: The value of a saturated channel. `set_value_range` sets it.
    """

    def __init__(self, part: TensorDict, name: str, channel_axis: ChannelAxis):
        self.part, self.name, values = part, name, part[name]
        axis = self._resolve_channel_axis(channel_axis)
        self._may_be_history = channel_axis is None and axis == 0 and values.shape.rank == 4 and "discount" in part
        rank, self.axis = 2 if axis == "none" else 3, 2 if axis == 0 else 4
        self._leading_shape = [get_axis_size(values, index) for index in range(values.shape.rank - rank)]
        self._has_channels, self.dtype = axis != "none", values.dtype
        image_shape = [*values.shape[-rank:], 1][:3]
        self.channels = image_shape[self.axis - 2]
        self.height, self.width = image_shape[1:] if axis == 0 else image_shape[:2]
        self.pixels = tf.reshape(values, [self._leading_shape[0], math.prod(self._leading_shape[1:]), *image_shape])

    def set_value_range(self, value_range: ValueRange) -> None:
        """Set `min_value` and `max_value` to `value_range`, or to the dtype's default, which `pixels` must then fit."""
        if value_range is None:
            self.pixels = assert_in_unit_range(self.pixels, self.name)
        self.min_value, self.max_value = value_range or (0.0, infer_max_value(self.dtype, self.name))
        if self.dtype.is_integer and (self.min_value < self.dtype.min or self.max_value > self.dtype.max):
            self.raise_error(f"is {self.dtype.name}, which cannot hold value_range={value_range}. Pass its own range.")

    def interpolate_range(self, fraction: float | tf.Tensor) -> float | tf.Tensor:
        """Return the pixel value at `fraction` of the range from black to white."""
        return self.min_value + fraction * (self.max_value - self.min_value)

    def raise_error(self, problem: str) -> NoReturn:
        """Raise a `DataError` in which `problem` is the predicate of a sentence about this key."""
        raise DataError(f"Key {self.name!r} {problem}", key=self.name)

    def require_channels(self) -> None:
        """Raise if the channel axis may be a history of grey frames, which has the same shape in a transition."""
        if self._may_be_history and self.channels > 1:
            self.raise_error("may have channels or a history of grey frames. Pass channel_axis=0 or 'none'.")

    def cast(self, pixels: tf.Tensor) -> tf.Tensor:
        """Return `pixels`, which must be within the range of `dtype`, rounded and cast to `dtype`."""
        if self.dtype.is_bool:
            return pixels >= 0.5
        if self.dtype.is_integer and pixels.dtype.is_floating:
            pixels = pixels + 0.5 if self.dtype.is_unsigned else tf.round(pixels)
        return tf.cast(pixels, self.dtype)

    def restore_channel_axis(self, pixels: tf.Tensor) -> tf.Tensor:
        """Return channel-last `pixels` of any rank, transposed to the channel order of these images."""
        *leading, height, width, channels = range(pixels.shape.rank)
        return pixels if self.axis == 4 else tf.transpose(pixels, [*leading, channels, height, width])

    def write_back(self, pixels: tf.Tensor, name: str | None = None, **sizes: int) -> None:
        """Store `pixels` as `name` or this key, with its leading axes. `sizes` overrides height, width or channels."""
        height, width, channels = (sizes.get(size, getattr(self, size)) for size in ("height", "width", "channels"))
        shape = [channels, height, width] if self.axis == 2 else [height, width, channels][: 2 + self._has_channels]
        self.part[name or self.name] = tf.reshape(pixels, [*self._leading_shape, *shape])

    def _resolve_channel_axis(self, requested: ChannelAxis) -> int | str:
        if requested not in (None, 0, -1, "none"):
            raise ValueError(f"channel_axis is 0 (channel-first), -1 (channel-last) or 'none', not {requested!r}.")
        values, mask = self.part[self.name], self.part.get(make_mask_name(self.name), self.part.get("mask"))
        shape = tuple(values.shape[1:])
        axis: int | str | None = requested
        if axis is None:
            is_time = mask is not None and mask.shape.rank == 2 and len(shape) == 3 and shape[0] == mask.shape[1]
            axis = "none" if is_time or len(shape) < 3 or shape[-3] is None else spec.infer_channel_axis(shape[-3:])
        rank = 2 if axis == "none" else 3
        if len(shape) < rank or None in shape[-rank:] or values.dtype == tf.string:
            self.raise_error(f"is {values.dtype.name} {values.shape}, not a batch of images. Pass an image key.")
        if axis is None:
            self.raise_error(f"has the ambiguous shape {values.shape}. Pass channel_axis=0, -1 or 'none'.")
        return axis


def get_frames(batch: MutableBatch, keys: RequiredKeyNames, channel_axis: ChannelAxis) -> list[Frames]:
    """Return the images of `keys` and of their `next/` keys in `batch`."""
    keys, all_frames = to_name_list(keys), []
    for part, name in batch.locate_keys(keys):
        if name not in keys and get_source_name(name) not in keys and _may_be_vectors(part, name):
            problem = f"Key {name!r}, in a group of {keys}, has the shape {part[name].shape} and may not be an image."
            raise DataError(f"{problem} Name the image keys, or a group that has only images.", key=name)
        all_frames.append(Frames(part, name, channel_axis))
    return all_frames


def get_frames_in_range(
    batch: MutableBatch, keys: RequiredKeyNames, channel_axis: ChannelAxis, value_range: ValueRange
) -> list[Frames]:
    """Return the result of `get_frames` with `value_range` set, for an augmentation that depends on pixel values."""
    all_frames = get_frames(batch, keys, channel_axis)
    for frames in all_frames:
        frames.set_value_range(value_range)
    return all_frames


def _may_be_vectors(part: TensorDict, name: str) -> bool:
    """Return whether `part[name]` may be sequences of vectors, which have the rank of grey frames."""
    values, mask = part[name], part.get(make_mask_name(name), part.get("mask"))
    has_time_axis = mask is not None and mask.shape.rank == 2
    return bool(values.shape.rank == 3 and (has_time_axis or values.dtype != tf.uint8))


def map_frames(keys: RequiredKeyNames, channel_axis: ChannelAxis, transform: Callable[[Frames], None]) -> Augmentation:
    """Return a deterministic augmentation that calls `transform` on the images of each of `keys`."""
    keys = to_name_list(keys)

    def transform_batch(batch: MutableBatch) -> None:
        for frames in get_frames(batch, keys, channel_axis):
            transform(frames)

    return Augmentation(transform_batch)
