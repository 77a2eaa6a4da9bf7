"""Translating each builder's arguments into a `WindowSpec`. The four builders differ only here."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from tfh5rl.errors import DataError, format_names
from tfh5rl.rollouts.fields import list_default_keys
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.sampling.window_spec import MAX_OFFSET, KeySpec, TransitionSpec, WindowSpec
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.arguments import require_in_range, require_int
from tfh5rl.utils.names import KeyNames, expand_groups, make_presence_name

type Edge = Literal["pad", "drop"]

MAX_HORIZON = 1 << 22
_AT_ANCHOR = np.array(0)


def make_windows_spec(
    data: Rollouts, horizon: int, keys: KeyNames, offsets: Mapping[str, Any] | None, edge: Edge, shift: int, stride: int
) -> WindowSpec:
    """Return the spec of `tfh5rl.windows`, which documents the arguments."""
    horizon = require_int("horizon", horizon, maximum=MAX_HORIZON)
    shift, stride = require_int("shift", shift, maximum=MAX_OFFSET), require_int("stride", stride, maximum=MAX_OFFSET)
    own_offsets = {
        key: _parse_offsets(name, value)
        for name, value in (offsets or {}).items()
        for key in _select_keys(data, name, [])
    }
    key_specs = [
        KeySpec(key, own_offsets.get(key, stride * np.arange(horizon)), mask="stored" if key in own_offsets else None)
        for key in _select_keys(data, [*_select_keys(data, keys, _list_default_keys(data)), *own_offsets], [])
    ]
    return _finish_spec(data, WindowSpec(key_specs, horizon, stride, shift, _parse_edge(edge)))


def make_episodes_spec(data: Rollouts, keys: KeyNames) -> WindowSpec:
    """Return the spec of `tfh5rl.episodes`, which documents the arguments."""
    max_length = int(data.lengths.max(initial=1))
    key_specs = [KeySpec(key, np.arange(max_length)) for key in _select_keys(data, keys, _list_default_keys(data))]
    return _finish_spec(data, WindowSpec(key_specs, max_length, is_ragged=True))


def make_dynamics_spec(
    data: Rollouts, horizon: int, observations: KeyNames, actions: KeyNames, outputs: KeyNames, edge: Edge
) -> WindowSpec:
    """Return the spec of `tfh5rl.dynamics`, which documents the arguments."""
    env_spec, steps = data._catalog.spec, np.arange(require_int("horizon", horizon, maximum=MAX_HORIZON))
    observations = _select_keys(data, observations, env_spec.observation_names)
    actions = _select_keys(data, actions, env_spec.action_names)
    if not (observations or outputs or env_spec.output_observation_names):
        raise ValueError("No key has the observation role. Pass observations= or outputs=, or open with spec=.")
    has_outputs = env_spec.output_observation_names != env_spec.observation_names
    outputs = _select_keys(data, outputs or None, env_spec.output_observation_names if has_outputs else observations)
    if overlap := [key for key in actions if key in observations]:
        raise ValueError(f"{format_names(overlap)} cannot be both an observation and an action. Pass each key once.")
    states = [*observations, *(key for key in outputs if key in env_spec.observation_names)]
    key_specs = [*(KeySpec(key, _AT_ANCHOR) for key in observations), *(KeySpec(key, steps) for key in actions)]
    for key in outputs:
        is_state = key in states or _has_final_rows(data, key)
        key_specs.append(KeySpec(key, steps + is_state, part=1, mask="in_window" if is_state else None))
    outcome_keys = states or env_spec.observation_names
    spec = WindowSpec(key_specs, len(steps), drops_padded=_parse_edge(edge), outcome_keys=outcome_keys, part_count=2)
    return _finish_spec(data, spec)


def make_transitions_spec(data: Rollouts, n_step: int, gamma: float, history: int | None, keys: KeyNames) -> WindowSpec:
    """Return the spec of `tfh5rl.transitions`, which documents the arguments."""
    env_spec, gamma = data._catalog.spec, require_in_range("gamma", gamma)
    steps = np.arange(min(require_int("n_step", n_step), int(data.lengths.max(initial=1))))
    stacked = _AT_ANCHOR if history is None else np.arange(1 - require_int("history", history, maximum=MAX_HORIZON), 1)
    if keys is None and not env_spec.observation_names:
        raise ValueError("No key has the observation role. Open with spec=tfh5rl.EnvSpec(observations=..., ...).")
    key_specs = []
    for key in _select_keys(data, keys, env_spec.names):
        if key in env_spec.observation_names:
            key_specs += [KeySpec(key, stacked), KeySpec(key, stacked, is_next=True, mask="stored")]
        elif key == env_spec.reward_name:
            key_specs.append(KeySpec(key, steps, discounts=gamma**steps))
        else:
            key_specs.append(KeySpec(key, _AT_ANCHOR))
            if _has_final_rows(data, key):
                key_specs.append(KeySpec(key, _AT_ANCHOR, is_next=True))
    outcome_keys = [key.source for key in key_specs if key.mask] or env_spec.observation_names
    return _finish_spec(data, TransitionSpec(key_specs, len(steps), outcome_keys=outcome_keys, gamma=gamma))


def _finish_spec(data: Rollouts, spec: WindowSpec) -> WindowSpec:
    """Apply the rules of the reward and of per-episode keys, and check that `spec` has keys with unique names."""
    if not spec.keys:
        raise ValueError(f"No keys are selected. Pass keys= with some of: {format_names(data._catalog.columns)}.")
    _apply_per_episode_rules(data._catalog.spec, spec)
    for key in spec.keys:
        if key.source == data._catalog.spec.reward_name:
            key.padding = "zero"
        if key.part == spec.part_count - 1 and not key.is_next and key.name in spec.generated_names:
            rename = f"EnvSpec(..., extras={{'stored_{key.name}': Field(source={key.name!r})}})"
            problem = f"The builder generates a key named {key.name!r} itself. Rename the stored key: {rename}."
            raise DataError(problem, key=key.name)
    return spec


def _apply_per_episode_rules(env_spec: EnvSpec, spec: WindowSpec) -> None:
    """Remove the time axis of per-episode keys, and add the presence masks of a padded mixture."""
    per_episode = {name for name in env_spec if env_spec[name].per_episode}
    spec.keys = [
        KeySpec(key.source, _AT_ANCHOR, key.part) if key.source in per_episode else key
        for key in spec.keys
        if not (key.is_next and key.source in per_episode)
    ]
    if spec.outcome_keys:
        spec.outcome_keys = [key for key in spec.outcome_keys if key not in per_episode]
    selected = {(key.source, key.part): None for key in spec.keys}
    masks = [(make_presence_name(source), part) for source, part in selected]
    spec.keys += [
        KeySpec(name, _AT_ANCHOR, part) for name, part in masks if name in per_episode and (name, part) not in selected
    ]


def _list_default_keys(data: Rollouts) -> list[str]:
    return list_default_keys(data._catalog, data._episode_indices)


def _select_keys(data: Rollouts, keys: KeyNames, default: list[str]) -> list[str]:
    names = default if keys is None else expand_groups(keys, data._catalog.columns)
    for name in names:
        data._get_column(name)  # Raises for an unknown key.
    return names


def _has_final_rows(data: Rollouts, key: str) -> bool:
    """Return whether `key` has a row after an episode's last step, which makes it a state like an observation."""
    return bool((data._get_column(key).lengths > data._catalog.steps)[data._episode_indices].any())


def _parse_edge(edge: Edge) -> bool:
    if edge not in ("pad", "drop"):
        raise ValueError(f"edge must be 'pad' or 'drop', got {edge!r}.")
    return edge == "drop"


def _parse_offsets(key: str, value: Any) -> np.ndarray:
    offsets = np.asarray(value)
    if offsets.dtype.kind not in "iu" or offsets.ndim > 1 or not offsets.size or np.abs(offsets).max() > MAX_OFFSET:
        raise ValueError(f"offsets[{key!r}] must be an integer or a list of integers, got {value!r}.")
    return offsets.astype(np.int64)
