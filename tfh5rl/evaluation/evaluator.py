"""Running a policy on a fixed set of seeded episodes, to record them and compute their metrics."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from tfh5rl.evaluation.env_policy import EnvPolicy
from tfh5rl.recording.autoreset import cancel_pending_resets
from tfh5rl.recording.wrapper import RecordEpisodes, StepWriter, get_autoreset_mode, require_env
from tfh5rl.utils.arguments import require_int

_DEFAULT_MAX_STEPS = 10_000

type InputsFunction = Callable[[Any, Any], Mapping[str, Any]]
"""Returns the inputs of an episode, from its first observation and info."""


@dataclasses.dataclass
class EpisodeMetrics:
    """The metrics of one episode. `success` is `None` unless the env reports it."""

    total_reward: float = 0
    length: int = 0
    success: bool | None = None

    def add_step(self, reward: Any, info: Mapping[str, Any]) -> None:
        """Update the metrics with the `reward` and `info` of one step."""
        self.total_reward += np.asarray(reward, float).item()
        self.length += 1
        if "is_success" in info:  # By convention, `is_success` counts at the last step, and `success` at any step.
            self.success = bool(np.all(info["is_success"]))
        elif "success" in info:
            self.success = self.success or bool(np.all(info["success"]))


class PolicyEvaluator:
    """Runs a policy for a number of `episodes`, each of at most `max_steps` steps.

    Episode i has the seed `seed + i`, however many envs there are, unless a vector env has one generator for all. With
    `seed=None`, each run draws a new one. `get_inputs` returns each episode's constant inputs.

    A vector env is reset for each round, and only each env's first episode counts. Taking the first episodes to end
    would favour short ones.

    Attributes:
        is_vector: Whether `env` is a vector env.
    """

    def __init__(self, env: Any, episodes: int, seed: int | None, max_steps: int | None, get_inputs: InputsFunction):
        require_env(env)
        self.env, self.is_vector = env, isinstance(env, VectorEnv)
        self._get_inputs = get_inputs
        self._episode_count, self._seed = (
            require_int("episodes", episodes),
            None if seed is None else require_int("seed", seed, 0),
        )
        default_max_steps = max(_DEFAULT_MAX_STEPS, (env.spec and env.spec.max_episode_steps) or 0)
        self._max_steps = default_max_steps if max_steps is None else require_int("max_steps", max_steps)
        self._needs_manual_reset = self.is_vector and get_autoreset_mode(env) == AutoresetMode.DISABLED

    def try_step(self, policy: EnvPolicy) -> None:
        """Take one unrecorded step with `policy`, and reset it afterwards."""
        writer = _FirstEpisodeWriter(1, 1, self._choose_seed(), None, {}, self._get_inputs)
        self._run_round(policy, writer, None)
        policy.reset(writer.inputs)

    def _choose_seed(self) -> int:
        return secrets.randbits(31) if self._seed is None else self._seed

    def run_episodes(
        self,
        policy: EnvPolicy,
        sink: StepWriter | None,
        attrs: Mapping[str, Any],
        on_state: Callable[[], None] | None = None,
    ) -> list[EpisodeMetrics]:
        """Run every episode, and return their metrics.

        Args:
            policy: The policy, which is reset before each round.
            sink: The writer of the episodes. An episode that an exception interrupts is stored as not terminated.
            attrs: The attributes to store with each episode, in addition to its seed.
            on_state: A function that is called before each step of the first episode.
        """
        metrics: list[EpisodeMetrics] = []
        first_seed = self._choose_seed()
        while remaining := self._episode_count - len(metrics):
            seed = first_seed + len(metrics)
            lane_count = min(remaining, self.env.num_envs) if self.is_vector else 1
            writer = _FirstEpisodeWriter(lane_count, self._max_steps, seed, sink, attrs, self._get_inputs)
            with contextlib.closing(writer):
                self._run_round(policy, writer, None if metrics else on_state)
            metrics += writer.metrics
        return metrics

    def _run_round(self, policy: EnvPolicy, writer: _FirstEpisodeWriter, on_state: Callable[[], None] | None) -> None:
        env = RecordEpisodes(self.env, writer)
        cancel_pending_resets(self.env)  # A pending reset would replace the seeded episode with the next.
        observation, _ = env.reset(seed=writer.seed)
        policy.reset(writer.inputs)
        while writer.active_lanes:
            if on_state and 0 in writer.active_lanes:
                on_state()
            observation, _, terminated, truncated, _ = env.step(policy(observation))
            if self._needs_manual_reset and (done := terminated | truncated).any():
                observation, _ = env.reset(options={"reset_mask": done})


class _FirstEpisodeWriter:
    """A `StepWriter` that measures the first episode of each of `lane_count` lanes, and forwards only those."""

    def __init__(
        self,
        lane_count: int,
        max_steps: int,
        seed: int,
        sink: StepWriter | None,
        attrs: Mapping[str, Any],
        get_inputs: InputsFunction,
    ):
        self._get_inputs = get_inputs
        self.inputs: list[Mapping[str, Any]] = [{}] * lane_count
        self._max_steps, self.seed, self._sink, self._attrs = max_steps, seed, sink, attrs
        self.metrics, self.active_lanes = [EpisodeMetrics() for _ in range(lane_count)], set(range(lane_count))

    def use_env(self, env: Any) -> None:
        if self._sink is not None:
            self._sink.use_env(env)

    def reset(self, observation: Any, info: Any, *, lane: int, attrs: Any = None) -> None:
        if lane not in self.active_lanes:
            return
        self.inputs[lane] = self._get_inputs(observation, info)
        if self._sink is not None:
            texts = {key: value for key, value in self.inputs[lane].items() if isinstance(value, str)}
            self._sink.reset(observation, info, lane=lane, attrs={**texts, **self._attrs, "seed": self.seed + lane})

    def step(
        self, action: Any, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Any, *, lane: int
    ) -> None:
        if lane not in self.active_lanes:
            return
        self.metrics[lane].add_step(reward, info)
        truncated = truncated or self.metrics[lane].length >= self._max_steps
        if self._sink is not None:
            self._sink.step(action, observation, reward, terminated, truncated, info, lane=lane)
        if terminated or truncated:
            self.active_lanes.remove(lane)

    def end_episode(self, lane: int) -> None:
        if self._sink is not None and lane in self.active_lanes:
            self._sink.end_episode(lane)

    def close(self) -> None:
        for lane in sorted(self.active_lanes):
            self.end_episode(lane)
