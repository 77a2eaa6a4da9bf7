"""`WindowSpec`: the rows, padding, masks and flags that each window contributes to a batch."""

import dataclasses
import functools
from typing import Literal, NamedTuple

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.sampling.indices import RowIndices, WindowIndices
from tfh5rl.utils.buffers import BufferPool, view_overlapping_rows
from tfh5rl.utils.names import FLAG_NAMES, make_mask_name, make_next_name

MAX_OFFSET = 1 << 34

_BOOL = np.dtype(bool)


class OffsetRange(NamedTuple):
    """The offsets from its anchor at which a window can read a column, and the number of rows that it reads."""

    lowest: int
    highest: int
    row_count: int


@dataclasses.dataclass(eq=False)
class KeySpec:
    """One key of a batch.

    Attributes:
        source: The column that it reads.
        offsets: Its rows, relative to the anchor. A scalar gives no time axis.
        part: The index of its dict, where a batch is a tuple of dicts.
        is_next: Whether `offsets` are relative to the end of a transition, instead of the anchor.
        padding: `"edge"` repeats the nearest row outside the episode, and `"zero"` gives zeros.
        discounts: If given, the rows are reduced to their sum with these weights.
        mask: Adds a mask that is true for `"stored"` rows, or for stored rows that are also `"in_window"` by the
            batch's own `"mask"`.
    """

    source: str
    offsets: np.ndarray
    part: int = 0
    is_next: bool = False
    padding: Literal["edge", "zero"] = "edge"
    discounts: np.ndarray | None = None
    mask: Literal["stored", "in_window"] | None = None

    @property
    def name(self) -> str:
        """The key's name in the batch."""
        return make_next_name(self.source) if self.is_next else self.source


@dataclasses.dataclass(eq=False)
class WindowSpec:
    """What a window consists of. It holds no episode data, so one spec serves a file and a changing buffer alike.

    Attributes:
        keys: The keys that are read from columns.
        horizon: The number of steps that have flags.
        stride: The distance between those steps.
        shift: The distance between two anchors.
        drops_padded: Whether windows that would need padding are skipped.
        outcome_keys: If given, an episode's last step counts only if it terminated or these keys have a final row.
        is_ragged: Whether each window is a whole episode. `horizon` is then only the longest of them.
        part_count: The number of dicts in a batch. The last one has the flags and masks.
    """

    keys: list[KeySpec]
    horizon: int
    stride: int = 1
    shift: int = 1
    drops_padded: bool = False
    outcome_keys: list[str] | None = None
    is_ragged: bool = False
    part_count: int = 1

    @functools.cached_property
    def offset_ranges(self) -> dict[str, OffsetRange]:
        """The offsets that are read of each column."""
        ranges: dict[str, OffsetRange] = {}
        for key in self.keys:
            lowest, highest = int(key.offsets.min()), int(key.offsets.max()) + key.is_next * self.horizon
            known = ranges.get(key.source, OffsetRange(lowest, highest, 0))
            row_count = known.row_count + key.offsets.size
            ranges[key.source] = OffsetRange(min(lowest, known.lowest), max(highest, known.highest), row_count)
        return ranges

    @functools.cached_property
    def history_steps(self) -> int:
        """The largest number of steps before its anchor that a window reads."""
        return max(0, *(-offsets.lowest for offsets in self.offset_ranges.values()))

    @property
    def generated_names(self) -> list[str]:
        """The names in the last dict of a batch that are not those of columns."""
        return [*FLAG_NAMES, *(make_mask_name(key.name) for key in self.keys if key.mask)]

    @property
    def _last_flag_offset(self) -> int:
        return (self.horizon - 1) * self.stride

    def find_anchor_range(self, catalog: Catalog, episodes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the first and the last step at which a window can be anchored, for each of `episodes`."""
        first, last_steps = np.zeros_like(episodes), self._get_last_steps(catalog, episodes)
        last = first if self.is_ragged else last_steps
        if self.drops_padded:
            masked = [key for key in self.keys if key.mask]
            first = first + max([0, *(-key.offsets.min() for key in masked)])
            last = self._limit_anchors(catalog, episodes, last, {key.source: key.offsets.max() for key in masked})
        # In a buffer, padding must stand in neither for overwritten steps nor for steps that are still to come.
        if catalog.is_cut is not None:
            first = np.maximum(first, catalog.is_cut[episodes] * self.history_steps)
        if catalog.is_open is not None:
            highest = {key: offsets.highest for key, offsets in self.offset_ranges.items()}
            last_complete = -1 if self.is_ragged else self._limit_anchors(catalog, episodes, last_steps - 1, highest)
            last = np.where(catalog.is_open[episodes], last_complete, last)
        return first, last

    def is_near_boundary(self, catalog: Catalog, episode: np.ndarray, step: np.ndarray) -> np.ndarray:
        """Return whether each window, anchored at `step` of `episode`, can have padding or an end flag."""
        highest = max(self._last_flag_offset, *(offsets.highest for offsets in self.offset_ranges.values()))
        is_near = step + (highest + 2) >= catalog.steps.take(episode)  # The last step that counts can be steps - 2.
        return is_near | (step < self.history_steps) if self.history_steps else is_near

    def resolve(self, windows: WindowIndices, buffers: BufferPool) -> tuple[list[RowIndices], dict[str, np.ndarray]]:
        """Return the rows of each of `keys` for `windows`, and the flags and masks by name."""
        horizon = self.horizon
        if self.is_ragged and len(windows):
            horizon = int(windows.catalog.steps[windows.episode].max())
        row_indices = [
            self._get_row_indices(
                key, windows, np.arange(horizon) if self.is_ragged and key.offsets.ndim else key.offsets
            )
            for key in self.keys
        ]
        near = windows.boundary_indices
        episode = windows.episode[near]
        remaining = self._get_last_steps(windows.catalog, episode) - windows.step[near]
        done_index, is_terminated = -(-remaining // self.stride), windows.catalog.terminated[episode]
        flags = {name: buffers.allocate(name, (len(windows), horizon), _BOOL) for name in FLAG_NAMES}
        _fill_flags(flags["done"], False, near, done_index)
        _fill_flags(flags["terminated"], False, near[is_terminated], done_index[is_terminated])
        _fill_flags(flags["mask"], True, near, remaining // self.stride + 1)
        return row_indices, self._add_masks(flags, row_indices, buffers)

    def _get_row_indices(self, key: KeySpec, windows: WindowIndices, offsets: np.ndarray) -> RowIndices:
        lengths = windows.catalog.columns[key.source].lengths
        return RowIndices(windows.episode, windows.step, offsets.ravel(), lengths, windows.boundary_indices)

    def _add_masks(
        self, flags: dict[str, np.ndarray], row_indices: list[RowIndices], buffers: BufferPool
    ) -> dict[str, np.ndarray]:
        for key, rows in zip(self.keys, row_indices, strict=True):
            if key.mask:
                name, near = make_mask_name(key.name), rows.boundary_indices
                mask = buffers.allocate(name, (len(rows.start), len(rows.offsets)), _BOOL)
                mask.fill(True)
                mask[near] = rows.compute_mask(near) & (key.mask == "stored" or flags["mask"][near])
                flags[name] = mask.reshape(len(mask), *key.offsets.shape)
        return flags

    def _get_last_steps(self, catalog: Catalog, episodes: np.ndarray) -> np.ndarray:
        """Return the last step that counts in each of `episodes`. In an open episode, that step is still to come."""
        steps = catalog.steps[episodes]
        if self.outcome_keys is not None:
            lengths = [np.maximum(catalog.columns[key].lengths[episodes], steps) for key in self.outcome_keys]
            steps = np.where(catalog.terminated[episodes], steps, np.min(lengths or [steps], axis=0) - 1)
        return steps - 1 if catalog.is_open is None else steps - 1 + catalog.is_open[episodes]

    def _limit_anchors(
        self, catalog: Catalog, episodes: np.ndarray, last_steps: np.ndarray, highest_offsets: dict[str, int]
    ) -> np.ndarray:
        """Return the last anchors whose flags end by `last_steps`, and whose rows at `highest_offsets` are stored."""
        limits = [catalog.columns[key].lengths[episodes] - 1 - offset for key, offset in highest_offsets.items()]
        return np.asarray(np.min([last_steps - self._last_flag_offset, *limits], axis=0))


@dataclasses.dataclass(eq=False)
class TransitionSpec(WindowSpec):
    """A window of up to `horizon` steps that ends early at a goal or the episode's end, and has scalar flags.

    Attributes:
        gamma: The discount per step.
    """

    gamma: float = 1

    @property
    def generated_names(self) -> list[str]:
        next_names = [key.name for key in self.keys if key.is_next]
        return ["discount", "done", "terminated", *next_names, *super().generated_names[len(FLAG_NAMES) :]]

    def resolve(self, windows: WindowIndices, buffers: BufferPool) -> tuple[list[RowIndices], dict[str, np.ndarray]]:
        catalog, near = windows.catalog, windows.boundary_indices
        step_counts = np.full(len(windows), self.horizon)
        done, terminated = np.zeros((2, len(windows)), bool)
        remaining = self._get_last_steps(catalog, windows.episode[near]) + 1 - windows.step[near]
        step_counts[near] = np.minimum(remaining, self.horizon)
        if len(catalog.goals):
            steps_to_goal = _count_steps_to_goal(windows)
            terminated |= steps_to_goal <= step_counts
            np.minimum(step_counts, steps_to_goal, out=step_counts)
        done[near] = step_counts[near] == remaining
        terminated[near] |= done[near] & catalog.terminated[windows.episode[near]]
        end, row_indices = windows.step + step_counts, []
        for key in self.keys:
            rows = self._get_row_indices(key, windows, key.offsets)
            if key.discounts is not None:
                rows = rows._replace(stop=end, boundary_indices=np.flatnonzero(step_counts < self.horizon))
            row_indices.append(rows._replace(start=end) if key.is_next else rows)
        discount = np.where(terminated, 0, self._discounts.take(step_counts))
        flags = {"discount": discount, "done": done, "terminated": terminated}
        return row_indices, self._add_masks(flags, row_indices, buffers)

    @functools.cached_property
    def _discounts(self) -> np.ndarray:
        return (self.gamma ** np.arange(self.horizon + 1)).astype(np.float32)


def _count_steps_to_goal(windows: WindowIndices) -> np.ndarray:
    """Return the steps from each anchor through its next goal, or a huge number where its episode has none left."""
    goals, position = windows.catalog.goals, windows.episode * MAX_OFFSET + windows.step
    goal_positions = np.append(goals[:, 0] * MAX_OFFSET + goals[:, 1], np.iinfo(np.int64).max - 1)
    return np.asarray(goal_positions[np.searchsorted(goal_positions, position)] - position + 1)


def _fill_flags(out: np.ndarray, value: bool, rows: np.ndarray, flip_indices: np.ndarray) -> None:
    """Fill the matrix `out` with `value`, except that each of `rows` has the opposite from its flip index on."""
    out.fill(value)
    if len(rows):
        width = out.shape[1]
        out_rows = np.ndarray((len(out),), f"V{width}", out)
        out_rows[rows] = _get_flag_patterns(width, value)[width - np.minimum(flip_indices, width)]


@functools.lru_cache(maxsize=16)
def _get_flag_patterns(width: int, value: bool) -> np.ndarray:
    return view_overlapping_rows(np.repeat([value, not value], width), width)
