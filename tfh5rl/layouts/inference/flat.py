"""Splitting flat arrays, in which episodes are concatenated, at the last row of each episode."""

from typing import Any

import numpy as np

from tfh5rl.catalog.builder import Listing, Rows
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference.boundaries import merge_rows
from tfh5rl.layouts.inference.datasets import Arrays, NextKeys
from tfh5rl.utils.intervals import expand_counts


def compute_episode_bounds(ends: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the starts and stops of episodes whose last rows are `ends`. Any rest of `row_count` is an episode too."""
    offsets = merge_rows([0, row_count], ends[ends < row_count] + 1)
    return offsets[:-1], offsets[1:]


def add_length_limit(ends: np.ndarray, row_count: int, max_rows: int) -> np.ndarray:
    """Return `ends` with an additional end wherever an episode of the `row_count` rows would exceed `max_rows`."""
    starts, stops = compute_episode_bounds(ends, row_count)
    episodes, cut_indices = expand_counts((stops - starts - 1) // max_rows)
    return merge_rows(ends, starts[episodes] + (cut_indices + 1) * max_rows - 1)


def add_episodes(
    builder: Listing,
    group: Group,
    arrays: Arrays,
    rows: range,
    ends: np.ndarray,
    terminals: Any,
    next_keys: NextKeys | None = None,
    oldest_offset: int = 0,
) -> None:
    """Add the episodes of flat arrays in which every row is a step.

    Args:
        builder: Receives the episodes.
        group: The group whose attributes the episodes get.
        arrays: Arrays of equal length.
        rows: The rows that are in use.
        ends: The last row of each episode.
        terminals: The rows at which an episode terminated.
        next_keys: For each observation key, the key that stores the final observation in an episode's last row.
        oldest_offset: For a ring buffer, the offset of the oldest row in `rows`. An episode may then wrap around.
    """
    base, size = rows.start, len(rows)
    if not size:
        return
    ends = ends[(ends >= base) & (ends < rows.stop)]
    starts, stops = np.add(compute_episode_bounds((ends - base - oldest_offset) % size, size), oldest_offset)
    last_rows = base + (stops - 1) % size
    segments = [(base + np.minimum(starts, size), base + np.minimum(stops, size))]
    if oldest_offset:
        segments.append((base + np.maximum(starts - size, 0), base + np.maximum(stops - size, 0)))
    columns = {key: [Rows(array, *segment) for segment in segments] for key, array in arrays.items()}
    for key, next_key in (next_keys or {}).items():
        if key in columns:
            columns[key].append(Rows(columns.pop(next_key)[0].array, last_rows, last_rows + 1))
    builder.add_many(stops - starts, columns, np.isin(last_rows, terminals), group)
