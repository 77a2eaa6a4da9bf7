"""The seed of a dataset or an augmentation that is given none."""

import random

import tensorflow as tf


def draw_default_seed() -> int:
    """Return a new seed, which is repeatable after `tf.random.set_seed` or `keras.utils.set_random_seed`."""
    global_seed, operation_seed = tf.compat.v1.random.get_seed(None)
    return random.getrandbits(63) if global_seed is None else int(global_seed) << 32 | int(operation_seed)
