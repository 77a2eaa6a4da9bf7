"""`ReplayBuffer`: the newest steps, in a ring on disk."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.hdf5.limits import MAX_ROWS
from tfh5rl.native.files import make_write_error
from tfh5rl.native.generation_writer import RingWriter
from tfh5rl.native.ring_writer import MAX_ATTRS_BYTES, divide_capacity
from tfh5rl.recording.episode_queue import PendingEpisode
from tfh5rl.recording.ring_snapshot import RingSnapshot
from tfh5rl.recording.sink import Sink
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.arguments import require_int


class ReplayBuffer(Sink):
    """The newest `capacity` steps, in one HDF5 file that may be larger than memory. It is a context manager.

    It takes steps as a `Recorder` does, and every builder samples it while it is being filled. `len(buffer)` counts its
    steps, and `buffer[10:20]` reads some. `tfh5rl.open(path)` returns a snapshot, in any process.

    Args:
        path: The file, where an existing buffer is reopened. `None` is a temporary file, removed on `close`.
        capacity: The maximum step count.
        spec: The keys' shapes, dtypes and limits. The default takes them from the first step.
        lanes: One for each env of a vector env. They share the capacity evenly. A buffer that is reopened has its own.
        attrs: Attributes of a new buffer, as any JSON-serializable values.

    Raises:
        DataError: If another buffer is writing to the file, or the file is anything but a buffer of this capacity.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None,
        capacity: int,
        spec: EnvSpec | None = None,
        lanes: int = 1,
        attrs: Mapping[str, Any] | None = None,
    ):
        self.capacity = require_int("capacity", capacity, maximum=MAX_ROWS // 4)
        super().__init__(spec, attrs)
        lanes = require_int("lanes", lanes, maximum=self.capacity)
        path = None if path is None else os.path.realpath(os.path.expanduser(path))
        with contextlib.ExitStack() as cleanup:
            try:
                self._writer = RingWriter(path, self._schema, self._attrs, self.capacity, lanes)
                cleanup.callback(self._writer.close)
                self._writer.reopen(self._schema.adopt_recording)
            except OSError as error:
                raise make_write_error(error, path or "a temporary directory") from error
            cleanup.pop_all()
        self.path = self._writer.path
        self._attach_writer(self._writer)

    @property
    def lanes(self) -> int:
        """The number of episodes that can be open at once."""
        return self._writer.lane_count

    @property
    def spec(self) -> EnvSpec:
        """The keys, with their roles, shapes, dtypes and limits."""
        with self.lock_snapshot() as snapshot:
            return snapshot.make_example(1).spec

    def __len__(self) -> int:
        with self._lock:
            self._require_open()
            self._writer.verify_file(0)
            ring = self._writer.ring
            step_counts = list(map(ring.count_steps, range(self.lanes))) if ring else [0] * self.lanes
            for episode in (*self._queue.ended_episodes, *self._queue.open_episodes.values()):
                step_counts[episode.lane] += len(episode.steps)
            return sum(map(min, step_counts, divide_capacity(self.capacity, self.lanes), strict=True))

    def __getitem__(self, index: Any) -> dict[str, Any]:
        """Return steps, oldest first in each lane: each key, `"next/"` observations, `"done"` and `"terminated"`."""
        with self.lock_snapshot() as snapshot:
            size = snapshot.step_count
            indices = np.arange(*index.indices(size)) if isinstance(index, slice) else np.asarray(index)
            if indices.size and (indices.dtype.kind not in "iu" or indices.min() < -size or indices.max() >= size):
                raise IndexError(f"The index {index!r} is invalid for a buffer of {size} steps.")
            steps = snapshot.read_steps(indices.astype(np.int64).ravel() % max(1, size))
        return {key: rows.reshape(indices.shape + rows.shape[1:])[()] for key, rows in steps.items()}

    def __repr__(self) -> str:
        status = "closed" if self.closed else f"{len(self):,} of {self.capacity:,} steps"
        return f"<ReplayBuffer {self.path!r}: {status}>"

    def add_episode(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminated: Any = False,
        *,
        lane: int | None = None,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Store a whole episode: T actions and rewards, and T+1 observations. It ends an open one in its lane.

        Without `lane`, it goes to the lane that has received the fewest steps, among those with no open episode.
        """
        with self._lock:
            lane = self._choose_lane() if lane is None else lane
            super().add_episode(observations, actions, rewards, terminated, lane=lane, attrs=attrs)

    def use_lanes(self, lanes: int) -> None:
        """Prepare for a vector env of `lanes` envs. Once a step is stored, the number is fixed."""
        lanes = require_int("lanes", lanes, maximum=self.capacity)
        with self._lock:
            conflicts = [episode.steps or lane >= lanes for lane, episode in self._queue.open_episodes.items()]
            self._writer.set_lane_count(lanes, any(conflicts))

    @contextlib.contextmanager
    def lock_snapshot(self) -> Iterator[RingSnapshot]:
        """Yield every step so far to a builder, and block writes until the block ends."""
        with self._lock:
            self._require_open()
            self._queue.store_all()
            self._writer.verify_file(0)
            if not self._writer.ring and not self._schema.resolve_from_spec():
                problem = "The buffer is empty, so its keys are not known yet."
                raise DataError(f"{problem} Add a step first, or pass spec=EnvSpec.from_env(env).", self.path)
            yield RingSnapshot(self._writer, self._schema, -(-self.capacity // self.lanes), self._queue.open_episodes)

    def _choose_lane(self) -> int:
        if self.lanes == 1:
            return 0
        if not (idle_lanes := [lane for lane in range(self.lanes) if lane not in self._queue.open_episodes]):
            problem = f"All {self.lanes} lanes have an open episode, and add_episode would end one."
            raise DataError(f"{problem} Pass lane= to choose it, or call end_episode first.", self.path)
        self._writer.verify_file(0)
        ring = self._writer.ring
        return min(idle_lanes, key=ring.count_received_steps().__getitem__) if ring else idle_lanes[0]

    def _create_episode(self, lane: int, attrs: Mapping[str, Any] | None) -> PendingEpisode:
        episode = super()._create_episode(lane, attrs)
        if episode.lane >= self._writer.lane_count:
            raise ValueError(f"There is no lane {lane}. Pass lanes={episode.lane + 1} or more to the ReplayBuffer.")
        if len(episode.attrs_json) > MAX_ATTRS_BYTES:
            problem = f"An episode's attrs take {len(episode.attrs_json)} bytes, and the limit is {MAX_ATTRS_BYTES}."
            raise DataError(f"{problem} Shorten them, or use a Recorder.", self.path)
        return episode
