"""Selecting an episode's keys and rows to draw, and reading only those."""

import math
from typing import NamedTuple

import numpy as np

from tfh5rl.columns.base import RowRanges
from tfh5rl.curation.common import is_numeric
from tfh5rl.errors import DataError, format_names
from tfh5rl.rollouts.fields import list_default_keys
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.spec import Field
from tfh5rl.utils.names import KeyNames, to_name_list

_MAX_KEYS = 16
_MAX_LINES = 20
_MAX_POINTS = 1 << 20
_MAX_SIDE_PIXELS = 320
_READ_BYTES = 1 << 24


class Track(NamedTuple):
    """Some rows of one key: RGB frames, or a number for each line of a plot."""

    label: str
    steps: np.ndarray
    values: np.ndarray


def read_tracks(data: Rollouts, index: int, keys: KeyNames, frames: int) -> tuple[np.ndarray, list[Track], list[Track]]:
    """Return up to `frames` evenly spaced steps of episode `index`, and the videos and the curves of `keys`."""
    view = data[[index]]
    spec, episode = view.spec, view[0]
    if keys is None:
        defaults = list_default_keys(view._catalog, view._episode_indices)
        numeric = [key for key in defaults if key in episode and is_numeric(spec[key])]
        images = [key for key in numeric if key in (spec.observation_names or numeric) and _is_image(spec[key])][:6]
        vectors = [] if images else [key for key in numeric if key in spec.observation_names][:4]
        keys = [*images, *vectors, *[key for key in numeric if key not in (*spec.observation_names, *images)][-6:]]
    keys = to_name_list(keys)
    view._check_consistent_keys(keys)
    if not 0 < len(keys) <= _MAX_KEYS:
        problem = f"A picture shows 1 to {_MAX_KEYS} keys, not {len(keys)}."
        raise DataError(f"{problem} Name some of: {format_names(episode)}.")
    for key in keys:
        if not is_numeric(spec[key]):
            raise DataError("The key holds no numbers to draw. Name other keys.", episode.file, episode.name, key)
    lengths = {key: int(view._get_column(key).lengths[view._episode_indices[0]]) for key in keys}
    images = [key for key in keys if _is_image(spec[key])]
    steps = _select_even_steps(min((lengths[key] for key in images), default=len(episode)), frames)
    videos = [Track(key, steps, _convert_to_rgb(_read_rows(view, key, steps))) for key in images]
    return steps, videos, [_read_curves(view, key, lengths[key]) for key in keys if key not in images]


def _is_image(field: Field) -> bool:
    return field.kind in ("image", "label")


def _select_even_steps(row_count: int, max_count: int) -> np.ndarray:
    return np.linspace(0, row_count - 1, min(row_count, max_count)).round().astype(np.int64)


def _read_curves(view: Rollouts, key: str, row_count: int) -> Track:
    size = math.prod(view.spec[key].shape)
    steps = _select_even_steps(row_count, _MAX_POINTS // min(size, _MAX_LINES))
    label = key if size <= _MAX_LINES else f"{key} (first {_MAX_LINES} of {size:,})"
    return Track(label, steps, _read_rows(view, key, steps))


def _read_rows(view: Rollouts, key: str, steps: np.ndarray) -> np.ndarray:
    """Read `steps` of `key` in blocks of a few megabytes, reducing each block to what is displayed."""
    column, field, parts = view._get_column(key), view.spec[key], []
    size = max(1, _READ_BYTES // (math.prod(field.shape) * field.dtype.itemsize))
    for block in np.split(steps, range(size, len(steps), size)):
        offsets = np.flatnonzero(np.diff(block, prepend=-2) != 1)
        episodes = np.full_like(offsets, view._episode_indices[0])
        rows = column.read_packed(RowRanges(episodes, block[offsets], np.diff(offsets, append=len(block)), offsets))
        reduced = _reduce_frames(rows, field) if _is_image(field) else rows.reshape(len(rows), -1)[:, :_MAX_LINES]
        parts.append(reduced.copy())
    return np.concatenate(parts)


def _reduce_frames(rows: np.ndarray, field: Field) -> np.ndarray:
    """Return `rows` downsampled and channel-last: the colour of RGBA or RGB-D, or the newest frame of a stack."""
    is_planar = rows.ndim == 4 and field.channel_axis == 0
    rows = rows[..., None] if rows.ndim == 3 else np.moveaxis(rows, 1, -1) if is_planar else rows
    count, stride = rows.shape[-1], -(-max(rows.shape[1:3]) // _MAX_SIDE_PIXELS)
    channels = slice(-3, None) if count % 3 == 0 else slice(3) if count == 4 and not is_planar else slice(-1, None)
    return rows[:, ::stride, ::stride, channels]


def _convert_to_rgb(frames: np.ndarray) -> np.ndarray:
    """Return `frames` as uint8 RGB. Depth, labels and the like are scaled from their minimum to their maximum."""
    if frames.dtype != np.uint8:
        values = frames.astype(np.float32)
        finite = values[np.isfinite(values)]
        low, high = (float(finite.min()), float(finite.max())) if finite.size else (0, 1)
        low, high = (0, 1) if low >= 0 and high <= 1 else (low, high)
        frames = (np.nan_to_num((values - low) / (high - low or 1)).clip(0, 1) * 255).round().astype(np.uint8)
    return np.broadcast_to(frames, (*frames.shape[:3], 3))
