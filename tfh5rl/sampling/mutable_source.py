"""What samplers require of data that changes while it is sampled, such as a `ReplayBuffer`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol, runtime_checkable

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.rollouts.views import Rollouts


class BufferSnapshot(Protocol):
    """A buffer's contents at one moment. Rows can be read only while the buffer is locked.

    Attributes:
        step_count: The number of stored steps.
        episode_count: The number of episodes that they form.
        max_episode_steps: The most steps that a stored episode can have.
    """

    step_count: int
    episode_count: int
    max_episode_steps: int

    def make_example(self, step_count: int) -> Rollouts:
        """Return one episode of `step_count` steps that has the buffer's keys, and no readable rows."""

    def locate_episodes(self, indices: np.ndarray) -> Catalog:
        """Return a catalog whose entry i is the episode `indices[i]`, counted from 0 to `episode_count`."""

    def locate_steps(self, indices: np.ndarray) -> tuple[Catalog, np.ndarray]:
        """Return a catalog whose entry i is the episode of the step `indices[i]`, and that step's index in it."""

    def freeze(self) -> tuple[Rollouts, Callable[[np.ndarray], np.ndarray]]:
        """Return all episodes, treating open ones as ended, and a function that counts their rows overwritten since."""


@runtime_checkable
class MutableSource(Protocol):
    def lock_snapshot(self) -> AbstractContextManager[BufferSnapshot]:
        """Block writers for the duration of a `with` block, which receives the current contents. Re-entrant."""
