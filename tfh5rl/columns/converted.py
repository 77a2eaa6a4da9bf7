"""A column cast, reshaped or resized to match a `Field`."""

from collections.abc import Callable

import numpy as np

from tfh5rl.columns import image_codec
from tfh5rl.columns.base import Column, RowRanges, deduplicate_row_specs
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.spec import Field, infer_channel_axis
from tfh5rl.utils.intervals import group_indices_by_label
from tfh5rl.utils.threads import run_parallel

_STAGED_BYTES = 1 << 22


class ConvertedColumn(Column):
    """The rows of `base`, converted to `field`. Episodes whose row spec cannot be converted are absent.

    `make_error` turns a problem and an episode index into the error to raise.
    """

    def __init__(self, base: Column, field: Field, make_error: Callable[[str, int], DataError]):
        self._base, self._field, self._make_error, self.lengths = base, field, make_error, base.lengths
        targets = [get_target_row_spec(row_spec, field) for row_spec in base.row_specs]
        self.row_specs, self.row_spec_index = deduplicate_row_specs(targets, base.row_spec_index)
        pairs = zip(base.row_specs, targets, strict=True)
        resizes = any(target and not _equal_after_squeeze(source, target) for source, target in pairs)
        self.decode_granularity = max(base.decode_granularity, int(resizes))

    def read(self, runs: RowRanges, out: np.ndarray) -> None:
        for indices in group_indices_by_label(self._base.row_spec_index[runs.episode]):
            ranges = runs.select(indices)
            row_spec = self._base.row_specs[self._base.row_spec_index[ranges.episode[0]]]
            is_reshape = _equal_after_squeeze(row_spec, RowSpec(out.shape[1:], out.dtype))
            if is_reshape and row_spec.dtype == out.dtype and not self._field.reverse_channels:
                self._base.read(ranges, out.reshape(len(out), *row_spec.shape))
            else:
                # Stored rows can be far larger than converted ones, so only a few are in memory at once.
                granularity = self._base.decode_granularity
                size = max(_STAGED_BYTES // max(1, row_spec.nbytes), granularity)
                run_parallel(lambda block: self._convert(block, out), ranges.split_into_blocks(size, granularity))

    def describe_storage(self, episode: int) -> str:
        return self._base.describe_storage(episode)

    def locate_rows(self, ranges: RowRanges) -> list[tuple[Column, RowRanges]]:
        is_unchanged = self._base.list_row_specs(ranges.episode) == self.list_row_specs(ranges.episode)
        return self._base.locate_rows(ranges) if is_unchanged and not self._field.reverse_channels else [(self, ranges)]

    def _convert(self, runs: RowRanges, out: np.ndarray) -> None:
        stored, rows = self._base.read_packed(runs), runs.split_into_rows()
        try:
            out[rows.output_offset] = convert_rows([stored], self._field)
        except _LossyCastError as error:
            raise self._make_error(error.args[0], rows.episode[error.row_index]) from None


class _LossyCastError(DataError):
    row_index: int


def convert_rows(sources: list[np.ndarray], field: Field) -> np.ndarray:
    """Return `sources`, an array of rows for each entry of `field.source`, concatenated and converted to `field`."""
    rows = sources[0]
    if isinstance(field.source, tuple):
        rows = np.concatenate([source[:, None] if source.ndim == 1 else source for source in sources], axis=1)
    row_spec = RowSpec(rows.shape[1:], rows.dtype)
    if (target := get_target_row_spec(row_spec, field)) is None:
        raise DataError(f"Rows of {row_spec} cannot become {field}. Only images can be resized.")
    if field.reverse_channels or not _equal_after_squeeze(row_spec, target):
        rows = _convert_images(rows, target.shape, field)
    rows = rows.reshape(len(rows), *target.shape)
    with np.errstate(invalid="ignore"):
        cast = rows.astype(target.dtype, copy=False)
    if target.dtype.kind in "iu" and not np.can_cast(rows.dtype, target.dtype) and (is_lossy := cast != rows).any():
        problem = f"{target.dtype} cannot hold the value {rows[is_lossy][0]}. Use a wider dtype in the key's Field."
        error = _LossyCastError(problem)
        error.row_index = np.argwhere(is_lossy)[0, 0]
        raise error
    return cast


def _convert_images(images: np.ndarray, shape: tuple[int, ...], field: Field) -> np.ndarray:
    source_axis, axis = _infer_channel_axes(images.shape[1:], shape, field) or (-1, -1)
    size, channel_count = shape[1:] if axis == 0 else shape[:2], shape[axis] if len(shape) == 3 else 1
    images = np.moveaxis(images, 1, -1) if source_axis == 0 else images
    if field.reverse_channels:
        images = images[..., [2, 1, 0, 3][: images.shape[-1]]]
    if images.ndim == 4 and images.shape[-1] != channel_count:
        images = image_codec.convert_to_grey(images)
    if images.shape[1:3] != size:
        if field.kind in ("label", "discrete"):
            images = image_codec.resize_nearest(images, *size)
        else:
            images = np.stack([image_codec.resize_image(image, *size) for image in images])
    return np.moveaxis(images, -1, 1) if axis == 0 and images.ndim == 4 else images


def get_target_row_spec(row_spec: RowSpec, field: Field) -> RowSpec | None:
    """Return the row spec that `field` converts `row_spec` to, or `None` if there is no conversion."""
    dtype = row_spec.dtype if field.dtype is None else field.dtype
    if (dtype.kind in "OSU") != (row_spec.dtype.kind in "OSU"):
        return None
    shape = _move_channel_axis(row_spec.shape, field.channel_axis) if field.shape is None else field.shape
    widens_text = dtype.kind == row_spec.dtype.kind == "S" and dtype.itemsize > row_spec.dtype.itemsize
    target = RowSpec(shape, row_spec.dtype if dtype.kind in "OSU" and not widens_text else dtype)
    axes = _infer_channel_axes(row_spec.shape, target.shape, field)
    is_convertible = axes is not None or _equal_after_squeeze(row_spec, target)
    if field.reverse_channels:
        is_convertible = axes is not None and len(row_spec.shape) == 3 and row_spec.shape[axes[0]] in (3, 4)
    return target if is_convertible else None


def _move_channel_axis(shape: tuple[int, ...], axis: int | None) -> tuple[int, ...]:
    """Return `shape` with its channels on `axis`, if they are unambiguously on the opposite axis."""
    if axis is None or len(shape) != 3 or not shape[-1 - axis] <= 4 < min(shape[1], shape[axis]):
        return shape
    return (shape[2], *shape[:2]) if axis == 0 else (*shape[1:], shape[0])


def _equal_after_squeeze(row_spec: RowSpec, target: RowSpec) -> bool:
    return [size for size in row_spec.shape if size != 1] == [size for size in target.shape if size != 1]


def _infer_channel_axes(stored: tuple[int, ...], target: tuple[int, ...], field: Field) -> tuple[int, int] | None:
    """Return the channel axes of `stored` and `target`, if both are image shapes with compatible channels."""
    if {len(stored), len(target)} - {2, 3} or 0 in (*stored, *target):
        return None
    if len(stored) == 2 and min(stored) < 5 and field.channel_axis is None:
        return None  # A small matrix is not an image.
    axis = -1 if len(target) == 2 else field.channel_axis
    if axis is None:
        candidates = (axis for axis in map(infer_channel_axis, (stored, target)) if axis is not None)
        axis = next((candidate for candidate in candidates if target[candidate] in (1, *stored[::2])), None)
    if axis is None:
        return None
    channels = target[axis] if len(target) == 3 else 1
    if len(stored) == 2:
        return (-1, axis) if channels == 1 else None
    counts = (1, 3) if channels == 1 and field.kind != "label" else (channels,)  # Colour can become grey.
    return next(((source, axis) for count in counts for source in (axis, -1 - axis) if stored[source] == count), None)
