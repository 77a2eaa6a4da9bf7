"""Inference of an episode's success from its producer's success flag."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from tfh5rl.errors import DataError

KKELCHTE_SUCCESS, KKELCHTE_FAILURE = 2, 3
"""Values of kkelchte's `done`. 1 is both the step limit and a Gym termination, so it does not imply termination."""

# By convention, `is_success` and ManiSkill's `success` count at the last step, and the others at any step.
_LAST_STEP_KEYS = ("success", "is_success", "infos/is_success", "info/is_success")
_ANY_STEP_KEYS = ("infos/success", "info/success", "infos/goal_achieved", "env_infos/solved")


class EpisodeColumns(Protocol):
    """An episode's rows, by key."""

    def __contains__(self, key: str, /) -> bool: ...

    def __getitem__(self, key: str, /) -> np.ndarray: ...


def read_success(layout: str, attrs: Mapping[str, Any], columns: EpisodeColumns) -> bool:
    """Return whether an episode is flagged as a success.

    Args:
        layout: The layout name of the episode's own file.
        attrs: The episode's attributes.
        columns: The episode's rows.

    Raises:
        DataError: If the episode has no success flag.
    """
    for name in ("success", "is_success"):
        if name in attrs:
            return _is_true(attrs[name])
    for name in _LAST_STEP_KEYS:
        if name in columns:
            return _is_true(columns[name][-1])
    for name in _ANY_STEP_KEYS:
        if name in columns:
            return bool((np.nan_to_num(columns[name]) != 0).any())
    if "kkelchte" in layout and "done" in columns:
        return bool((columns["done"][-1] == KKELCHTE_SUCCESS).all())
    if ("robomimic" in layout or "libero" in layout) and "dones" in columns:
        # Only a success sets `dones` before the last step. At the last step it may merely flag the end.
        dones = columns["dones"].ravel() != 0
        if dones[:-1].any() or not dones[-1]:
            return bool(dones.any())
        if "rewards" in columns:
            return bool(columns["rewards"][-1] >= 1)
    problem = "The episode has no success flag, such as a 'success' or 'is_success' attribute, key or info."
    raise DataError(f"{problem} Use a custom predicate, such as data.filter(lambda episode: episode.terminated).")


def _is_true(flag: Any) -> bool:
    if isinstance(flag, str | bytes):
        return flag.lower() in ("true", "1", "yes", "success", b"true", b"1", b"yes", b"success")
    return bool(np.size(flag) and np.all(np.nan_to_num(np.asarray(flag, float)) != 0))
