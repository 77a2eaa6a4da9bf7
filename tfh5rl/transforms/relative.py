"""`RelativeActions`."""

import copy
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfh5rl.errors import format_names
from tfh5rl.utils.names import make_presence_name
from tfh5rl.utils.tensors import apply_mask, cast_like, cast_to_float, take_components


class RelativeActions:
    """Subtract the state at a window's anchor from every action of its chunk.

    Args:
        action: The key of the actions, `[B, D]` or `[B, T, D]`.
        state: The key of the state, `[B, D]` or `[B, T, D]`.
        dimensions: The components to make relative, each to the same component of the state. The default is all.
        state_index: The row of the state that is at offset 0. Required where the state has several rows.
    """

    def __init__(
        self, action: str, state: str, dimensions: Iterable[int] | None = None, state_index: int | None = None
    ):
        self.action, self.state = action, state
        self.dimensions = None if dimensions is None else [operator.index(index) for index in dimensions]
        self.state_index = None if state_index is None else operator.index(state_index)
        if self.dimensions is not None and min(self.dimensions, default=-1) < 0:
            raise ValueError(f"dimensions must be one or more indices from 0, got {self.dimensions}.")

    def __call__(self, *batch: Any) -> Any:
        """Return `batch`, a dict or a pair of dicts, with relative actions."""
        return self._add_state(batch, -1)

    def invert(self, *batch: Any) -> Any:
        """Return `batch`, a dict or a pair of dicts, with absolute actions."""
        return self._add_state(batch, 1)

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments as plain JSON values."""
        return copy.deepcopy(vars(self))

    @classmethod
    def from_dict(cls, plain: Mapping[str, Any]) -> RelativeActions:
        """Return the transform in `plain`, a result of `to_dict`."""
        return cls(**plain)

    def _add_state(self, batch: tuple[Any, ...], sign: int) -> Any:
        parts = batch[0] if len(batch) == 1 and isinstance(batch[0], tuple) else batch
        if not all(isinstance(part, Mapping) for part in parts):
            raise TypeError(f"Expected a dict with the keys {self.action!r} and {self.state!r}, or a pair of dicts.")
        merged = {name: values for part in reversed(parts) for name, values in part.items()}
        for name in (self.action, self.state):
            if name not in merged:
                raise ValueError(f"RelativeActions needs the key {name!r}, but the batch has {format_names(merged)}.")
        state, results = self._select_anchor(cast_to_float(merged[self.state])), [dict(part) for part in parts]
        for part in results:
            if self.action in part:
                actions = cast_to_float(part[self.action])
                presence = part.get(make_presence_name(self.action))
                part[self.action] = actions + sign * self._align_state(state, actions, presence)
        return results[0] if len(results) == 1 else tuple(results)

    def _select_anchor(self, state: Any) -> Any:
        if len(state.shape) < 3:
            return state
        row_count, index = state.shape[-2], self.state_index
        if (index is None and row_count != 1) or (index and row_count and not -row_count <= index < row_count):
            raise ValueError(
                f"The state {self.state!r} has {row_count} rows, and state_index is {index}. "
                "Set state_index to the row at offset 0, such as -1 for a history."
            )
        return state[..., index or 0, :]

    def _align_state(self, state: Any, actions: Any, presence: Any) -> Any:
        """Return `state` in a shape that broadcasts against `actions`, with 0 outside `dimensions` and `presence`."""
        time_axis_count = len(actions.shape) - len(state.shape)
        if not len(state.shape) or time_axis_count not in (0, 1):
            shapes = f"{tuple(actions.shape)} and {tuple(state.shape)}"
            raise ValueError(f"{self.action!r} and {self.state!r} must be batches of vectors, got shapes {shapes}.")
        width = actions.shape[-1]
        dimensions = self.dimensions or range(width)
        for name, values in ((self.action, actions), (self.state, state)):
            if values.shape[-1] <= max(dimensions):
                raise ValueError(
                    f"The key {name!r} has {values.shape[-1]} components, but component {max(dimensions)} is to be "
                    "relative. Set dimensions to components that both the action and the state have."
                )
        is_relative = np.zeros(width, bool)
        is_relative[list(dimensions)] = True
        state = apply_mask(take_components(cast_like(state, actions), np.arange(width) * is_relative), is_relative)
        if presence is not None and tuple(presence.shape[1:]) in ((), (width,)):  # A mixture's padding stays 0.
            state = apply_mask(state, presence[:, None] if len(presence.shape) == 1 else presence)
        return state[..., None, :] if time_axis_count else state
