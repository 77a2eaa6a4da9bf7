"""Time every builder and option through tf.data and NumPy, on inputs other than the comparison's.

    python benchmarks/wide.py DIRECTORY [--only TEXT] [--seed 1]

A row shows the seconds from opening to the first batch, then the windows/s and the MB/s once the rows are loaded.
"""

import argparse
import functools
import os
import tempfile
import time
from pathlib import Path

import h5py
import hdf5plugin
import keras
import numpy as np
import tensorflow as tf
from measure import measure_rate
from workloads import (
    CAMERAS,
    ensure_written,
    evict_page_cache,
    generate_frames,
    generate_noise,
    warm_page_cache,
    write_d4rl,
    write_minari,
    write_recon,
    write_robomimic,
)

import tfh5rl

SECONDS = 1.0


def write_aloha(directory, rng, scale):
    directory.mkdir()
    frames = generate_frames(rng, 100, 480, 640)
    for index in range(round(8 * scale)):
        with h5py.File(directory / f"episode_{index}.hdf5", "w") as file:
            file.attrs["sim"], file["action"], file["observations/qpos"] = True, *generate_noise(rng, 2, 100, 14)
            file.create_dataset("observations/images/top", data=frames, chunks=(1, 480, 640, 3))


INPUTS = {
    "lowdim": (write_d4rl, 1),
    "lowdim / 100": (write_d4rl, 0.01),
    "lowdim x 10": (write_d4rl, 10),
    "episodes / 10": (write_minari, 0.1),
    "image / 4": (write_robomimic, 0.25),
    "LZF / 4": (functools.partial(write_robomimic, compression="lzf"), 0.25),
    "Blosc / 4": (functools.partial(write_robomimic, **hdf5plugin.Blosc()), 0.25),
    "jpeg / 4": (write_recon, 0.25),
    "ALOHA, 480x640": (write_aloha, 1),
}
RESIZED_SPEC = tfh5rl.EnvSpec({camera: tfh5rl.Field((48, 48, 3)) for camera in CAMERAS}, "actions")
ONE_FRAME = {"observations/images/top": 0, "observations/qpos": 0}


def make_case(caption, source, builder="windows", open_options=None, **arguments):
    is_small = source.startswith(("lowdim", "episodes"))
    defaults = {"batch_size": 256 if is_small else 32, "seed": 0, "repeat": True}
    if builder in ("windows", "dynamics"):
        defaults["horizon"] = 16 if is_small else 8
    return caption, source, builder, open_options or {}, defaults | arguments


CASES = [
    make_case("Unpadded windows", "lowdim", edge="drop"),
    make_case("Unpadded windows", "lowdim / 100", edge="drop"),
    make_case("Unpadded windows", "lowdim x 10", edge="drop"),
    make_case("Padded windows", "lowdim"),
    make_case("Padded windows", "episodes / 10"),
    make_case("Weights by episode", "lowdim", weights=lambda data: np.linspace(0, 1, len(data))),
    make_case("Weights by step", "lowdim", weights=lambda data: np.linspace(0, 1, data.lengths.sum())),
    make_case("`offsets`", "lowdim", offsets={"observations": [-1, 0]}),
    make_case("`dynamics`", "lowdim", "dynamics"),
    make_case("`dynamics`, `for_fit`", "lowdim", "dynamics"),
    make_case("`transitions`", "lowdim", "transitions"),
    make_case("`n_step=3, history=4`", "lowdim", "transitions", n_step=3, history=4),
    make_case("`episodes`, batch 32", "episodes / 10", "episodes", batch_size=32),
    make_case("Batch 1", "lowdim", batch_size=1),
    make_case("Batch 4,096", "lowdim", batch_size=4096),
    make_case("Horizon 1", "lowdim", horizon=1),
    make_case("Horizon 200", "lowdim", horizon=200),
    make_case("Padded windows", "image / 4"),
    make_case("Batch 1", "image / 4", batch_size=1),
    make_case("`n_step=3, history=4`", "image / 4", "transitions", n_step=3, history=4),
    make_case("Resized to 48x48", "image / 4", open_options={"spec": RESIZED_SPEC}),
    make_case("In 64 MiB", "image / 4", open_options={"memory": "64MiB"}),
    make_case("In 64 MiB, cold page cache", "image / 4", open_options={"memory": "64MiB"}),
    make_case("In 64 MiB", "LZF / 4", open_options={"memory": "64MiB"}),
    make_case("In 64 MiB", "Blosc / 4", open_options={"memory": "64MiB"}),
    make_case("One frame, in 64 MiB", "jpeg / 4", open_options={"memory": "64MiB"}, offsets={"images/rgb_left": 0}),
    make_case("One frame, 100 actions", "ALOHA, 480x640", horizon=100, offsets=ONE_FRAME, batch_size=8),
    make_case(
        "The same in 256 MiB, batch 32",
        "ALOHA, 480x640",
        open_options={"memory": "256MiB"},
        horizon=100,
        offsets=ONE_FRAME,
    ),
]


def measure_cell(builders, path, caption, builder, open_options, arguments):
    if "for_fit" in caption and builders is tfh5rl.numpy:
        return ""
    (evict_page_cache if "cold" in caption else warm_page_cache)(path)
    start_time = time.perf_counter()
    data = tfh5rl.open(path, index_cache=False, **open_options)
    resolved_arguments = {name: value(data) if callable(value) else value for name, value in arguments.items()}
    dataset = getattr(builders, builder)(data, **resolved_arguments)
    batches = iter(tfh5rl.for_fit(dataset) if "for_fit" in caption else dataset)
    nbytes = sum(np.asarray(values).nbytes for values in tf.nest.flatten(next(batches)))
    first_seconds = time.perf_counter() - start_time
    if "cold" not in caption:
        for key in data.spec.names if "memory" not in open_options else ():
            sum(1 for _ in tfh5rl.numpy.episodes(data, key, batch_size=4 if len(data) < 100 else 64))
        measure_rate(batches, SECONDS / 2)
    speed, _ = measure_rate(batches, SECONDS)
    return f"{first_seconds:.2f} s; {speed * arguments['batch_size']:,.0f}; {speed * nbytes / 1e6:,.0f}"


def measure_fit_step(path, x, layers, **options):
    """Return the median ms per step of `model.fit` on tfh5rl's batches and on a constant batch, interleaved."""
    batches = tfh5rl.for_fit(
        tfh5rl.windows(tfh5rl.open(path), keys=[x, "actions"], repeat=True, **options), x, "actions"
    )
    constant, target = batches.take(1).cache().repeat(), batches.element_spec[1].shape[1:]
    head = [keras.layers.Flatten(), keras.layers.Dense(target.num_elements()), keras.layers.Reshape(tuple(target))]
    model, times = keras.Sequential([tfh5rl.keras_inputs(batches), *layers, *head]), {batches: [], constant: []}
    model.compile("adam", "mse")
    for dataset in [batches, constant] * 3:
        end_times = []
        timer = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, end_times=end_times, **__: end_times.append(time.time())
        )
        model.fit(dataset, steps_per_epoch=250, shuffle=False, verbose=0, callbacks=[timer])
        times[dataset].append(1000 * np.diff(end_times[50:]).mean())
    return [np.median(durations) for durations in times.values()]


def print_fit_table(get_input_path):
    dense = [keras.layers.Flatten(), keras.layers.Dense(256, "relu"), keras.layers.Dense(256, "relu")]
    convolutional = [keras.layers.Rescaling(1 / 255), *(keras.layers.Conv2D(16, 4, 3, activation="relu") for _ in "12")]
    models = {
        "Two dense layers, `lowdim`": (
            get_input_path("lowdim"),
            "observations",
            dense,
            {"horizon": 16, "batch_size": 256},
        ),
        "Two convolutions, `image`": (
            get_input_path("image / 4"),
            CAMERAS[0],
            convolutional,
            {"offsets": {CAMERAS[0]: 0}},
        ),
    }
    print("\n| `model.fit`, ms a step | tfh5rl | One constant batch |\n|---|--:|--:|")
    for caption, (path, x, layers, options) in models.items():
        tfh5rl_ms, constant_ms = measure_fit_step(path, x, layers, **{"horizon": 8} | options)
        print(f"| {caption} | {tfh5rl_ms:.2f} | {constant_ms:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path, help="the directory for the inputs")
    parser.add_argument("--only", default="", help="run the rows that contain this text")
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()

    def get_input_path(source):
        write, scale = INPUTS[source]
        name = "".join(letter for letter in f"{source} {arguments.seed}" if letter not in "/,").replace(" ", "_")
        return ensure_written(arguments.directory / name, write, arguments.seed, scale)

    print("| Case | Input | tf.data | NumPy |\n|---|---|--:|--:|")
    for caption, source, *rest in CASES:
        if arguments.only in f"{caption} {source}":
            cells = [
                measure_cell(builders, get_input_path(source), caption, *rest) for builders in (tfh5rl, tfh5rl.numpy)
            ]
            print(f"| {caption} | {source} | {' | '.join(cells)} |", flush=True)
    if arguments.only in "model.fit":
        print_fit_table(get_input_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["XDG_CACHE_HOME"]:
        main()
