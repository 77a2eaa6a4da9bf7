"""Which keys `stats` measures, and how their rows divide into channels."""

import math

import numpy as np

from tfh5rl.curation.accumulators import Summary
from tfh5rl.curation.common import is_numeric
from tfh5rl.errors import DataError
from tfh5rl.spec import Field

_PIXEL_KINDS = ("image", "label")


def is_measured_by_default(field: Field) -> bool:
    """Return whether an observation, action or reward with `field` is measured without being named."""
    return is_numeric(field) and field.kind not in _PIXEL_KINDS


def require_numeric(key: str, field: Field, file: str | None = None) -> None:
    """Raise a `DataError` that names `key` and `file` unless `field` holds real numbers."""
    if not is_numeric(field):
        raise DataError(f"The key {key!r} holds no real numbers to measure. Remove it from keys.", file, key=key)


class ChannelLayout:
    """The channels of `field`: those of an image, or else one for each component.

    Attributes:
        shape: The shape of a statistic, which broadcasts against a row.
        channel_count: The number of channels.
        values_per_row: The number of values that one row has in each channel.
        uses_histogram: Whether the rows are uint8 pixels.
    """

    def __init__(self, field: Field):
        has_pixels, self.shape = field.kind in _PIXEL_KINDS, field.shape
        self._is_planar = has_pixels and field.channel_axis == 0
        if self._is_planar:
            self.shape = (field.shape[0], *[1] * (len(field.shape) - 1))
        elif has_pixels:
            self.shape = field.shape[-1:] if len(field.shape) > 2 else ()
        self.channel_count = math.prod(self.shape)
        self.values_per_row = math.prod(field.shape) // self.channel_count
        self.uses_histogram = has_pixels and field.dtype == np.uint8

    def split_channels(self, rows: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
        """Return `rows` as `[channels, n]`, without the values where `mask`, by row or by component, is false."""
        if mask is not None and not mask.all():
            is_kept = mask.reshape(len(mask), -1).any(axis=1)
            rows, mask = rows[is_kept], mask[is_kept]
            if not self.uses_histogram and not mask.all():  # The accumulators skip NaNs.
                rows = np.where(mask.reshape(mask.shape + (1,) * (rows.ndim - mask.ndim)), rows, np.nan)
        if self._is_planar:
            return np.moveaxis(rows, 1, 0).reshape(self.channel_count, -1)
        return rows.reshape(-1, self.channel_count).T

    def reshape_summary(self, summary: Summary) -> Summary:
        """Return `summary`, which has flat channels, with `shape`."""
        return Summary(*(part.reshape(self.shape) for part in vars(summary).values()))
