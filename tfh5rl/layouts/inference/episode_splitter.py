"""Episodes from conventionally named arrays: one per group, or split at boundary flags and discontinuities."""

import contextlib
import math
import re
from collections.abc import Mapping

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.errors import SKIP_HINT, DataError, format_names
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import boundaries, datasets, flat, key_roles
from tfh5rl.layouts.inference.boundaries import merge_rows
from tfh5rl.layouts.inference.datasets import Arrays, NextKeys
from tfh5rl.layouts.inference.key_roles import OUTCOME_KINDS, TERMINATION_KINDS, BoundaryKind, Roles, find_boundary_keys


def is_episode_file(root: Group) -> bool:
    """Return whether the file of `root` is named like a single episode, such as `episode_7.hdf5`."""
    return bool(re.fullmatch(r"episode[-_]?[0-9]+", datasets.get_file_stem(root), re.IGNORECASE))


class EpisodeSplitter:
    """Adds the arrays of one group to a `Listing`, as one episode or several.

    Args:
        builder: Receives the roles and the episodes.
        group: The group whose attributes the episodes get.
        arrays: The group's arrays, by key.
        roles: The roles of the keys.
        kinds: The kind of each boundary key. By default they are inferred from the key names.
        can_terminate: If false, no episode counts as terminated.
        reference_key: The key that has one row per step. By default, an action or else the shortest observation.

    Attributes:
        reference_key: The key that has one row per step.
        row_count: The row count of `reference_key`.
    """

    def __init__(
        self,
        builder: Listing,
        group: Group,
        arrays: Arrays,
        roles: Roles,
        kinds: Mapping[str, BoundaryKind] | None = None,
        can_terminate: bool = True,
        reference_key: str | None = None,
    ):
        self._builder, self._group, self._arrays, self._roles = builder, group, arrays, roles
        self._kinds, self._can_terminate = find_boundary_keys(arrays) if kinds is None else kinds, can_terminate
        self._cached_ends: dict[str, np.ndarray] = {}
        builder.set_roles(roles.observations, roles.actions, roles.reward)
        if not (reference_key or roles.actions or roles.observations):
            raise DataError(f"No observation or action among {format_names(arrays)}. Check the layout and the spec.")
        candidates = [reference_key] if reference_key else roles.actions[:1] or roles.observations
        self.reference_key = min(candidates, key=lambda key: len(arrays[key]))
        self.row_count = len(arrays[self.reference_key])

    def add_as_one_episode(self, name: str, detect_padding: bool = True) -> bool:
        """Add all rows as episode `name`, ignoring flags. Return whether `detect_padding` found a padding action."""
        if alignment := self._infer_alignment(self.row_count) if detect_padding else None:
            columns = datasets.align_rows(self._select_step_arrays(), 0, self.row_count, *alignment)
            self._builder.add(name, self.row_count - 1, columns, self._infer_terminated(), self._group)
        else:
            sources = datasets.append_final_observations(self._arrays, self._roles.next_keys, self.row_count)
            self._builder.add(name, self.row_count, sources, self._infer_terminated(), self._group)
        return bool(alignment)

    def add_flat(self, is_ring: bool = False, ignore_file_name: bool = False) -> None:
        """Split the rows into episodes, and add them.

        Args:
            is_ring: Whether an episode may wrap around from the last row to the first.
            ignore_file_name: Whether to split a file that is named like a single episode, too.
        """
        if not (ignore_file_name or self._group.path) and is_episode_file(self._group):
            self.add_as_one_episode(datasets.get_file_stem(self._group))
            return
        flagged, terminals = self._read_ends()
        has_final_row = any(
            len(self._arrays[key]) == self.row_count + 1 for key in self._roles.observations or self._arrays
        )
        has_scalar_flag = any(not self._arrays[key].shape for key in self._get_keys(*TERMINATION_KINDS))
        episode_length, is_unflagged = self._builder.episode_length, not (flagged < self.row_count - 1).any()
        if is_unflagged and not (episode_length or self._roles.next_keys):
            self._reject_episode_tables()
        exceeds_length = episode_length and episode_length < self.row_count
        if (has_final_row or has_scalar_flag) and is_unflagged and not exceeds_length:
            self.add_as_one_episode("0", detect_padding=False)
            return
        arrays = self._select_step_arrays()
        next_keys = {key: next_key for key, next_key in self._roles.next_keys.items() if key in arrays}
        row_count = self._count_used_rows(arrays, flagged)
        known_ends = flagged if set(self._kinds.values()) - TERMINATION_KINDS - {BoundaryKind.STEP} else None
        ends = merge_rows(flagged, boundaries.find_discontinuities(arrays, next_keys, row_count, known_ends))
        if episode_length and episode_length < row_count:
            first_stop = min(episode_length, int(ends[0]) if len(ends) else row_count) + 1
            has_padding_row = bool(self._infer_alignment(first_stop))
            ends = flat.add_length_limit(ends, row_count, episode_length + has_padding_row)
        starts, stops = flat.compute_episode_bounds(ends, row_count)
        if row_count and (alignment := self._infer_alignment(int(stops[0]))):
            columns = datasets.align_rows(arrays, starts, stops, *alignment)
            self._builder.add_many(stops - starts - 1, columns, np.isin(stops - 1, terminals), self._group)
            return
        oldest = 0
        if is_ring and len(ends) and ends[-1] < row_count - 1 and _wraps_around(arrays, next_keys, row_count):
            oldest = int([*np.setdiff1d(ends, flagged), *ends][0]) + 1
        flat.add_episodes(self._builder, self._group, arrays, range(row_count), ends, terminals, next_keys, oldest)

    def has_multiple_episodes(self) -> bool:
        """Return whether an unflagged row follows a flagged one. A flag that is set early and stays set is one end."""
        with contextlib.suppress(DataError):  # The flags are per observation or per agent.
            ends = self._read_ends()[0]
            return bool((~np.isin(ends + 1, ends) & (ends < self.row_count - 1)).any())
        return False

    def has_goal_terminals(self) -> bool:
        """Return whether `terminals` flags steps at a goal, with no reset, as in D4RL's AntMaze.

        That takes three consecutive terminals, at least one timeout, and `rewards` equal to `terminals`.
        """
        if "timeouts" not in self._arrays or len(datasets.require_dataset(self._arrays, "rewards")) != self.row_count:
            return False
        terminals = self.find_ends("terminals")
        if not ((terminals[2:] - terminals[:-2] == 2).any() and len(self.find_ends("timeouts"))):
            return False
        rewards, flags = boundaries.require_scalar_column(self._arrays, "rewards"), self._arrays["terminals"]

        def has_mismatch(rows: slice) -> list[np.bool_]:
            return [(rewards[rows].ravel() != flags[rows].ravel()).any()]

        return not len(boundaries.find_rows(has_mismatch, rewards, self.row_count))

    def find_ends(self, key: str) -> np.ndarray:
        """Return the last row of each episode according to the boundary key `key`."""
        if key not in self._cached_ends:
            self._cached_ends[key] = self._decode_ends(key, self._kinds[key])
        return self._cached_ends[key]

    def _reject_episode_tables(self) -> None:
        """Raise if a table such as `returns` has entries for several episodes, although no row is flagged."""
        for key in filter(key_roles.is_episode_statistic, self._arrays):
            if key != self._roles.reward and 1 < (count := len(self._arrays[key])) <= self.row_count // 2:
                problem = f"No flag splits the {self.row_count} rows, but {key!r} has values for {count} episodes."
                example = "..." if self.row_count % count else self.row_count // count
                hint = f"Pass episode_length={example} for equal lengths, or {self.row_count} for a single episode."
                raise DataError(f"{problem} {hint}", key=key)

    def _get_keys(self, *kinds: BoundaryKind) -> list[str]:
        return [key for key, kind in self._kinds.items() if kind in kinds]

    def _read_ends(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the last row of each episode according to all boundary keys, and the terminal rows."""
        by_kind: dict[BoundaryKind, np.ndarray] = {}
        for key, kind in sorted(self._kinds.items(), key=lambda item: item[1] is BoundaryKind.STEP):
            if self._arrays[key].shape and not (kind is BoundaryKind.STEP and by_kind):
                by_kind[kind] = merge_rows(by_kind.get(kind, ()), self.find_ends(key))
        length_ends, first_ends = by_kind.get(BoundaryKind.LENGTH, ()), by_kind.get(BoundaryKind.FIRST, ())
        if len(length_ends) and len(np.setdiff1d(first_ends, merge_rows([-1], length_ends))):
            keys = format_names(self._get_keys(BoundaryKind.LENGTH, BoundaryKind.FIRST))
            raise DataError(f"The keys {keys} disagree on where episodes start. Pass a custom layout=...")
        dones = merge_rows(by_kind.get(BoundaryKind.DONE, ()), by_kind.get(BoundaryKind.NOT_DONE, ()))
        terminals = by_kind.get(BoundaryKind.TERMINAL, np.setdiff1d(dones, by_kind.get(BoundaryKind.TRUNCATED, ())))
        ends = merge_rows(*by_kind.values())
        return ends[ends >= 0], terminals if self._can_terminate else terminals[:0]

    def _decode_ends(self, key: str, kind: BoundaryKind) -> np.ndarray:
        arrays, is_per_row = self._arrays, len(self._arrays[key]) == self.row_count
        if kind in (BoundaryKind.EPISODE, BoundaryKind.STEP):
            if not is_per_row or arrays[key].dtype.kind not in "iuf" or math.prod(arrays[key].shape) != self.row_count:
                return merge_rows()
            return boundaries.find_changes(arrays, key, np.not_equal if kind is BoundaryKind.EPISODE else _is_restart)
        if not is_per_row and kind in (BoundaryKind.LENGTH, BoundaryKind.LAST, BoundaryKind.FIRST):
            return self._decode_table(key, kind)
        if kind is BoundaryKind.LENGTH:
            return merge_rows()
        datasets.require_rows(arrays, key, self.row_count, self.reference_key)
        rows = boundaries.find_flagged_rows(arrays, key, np.logical_not if kind is BoundaryKind.NOT_DONE else None)
        return rows - (kind is BoundaryKind.FIRST)

    def _decode_table(self, key: str, kind: BoundaryKind) -> np.ndarray:
        """Return the last rows given by `key`, a table of episode starts, lengths, or inclusive or exclusive ends."""
        self._builder.mark_used(self._arrays[key].path)
        table = boundaries.read_counts(self._arrays, key, self.row_count)
        if kind is BoundaryKind.FIRST:
            return table - 1
        stops = table.cumsum() if kind is BoundaryKind.LENGTH else table + (table.max(initial=0) == self.row_count - 1)
        if (np.diff(stops) < 0).any() or stops.max(initial=0) > self.row_count:
            problem = f"The episodes in {key!r} do not fit the {self.row_count} rows of {self.reference_key!r}."
            raise DataError(f"{problem} {SKIP_HINT}", key=key)
        return np.asarray(stops - 1)

    def _infer_terminated(self) -> bool | str:
        """Return whether the last step is terminal or, where that saves a read, the key that stores this."""
        if not self._can_terminate:
            return False
        by_kind = {kind: key for key, kind in self._kinds.items()}
        key = by_kind.get(BoundaryKind.TERMINAL) or by_kind.get(BoundaryKind.DONE)
        # One flag per episode or per observation cannot be indexed by the last step.
        is_per_step = key and len(self._arrays[key]) not in (0, 1, self.row_count + 1)
        if key and is_per_step and (BoundaryKind.TERMINAL in by_kind or BoundaryKind.TRUNCATED not in by_kind):
            return key
        flags = {kind: self._read_last_flag(key) for kind, key in by_kind.items() if kind in OUTCOME_KINDS}
        is_done = flags.get(BoundaryKind.DONE, not flags.get(BoundaryKind.NOT_DONE, True))
        return flags.get(BoundaryKind.TERMINAL, is_done and not flags.get(BoundaryKind.TRUNCATED, False))

    def _read_last_flag(self, key: str) -> bool:
        array = self._arrays[key]
        return array.dtype.kind in "biuf" and array.shape[:1] != (0,) and bool(np.any(array[-1]))

    def _select_step_arrays(self) -> Arrays:
        return datasets.select_same_length(self._builder, self._arrays, self.reference_key, self._roles.next_keys)

    def _count_used_rows(self, arrays: Arrays, ends: np.ndarray) -> int:
        """Return the row count without preallocated zeros.

        Zero rows may be real steps, and are kept, if the observation is a scalar or the preceding one is zero too.
        """
        observations = [arrays[key] for key in self._roles.observations if key in arrays]
        is_numeric = all(array.dtype.kind in "biuf" for array in observations)
        is_last_flagged = len(ends) and ends[-1] == self.row_count - 1 and not self._get_keys(BoundaryKind.NOT_DONE)
        if is_last_flagged or not is_numeric or sum(math.prod(array.shape[1:]) for array in observations) < 2:
            return self.row_count
        count = self.row_count and boundaries.count_used_rows(arrays, self.row_count)
        if count in (0, self.row_count) or boundaries.are_rows_zero(observations, slice(count - 1, count))[0]:
            return self.row_count
        return count

    def _infer_alignment(self, stop: int) -> tuple[list[str], list[str]] | None:
        """Return `drop_last` and `drop_first` for `align_rows`, if the action of row 0 or `stop - 1` is NaN padding."""
        actions, reward, reference = self._roles.actions, self._roles.reward, self._arrays[self.reference_key]
        if not actions or self._roles.next_keys:
            return None
        outcome_keys = self._get_keys(*OUTCOME_KINDS)
        if boundaries.is_nan_row(reference, 0):
            return [], [*actions, *outcome_keys, *filter(None, [reward])]
        if not boundaries.is_nan_row(reference, stop - 1):
            return None
        if reward and boundaries.is_nan_row(self._arrays[reward], 0):
            return actions, [*outcome_keys, reward]
        return [*actions, *filter(None, [reward])], outcome_keys


def _is_restart(steps: np.ndarray, next_steps: np.ndarray) -> np.ndarray:
    return np.asarray((next_steps < steps) & np.isin(next_steps, (0, 1)))


def _wraps_around(arrays: Arrays, next_keys: NextKeys, row_count: int) -> bool:
    """Return whether the next observation of the last row equals the observation of the first."""
    pairs = [(arrays[next_key][row_count - 1 : row_count], arrays[key][:1]) for key, next_key in next_keys.items()]
    return bool(pairs) and not any(boundaries.rows_differ(*pair)[0] for pair in pairs)
