"""`Session`: the state that a `Rollouts` shares with its views."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable

import numpy as np

from tfh5rl.columns.base import Column
from tfh5rl.columns.block_cache import FlatRowIndex
from tfh5rl.errors import DataError
from tfh5rl.utils.cache import Cache


@dataclasses.dataclass(eq=False)
class Session:
    """The state that a `Rollouts` shares with its views.

    Attributes:
        cache: The cache of decoded rows.
        skip: Whether invalid files and episodes are skipped, instead of raising an error.
        skipped: The errors of the skipped files and episodes.
        row_indices: The row index of each (column, row spec index) that `read_from_block` has read.
    """

    cache: Cache
    skip: bool = False
    skipped: list[DataError] = dataclasses.field(default_factory=list)
    row_indices: dict[tuple[Column, int], FlatRowIndex] = dataclasses.field(default_factory=dict)

    def record_skipped(self, errors: Iterable[DataError]) -> None:
        """Append the new ones of `errors` to `skipped`, and warn if they are the first."""
        recorded = {error.args for error in self.skipped}
        new = [error for error in errors if error.args not in recorded]
        if new and not self.skipped:
            warnings.warn(f"Left out {len(new)} bad files or episodes; see `skipped`. First: {new[0]}", stacklevel=3)
        self.skipped += new

    def read_from_block(self, column: Column, episode: int) -> np.ndarray | None:
        """Return the rows of `episode` from a cached block, so that a chunk of many episodes is decoded once.

        Return `None` if the episode spans blocks, or its block is too large to cache or cannot be read.
        """
        spec_index = int(column.row_spec_index[episode])
        if (key := (column, spec_index)) not in self.row_indices:
            self.row_indices[key] = FlatRowIndex(column, np.flatnonzero(column.row_spec_index == spec_index))
        index = self.row_indices[key]
        first_row, row_count = int(index.starts[episode]), int(column.lengths[episode])
        start, stop = index.block_offsets[np.searchsorted(index.block_offsets, first_row, "right") - 1 :][:2].tolist()
        if first_row + row_count <= stop and (stop - start) * index.row_spec.nbytes <= self.cache.budget // 4:
            with contextlib.suppress(DataError):  # The error may be in another episode of the block.
                return index.get_block(self.cache, start, stop).fill()[first_row - start :][:row_count].copy()
        return None
