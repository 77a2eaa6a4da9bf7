"""The steps that a sink has validated and not yet stored, and their transfer to a writer in segments."""

import dataclasses
import itertools
from typing import Any

import numpy as np

from tfh5rl.columns.base import ColumnArrays
from tfh5rl.hdf5.arrays import view_bytes
from tfh5rl.native.files import make_write_error
from tfh5rl.native.segments import ColumnBytes, EpisodeCursor, SegmentWriter
from tfh5rl.recording import lifecycle
from tfh5rl.recording.batched import LaneStep
from tfh5rl.recording.infos import EncodedInfo
from tfh5rl.recording.schema import EncodedStep, FlatSteps, Schema
from tfh5rl.utils.threads import Lock


@dataclasses.dataclass(eq=False, slots=True)
class PendingEpisode(EpisodeCursor):
    """An episode that is not yet completely stored.

    Attributes:
        observation: The encoded observation that precedes `steps`.
        info: The info of that observation.
        steps: The steps that are not yet stored.
        terminated: `None` until the episode has ended.
        waiting_since: The `time.monotonic` at which the timer thread first saw the oldest of `steps`.
    """

    observation: Any = None
    info: EncodedInfo = None
    steps: list[EncodedStep] = dataclasses.field(default_factory=list)
    terminated: bool | None = None
    waiting_since: float | None = None


class EpisodeQueue:
    """The mutable state of a sink, without a reference to the sink. Callers hold `lock` unless a method takes it.

    Ctrl-C is raised only at a call or a backward jump, so assignments with neither between them are atomic. At the
    jump of a loop that ends in an `if`, CPython 3.14 skips `__exit__`, so such a loop is never directly in a `with`.

    Attributes:
        open_episodes: The open episode of each lane.
        ended_episodes: Episodes to store, which remain here only while writing fails.
        flush_threshold_steps: The number of an episode's pending steps at which `store_if_full` has to be called.
    """

    def __init__(self, writer: SegmentWriter, schema: Schema, lock: Lock):
        self.writer, self._schema, self._lock = writer, schema, lock
        self.open_episodes: dict[int, PendingEpisode] = {}
        self.ended_episodes: list[PendingEpisode] = []
        self.flush_threshold_steps = 1
        self.is_closed = self.is_released = self.has_timer = self._is_store_overdue = False

    def begin_episode(self, episode: PendingEpisode) -> None:
        """Make `episode` the open one of its lane, and end the previous one as not terminated."""
        if not self.has_timer:
            lifecycle.start_timer(self)
        if episode.lane in self.open_episodes:
            self.end_episode(episode.lane, False)
        self.open_episodes[episode.lane] = episode

    def end_episode(self, lane: int, terminated: bool, *last_step: EncodedStep) -> None:
        """Move the open episode of `lane`, if any, to `ended_episodes`."""
        if episode := self.open_episodes.get(lane):
            episode.steps += last_step  # No call, so that Ctrl-C cannot separate the step from its ending.
            episode.terminated = terminated
            del self.open_episodes[lane]
            self.ended_episodes.append(episode)

    def add_lane_steps(self, lane_steps: list[LaneStep]) -> None:
        """Append one step to each lane, and begin an episode wherever its observation is not the lane's last."""
        for lane, observation, step, terminated in lane_steps:
            episode = self.open_episodes.get(lane)
            if not episode or observation != (episode.steps[-1][0] if episode.steps else episode.observation):
                self.begin_episode(episode := PendingEpisode(lane, b"", observation=observation))
            if terminated is None:
                episode.steps.append(step)
            else:
                self.end_episode(lane, terminated, step)
        self.store_ended()
        for episode in list(self.open_episodes.values()):
            if len(episode.steps) >= self.flush_threshold_steps:
                self.store_if_full(episode)

    def store_flat_steps(self, steps: FlatSteps, episode_offsets: list[int], lane: int) -> None:
        """Store `steps` in `lane`, continuing its open episode if the first observation is that episode's last."""
        encode_observation = self._schema.observations.encode_row
        self.store_ended()
        for start, stop in itertools.pairwise(episode_offsets):
            columns, terminated = steps.get_episode(start, stop)
            if episode := self.open_episodes.get(lane):
                self._store_pending(episode)
            if not episode or episode.observation != encode_observation(columns, 0):
                self.end_episode(lane, False)
                self.store_ended()
                episode = PendingEpisode(lane, b"")
            self.open_episodes.pop(lane, None)  # After a failure, no step may continue from the wrong observation.
            self.store_arrays(episode, columns, stop - start, terminated)
            if terminated is None:
                episode.observation = encode_observation(columns, stop - start)
                self.begin_episode(episode)

    def store_arrays(self, episode: PendingEpisode, arrays: ColumnArrays, steps: int, terminated: bool | None) -> None:
        """Store `steps` validated steps of `episode` directly from `arrays`."""
        start = 0
        while start < steps:
            stop = min(start + self.writer.get_max_segment_steps(), steps)
            columns = self._schema.infos.join_rows([episode.info, *[None] * (stop - start)])
            for key, rows in arrays.items():
                columns[key] = view_bytes(np.ascontiguousarray(rows[start : stop + len(rows) - steps]))
            self._store_segment(episode, columns, stop - start, terminated if stop == steps else None)
            start, episode.info = stop, None

    def store_if_full(self, episode: PendingEpisode) -> None:
        """Take the lock, and store the pending steps of `episode` if they fill a segment."""
        with self._lock:
            if self._is_store_overdue:  # The timer thread has failed, and this raises its error if it persists.
                self.store_all()
            self.flush_threshold_steps, self._is_store_overdue = self.writer.get_max_segment_steps(), False
            if len(episode.steps) >= self.flush_threshold_steps:
                self.store_ended()
                self._store_pending(episode)

    def store_overdue(self, episodes: list[PendingEpisode]) -> None:
        """Take the lock, and store the pending steps of `episodes` for the timer thread."""
        with self._lock:
            # The next step now blocks on the lock. Otherwise each write here would wait for the GIL.
            self.flush_threshold_steps, self._is_store_overdue = 1, True
            if not self.is_closed:
                self.store_ended()
                for episode in episodes:
                    self._store_pending(episode)
            self._is_store_overdue = False

    def store_all(self) -> None:
        """Store every pending step."""
        self.store_ended()
        for episode in list(self.open_episodes.values()):
            self._store_pending(episode)

    def store_ended(self) -> None:
        """Store `ended_episodes`."""
        while self.ended_episodes:
            self._store_pending(self.ended_episodes[0])
            del self.ended_episodes[0]

    def close(self) -> None:
        """Store every episode and close the writer. After Ctrl-C, a second call completes it."""
        if not self.is_closed:
            for lane in sorted(self.open_episodes):
                self.end_episode(lane, False)
            self.store_ended()
            self.is_closed = True
        if not self.is_released:
            try:
                self.writer.close()
            except Exception as error:
                self.is_released = True
                if isinstance(error, OSError):
                    raise make_write_error(error, self.writer.path) from error
                raise
            self.is_released = True

    def reset_after_fork(self) -> None:
        """Drop the parent's episodes and files in a forked child."""
        self.open_episodes, self.ended_episodes, self.has_timer = {}, [], False
        self.is_closed = self.is_released = not self.writer.reset_after_fork() or self.is_closed

    def _store_pending(self, episode: PendingEpisode) -> None:
        remaining_count = len(episode.steps)  # Another thread may continue to append steps.
        while remaining_count:
            steps = episode.steps[: min(remaining_count, self.writer.get_max_segment_steps())]
            step_count, (observation, _, _, info) = len(steps), steps[-1]
            remaining_count -= step_count
            columns = self._schema.join_steps(episode.observation, episode.info, steps)
            self._store_segment(episode, columns, step_count, None if remaining_count else episode.terminated)
            # There is no call between the store and these lines, so Ctrl-C cannot cause a second store.
            episode.observation, episode.info, episode.waiting_since = observation, info, None
            del episode.steps[:step_count]

    def _store_segment(self, episode: PendingEpisode, columns: ColumnBytes, steps: int, ending: bool | None) -> None:
        try:
            self.writer.store(episode, columns, steps, ending)
        except OSError as error:
            raise make_write_error(error, self.writer.path) from error
        episode.stored_count += steps
