"""From raw runs to a trained policy: clean them, save them as HDF5, and train with balance and new backgrounds.

    python examples/raw_runs.py OUTPUT [--runs DIRECTORY] [--textures DIRECTORY]

A run is a directory with `log.csv`, the images that it names and, if the run succeeded, a file called `Success`:

    image,steering
    0000.png,0.25
    0001.png,-0.1

Without --runs, the script first generates some runs, in which a camera follows a bright line over a dark floor.
"""

import argparse
import csv
import math
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

import tfh5rl

WIDTH, HEIGHT = 48, 32


def generate_runs(directory, run_count=24, step_count=80):
    """Write `run_count` synthetic runs, with most steering near 0. Every sixth run fails."""
    rng = np.random.default_rng(0)
    for index in range(run_count):
        run = directory / f"run_{index:02}"
        run.mkdir(parents=True, exist_ok=True)
        lines = ["image,steering"]
        for step, steering in enumerate(np.sin(np.arange(step_count) / 9 + rng.uniform(0, 7)) ** 5):
            frame = Image.new("RGB", (WIDTH, HEIGHT), (40, 40, 45))
            ImageDraw.Draw(frame).line([(WIDTH / 2, HEIGHT), (WIDTH / 2 * (1 + steering), 0)], "white", width=5)
            frame.save(run / f"{step:04}.png")
            lines.append(f"{step:04}.png,{steering:.3f}")
        (run / "log.csv").write_text("\n".join(lines) + "\n")
        if index % 6:
            (run / "Success").touch()


def read_log(path):
    """Return the image path and the steering of each step in the log at `path`."""
    images, steering = [], []
    with open(path, newline="", encoding="utf-8-sig", errors="replace") as file:
        lines = list(file)
        delimiter = max(",;\t", key="".join(lines).lstrip().partition("\n")[0].count)
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader if "".join(row).strip())
        header = [name.lower() for name in next(rows, [])]
        if header.count("image") != 1 or header.count("steering") != 1:
            raise ValueError(f"{path} must be UTF-8 and begin with the names 'image' and 'steering', not {header}.")
        for row in rows:
            location, cells = f"{path}, line {reader.line_num}", dict(zip(header, row, strict=False))
            if len(row) != len(header):
                raise ValueError(f"{location} has {len(row)} cells, where the header has {len(header)}.")
            images.append(path.parent / cells["image"])
            steering.append(parse_steering(cells["steering"], location))
            if not images[-1].is_file():
                raise ValueError(f"{location}: there is no image {cells['image']!r}.")
    if not images:
        raise ValueError(f"{path} has no steps. Remove that run.")
    return images, np.array(steering, np.float32)


def parse_steering(text, location):
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError(f"{location}: the steering {text!r} is not a finite number, such as -0.25.")
    return number


def read_frames(paths):
    frames = np.empty((len(paths), HEIGHT, WIDTH, 3), np.uint8)
    for frame, path in zip(frames, paths, strict=True):
        with Image.open(path) as image:
            frame[...] = image.convert("RGB").resize((WIDTH, HEIGHT))
    return frames


def open_runs(directory):
    """Open the runs in `directory`. Images are read on demand, so memory does not limit the number of runs."""
    paths = sorted(directory.glob("*/log.csv"))
    if not paths:
        raise ValueError(f"{directory} contains no run with a log.csv.")
    images, episodes = [], []
    for path in paths:
        image_paths, steering = read_log(path)
        success = np.full(len(image_paths), (path.parent / "Success").exists())
        episodes.append({"observations": np.zeros(len(image_paths)), "actions": steering, "success": success})
        images.append(image_paths)
    return tfh5rl.from_episodes(episodes).assign("observations", lambda run: read_frames(images[int(run.name)]))


def train_policy(data, textures, epochs):
    import keras
    from keras import layers

    def make_dataset(split, seed):
        weights = tfh5rl.balance(split, "actions", bins=5)
        dataset = tfh5rl.augment.apply(
            tfh5rl.windows(split, 1, offsets={"observations": 0, "actions": 0}, weights=weights, seed=seed),
            tfh5rl.augment.replace_background("observations", textures, probability=0.8, seed=seed),
            tfh5rl.augment.scale("observations"),
        )
        return tfh5rl.for_fit(dataset, "observations", "actions")

    keras.utils.set_random_seed(0)
    convolutions = [layers.Conv2D(16, 5, strides=2, activation="relu") for _ in range(2)]
    model = keras.Sequential([*convolutions, layers.Flatten(), layers.Dense(32, "relu"), layers.Dense(1)])
    model.compile("adam", "mse")
    training, validation = data.split(0.8)
    model.fit(make_dataset(training, 0), epochs=epochs, shuffle=False, verbose=2)
    error = model.evaluate(make_dataset(validation, 1), verbose=0)
    print(f"Squared error on held-out runs, with balanced steering and new backgrounds: {error:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a new directory")
    parser.add_argument("--runs", type=Path, help="a directory of runs")
    parser.add_argument("--textures", type=Path, help="a directory of images; the default background is noise")
    parser.add_argument("--max-bytes", default="2MB", help="the size limit of each HDF5 file")
    parser.add_argument("--epochs", type=int, default=5, help="0 only converts")
    arguments = parser.parse_args()
    if arguments.runs is None:
        generate_runs(arguments.output / "raw")

    runs = open_runs(arguments.runs or arguments.output / "raw")
    cleaned = tfh5rl.clean(runs.filter(lambda run: run.success), drop_first=2, min_length=5)
    tfh5rl.save(cleaned, arguments.output / "hdf5", shuffle=True, seed=0, max_bytes=arguments.max_bytes)

    with tfh5rl.open(arguments.output / "hdf5") as data:
        steering = tfh5rl.stats(data)["actions"]
        print(f"Kept {len(data)} of {len(runs)} runs, with {data.lengths.sum()} steps.")
        print(f"Steering has a mean of {steering.mean:.4f} and a deviation of {steering.std:.4f}.")
        if arguments.epochs:
            train_policy(data, arguments.textures, arguments.epochs)


if __name__ == "__main__":
    try:
        main()
    except (ValueError, OSError, csv.Error, tfh5rl.DataError) as error:
        sys.exit(f"Error: {error}")
