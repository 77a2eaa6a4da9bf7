"""Random background images: noise, or textures from a directory."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf
from PIL import Image

from tfh5rl.errors import DataError
from tfh5rl.tf.augment.base import MutableBatch
from tfh5rl.tf.augment.frames import Frames
from tfh5rl.utils.names import natural_sort_key
from tfh5rl.utils.threads import run_parallel

type DirectoryPath = str | os.PathLike[str] | None

MAX_TEXTURE_BYTES = 1 << 30
_SUFFIXES = (".jpg", ".jpeg", ".png")


class BackgroundSampler:
    """Draws an image for each window. The textures in `directory` are decoded once, at the size of the frames."""

    def __init__(self, directory: DirectoryPath):
        self._directory, self._cache = directory, dict[tuple[int, int, int], tf.Tensor]()
        self._paths = [] if directory is None else _find_images(Path(directory).expanduser())

    def draw_images(self, batch: MutableBatch, frames: Frames) -> tf.Tensor:
        """Return images with the axes and dtype of `frames.pixels`, and one frame for each window of `batch`."""
        if self._paths:
            indices = batch.draw_uniform(1, high=len(self._paths), dtype=tf.int32)
            images = frames.restore_channel_axis(tf.gather(self._load_textures(frames), indices))
        else:  # Each draw has 32 bits, which make four values.
            size = frames.pixels.shape[2:].num_elements()
            noise = tf.bitcast(batch.draw_uniform(-(-size // 4), low=None, high=None, dtype=tf.int32), tf.uint8)
            images = tf.reshape(tf.reshape(noise, [batch.size, -1])[:, :size], [-1, 1, *frames.pixels.shape[2:]])
        if frames.dtype == tf.uint8 and (frames.min_value, frames.max_value) == (0, 255):
            return images
        return frames.cast(frames.interpolate_range(tf.cast(images, tf.float32) / 255))

    def _load_textures(self, frames: Frames) -> tf.Tensor:
        if frames.channels not in (1, 3):
            frames.raise_error(f"has {frames.channels} channels, but textures have 1 or 3. Omit textures to use noise.")
        shape, count = (frames.height, frames.width, frames.channels), len(self._paths)
        if shape not in self._cache:
            if count * np.prod(shape) > MAX_TEXTURE_BYTES:
                problem = f"{count:,} textures of shape {shape} exceed the limit of {MAX_TEXTURE_BYTES:,} bytes."
                raise DataError(f"{problem} Use fewer, or resize the frames first.", str(self._directory))
            textures = np.empty((count, *shape), np.uint8)
            run_parallel(lambda index: _decode_image(self._paths[index], textures[index]), range(count))
            with tf.init_scope():  # Inside a graph, the constant would be copied by every graph rewrite.
                self._cache[shape] = tf.constant(textures)
        return self._cache[shape]


def _find_images(directory: Path) -> list[Path]:
    paths = [path for path in directory.rglob("[!.]*") if path.suffix.lower() in _SUFFIXES and path.is_file()]
    if not paths:
        raise DataError(f"textures is not a directory of {', '.join(_SUFFIXES)} files. Check the path.", str(directory))
    return sorted(paths, key=lambda path: natural_sort_key(str(path)))


def _decode_image(path: Path, out: np.ndarray) -> None:
    height, width, channels = out.shape
    try:
        with Image.open(path, formats=("JPEG", "PNG")) as image:
            image.draft(None, (width, height))  # A JPEG decodes several times faster at a fraction of its size.
            resized = image.convert("RGB" if channels == 3 else "L").resize((width, height))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DataError(f"The texture cannot be decoded ({error}). Remove the file.", str(path)) from error
    out[...] = np.atleast_3d(np.asarray(resized))
