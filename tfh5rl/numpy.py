"""The builders for JAX and PyTorch users: the same arguments and batches, as NumPy arrays and without TensorFlow."""

from tfh5rl.loading import builders
from tfh5rl.loading.batches import Batches

__all__ = ["Batches", "dynamics", "episodes", "transitions", "windows"]

windows = builders.wrap_builder(builders.windows, Batches)
dynamics = builders.wrap_builder(builders.dynamics, Batches)
transitions = builders.wrap_builder(builders.transitions, Batches)
episodes = builders.wrap_builder(builders.episodes, Batches)
