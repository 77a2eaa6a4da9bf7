"""d3rlpy: a dataset per key and episode (format 2.1), stacked episodes (2.0), or flat arrays (1.x and older)."""

import re

import numpy as np

from tfh5rl.catalog.builder import Listing, Rows
from tfh5rl.catalog.unserved import is_servable
from tfh5rl.errors import SKIP_HINT, DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import boundaries, datasets, flat, key_roles

name = "d3rlpy"

_FLAT_KEYS = {"actions", "rewards", "terminals", "terminations", "truncations"}  # The last two are Minari 0.2's.


def recognise(root: Group) -> bool:
    return ("columns" in root and ("num_episodes" in root or "total_size" in root)) or is_flat(root)


def is_flat(root: Group) -> bool:
    """Return whether `root` has the flat arrays of d3rlpy 1.x or older, or of Minari 0.2."""
    return "observations" in root and "actions" in root and ("episode_terminals" in root or _is_mdp_dataset(root))


def _is_mdp_dataset(root: Group) -> bool:
    """Return whether `root` has a scalar `discrete_action`, and neither next observations nor other flags."""
    flag = root.get("discrete_action")
    return isinstance(flag, Array) and not flag.shape and not key_roles.has_transition_key(root.names - _FLAT_KEYS)


def read(root: Group, builder: Listing) -> None:
    if "columns" not in root:
        read_flat(root, builder, "terminals", is_shifted=_is_mdp_dataset(root) and "version" not in root)
        return
    builder.set_roles("observations", "actions", "rewards")
    builder.set_attrs(root)
    builder.mark_used("columns", "num_episodes", "total_size", "version")
    arrays = root.arrays()
    pattern = "|".join(sorted(map(re.escape, _read_column_names(arrays)), key=len, reverse=True))
    (_read_numbered if "num_episodes" in root else _read_stacked)(root, builder, arrays, pattern)


def read_flat(root: Group, builder: Listing, terminal_key: str, is_shifted: bool = False) -> None:
    """Add the episodes of the flat arrays in `root` to `builder`.

    The flag `terminal_key` may be set on an episode's last two rows, so it ends episodes only if the file has no
    `episode_terminals`. If `is_shifted`, a row stores the reward and flags that led to its observation.
    """
    builder.set_roles("observations", "actions", "rewards")
    arrays = root.arrays()
    scalars = {key: array[()] for key, array in arrays.items() if not array.shape and is_servable(array.format)}
    builder.set_attrs(root, scalars)
    builder.mark_used(*scalars)
    row_count, flags = len(datasets.require_dataset(arrays, "actions")), {}
    for key in {terminal_key, "truncations", "episode_terminals"} & arrays.keys():
        datasets.require_rows(arrays, key, row_count, "actions")
        flags[key] = boundaries.find_flagged_rows(arrays, key)
    ends = flags.get("episode_terminals", boundaries.merge_rows(*flags.values()))
    arrays = datasets.select_same_length(builder, arrays, "actions")
    if is_shifted:
        starts, stops = flat.compute_episode_bounds(ends, row_count)
        columns = datasets.align_rows(arrays, starts, stops, ["actions"], ["rewards", *flags])
        builder.add_many(stops - starts - 1, columns, np.isin(stops - 1, flags.get(terminal_key, ())), root)
    else:
        flat.add_episodes(builder, root, arrays, range(row_count), ends, flags.get(terminal_key, ()))


def _read_column_names(arrays: datasets.Arrays) -> list[str]:
    array = datasets.require_dataset(arrays, "columns")
    if len(array.shape) != 1 or len(array) > 1000 or not datasets.is_text(array):
        problem = f"Expected up to 1000 key names in 'columns', got dtype {array.dtype} and shape {array.shape}."
        raise DataError(f"{problem} {SKIP_HINT}", key="columns")
    return [bytes(column).decode(errors="replace") for column in array[()]]


def _read_numbered(root: Group, builder: Listing, arrays: datasets.Arrays, pattern: str) -> None:
    """Read format 2.1, where `observations_3_1` is tuple element 1 in episode 3. `pattern` matches the key names."""
    episodes: dict[int, datasets.Arrays] = {}
    for match in filter(None, map(re.compile(rf"({pattern})_([0-9]{{1,18}})(?:_([0-9]+))?").fullmatch, arrays)):
        key, number, element = match.groups()
        episodes.setdefault(int(number), {})[f"{key}/{element}" if element else key] = arrays[match.string]
    if (declared_count := boundaries.read_counts(arrays, "num_episodes", 1 << 62).sum()) != len(episodes):
        problem = f"'num_episodes' is {declared_count}, but there are {len(episodes)} episodes. {SKIP_HINT}"
        builder.report(DataError(problem, root.file.name, key="num_episodes"))
    for number, columns in sorted(episodes.items()):
        with builder.episode(episode := str(number)):
            terminated = bool(np.any(boundaries.require_scalar_column(columns, "terminated")[()]))
            builder.mark_used((flag := columns.pop("terminated")).path)
            builder.add(episode, datasets.count_steps(columns, "actions", ["observations"]), columns, terminated, flag)


def _read_stacked(root: Group, builder: Listing, arrays: datasets.Arrays, pattern: str) -> None:
    """Read format 2.0, where `observations_1` is tuple element 1 in all episodes. `pattern` matches the key names."""
    matches = filter(None, map(re.compile(rf"({pattern})(?:_([0-9]+))?").fullmatch, arrays))
    stacked = {"/".join(filter(None, match.groups())): arrays[match.string] for match in matches}
    episode_count, step_count = shape = (*datasets.require_dataset(stacked, "actions").shape, 0, 0)[:2]
    for key in builder.select_required_keys(stacked):
        if stacked[key].shape[:2] != shape:
            problem = f"Expected {episode_count} episodes of {step_count} steps, got shape {stacked[key].shape}."
            raise DataError(f"{problem} {SKIP_HINT}", key=key)
    terminated = boundaries.read_counts(stacked, "terminated", 1).astype(bool)
    datasets.require_rows(stacked, "terminated", episode_count, "actions")
    builder.mark_used(stacked["terminated"].path)
    starts = step_count * np.arange(episode_count)
    flattened = {key: array.reshape(*array.shape[2:]) for key, array in stacked.items() if array.shape[:2] == shape}
    columns = {key: Rows(array, starts, starts + step_count) for key, array in flattened.items()}
    builder.add_many(np.full(episode_count, step_count), columns, terminated)
