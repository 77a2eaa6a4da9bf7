"""The benchmark's five datasets. Their content is synthetic, and their layouts and chunking match the real producers'.

python benchmarks/workloads.py DIRECTORY [NAME ...] [--seed 0] [--scale 1]
"""

import argparse
import functools
import io
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np
from PIL import Image

CAMERAS = ["obs/agentview_image", "obs/robot0_eye_in_hand_image"]


def generate_noise(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def generate_frames(rng, step_count, height, width):
    """Return frames of a random walk over a blurred scene. Noise limits gzip to about 3:1, as on real frames."""
    scene = np.asarray(
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((2 * width, 2 * height))
    )
    positions = np.clip(
        rng.integers(-1, 2, (step_count, 2)).cumsum(0) + np.array([height, width]) // 2, 0, [height, width]
    )
    frames = np.array([scene[top:, left:][:height, :width] for top, left in positions])
    return frames ^ (rng.random(frames.shape, np.float32) < 1 / 8)


def draw_lengths(rng, count, min_length, max_length):
    return rng.integers(min_length, max_length + 1, max(2, round(count))).tolist()


def make_end_flags(step_count):
    return np.arange(1, step_count + 1) == step_count


def write_d4rl(path, rng, scale):
    ends = np.concatenate([make_end_flags(step_count) for step_count in draw_lengths(rng, 1667 * scale, 200, 1000)])
    is_terminal, step_count = rng.random(len(ends)) < 0.5, len(ends)
    columns = {
        "observations": generate_noise(rng, step_count, 17),
        "actions": generate_noise(rng, step_count, 6),
        "rewards": generate_noise(rng, step_count),
    }
    with h5py.File(path, "w") as file:
        for key, rows in (columns | {"terminals": ends & is_terminal, "timeouts": ends & ~is_terminal}).items():
            file.create_dataset(key, data=rows, compression="gzip")


def write_minari(path, rng, scale):
    with h5py.File(path, "w") as file:
        for index, step_count in enumerate(draw_lengths(rng, 10_000 * scale, 40, 160)):
            episode = file.create_group(f"episode_{index}")
            episode.attrs["id"], episode.attrs["total_steps"] = index, step_count
            columns = {
                "observations": generate_noise(rng, step_count + 1, 17),
                "actions": generate_noise(rng, step_count, 6),
            }
            columns |= {"rewards": rng.standard_normal(step_count), "terminations": make_end_flags(step_count)}
            for key, rows in (columns | {"truncations": np.zeros(step_count, bool)}).items():
                episode.create_dataset(key, data=rows, maxshape=(None, *rows.shape[1:]))


def write_robomimic(path, rng, scale, **filters):
    demo_lengths = draw_lengths(rng, 200 * scale, 100, 200)
    with h5py.File(path, "w") as file:
        environment = json.dumps({"env_name": "Synthetic", "type": 1, "env_kwargs": {}})
        file.create_group("data").attrs.update(total=sum(demo_lengths), env_args=environment)
        for index, step_count in enumerate(demo_lengths):
            demo = file.create_group(f"data/demo_{index}")
            demo.attrs["num_samples"] = step_count
            demo.update(
                actions=generate_noise(rng, step_count, 7),
                rewards=generate_noise(rng, step_count),
                dones=make_end_flags(step_count).astype(int),
            )
            demo["obs/robot0_eef_pos"] = generate_noise(rng, step_count, 3)
            for camera in CAMERAS:
                demo.create_dataset(camera, data=generate_frames(rng, step_count, 84, 84), **filters)


def encode_jpeg(frame):
    Image.fromarray(frame).save(stream := io.BytesIO(), "JPEG", quality=90)
    return stream.getvalue()


def write_recon(directory, rng, scale):
    directory.mkdir()
    for index, step_count in enumerate(draw_lengths(rng, 300 * scale, 50, 150)):
        with h5py.File(directory / f"rollout_{index}.hdf5", "w") as file:
            file["images/rgb_left"] = np.array(
                [encode_jpeg(frame) for frame in generate_frames(rng, step_count, 96, 128)]
            )
            file["jackal/position"], file["collision/close"] = (
                generate_noise(rng, step_count, 3),
                make_end_flags(step_count),
            )
            file["commands/linear_velocity"], file["commands/angular_velocity"] = generate_noise(rng, 2, step_count)


class Workload(NamedTuple):
    """A dataset and how it is sampled. The last key has one row per step. An epoch is `window_count` windows."""

    file: str
    write: Callable
    keys: list[str]
    horizon: int
    batch_size: int
    window_count: int


_STATE = ["observations", "actions", "rewards"], 16, 256, 1_000_000
_DEMO = [*CAMERAS, "obs/robot0_eef_pos", "actions", "rewards"], 8, 32, 30_000
_DRIVE = ["images/rgb_left", "jackal/position", "collision/close"]
_DRIVE += ["commands/angular_velocity", "commands/linear_velocity"]

WORKLOADS = {
    "lowdim": Workload("lowdim.hdf5", write_d4rl, *_STATE),
    "episodes": Workload("episodes.hdf5", write_minari, *_STATE),
    "image": Workload("image.hdf5", write_robomimic, *_DEMO),
    "gzip": Workload("gzip.hdf5", functools.partial(write_robomimic, compression="gzip"), *_DEMO),
    "jpeg": Workload("jpeg", write_recon, _DRIVE, 8, 32, 30_000),
}


def ensure_written(path, write, seed=0, scale=1.0):
    """Create `path` atomically with `write` unless it exists, and return it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            write(Path(temporary_directory, path.name), np.random.default_rng(seed), scale)
            Path(temporary_directory, path.name).rename(path)
    return path


def list_files(path):
    return sorted(path.iterdir()) if path.is_dir() else [path]


def warm_page_cache(path):
    """Read the files of `path` into the page cache."""
    for file in list_files(path):
        with file.open("rb", buffering=0) as stream:
            while stream.read(1 << 20):
                pass


def evict_page_cache(path):
    """Evict the files of `path` from the page cache."""
    for file in list_files(path):
        with file.open("rb") as stream:
            os.fsync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1)
    arguments = parser.parse_args()
    for workload in map(WORKLOADS.__getitem__, arguments.names):
        print(ensure_written(arguments.directory / workload.file, workload.write, arguments.seed, arguments.scale))
