"""Augmentations: functions for `Dataset.map` on any builder's batches.

Each window gets one draw, which all its frames share: its history, its `next/` key, and both halves of a `dynamics`
pair. Images keep their dtype and their channel axis. Unless `value_range` is given, uint8 and uint16 pixels span
their dtype's range, and float pixels span [0, 1]. A group name stands for its keys.
"""

from tfh5rl.tf.augment.actions import redraw_actions
from tfh5rl.tf.augment.backgrounds import empty_frames, replace_background
from tfh5rl.tf.augment.base import Augmentation, apply
from tfh5rl.tf.augment.color import color_jitter, grayscale, scale
from tfh5rl.tf.augment.geometry import crop, random_crop, random_shift, resize
from tfh5rl.tf.augment.maps import binary_map

__all__ = ["Augmentation", "apply", "redraw_actions"]
__all__ += ["color_jitter", "crop", "grayscale", "random_crop", "random_shift", "resize", "scale"]
__all__ += ["binary_map", "empty_frames", "replace_background"]
