"""Saving the frames that an env renders as an animated image."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

_MAX_FRAMES = 500  # Frames stay in memory until the episode ends, which may take hours.
_MIN_FRAME_MILLISECONDS = 20  # Browsers slow a faster animation down.
_SUFFIXES = (".gif", ".png", ".webp")


class VideoWriter:
    """Writes videos of an env, or of the first env of a vector env.

    Args:
        env: An env with `render_mode="rgb_array"`.
        pattern: The output path, with an optional `{epoch}` field.
    """

    def __init__(self, env: Any, pattern: str):
        self._env, self._pattern = env, pattern
        if env.render_mode != "rgb_array":
            raise ValueError(f"A video needs an env made with render_mode='rgb_array', not {env.render_mode!r}.")
        self._suffix = self._format_path(1).suffix.lower()
        if self._suffix not in _SUFFIXES:
            raise ValueError(f"video must end in one of {', '.join(_SUFFIXES)}, but is {pattern!r}.")

    def render_frame(self) -> Image.Image:
        """Return the current frame of the env."""
        frame = self._env.render()
        image = Image.fromarray(np.array(frame[0] if hasattr(self._env, "num_envs") else frame, np.uint8))
        return image.quantize(method=Image.Quantize.FASTOCTREE) if self._suffix == ".gif" else image

    @contextlib.contextmanager
    def record(self, epoch: int) -> Iterator[Callable[[], None]]:
        """Yield a function that captures a frame, and save the frames as the video of `epoch` if the block succeeds."""
        path, frames = self._format_path(epoch), list[Image.Image]()
        yield lambda: frames.append(self.render_frame()) if len(frames) < _MAX_FRAMES else None
        path.parent.mkdir(parents=True, exist_ok=True)
        milliseconds = max(_MIN_FRAME_MILLISECONDS, round(1000 / (self._env.metadata.get("render_fps") or 30)))
        frames[0].save(path, save_all=True, append_images=frames[1:], duration=milliseconds, loop=0)

    def _format_path(self, epoch: int) -> Path:
        try:
            return Path(self._pattern.format(epoch=epoch)).expanduser()
        except (KeyError, IndexError) as error:
            raise ValueError(f"video may contain only the field {{epoch}}, but is {self._pattern!r}.") from error
