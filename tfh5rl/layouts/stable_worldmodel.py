"""stable-worldmodel: flat columns and an episode table. A row stores the reward and flags that led to it."""

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.errors import SKIP_HINT, DataError
from tfh5rl.hdf5.groups import Group
from tfh5rl.hdf5.limits import MAX_ROWS
from tfh5rl.layouts.inference import boundaries
from tfh5rl.layouts.inference.datasets import align_rows, drop_placeholders, exclude_keys, has_members, require_rows
from tfh5rl.layouts.inference.key_roles import has_transition_key

name = "stable_worldmodel"

_OBSERVATION_PREFIXES = ("pixels", "obs", "proprio", "state")
_SHIFTED_KEYS = ("reward", "terminated", "truncated")


def recognise(root: Group) -> bool:
    return has_members(root, "ep_len", "ep_offset") and not has_transition_key(root.names - {"action", *_SHIFTED_KEYS})


def read(root: Group, builder: Listing) -> None:
    arrays = drop_placeholders(root.arrays())
    lengths, starts = (boundaries.read_counts(arrays, key, MAX_ROWS) for key in ("ep_len", "ep_offset"))
    require_rows(arrays, "ep_offset", len(arrays["ep_len"]), "ep_len")
    stops, order = starts + lengths, np.lexsort((lengths, starts))
    if (stops[order][:-1] > starts[order][1:]).any():
        raise DataError(f"The episodes in 'ep_offset' and 'ep_len' overlap. {SKIP_HINT}", key="ep_offset")
    builder.mark_used("ep_len", "ep_offset")
    arrays = exclude_keys(arrays, "ep_len", "ep_offset")
    candidates = exclude_keys(arrays, "action", "step_idx", "ep_idx", "episode_idx", *_SHIFTED_KEYS)
    row_count = stops.max(initial=0)
    observations = [key for key in candidates if key.startswith(_OBSERVATION_PREFIXES)]
    observations = observations or [key for key in candidates if len(candidates[key]) >= row_count]
    builder.set_roles(observations, "action", "reward")
    builder.set_attrs(root)
    required_keys = {*builder.select_required_keys(arrays), "terminated"}
    arrays = {key: array for key, array in arrays.items() if key in required_keys or len(array) >= row_count}
    if arrays.keys() & {"action", *_SHIFTED_KEYS}:
        builder.add_many(lengths - 1, align_rows(arrays, starts, stops, ["action"], _SHIFTED_KEYS), "terminated", root)
    else:
        builder.add_many(lengths, align_rows(arrays, starts, stops), False, root)
