"""One episode: its frames above, and its other keys over time below."""

import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator
from PIL import Image

from tfh5rl.curation.drawing.picture import LITERAL_TEXT_OPTIONS, Picture, ignore_missing_glyphs
from tfh5rl.curation.drawing.tracks import Track, read_tracks
from tfh5rl.rollouts.summary import format_cell
from tfh5rl.rollouts.views import Episode, Rollouts
from tfh5rl.utils.arguments import require_int
from tfh5rl.utils.names import KeyNames

_CURVE_HEIGHT = 1.5
_LEGEND_STYLE: dict[str, Any] = {"ncols": 10, "frameon": False, "fontsize": "small", "loc": "lower right"}
_LEGEND_SPACING: dict[str, Any] = {"handlelength": 1, "columnspacing": 0.8, "borderaxespad": 0}


def draw_episode(data: Rollouts, index: int, keys: KeyNames = None, frames: int = 8) -> Picture:
    """Draw an episode's frames side by side, over plots of its actions and rewards.

    Args:
        data: The rollouts.
        index: The index of the episode in `data`.
        keys: The default is the image observations, or else the first few others, then the actions and the reward.
        frames: The number of evenly spaced frames to show of each image key, at most 32. Only these are read.
    """
    steps, videos, curves = read_tracks(data, index, keys, require_int("frames", frames, maximum=32))
    width = max(10, 0.9 * len(steps)) if videos else 10
    heights = [min(2.5, (width - 0.8) / len(steps) * _get_aspect_ratio(video)) + 0.6 for video in videos]
    picture, strips, _ = _create_figure(data[index], width, heights, curves)
    for axes, video in zip(strips, videos, strict=True):
        frame_width = video.values.shape[2]
        gap = max(1, frame_width // 25)
        padded = np.pad(video.values, [(0, 0), (0, 0), (0, gap), (0, 0)], constant_values=255)
        axes.imshow(np.hstack(list(padded))[:, :-gap])
        axes.set_xticks(np.arange(len(steps)) * (frame_width + gap) + (frame_width - 1) / 2, map(str, steps))
        axes.set(yticks=[], frame_on=False)
        axes.tick_params(length=0, labelsize="small")
        _set_title(axes, video)
    return picture


def animate_episode(data: Rollouts, index: int, keys: KeyNames = None, frames: int = 100, fps: float = 10) -> bytes:
    """Return the bytes of a GIF that plays an episode's frames, with a cursor on the plots of its actions and rewards.

    The arguments are those of `draw_episode`, but `frames` may be up to 1,000, and `fps` is the frame rate.
    """
    if not 0.1 <= fps <= 50:
        raise ValueError(f"fps must be 0.1 to 50 frames a second, not {fps}.")
    steps, videos, curves = read_tracks(data, index, keys, require_int("frames", frames, maximum=1000))
    width = max(7, 2.2 * len(videos))
    heights = [min(3, width / len(videos) * max(map(_get_aspect_ratio, videos))) + 0.3] if videos else []
    picture, strips, plots = _create_figure(data[index], width, heights, curves)
    images = []
    for strip in strips:
        strip.set_axis_off()
        for position, video in enumerate(videos):
            axes = strip.inset_axes(((position + 0.03) / len(videos), 0, 0.94 / len(videos), 1))
            axes.set_axis_off()
            _set_title(axes, video)
            images.append(axes.imshow(video.values[0], animated=True))
    cursors = [axes.axvline(0, color="black", linewidth=1, animated=True) for axes in plots]
    step_label = picture.text(0.01, 0.01, "", animated=True)
    with ignore_missing_glyphs():
        picture.agg.draw()
    background = picture.agg.copy_from_bbox(picture.bbox)

    def render_frames() -> Iterator[Image.Image]:
        for position, step in enumerate(steps.tolist()):
            for image, video in zip(images, videos, strict=True):
                image.set_data(video.values[position])
            for cursor in cursors:
                cursor.set_xdata([step, step])
            step_label.set_text(f"step {step:,}")
            picture.agg.restore_region(background)
            for artist in [*images, *cursors, step_label]:
                picture.draw_artist(artist)
            frame = Image.fromarray(np.asarray(picture.agg.buffer_rgba())).convert("RGB")
            yield frame.quantize(method=Image.Quantize.MEDIANCUT)

    gif_frames, file = render_frames(), io.BytesIO()
    first_frame = next(gif_frames)
    first_frame.save(file, "GIF", save_all=True, append_images=gif_frames, duration=1000 / fps, loop=0, optimize=False)
    return file.getvalue()


def _create_figure(
    episode: Episode, width: float, heights: list[float], curves: list[Track]
) -> tuple[Picture, list[Axes], list[Axes]]:
    """Return a figure, its empty panels of `heights`, and the plots of `curves` below them."""
    file_label = f"{os.path.basename(episode.file)[-40:]}, " if episode.file else ""
    name = episode.name if not episode.name.isdigit() else f"episode {episode.name}"
    title = f"{file_label}{name[-40:]}: {len(episode):,} steps, {'' if episode.terminated else 'not '}terminated"
    ratios = [*heights, *[_CURVE_HEIGHT] * len(curves)]
    picture = Picture(title, width, sum(ratios) + 0.7)
    panels = list(picture.subplots(len(ratios), squeeze=False, height_ratios=[ratio - 0.55 for ratio in ratios])[:, 0])
    plots, step_count = panels[len(heights) :], len(episode)
    for axes, curve in zip(plots, curves, strict=True):
        is_continuous = curve.values.dtype.kind == "f"
        style = {"drawstyle": "default" if is_continuous else "steps-mid", "marker": "." if step_count <= 50 else ""}
        lines = axes.plot(curve.steps, curve.values.astype(float), linewidth=1, **style)
        if 1 < len(lines) <= 10:  # Beyond that, the colours repeat.
            names = [str(position) for position in range(len(lines))]
            axes.legend(lines, names, bbox_to_anchor=(1, 1), **_LEGEND_STYLE, **_LEGEND_SPACING).set_in_layout(False)
        axes.set_xlim(-0.01 * step_count, 1.01 * step_count)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_xlabel("step" if axes is plots[-1] else "")
        _set_title(axes, curve)
    return picture, panels[: len(heights)], plots


def _set_title(axes: Axes, track: Track) -> None:
    axes.set_title(format_cell(track.label[-60:]), loc="left", fontsize="medium", **LITERAL_TEXT_OPTIONS)


def _get_aspect_ratio(video: Track) -> float:
    return video.values.shape[1] / video.values.shape[2]
