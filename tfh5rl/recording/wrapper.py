"""`RecordEpisodes`: a Gymnasium wrapper that forwards an env's resets and steps to a recorder."""

import copy
import itertools
import os
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, runtime_checkable

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper

from tfh5rl.errors import DataError
from tfh5rl.recording import autoreset
from tfh5rl.recording.recorder import Recorder
from tfh5rl.spec import EnvSpec


@runtime_checkable
class StepWriter(Protocol):
    """The methods of `Recorder` and `ReplayBuffer` that the wrapper calls. A lane is the index of one env's steps."""

    def use_env(self, env: Any) -> None: ...
    def reset(self, observation: Any, info: Any, *, lane: int, attrs: Any = None) -> None: ...
    def end_episode(self, lane: int) -> None: ...
    def close(self) -> None: ...
    def step(
        self, action: Any, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any, *, lane: int
    ) -> None: ...


type Destination = str | os.PathLike[str] | StepWriter
type _Outcome = tuple[Any, bool, bool]  # The reward, `terminated` and `truncated`.


class RecordEpisodes(gymnasium.Wrapper):
    """Records the episodes of an env or a vector env, in any autoreset mode, without changing what the env returns.

    A `reset` or a `close` stores the open episodes as not terminated. A single env's episode that was reset with a seed
    has it in `attrs["seed"]`. If the sink rejects a step, the earlier steps are stored, the error is raised, and
    the rest is recorded as another episode.

    Args:
        env: A Gymnasium env or vector env. For a vector env, the result is a `VectorWrapper`.
        sink: An output directory, a `Recorder` or a `ReplayBuffer`. A recorder or buffer that you pass stays open when
            the env is closed, and takes its spec from the env's spaces if it has none.

    Attributes:
        sink: The recorder or buffer.
    """

    def __new__(cls, env: Any = None, *args: Any, **kwargs: Any) -> Any:
        return _RecordVectorEpisodes(env, *args, **kwargs) if isinstance(env, VectorEnv) else super().__new__(cls)

    def __init__(self, env: Any, sink: Destination):
        require_env(env)
        super().__init__(env)
        self._lanes = _LaneWriter(env, sink, 1)
        self.sink = self._lanes.sink

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._lanes.end_episode(0)
        observation, info = self.env.reset(seed=seed, options=options)
        self._lanes.begin_episode(0, observation, info, None if seed is None else {"seed": seed})
        return observation, info

    def step(self, action: Any) -> Any:
        is_immutable = isinstance(action, int | np.generic)
        action_copy = action if is_immutable else copy.deepcopy(action)  # An env may clip it in place.
        try:
            result = self.env.step(action)
            self._lanes.step(0, action_copy, *result)
        except BaseException:  # The env may have taken a step that the sink lacks.
            self._lanes.is_open[0] = False
            raise
        return result

    def close(self) -> None:
        try:
            self._lanes.close()
        finally:
            self.env.close()


class _RecordVectorEpisodes(VectorWrapper):
    def __init__(self, env: VectorEnv, sink: Destination):
        super().__init__(env)
        self._is_same_step = get_autoreset_mode(env) == AutoresetMode.SAME_STEP
        autoreset.prepare_workers(env)
        self._lanes = _LaneWriter(env, sink, env.num_envs)
        self.sink = self._lanes.sink

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        reset_mask = (options or {}).get("reset_mask", np.ones(self.num_envs, bool))  # The env pops it.
        lanes = np.flatnonzero(np.ravel(reset_mask)[: self.num_envs]).tolist()
        for lane in lanes:
            self._lanes.end_episode(lane)
        observations, infos = self.env.reset(seed=seed, options=options)
        pending_lanes = autoreset.find_pending_resets(self.env)
        for lane in lanes:
            if lane not in pending_lanes:  # A pending reset begins its episode at the next step.
                self._lanes.begin_episode(lane, select_lane(observations, lane), _select_info(infos, lane))
        return observations, infos

    def step(self, actions: Any) -> Any:
        env, action_copy, first_error = self.env, _copy_actions(actions, self.single_action_space), None
        try:
            result = autoreset.step_preserving_final(env, actions) if self._is_same_step else env.step(actions)
            observations, rewards, terminated, truncated, infos = result
            outcomes = zip(*(np.asarray(values).tolist() for values in (rewards, terminated, truncated)), strict=True)
            for lane, outcome in enumerate(outcomes):
                action, observation = select_lane(action_copy, lane), select_lane(observations, lane)
                try:
                    self._record_step(lane, action, observation, outcome, _select_info(infos, lane))
                except DataError as error:  # The other envs have taken their steps too.
                    first_error = first_error or error
        except BaseException:  # Any env may have taken a step that the sink lacks.
            self._lanes.is_open = [False] * self.num_envs
            raise
        if first_error:
            raise first_error
        return result

    def close(self, **kwargs: Any) -> None:
        try:
            self._lanes.close()
        finally:
            self.env.close(**kwargs)

    def _record_step(self, lane: int, action: Any, observation: Any, outcome: _Outcome, info: Any) -> None:
        if self._is_same_step and any(outcome[1:]):
            final_observation, final_info = info.pop("final_obs"), info.pop("final_info", {})
            try:
                self._lanes.step(lane, action, final_observation, *outcome, final_info)
            finally:
                self._lanes.begin_episode(lane, observation, info)
        else:
            self._lanes.step(lane, action, observation, *outcome, info)


class _LaneWriter:
    """One env's lanes of a sink that other envs may share. Only a recorder has separate lanes for each env."""

    _free_offsets = itertools.count(1 << 32, 1 << 32)  # Far from the lanes that a user or a callback would use.
    _owners_by_sink: ClassVar[weakref.WeakKeyDictionary[StepWriter, dict[int, object]]] = weakref.WeakKeyDictionary()

    def __init__(self, env: Any, sink: Destination, lane_count: int):
        if not isinstance(sink, str | os.PathLike | StepWriter):
            raise TypeError(f"sink must be a directory, a Recorder or a ReplayBuffer, but is {sink!r}.")
        self.sink: StepWriter = make_env_recorder(env, sink) if isinstance(sink, str | os.PathLike) else sink
        self.sink.use_env(env)
        self._owns_sink, self.is_open = self.sink is not sink, [False] * lane_count
        self._offset = next(self._free_offsets) if isinstance(self.sink, Recorder) else 0
        self._owners, self._token = {} if self._offset else self._owners_by_sink.setdefault(self.sink, {}), object()

    def begin_episode(self, lane: int, observation: Any, info: Any, attrs: Any = None) -> None:
        """Begin an episode in `lane`, and take ownership of the lane."""
        self.sink.reset(observation, info, lane=self._offset + lane, attrs=attrs)
        self.is_open[lane], self._owners[lane] = True, self._token

    def step(
        self, lane: int, action: Any, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any
    ) -> None:
        """Record a step in the open episode of `lane`, or begin an episode at `observation` if none is open."""
        if self.is_open[lane]:
            self.is_open[lane] = False  # If the sink rejects this step, later steps must not continue the episode.
            if self._owners[lane] is not self._token:
                raise DataError("Another env has begun an episode in this buffer. Join the two in one vector env.")
            self.sink.step(action, observation, reward, terminated, truncated, info, lane=self._offset + lane)
            self.is_open[lane] = not (terminated or truncated)
        elif not (terminated or truncated):  # As after an autoreset, this is not a transition.
            self.begin_episode(lane, observation, info)

    def end_episode(self, lane: int) -> None:
        """End the episode in `lane`, unless another env owns the lane."""
        self.is_open[lane] = False
        if self._owners.get(lane) is self._token:
            self.sink.end_episode(self._offset + lane)

    def close(self) -> None:
        """End every episode, and close the sink if this object created it."""
        for lane in range(len(self.is_open)):
            self.end_episode(lane)
        if self._owns_sink:
            self.sink.close()


def require_env(env: Any) -> None:
    """Raise a `TypeError` unless `env` is a Gymnasium env or vector env."""
    if not isinstance(env, gymnasium.Env | VectorEnv):
        raise TypeError(f"env must be a Gymnasium env or vector env, as from gymnasium.make, but is {env!r}.")


def make_env_recorder(env: Any, directory: str | os.PathLike[str], names: Mapping[str, str] | None = None) -> Recorder:
    """Return a recorder that writes to `directory`, with the spaces and the id of `env`. `names` renames its keys."""
    spec = EnvSpec.from_env(env)
    if names:
        roles = spec.observation_names, spec.action_names, ["rewards"]
        observations, actions, reward = ({names.get(key, key): spec[key] for key in keys} for keys in roles)
        spec = EnvSpec(observations, actions, reward)
    return Recorder(directory, spec, {"env_id": env.spec.id} if env.spec else None)


def get_autoreset_mode(env: VectorEnv) -> AutoresetMode:
    """Return the autoreset mode of `env`. The attribute takes precedence, since envs may share their `metadata`."""
    mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
    return AutoresetMode(mode or AutoresetMode.NEXT_STEP)


def select_lane(batch: Any, lane: int) -> Any:
    """Return the part of `batch`, of observations or actions, that belongs to the env `lane`."""
    if isinstance(batch, np.ndarray):
        return batch[lane]
    if isinstance(batch, Mapping):
        return {key: select_lane(part, lane) for key, part in batch.items()}
    is_nested = isinstance(batch, tuple) and not isinstance(batch[0], str)  # A batch of text is a tuple too.
    return tuple(select_lane(part, lane) for part in batch) if is_nested else batch[lane]


def _copy_actions(actions: Any, space: gymnasium.Space) -> Any:
    """Return a copy of `actions`. Only `space` distinguishes a tuple of per-env actions from a `Tuple` of batches."""
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _copy_actions(actions[key], part) for key, part in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(map(_copy_actions, actions, space, strict=True))
    return np.array(actions)


def _select_info(infos: Any, lane: int) -> dict[str, Any]:
    """Return the info of the env `lane`. The mask `_key` in `infos` says which envs reported `key`."""
    if not isinstance(infos, Mapping):  # `DictInfoToList` has split them already.
        return dict(infos[lane])
    info = {}
    for key, values in infos.items():
        is_mask = isinstance(key, str) and key.startswith("_") and key[1:] in infos and f"_{key}" not in infos
        if not is_mask and (f"_{key}" not in infos or infos[f"_{key}"][lane]):
            is_nested = isinstance(values, Mapping) and key != "final_obs"
            is_batched = isinstance(values, Mapping | list | tuple) or np.ndim(values) > 0
            info[key] = _select_info(values, lane) if is_nested else select_lane(values, lane) if is_batched else values
    return info
