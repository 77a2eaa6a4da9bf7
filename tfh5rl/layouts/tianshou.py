"""Tianshou's replay buffers: one ring of transitions, or several concatenated."""

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.errors import SKIP_HINT, DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import boundaries, datasets, flat

name = "tianshou"

_RING_TABLES = ("_offset", "_lengths", "last_index")
_BUFFER_STATE = (*_RING_TABLES, "_indices", "_extend_offset", "_random_state", "options", "buffers")


def recognise(root: Group) -> bool:
    return isinstance(root.get("_meta"), Group) and root.read_attr("maxsize") is not None


def read(root: Group, builder: Listing) -> None:
    builder.set_roles("obs", "act", "rew")
    builder.set_attrs(root)
    builder.mark_used(*_BUFFER_STATE)
    if not (stored := datasets.require_group(root, "_meta").arrays()):
        return
    arrays = {key: array for key, array in stored.items() if not _is_pickle(array)}
    for key in builder.select_required_keys(stored.keys() - arrays.keys()):
        hint = "Save the buffer with arrays of numbers, or name the other keys in an EnvSpec."
        raise DataError(f"Dataset {key!r} is a pickle, and pickles are never loaded. {hint}", key=key)
    row_count = len(datasets.require_dataset(arrays, "done"))
    next_keys = datasets.pair_next_keys(arrays, "obs", "obs_next")
    ends = terminals = boundaries.find_flagged_rows(arrays, "done")
    if "terminated" in arrays:
        datasets.require_rows(arrays, "terminated", row_count, "done")
        terminals = boundaries.find_flagged_rows(arrays, "terminated")
    elif "info/TimeLimit.truncated" in arrays:
        terminals = np.setdiff1d(ends, boundaries.find_flagged_rows(arrays, "info/TimeLimit.truncated"))
    arrays = datasets.select_same_length(builder, arrays, "done", next_keys)
    rings = _read_rings(root, row_count)
    # A collector that is reset in mid-episode sets no flag. The row after a ring's last belongs to another ring.
    ring_ends = [row for ring, _ in rings for row in (ring.start - 1, ring.stop - 1)]
    known_ends = boundaries.merge_rows(ends, ring_ends, [ring.start + offset - 1 for ring, offset in rings])
    resets = boundaries.find_discontinuities(arrays, next_keys, row_count, known_ends)
    ends = boundaries.merge_rows(ends, np.setdiff1d(resets, ring_ends))
    for ring, oldest_offset in rings:
        flat.add_episodes(builder, root, arrays, ring, ends, terminals, next_keys, oldest_offset)


def _is_pickle(array: Array) -> bool:
    is_bytes = array.dtype.kind in "iu" and array.dtype.itemsize == 1 and len(array.shape) == 1
    return is_bytes and str(array.attrs.get("__data_type__", "ndarray")) not in ("ndarray", "Tensor")


def _read_rings(root: Group, row_count: int) -> list[tuple[range, int]]:
    """Return the filled rows of each non-empty ring in `root`, with the offset of the oldest row among them."""
    if "_offset" in root:
        tables = root.arrays()
        starts, sizes, newest_rows = (boundaries.read_counts(tables, key, row_count).tolist() for key in _RING_TABLES)
        cursors = [row + 1 - start for row, start in zip(newest_rows, starts, strict=False)]
    else:
        attrs = root.attrs
        starts, sizes, cursors = [0], [attrs.get("_size")], [attrs.get("_insertion_idx", attrs.get("_index"))]
    rings, capacities = zip(starts, sizes, cursors, strict=True), np.diff([*starts, row_count]).tolist()
    are_integers = all(isinstance(number, int | np.integer) for number in (*sizes, *cursors))
    is_valid = are_integers and len(starts) == len(sizes) == len(cursors)
    if not (is_valid and all(0 <= size <= capacity for size, capacity in zip(sizes, capacities, strict=True))):
        problem = f"The buffer's sizes {sizes} and write positions {cursors} do not fit its {row_count} rows."
        raise DataError(f"{problem} {SKIP_HINT}", key="_size")
    return [(range(start, start + size), int(cursor % size)) for start, size, cursor in rings if size]
