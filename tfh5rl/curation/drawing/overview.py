"""The lengths and returns of all episodes."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from tfh5rl.columns.block_cache import FlatRowIndex
from tfh5rl.curation.drawing.picture import Picture
from tfh5rl.rollouts.views import Rollouts

_BIN_COUNT = 40


def draw_rollouts(data: Rollouts) -> Picture:
    """Draw histograms of the episode lengths of `data` and, with a reward, the returns, split by termination."""
    reward = data.spec.reward_name
    data = data[data._check_consistent_keys([reward] if reward else [])]
    metrics = {"length": data.lengths} | ({"return": _compute_returns(data, reward)} if reward else {})
    title = f"{len(data):,} episodes, {data.lengths.sum():,} steps ({data.layout})"
    picture = Picture(title, 1 + 4.5 * len(metrics), 3.6)
    panels = picture.subplots(1, len(metrics), squeeze=False)[0]
    for axes, (name, values) in zip(panels, metrics.items(), strict=True):
        _draw_histogram(axes, name, values, data.terminated)
    panels[0].set_ylabel("episodes")
    picture.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return picture


def _compute_returns(data: Rollouts, reward: str) -> np.ndarray:
    column, sums = data._get_column(reward), np.zeros(len(data._catalog.steps))
    for ranges in FlatRowIndex(column, data._episode_indices).iter_blocks():
        with np.errstate(invalid="ignore", over="ignore"):
            rewards = column.read_packed(ranges).astype(float)
            sums[ranges.episode] += np.add.reduceat(rewards, ranges.pack().output_offset)
    return sums[data._episode_indices]


def _draw_histogram(axes: Axes, name: str, values: np.ndarray, terminated: np.ndarray) -> None:
    is_finite = np.isfinite(values)
    low, high = (values[is_finite].min(), values[is_finite].max()) if is_finite.any() else (0, 0)
    if np.all(values[is_finite] == np.round(values[is_finite])) and high - low < 1e9:
        step = (high - low) // _BIN_COUNT + 1  # Each bin spans the same count of integers.
        edges = low - 0.5 + step * np.arange(-1, (high - low) // step + 3)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    else:
        margin = max(1e-6, 1e-6 * abs(high))
        edges = np.linspace(low - margin, high + margin, _BIN_COUNT + 1)
    groups, labels = [values[is_finite & terminated], values[is_finite & ~terminated]], ["terminated", "not terminated"]
    axes.hist(groups, edges.tolist(), stacked=True, rwidth=0.9, color=["C1", "C0"], label=labels)
    axes.set_xlabel(name if is_finite.all() else f"{name} ({(~is_finite).sum():,} not finite)")
    axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.spines[["top", "right"]].set_visible(False)
