"""Finding the episodes whose rows cannot be read."""

from collections.abc import Callable, Iterator

import numpy as np

from tfh5rl.columns.base import ABSENT, Column, RowRanges
from tfh5rl.columns.block_cache import FlatRowIndex
from tfh5rl.errors import DataError
from tfh5rl.utils.intervals import group_indices_by_label


def find_read_errors(
    column: Column, episodes: np.ndarray, visit_rows: Callable[[RowRanges, np.ndarray], None] | None = None
) -> Iterator[tuple[int, DataError]]:
    """Read `episodes` of `column`, and yield each unreadable one with its error. `visit_rows` receives the rows."""
    episodes, reported = episodes[column.row_spec_index[episodes] != ABSENT], set()
    for indices in group_indices_by_label(column.row_spec_index[episodes]):
        for block in FlatRowIndex(column, episodes[indices]).iter_blocks():
            pending = [block]
            while pending:
                ranges = pending.pop().pack()
                try:
                    rows = column.read_packed(ranges)
                except DataError as error:
                    if len(ranges.episode) > 1:
                        halves = np.array_split(np.arange(len(ranges.episode)), 2)
                        pending += map(ranges.select, reversed(halves))
                    elif (episode := int(ranges.episode[0])) not in reported:
                        reported.add(episode)
                        yield episode, error
                else:
                    if visit_rows:
                        visit_rows(ranges, rows)
