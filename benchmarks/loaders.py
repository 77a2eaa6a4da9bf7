"""The loaders that are compared. Each yields endless shuffled batches of whole windows, as its framework's tensors.

Only robomimic reads these files by itself. The others get the h5py code that their users would write.
"""

import bisect
import concurrent.futures
import functools
import io
import itertools
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import h5py
import numpy as np
from PIL import Image
from workloads import CAMERAS, WORKLOADS, list_files

IN_RAM, IN_PLACE, CONVERTED, LIMIT, DEFAULT_BUDGET, SMALL_BUDGET = (
    "all in RAM",
    "in place",
    "converted",
    "limit",
    "2 GiB",
    "256 MiB",
)
IMAGE_WORKLOADS = ("image", "gzip", "jpeg")

rng = np.random.default_rng(0)


class Loader(NamedTuple):
    make_batches: Callable
    storage: str
    imports: tuple[str, ...]
    workloads: tuple[str, ...]
    environment: str  # PyTorch and JAX each have their own virtual environment.


LOADERS: dict[str, Loader] = {}


def register_loader(name, storage, *imports, workloads=tuple(WORKLOADS), environment="", **arguments):
    def register(make_batches):
        LOADERS[name] = Loader(functools.partial(make_batches, **arguments), storage, imports, workloads, environment)
        return make_batches

    return register


class H5pyWindows:
    """The windows of a workload, read through h5py one at a time. An unpickled copy reopens the files."""

    def __init__(self, path, workload, chunk_cache=None):
        self._arguments, self.horizon = (path, workload, chunk_cache), workload.horizon
        files = [
            h5py.File(file, rdcc_nbytes=chunk_cache, rdcc_nslots=chunk_cache and 10007) for file in list_files(path)
        ]
        is_flat = "timeouts" in files[0]
        groups = files if is_flat or path.is_dir() else files[0].get("data", files[0]).values()
        self.tables = [{key: group[key] for key in workload.keys} for group in groups]
        self.lengths = np.array([len(table[workload.keys[-1]]) for table in self.tables])
        self.episodes = [(table, 0) for table in self.tables]
        if is_flat:
            is_end = files[0]["terminals"][:] | files[0]["timeouts"][:]
            first_rows = np.flatnonzero(np.concatenate([[True], is_end[:-1]]))
            self.lengths = np.diff(first_rows, append=len(is_end))
            self.episodes = [(self.tables[0], first_row) for first_row in first_rows.tolist()]
        self._window_offsets = [0, *itertools.accumulate(np.maximum(self.lengths - self.horizon + 1, 0).tolist())]

    def __reduce__(self):
        return H5pyWindows, self._arguments

    def __len__(self):
        return self._window_offsets[-1]

    def __getitem__(self, index):
        episode = bisect.bisect_right(self._window_offsets, index) - 1
        table, first_row = self.episodes[episode]
        first_row += index - self._window_offsets[episode]
        return {key: decode_rows(dataset[first_row : first_row + self.horizon]) for key, dataset in table.items()}

    def get_window_starts(self):
        """Return the first row of each window in the concatenated columns."""
        first_rows = np.cumsum(self.lengths) - self.lengths
        return np.arange(len(self)) + np.repeat(first_rows - self._window_offsets[:-1], np.diff(self._window_offsets))

    def list_datasets(self, key):
        """Return each dataset of `key` with its step count, which excludes a final observation."""
        return [(table[key], len(next(reversed(table.values())))) for table in self.tables]

    def read_column(self, key):
        return np.concatenate([decode_rows(dataset[:steps]) for dataset, steps in self.list_datasets(key)])

    def read_column_preallocated(self, key):
        """Read `key` into a preallocated array, decoding frames on all cores."""
        example, parts = self[0][key], self.list_datasets(key)
        out = np.empty((self.lengths.sum(), *example.shape[1:]), example.dtype)

        def read_part(part, end):
            dataset, steps = part
            if dataset.dtype.kind == "S":
                out[end - steps : end] = decode_rows(dataset[:steps])
            else:
                dataset.read_direct(out, np.s_[:steps], np.s_[end - steps : end])

        with concurrent.futures.ThreadPoolExecutor(os.cpu_count() if parts[0][0].dtype.kind == "S" else 1) as pool:
            list(pool.map(read_part, parts, itertools.accumulate(steps for _, steps in parts)))
        return out

    def read_columns(self):
        return {key: self.read_column(key) for key in self.tables[0]}

    def make_done_flags(self):
        flags = np.zeros(self.lengths.sum(), bool)
        flags[self.lengths.cumsum() - 1] = True
        return flags

    def split_episodes(self, column):
        return np.split(column, self.lengths.cumsum()[:-1])


def decode_rows(rows):
    return np.array([Image.open(io.BytesIO(row)) for row in rows]) if rows.dtype.kind == "S" else rows


@register_loader("tfh5rl, 256 MiB", SMALL_BUDGET, "tensorflow", "tfh5rl", workloads=IMAGE_WORKLOADS, memory="256MiB")
@register_loader("tfh5rl.numpy", DEFAULT_BUDGET, "tfh5rl", as_numpy=True)
@register_loader("tfh5rl", DEFAULT_BUDGET, "tensorflow", "tfh5rl")
def load_tfh5rl(path, workload, as_numpy=False, **open_options):
    import tfh5rl

    windows = tfh5rl.numpy.windows if as_numpy else tfh5rl.windows
    data = tfh5rl.open(path, **open_options)
    return windows(
        data, workload.horizon, workload.keys, edge="drop", batch_size=workload.batch_size, seed=0, repeat=True
    )


@register_loader("tf.gather, tuned", IN_RAM, "tensorflow", "tfh5rl", is_tuned=True)
@register_loader("tf.gather", IN_RAM, "tensorflow", "tfh5rl")
def load_tf_gather(path, workload, is_tuned=False):
    import tensorflow as tf

    from tfh5rl.tf.runtime_workarounds import restore_heap_reuse

    if is_tuned:
        restore_heap_reuse()
    source, read = (
        H5pyWindows(path, workload),
        H5pyWindows.read_column_preallocated if is_tuned else H5pyWindows.read_column,
    )
    columns = {key: tf.constant(read(source, key)) for key in workload.keys} | {
        "done": tf.constant(source.make_done_flags())
    }
    starts, offsets = tf.constant(source.get_window_starts()), np.arange(workload.horizon)

    def sample_batch(_):
        rows = (
            tf.gather(starts, tf.random.uniform([workload.batch_size, 1], maxval=len(source), dtype=tf.int32)) + offsets
        )
        return tf.nest.map_structure(lambda column: tf.gather(column, rows), columns)

    return tf.data.Dataset.counter().map(sample_batch, tf.data.AUTOTUNE).prefetch(tf.data.AUTOTUNE)


@register_loader("np.stack", IN_RAM, "tensorflow")
def load_numpy_stack(path, workload):
    import tensorflow as tf

    source = H5pyWindows(path, workload)
    columns, starts = source.read_columns() | {"done": source.make_done_flags()}, source.get_window_starts()
    while True:
        windows = [slice(start, start + workload.horizon) for start in rng.choice(starts, workload.batch_size).tolist()]
        yield {key: tf.constant(np.stack([column[rows] for rows in windows])) for key, column in columns.items()}


@register_loader("Flashbax", IN_RAM, "flashbax", environment="jax")
def load_flashbax(path, workload):
    """Sample a Flashbax buffer. Its windows may cross episode boundaries, which favours it."""
    import flashbax
    import jax

    source = H5pyWindows(path, workload)
    steps = jax.tree.map(lambda column: column[None], source.read_columns() | {"done": source.make_done_flags()})
    buffer = flashbax.make_trajectory_buffer(
        add_batch_size=1,
        sample_batch_size=workload.batch_size,
        sample_sequence_length=workload.horizon,
        period=1,
        min_length_time_axis=workload.horizon,
        max_length_time_axis=int(source.lengths.sum()),
    )
    state = jax.jit(buffer.add, donate_argnums=0)(buffer.init(jax.tree.map(lambda column: column[0, 0], steps)), steps)
    del steps
    sample_batch = jax.jit(lambda state, index: buffer.sample(state, jax.random.key(index)))
    return (jax.block_until_ready(sample_batch(state, index)) for index in itertools.count())


@register_loader("TorchRL", IN_RAM, "torchrl.data", environment="torch")
def load_torchrl(path, workload):
    import tensordict
    from torchrl import data

    source = H5pyWindows(path, workload)
    columns = source.read_columns() | {"episode": np.arange(len(source.lengths)).repeat(source.lengths)}
    buffer = data.ReplayBuffer(
        storage=data.TensorStorage(tensordict.TensorDict(columns, batch_size=[len(columns["episode"])])),
        sampler=data.SliceSampler(
            slice_len=workload.horizon, traj_key="episode", truncated_key=None, cache_values=True
        ),
    )
    return (buffer.sample(workload.batch_size * workload.horizon) for _ in itertools.count())


@register_loader("d3rlpy", IN_RAM, "d3rlpy", workloads=("lowdim", "episodes", "image", "gzip"), environment="torch")
def load_d3rlpy(path, workload):
    from d3rlpy import dataset

    source = H5pyWindows(path, workload)
    episodes = [
        dataset.Episode(
            observations[0] if len(observations) == 1 else observations, actions, rewards[:, None], terminated=True
        )
        for *observations, actions, rewards in zip(
            *map(source.split_episodes, source.read_columns().values()), strict=True
        )
    ]
    buffer = dataset.create_infinite_replay_buffer(episodes)
    return (buffer.sample_trajectory_batch(workload.batch_size, workload.horizon) for _ in itertools.count())


@register_loader("tf.io.decode_jpeg", "encoded in RAM", "tensorflow", workloads=("jpeg",))
def load_tf_decode_jpeg(path, workload):
    import tensorflow as tf

    source = H5pyWindows(path, workload)
    frames = tf.constant(
        [frame for dataset, _ in source.list_datasets(workload.keys[0]) for frame in dataset[:].tolist()]
    )
    columns = {key: tf.constant(source.read_column(key)) for key in workload.keys[1:]}

    def decode_window(start):
        decoded = [
            tf.io.decode_jpeg(frame) for frame in tf.unstack(frames[start : start + workload.horizon], workload.horizon)
        ]
        return tf.stack(decoded), {key: column[start : start + workload.horizon] for key, column in columns.items()}

    starts = tf.data.Dataset.from_tensor_slices(source.get_window_starts()).shuffle(len(source)).repeat()
    return starts.map(decode_window, os.cpu_count()).batch(workload.batch_size).prefetch(2)


@register_loader("TFRecord", CONVERTED, "tensorflow")
def load_tfrecord(path, workload):
    """Follow RLDS: write a record per episode, split it into windows, and shuffle in a buffer of 256 MB."""
    import tensorflow as tf

    source, records = H5pyWindows(path, workload), os.path.join(tempfile.gettempdir(), "episodes.tfrecord")
    example = source[0]
    with tf.io.TFRecordWriter(records) as writer:
        for episode in zip(*map(source.split_episodes, source.read_columns().values()), strict=True):
            writer.write(tf.io.serialize_tensor([rows.tobytes() for rows in episode]).numpy())

    def split_into_windows(record):
        fields = zip(tf.unstack(tf.io.parse_tensor(record, tf.string), len(example)), example.values(), strict=True)
        columns = [
            tf.reshape(tf.io.decode_raw(raw, template.dtype), [-1, *template.shape[1:]]) for raw, template in fields
        ]
        rows = tf.range(len(columns[0]) - workload.horizon + 1)[:, None] + tf.range(workload.horizon)
        return {key: tf.gather(column, rows) for key, column in zip(example, columns, strict=True)}

    buffer_size = min(100_000, (256 << 20) // sum(rows.nbytes for rows in example.values()))
    windows = tf.data.TFRecordDataset(records).repeat().map(split_into_windows, os.cpu_count()).unbatch()
    return windows.shuffle(buffer_size).batch(workload.batch_size).prefetch(2)


@register_loader(
    "from_generator, tuned", "chunks in RAM", "tensorflow", workloads=("lowdim", "gzip"), chunk_cache=1 << 28
)
@register_loader("from_generator", IN_PLACE, "tensorflow")
def load_from_generator(path, workload, chunk_cache=None):
    import tensorflow as tf

    source = H5pyWindows(path, workload, chunk_cache)

    def generate_batches():
        while True:
            windows = [source[index] for index in rng.integers(len(source), size=workload.batch_size).tolist()]
            yield {key: np.stack([window[key] for window in windows]) for key in workload.keys}

    specs = {key: tf.TensorSpec((workload.batch_size, *rows.shape), rows.dtype) for key, rows in source[0].items()}
    return tf.data.Dataset.from_generator(generate_batches, output_signature=specs).prefetch(2)


@register_loader("Grain, processes", IN_PLACE, "grain", environment="jax", in_processes=True)
@register_loader("Grain, threads", IN_PLACE, "grain", environment="jax")
def load_grain(path, workload, in_processes=False):
    import absl.flags
    import grain

    absl.flags.FLAGS.mark_as_parsed()
    threads = 0 if in_processes else os.cpu_count()
    batches = grain.MapDataset.source(H5pyWindows(path, workload)).shuffle(seed=0).repeat().batch(workload.batch_size)
    batches = batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=threads))
    return batches.mp_prefetch(grain.MultiprocessingOptions(os.cpu_count())) if in_processes else batches


@register_loader("robomimic", IN_PLACE, "robomimic.utils.dataset", workloads=("image", "gzip"), environment="torch")
def load_robomimic(path, workload):
    """Use the cache mode that robomimic recommends for images, and one worker per core."""
    import torch
    from robomimic.utils import dataset, obs_utils

    cameras = [camera.split("/")[1] for camera in CAMERAS]
    obs_utils.initialize_obs_utils_with_obs_specs({"obs": {"low_dim": ["robot0_eef_pos"], "rgb": cameras}})
    sequences = dataset.SequenceDataset(
        hdf5_path=str(path),
        obs_keys=[*cameras, "robot0_eef_pos"],
        dataset_keys=["actions", "rewards"],
        seq_length=workload.horizon,
        pad_seq_length=False,
        load_next_obs=False,
        hdf5_cache_mode="low_dim",
    )
    epoch = torch.utils.data.DataLoader(
        sequences, workload.batch_size, shuffle=True, num_workers=os.cpu_count(), drop_last=True
    )
    return itertools.chain.from_iterable(itertools.repeat(epoch))


@register_loader("One constant batch", LIMIT, "tensorflow", workloads=("lowdim",))
def load_constant_batch(path, workload):
    """Repeat one batch, to measure the overhead of TensorFlow's iterator."""
    import tensorflow as tf

    window = H5pyWindows(path, workload)[0] | dict.fromkeys(
        ["done", "terminated", "mask"], np.zeros(workload.horizon, bool)
    )
    return tf.data.Dataset.from_tensors({key: [rows] * workload.batch_size for key, rows in window.items()}).repeat()


@register_loader("memcpy", LIMIT, workloads=("image", "jpeg"))
def load_memcpy(path, workload):
    """Copy a batch's bytes from random offsets in 1 GiB, on one core."""
    nbytes = sum(rows.nbytes for rows in H5pyWindows(path, workload)[0].values())
    windows, batch = np.ones(((1 << 30) // nbytes, nbytes), np.uint8), np.empty((workload.batch_size, nbytes), np.uint8)
    return (
        windows.take(rng.integers(len(windows), size=workload.batch_size), 0, batch, "clip") for _ in itertools.count()
    )
