"""Train on recorded rollouts straight from the HDF5 files you already have."""

import lazy_loader

# Eager, so that `tfh5rl.layouts` is available after `import tfh5rl`.
from tfh5rl import numpy as numpy
from tfh5rl.rollouts.opening import open as open

__version__ = "0.1.0"

# Many of the names in __init__.pyi load TensorFlow or Gymnasium, so each is imported on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
