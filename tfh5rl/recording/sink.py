"""The methods that `Recorder` and `ReplayBuffer` share: validating steps and passing them to a queue."""

import contextlib
import json
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.native.files import make_write_error
from tfh5rl.native.format import encode_json
from tfh5rl.native.segments import SegmentWriter
from tfh5rl.recording import lifecycle
from tfh5rl.recording.batched import AutoresetFilter, VectorStepDetector
from tfh5rl.recording.episode_queue import EpisodeQueue, PendingEpisode
from tfh5rl.recording.schema import Schema
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.arguments import require_int
from tfh5rl.utils.threads import Lock


class Sink:
    """Receives steps. Each call is validated before any of it is kept, so recording can continue after an error.

    Actions and rewards may be `None` throughout a recording, unless its spec names them.
    """

    def __init__(self, spec: EnvSpec | None, attrs: Mapping[str, Any] | None):
        self._lock = Lock()
        self._schema, self._attrs = Schema(spec, self._lock), json.loads(encode_json(dict(attrs or {})))
        self._autoreset_filter, self._vector_step_detector = AutoresetFilter(), VectorStepDetector()

    @property
    def closed(self) -> bool:
        """Whether it is closed, or belongs to another process."""
        return self._queue.is_closed

    def reset(
        self,
        observation: Any,
        info: Mapping[str, Any] | None = None,
        *,
        lane: int = 0,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Begin an episode. An open episode in `lane` is stored as not terminated.

        Args:
            observation: An array, or a dict or tuple of them.
            info: The info that `env.reset` returned.
            lane: The index of the env in a vector env. Each lane has its own open episode.
            attrs: The episode's attributes, as any JSON-serializable values.
        """
        episode, schema = self._create_episode(lane, attrs), self._schema
        try:
            episode.observation = schema.observations.encode(observation)
            episode.info = schema.infos.encode(info) if info else None
        except DataError as error:
            raise error.with_location(self._path) from error.__cause__
        with self._lock:
            self._queue.begin_episode(episode)
            if self._queue.ended_episodes:
                self._queue.store_ended()

    def step(
        self,
        action: Any,
        observation: Any,
        reward: Any,
        terminated: Any,
        truncated: Any,
        info: Mapping[str, Any] | None = None,
        *,
        lane: int = 0,
    ) -> None:
        """Add a step: `action`, followed by the results of `env.step`. Either flag ends the episode and stores it.

        Raises:
            DataError: If a value has the wrong shape or does not fit its dtype, and then nothing is kept. Or if
                writing fails, and then the step waits in memory for the next attempt.
        """
        queue, schema = self._queue, self._schema
        episode = queue.open_episodes.get(lane)
        if episode is None:
            self._require_open()
            raise DataError(f"No episode is open in lane {lane}. Call reset() first.", self._path)
        try:
            step = (
                schema.observations.encode(observation),
                schema.actions.encode(action),
                schema.rewards.encode(reward),
                schema.infos.encode(info) if info else None,
            )
        except DataError as error:
            raise error.with_location(self._path) from error.__cause__
        if truncated or terminated:
            is_terminated = bool(terminated)
            with self._lock:  # Otherwise a sampling thread could store the step without its ending.
                queue.end_episode(lane, is_terminated, step)
                queue.store_ended()
        else:
            episode.steps.append(step)
            if len(episode.steps) >= queue.flush_threshold_steps:
                queue.store_if_full(episode)

    def end_episode(self, lane: int = 0) -> None:
        """Store the open episode of `lane`, if any, as not terminated."""
        with self._lock:
            self._queue.end_episode(lane, False)
            self._queue.store_ended()

    def add_episode(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        terminated: Any = False,
        *,
        lane: int = 0,
        attrs: Mapping[str, Any] | None = None,
    ) -> None:
        """Store a whole episode: T actions and rewards, and T+1 observations. Like `reset`, it ends an open one."""
        episode, is_terminated = self._create_episode(lane, attrs), bool(np.ravel(terminated)[-1:].any())
        try:
            columns, step_count = self._schema.check_episode(observations, actions, rewards)
        except DataError as error:
            raise error.with_location(self._path) from error.__cause__
        with self._lock:
            self.end_episode(lane)
            self._queue.store_arrays(episode, columns, step_count, is_terminated)

    def extend(
        self,
        observations: Any,
        actions: Any,
        next_observations: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        *,
        lane: int = 0,
    ) -> None:
        """Store many steps, with one row per step in each argument.

        A new episode begins after a flag, and wherever an observation differs from the previous next observation.
        Without a flag on the last row, its episode stays open for `step` or another `extend`.

        Raises:
            DataError: If successive calls are steps of a vector env, which `step_batch` takes.
        """
        self._create_episode(lane, None)
        try:
            steps = self._schema.check_steps(observations, actions, next_observations, rewards, terminated, truncated)
            self._vector_step_detector.check_call(steps, offsets := steps.find_episode_offsets())
        except DataError as error:
            raise error.with_location(self._path) from error.__cause__
        with self._lock:
            self._queue.store_flat_steps(steps, offsets, lane)

    def step_batch(
        self,
        observations: Any,
        actions: Any,
        next_observations: Any,
        rewards: Any,
        terminated: Any,
        truncated: Any,
        *,
        skip_autoreset: bool | None = None,
    ) -> None:
        """Add one step of each env of a vector env. Row i goes to lane i, and no `reset` is needed.

        In each lane, a new episode begins after a flag, and wherever an observation is not the lane's last one.

        Args:
            observations: The observations before the actions.
            actions: One row per env, as in every argument.
            next_observations: The observations after the actions. Where an episode has ended, its final observation.
            rewards: The rewards of the actions.
            terminated: Whether the task ended.
            truncated: Whether the episode was truncated.
            skip_autoreset: In Gymnasium's default mode, the row after an ending leads from the final observation to the
                reset's, and is not a step. `True` drops it, `False` stores it, and `None` raises `DataError`.
        """
        self._require_open()
        try:
            steps = self._schema.check_steps(observations, actions, next_observations, rewards, terminated, truncated)
            with self._lock:
                if len(steps.terminated) > self._queue.writer.lane_count:
                    self.use_lanes(len(steps.terminated))
                self._queue.add_lane_steps(self._autoreset_filter.encode_steps(self._schema, steps, skip_autoreset))
        except DataError as error:
            raise error.with_location(self._path) from error.__cause__

    def use_lanes(self, lanes: int) -> None:
        """Prepare for a vector env of `lanes` envs."""
        self._queue.writer.lane_count = require_int("lanes", lanes)

    def use_env(self, env: Any) -> None:
        """Prepare for an env or a vector env, as `RecordEpisodes` does. Its spaces replace a missing spec."""
        self.use_lanes(getattr(env, "num_envs", 1))
        with self._lock, contextlib.suppress(TypeError):  # For a space of an unknown kind, the first value decides.
            self._schema.apply_env_spec(EnvSpec.from_env(env))

    def flush(self) -> None:
        """Store every step so far, including those of open episodes, and wait until they are on the disk."""
        with self._lock:
            self._require_open()
            self._queue.store_all()
            try:
                self._queue.writer.sync()
            except OSError as error:
                raise make_write_error(error, self._path) from error

    def close(self) -> None:
        """Store the open episodes as not terminated, and release the files. If writing fails, it stays open."""
        with self._lock:
            self._queue.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise TypeError(f"A {type(self).__name__} cannot be copied or pickled. Make one in the process that records.")

    def __del__(self) -> None:
        if hasattr(self, "_queue"):
            lifecycle.finalize_sink(self, self._queue)

    def _attach_writer(self, writer: SegmentWriter) -> None:
        """Complete the construction. From here on, garbage collection or interpreter exit closes `writer`."""
        self._path, self._queue = writer.path, EpisodeQueue(writer, self._schema, self._lock)
        lifecycle.register_sink(self, self._queue)

    def _require_open(self) -> None:
        if self._queue.is_closed:
            raise DataError(f"This {type(self).__name__} is closed, or belongs to another process.", self._path)

    def _create_episode(self, lane: int, attrs: Mapping[str, Any] | None) -> PendingEpisode:
        self._require_open()
        if type(lane) is not int or lane < 0:
            lane = require_int("lane", lane, minimum=0)
        return PendingEpisode(lane, encode_json({"attrs": dict(attrs)}) if attrs else b"")
