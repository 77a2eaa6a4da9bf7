"""Augmentations, as functions for `Dataset.map`. Importing this loads TensorFlow."""

from tfh5rl.tf.augment import *  # noqa: F403
from tfh5rl.tf.augment import __all__ as __all__
