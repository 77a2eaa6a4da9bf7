"""Running the policies that `RolloutCallback` accepts in a Gymnasium env."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from tfh5rl.curation.statistics import Stats
from tfh5rl.errors import format_names
from tfh5rl.evaluation.matching import flatten_observation, match_names, replace_leaves, split_roles
from tfh5rl.evaluation.policy import BasePolicy
from tfh5rl.evaluation.state import History
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.names import flatten_tree

type Transform = Callable[[Any], Any]


class EnvPolicy:
    """`policy`, a `Policy` or a function, in `env`. `preprocess` takes the env's own observations."""

    def __init__(self, policy: Transform, env: Any, preprocess: Transform | None, history: int | None):
        self._env_count = env.num_envs if isinstance(env, VectorEnv) else None
        if isinstance(policy, BasePolicy):
            space = env.single_action_space if self._env_count else env.action_space
            policy, history = policy._bind_env(EnvSpec.from_env(env), _to_tree(space)), None
        self._policy, self._preprocess, self._history = policy, preprocess, History(history) if history else None
        self._ages = np.zeros(self._env_count or 1, int)

    def reset(self, inputs: list[Mapping[str, Any]]) -> None:
        """Begin an episode in every env. `inputs` has an entry for each of the first envs, whose episodes count."""
        self._ages[:], batch = 0, inputs[0]
        if self._env_count:
            inputs = inputs + inputs[:1] * (self._env_count - len(inputs))
            batch = {key: [values[key] for values in inputs] for key in batch}
        if isinstance(self._policy, BasePolicy):
            self._policy.reset(np.ones(self._env_count, bool) if self._env_count else None, batch)
        elif hasattr(self._policy, "reset"):
            self._policy.reset(**{"inputs": batch} if batch else {})
        elif batch:
            raise TypeError(f"inputs needs a policy with a reset(inputs=...) method, but policy is {self._policy!r}.")

    def __call__(self, observation: Any) -> Any:
        if self._preprocess and is_scaler(self._preprocess):
            scaled = scale_by_name(self._preprocess, flatten_observation(observation), is_action=False)
            observation = replace_leaves(observation, scaled.values())
        elif self._preprocess:
            observation = self._preprocess(observation)
        if self._history:
            add_axis, remove_axis = (slice(None),) * 2 if self._env_count else (None, 0)
            batch = {name: np.asarray(leaf)[add_axis] for name, leaf in flatten_tree("", observation).items()}
            stacks = self._history.push(batch, self._ages).values()
            observation = replace_leaves(observation, (stack[remove_axis].copy() for stack in stacks))
            self._ages += 1
        return self._policy(observation)


def is_scaler(transform: Transform) -> bool:
    """Return whether `transform` is a method of a spec or of statistics, which look up scales by key name."""
    return isinstance(_get_owner(transform), EnvSpec | Stats)


def scale_by_name(transform: Transform, leaves: dict[str, Any], is_action: bool) -> dict[str, Any]:
    """Apply the scaler `transform` to the observation or action `leaves`, under the names that it has for them."""
    owner = _get_owner(transform)
    roles = (owner.observation_names, owner.action_names) if isinstance(owner, EnvSpec) else split_roles(owner)
    matches = {name: name for name in leaves if name in owner} or match_names(leaves, roles[is_action], {})
    if not matches:
        problem = f"There are scales for {format_names(owner)}, but the env's values are named {format_names(leaves)}."
        raise ValueError(f"{problem} Pass policy=tfh5rl.Policy(model, spec, stats, rename=...).")
    scaled = transform({key: leaves[name] for key, name in matches.items()})
    return leaves | {name: scaled[key] for key, name in matches.items()}


def _get_owner(transform: Transform) -> Any:
    return getattr(transform.func if isinstance(transform, functools.partial) else transform, "__self__", None)


def _to_tree(space: spaces.Space) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _to_tree(part) for key, part in space.items()}
    return tuple(map(_to_tree, space)) if isinstance(space, spaces.Tuple) else None
