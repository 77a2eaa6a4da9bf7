"""V-D4RL: flat shards in dm_env's convention, where a row stores an observation and what led to it."""

import re

import numpy as np

from tfh5rl.catalog.builder import Listing, Rows
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import File
from tfh5rl.layouts.inference import boundaries, flat
from tfh5rl.layouts.inference.datasets import (
    align_rows,
    drop_placeholders,
    has_members,
    require_dataset,
    require_rows,
    select_same_length,
)
from tfh5rl.layouts.inference.key_roles import Roles, find_roles, has_next_key
from tfh5rl.utils.names import filter_by_prefix

name = "vd4rl"

_FIRST, _LAST = 0, 2
_SHARD_NAME = re.compile(r"(.*?)([0-9]{1,18})(\D*\.\w+)")


def recognise(root: Group) -> bool:
    """Exclude TF-Agents, which has the same keys plus `next_step_type`, but stores the action that followed."""
    return has_members(root, "step_type", "discount") and "next_step_type" not in root and not has_next_key(root.names)


def read(root: Group, builder: Listing) -> None:
    arrays = drop_placeholders(root.arrays())
    default_roles = Roles(["observation"], ["action"], "reward", {})
    observations, actions, reward, _ = default_roles if "observation" in root else find_roles(arrays, builder.spec)
    builder.set_roles(observations, actions, reward)
    builder.set_attrs(root)
    row_count = len(require_dataset(arrays, "step_type"))
    firsts = boundaries.find_flagged_rows(arrays, "step_type", lambda types: types == _FIRST)
    lasts = boundaries.find_flagged_rows(arrays, "step_type", lambda types: types == _LAST)
    terminals = set(np.intersect1d(lasts, boundaries.find_flagged_rows(arrays, "discount", np.logical_not)).tolist())
    require_rows(arrays, "discount", row_count, "step_type")
    arrays = select_same_length(builder, arrays, "step_type")
    shifted_keys = filter_by_prefix([*actions, *filter(None, [reward]), "discount"], arrays)
    starts, stops = flat.compute_episode_bounds(boundaries.merge_rows(lasts, firsts[firsts > 0] - 1), row_count)
    for index, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
        is_terminal = stop - 1 in terminals
        if not start and 0 not in firsts and _is_next_shard(builder.unfinished, root.file):
            builder.continue_last(stop, {key: Rows(array, 0, stop) for key, array in arrays.items()}, is_terminal)
        else:
            columns = align_rows(arrays, start, stop, drop_first=shifted_keys)
            builder.add(str(index), stop - start - 1, columns, is_terminal, root)
    if row_count and row_count - 1 not in lasts:
        builder.leave_unfinished()


def _is_next_shard(previous_file: File | None, file: File) -> bool:
    """Return whether the name of `file` is that of `previous_file` with its last number incremented."""
    previous, current = (_SHARD_NAME.fullmatch(shard.name if shard else "") for shard in (previous_file, file))
    if not (previous and current):
        return False
    return previous.group(1, 3) == current.group(1, 3) and int(previous[2]) + 1 == int(current[2])
