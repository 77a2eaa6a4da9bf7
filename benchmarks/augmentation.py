"""Time each augmentation beside the Keras layer that does the same, both inside `Dataset.map`.

    python benchmarks/augmentation.py [--shape 32 84 84 3] [--seconds 0.2]

Keras's layers return float32, and RandomCrop draws one offset per batch. tfh5rl keeps uint8, and draws per window.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from tfh5rl import EnvSpec, Field, augment

ROUND_COUNT = 3


def make_cases(height, width, textures):
    """Return, by name, each tfh5rl augmentation and the equivalent Keras layer, or `None` if there is none."""
    layers, crop_size, half_size = keras.layers, (height * 9 // 10, width * 9 // 10), (height // 2, width // 2)
    jitter = layers.RandomColorJitter((0, 255), 0.2, 0.2, (0.4, 0.6), 0.05, seed=0)
    shift = layers.RandomTranslation(4 / height, 4 / width, fill_mode="nearest", interpolation="nearest", seed=0)
    margins = [(size - cropped) // 2 for size, cropped in zip((height, width), crop_size, strict=True)]
    spec = EnvSpec(actions={"actions": Field(low=-1, high=1)})
    return {
        "crop": (augment.crop("image", *crop_size), layers.Cropping2D(tuple(margins))),
        "random_crop": (augment.random_crop("image", *crop_size, seed=0), layers.RandomCrop(*crop_size, seed=0)),
        "random_shift": (augment.random_shift("image", 4, seed=0), shift),
        "resize": (augment.resize("image", *half_size, antialias=False), layers.Resizing(*half_size)),
        "grayscale": (augment.grayscale("image"), layers.RandomGrayscale(1.0, seed=0)),
        "scale": (augment.scale("image"), layers.Rescaling(1 / 255)),
        "color_jitter": (augment.color_jitter("image", seed=0), jitter),
        "binary_map": (augment.binary_map("image"), None),
        "binary_map, smoothed": (augment.binary_map("image", smooth=4), None),
        "replace_background, noise": (augment.replace_background("image", seed=0), None),
        "replace_background, textures": (augment.replace_background("image", textures, seed=0), None),
        "empty_frames": (augment.empty_frames("image", "actions", 0.1, textures, seed=0), None),
        "redraw_actions": (augment.redraw_actions(spec, seed=0), None),
    }


def wrap_layer(layer):
    return tf.autograph.experimental.do_not_convert(
        lambda batch: batch | {"image": layer(batch["image"], training=True)}
    )


def measure_rate(batches, seconds):
    next(batches)
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        next(batches)
        count += 1
    return count / elapsed


def measure_median_rates(functions, batch, seconds):
    """Return the median batches per second of `functions`, interleaved so that machine load affects all equally."""
    source = tf.data.Dataset.from_tensors(batch).repeat()
    rounds = [[] for _ in functions]
    datasets = [source.map(function) for function in functions]
    for _ in range(ROUND_COUNT):
        for rates, dataset in zip(rounds, datasets, strict=True):
            rates.append(measure_rate(iter(dataset), seconds))
    return [statistics.median(rates) for rates in rounds]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shape", type=int, nargs=4, default=(32, 84, 84, 3), help="batch, height, width, channels")
    parser.add_argument("--seconds", type=float, default=0.2, help="the duration of each measurement")
    arguments = parser.parse_args()
    rng, (batch_size, height, width, _) = np.random.default_rng(0), arguments.shape
    batch = {
        "image": rng.integers(0, 256, arguments.shape, dtype=np.uint8),
        "actions": np.zeros((batch_size, 8, 7), np.float32),
        "mask": rng.random((batch_size, 8)) < 0.9,
    }
    print("| Augmentation | Frames/s | Keras layer | Frames/s | Ratio |\n|---|--:|---|--:|--:|")
    with tempfile.TemporaryDirectory() as textures:
        for index in range(16):
            Image.fromarray(rng.integers(0, 256, (256, 256, 3), dtype=np.uint8)).save(Path(textures, f"{index}.jpg"))
        for name, (augmentation, layer) in make_cases(height, width, textures).items():
            functions = [augmentation, wrap_layer(layer)] if layer else [augmentation]
            rate, *others = (batch_size * rate for rate in measure_median_rates(functions, batch, arguments.seconds))
            peer = f"`{type(layer).__name__}` | {others[0]:,.0f} | {rate / others[0]:.1f}x" if layer else "none | |"
            print(f"| {name} | {rate:,.0f} | {peer} |", flush=True)


if __name__ == "__main__":
    main()
