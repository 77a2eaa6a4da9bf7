"""Figures of rollouts, for notebooks and for `tfh5rl view`. They need Matplotlib."""

import importlib.util

if importlib.util.find_spec("matplotlib") is None:
    raise ImportError("Drawing needs Matplotlib. Install it with: pip install 'tfh5rl[plot]'")

from tfh5rl.curation.drawing.episode import animate_episode, draw_episode
from tfh5rl.curation.drawing.overview import draw_rollouts
from tfh5rl.curation.drawing.picture import Picture

__all__ = ["Picture", "animate_episode", "draw_episode", "draw_rollouts"]
