"""The values of black and white in an image key."""

import math

import tensorflow as tf

from tfh5rl.errors import DataError

type ValueRange = tuple[float, float] | None

_OVERSHOOT = 0.4  # Bicubic and Lanczos resizing leave float pixels slightly outside their range.
_HINT = "Pass the values of black and white as value_range, such as value_range=(0, 255)."


def validate_value_range(value_range: ValueRange) -> ValueRange:
    """Return `value_range` as two floats or `None`, and raise unless they are finite and increasing."""
    if value_range is None:
        return None
    try:
        low, high = map(float, value_range)
    except TypeError, ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"value_range must be two finite numbers (low, high) with low < high, got {value_range!r}.")
    return low, high


def infer_max_value(dtype: tf.DType, key: str) -> float:
    """Return the conventional value of white for `dtype`, and raise for `key` if there is no convention."""
    if dtype.is_integer and dtype not in (tf.uint8, tf.uint16):
        raise DataError(f"Key {key!r} is {dtype.name}, which has no default pixel range. {_HINT}", key=key)
    return float(dtype.max) if dtype.is_integer else 1.0


def assert_in_unit_range(values: tf.Tensor, key: str, low: float = 0) -> tf.Tensor:
    """Return `values`, and fail if they are floats well outside [`low`, 1]. In a graph, the check runs per batch."""
    if not values.dtype.is_floating:
        return values
    minimum, maximum, tolerance = tf.reduce_min(values), tf.reduce_max(values), _OVERSHOOT * (1 - low)
    is_outside = (minimum < low - tolerance) | (maximum > 1 + tolerance)
    message = f"Key {key!r} has float values outside [{low}, 1]. {_HINT} The minimum and maximum are"
    if tf.executing_eagerly():
        if is_outside:
            raise DataError(f"{message} {float(minimum):g} and {float(maximum):g}.", key=key)
        return values
    with tf.control_dependencies([tf.debugging.Assert(~is_outside, [message, minimum, maximum])]):
        return tf.identity(values)
