"""What a policy remembers within an episode. Every array has a row per env, and `ages` counts each env's steps."""

import functools

import numpy as np


class History:
    """The last `length` values of each key, the newest last. An episode's first value is repeated."""

    def __init__(self, length: int):
        self._length = length
        self._stacks: dict[str, np.ndarray] = {}

    def push(self, batch: dict[str, np.ndarray], ages: np.ndarray) -> dict[str, np.ndarray]:
        """Add `batch`, and return its keys as `[B, length, ...]`."""
        is_first, stacks = ages == 0, {}
        for key, values in batch.items():
            newest = values[:, None]
            if key in self._stacks:
                stacks[key] = np.concatenate([self._stacks[key][:, 1:], newest], 1)
                stacks[key][is_first] = newest[is_first]
            else:
                stacks[key] = np.repeat(newest, self._length, 1)
        self._stacks = stacks
        return dict(stacks)


class ChunkQueue:
    """Executes the first `action_steps` actions of each chunk."""

    def __init__(self, action_steps: int):
        self._action_steps = action_steps
        self._chunks: dict[str, np.ndarray] = {}

    def needs_prediction(self, ages: np.ndarray) -> bool:
        """Return whether any env has used up its chunk."""
        return not (ages % self._action_steps).all()

    def select_actions(self, chunks: dict[str, np.ndarray], ages: np.ndarray) -> dict[str, np.ndarray]:
        """Return this step's actions. Only the envs that have used up their chunk take a new one from `chunks`."""
        indices = ages % self._action_steps
        for key, chunk in chunks.items():
            if key not in self._chunks:
                self._chunks[key] = chunk.copy()
            self._chunks[key][indices == 0] = chunk[indices == 0]
        return {key: chunk[np.arange(len(ages)), indices] for key, chunk in self._chunks.items()}


class ChunkEnsemble:
    """Averages the predictions for a step with the weights `exp(-decay * i)`, where i = 0 is the oldest."""

    def __init__(self, decay: float):
        self._decay = decay
        self._means: dict[str, np.ndarray] = {}  # For this step and the following ones, as `[B, H, ...]`.

    def needs_prediction(self, ages: np.ndarray) -> bool:
        """Return `True`, since every step is predicted."""
        return True

    def select_actions(self, chunks: dict[str, np.ndarray], ages: np.ndarray) -> dict[str, np.ndarray]:
        """Add `chunks`, and return this step's actions."""
        is_first = ages == 0
        for key, chunk in chunks.items():
            means = np.concatenate([self._means.get(key, chunk)[:, 1:], chunk[:, -1:]], 1)
            means[is_first] = chunk[is_first]
            fractions = _compute_update_fractions(self._decay, chunk.shape[1]).take(ages, 0, mode="clip")
            means += fractions.reshape(*fractions.shape, *[1] * (chunk.ndim - 2)) * (chunk - means)
            self._means[key] = means
        return {key: self._means[key][:, 0] for key in chunks}


@functools.lru_cache(16)
def _compute_update_fractions(decay: float, length: int) -> np.ndarray:
    """Return the weight of a new prediction in its running mean, by the episode's age and the index in the chunk."""
    indices = np.arange(length)
    fractions = np.exp(-decay * indices - np.logaddexp.accumulate(-decay * indices))
    return fractions[np.minimum.outer(indices, indices[::-1])]
