"""The steps from an observation to an action, for a model of any framework."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from tfh5rl.curation.statistics import Stats
from tfh5rl.errors import DataError, format_names
from tfh5rl.evaluation import matching
from tfh5rl.evaluation.actions import convert_to_action, join_fields, shape_chunk, split_action
from tfh5rl.evaluation.observations import Batch, convert_key, match_observations, to_array
from tfh5rl.evaluation.state import ChunkEnsemble, ChunkQueue, History
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.transforms.relative import RelativeActions
from tfh5rl.utils.arguments import require_in_range, require_int
from tfh5rl.utils.names import flatten_tree
from tfh5rl.utils.scaling import rescale

_UNKNOWN = Field()


class BasePolicy(abc.ABC):
    """All of `tfh5rl.Policy` but the model, which a subclass calls in `_predict`."""

    def __init__(
        self,
        spec: EnvSpec | None = None,
        stats: Stats | None = None,
        relative: RelativeActions | None = None,
        history: int | None = None,
        action_steps: int = 1,
        ensemble: float | None = None,
        action_index: int | None = None,
        rename: Mapping[str, str] | None = None,
        preprocess: Callable[[Any], Any] | None = None,
    ):
        arguments = {"spec": spec, "stats": stats, "relative": relative, "rename": rename, "preprocess": preprocess}
        types: list[Any] = [EnvSpec, Stats, RelativeActions, Mapping, Callable]
        for (name, value), expected in zip(arguments.items(), types, strict=True):
            if value is not None and not isinstance(value, expected):
                raise TypeError(f"{name} must be a {expected.__name__} or None, but is {value!r}.")
        self.spec, self.stats, self.relative, self.preprocess = spec, stats, relative, preprocess
        self.history = None if history is None else require_int("history", history)
        self.action_steps, self.rename = require_int("action_steps", action_steps), dict(rename or {})
        self.ensemble = None if ensemble is None else require_in_range("ensemble", ensemble, -1000, 1000)
        self.action_index = None if action_index is None else require_int("action_index", action_index, -(1 << 31))
        if ensemble is not None and action_steps != 1:
            raise ValueError(f"ensemble predicts at every step, so action_steps must be 1, but is {action_steps}.")
        self._scales = {} if stats is None else stats.scales()
        if spec and self._scales and not any(key in spec for key in self._scales):
            problem = f"stats has the keys {format_names(self._scales)}, but spec has {format_names(spec)}."
            raise DataError(f"{problem} Measure the data that spec describes.")
        self._data_keys = list(dict.fromkeys([*self._scales, *([relative.action, relative.state] if relative else [])]))
        self._fields = self._resolve_action_fields()
        self._action_tree, self._clips = matching.nest_names(list(self._fields)) if self._fields else None, False
        self._parts: dict[str, dict[str, Field]] = {}  # The env's actions that each concatenated key is split into.
        self._allocate_state(None)
        if relative and spec:
            action, state = (spec[key].shape for key in (relative.action, relative.state))
            if action is not None and state is not None:
                self._invert_relative({relative.action: np.zeros((1, 1, *action))}, np.zeros((1, *state)))

    def reset(self, env_mask: Any = None, inputs: Mapping[str, Any] | None = None) -> None:
        """Begin an episode, without the history and the remaining actions of the last.

        Args:
            env_mask: For a vector env, a boolean per env, which is true where an episode begins. From then on the
                policy takes and returns batches. `None` means a single env.
            inputs: Values that are constant in an episode, such as `{"task": "open the drawer"}`. They stay until they
                are replaced. For a vector env, each is a scalar or has a row per env, of which the masked are used.
        """
        mask = np.ones(1, bool) if env_mask is None else np.asarray(env_mask)
        if mask.dtype != bool or mask.ndim != 1 or not len(mask):
            raise ValueError(f"env_mask must have one boolean per env, but is {env_mask!r}.")
        env_count = None if env_mask is None else len(mask)
        is_resized = env_count != self._env_count
        if is_resized and not mask.all():
            raise ValueError(f"env_mask must be true for all {env_count} envs at their first reset, but is {mask}.")
        batch = {key: self._batch_input(key, value, env_count) for key, value in (inputs or {}).items()}
        if not mask.all():
            if missing := batch.keys() - self._inputs.keys():
                raise ValueError(f"The envs outside env_mask have no inputs {format_names(missing)}. Reset them too.")
            batch = {key: np.where(mask, rows.T, self._inputs[key].T).T for key, rows in batch.items()}
        if is_resized:
            self._allocate_state(env_count)
        self._inputs |= batch
        self._ages[mask] = 0

    def __call__(self, observation: Any) -> Any:
        """Return the action for `observation`, or a batch of actions for a vector env's batch."""
        converted = self._convert_observation(observation) | self._inputs
        batch = converted
        if self.preprocess:
            batch = {key: np.asarray(values) for key, values in self.preprocess(dict(batch)).items()}
        unscaled = batch | converted
        if self._scales:
            batch = rescale(batch, self._scales.get)
        if self._history:
            batch = batch | self._history.push({k: v for k, v in batch.items() if k not in self._inputs}, self._ages)
        chunks = self._predict_chunks(batch, unscaled) if self._schedule.needs_prediction(self._ages) else {}
        actions = self._schedule.select_actions(chunks, self._ages)
        self._ages += 1
        fields = self._fields
        for key, parts in self._parts.items():
            actions, fields = actions | split_action(actions[key], parts), fields | parts
        tree = self._action_tree or matching.nest_names(list(actions))
        keys = flatten_tree("", tree).values()
        leaves = (convert_to_action(actions[key], fields.get(key, _UNKNOWN), self._clips) for key in keys)
        return matching.replace_leaves(tree, leaves if self._env_count else (values[0] for values in leaves))

    @abc.abstractmethod
    def _predict(self, batch: Batch) -> Batch:
        """Return the model's outputs for `batch`, by action key."""

    def _bind_env(self, env_spec: EnvSpec, action_tree: Any) -> Self:
        """Return a copy with its own state, whose actions match `env_spec` and are nested as `action_tree`."""
        bound, env_names = copy.copy(self), env_spec.action_names
        sources = self._match_concatenated_actions(env_names)
        split_names = [name for names in sources.values() for name in names]
        env_names = [name for name in env_names if name not in split_names]
        keys = {name: name for name in env_names}
        if self._fields:
            stored = {self.spec.source(key) if self.spec else key: key for key in self._fields if key not in sources}
            matches = matching.match_names(env_names, stored.values(), self.rename)
            matches |= {stored[key]: name for key, name in matching.match_names(env_names, stored, self.rename).items()}
            keys = {name: key for key, name in matches.items()}
            keys = keys if self.spec else {name: keys.get(name, name) for name in env_names}
            if len(keys) < len(env_names) or (not self.spec and len(matches) < len(self._fields)):
                problem = (
                    f"The env's actions are {format_names(env_names)}, but the policy's are {format_names(stored)}."
                )
                raise ValueError(f"{problem} Pass rename= to Policy.")
        bound._fields = self._mark_scaled_fields({keys[name]: env_spec[name] for name in env_names})
        # A model regresses a concatenation, so its discrete parts are rounded.
        bound._parts = {
            key: {name: dataclasses.replace(env_spec[name], kind="continuous") for name in names}
            for key, names in sources.items()
        }
        bound._fields |= {key: join_fields(key, parts) for key, parts in bound._parts.items()}
        leaves = [keys.get(name, name) for name in env_spec.action_names]
        bound._action_tree, bound._clips = matching.replace_leaves(action_tree, leaves), True
        bound._allocate_state(None)
        return bound

    def _match_concatenated_actions(self, env_names: list[str]) -> dict[str, list[str]]:
        """Return the env's names of the sources of each action with several, if the env has them all."""
        if self.spec is None:
            return {}
        stored = dict.fromkeys(self.spec.list_sources(*self.spec.action_names))
        matches = matching.match_names(env_names, stored, self.rename)
        sources = {key: self.spec.list_sources(key) for key in self.spec.action_names}
        return {
            key: [matches[name] for name in names]
            for key, names in sources.items()
            if len(names) > 1 and matches.keys() >= set(names)
        }

    def _resolve_action_fields(self) -> dict[str, Field]:
        if self.spec and self.spec.action_names:
            fields = {key: self.spec[key] for key in self.spec.action_names}
        else:
            named = [new for old, new in self.rename.items() if old.split("/")[0] == "actions"]
            named += [self.relative.action] if self.relative else []
            fields = dict.fromkeys([*matching.split_roles(self._data_keys)[1], *named], _UNKNOWN)
        return self._mark_scaled_fields(fields)

    def _mark_scaled_fields(self, fields: dict[str, Field]) -> dict[str, Field]:
        """Return `fields` with the scaled ones continuous, since a model regresses those instead of classifying."""
        return {k: dataclasses.replace(f, kind="continuous") if k in self._scales else f for k, f in fields.items()}

    def _allocate_state(self, env_count: int | None) -> None:
        self._env_count, self._ages = env_count, np.zeros(env_count or 1, int)
        self._history = History(self.history) if self.history else None
        self._schedule = ChunkQueue(self.action_steps) if self.ensemble is None else ChunkEnsemble(self.ensemble)
        self._inputs: Batch = {}
        self._sources: dict[tuple[str, ...], dict[str, list[str]]] = {}

    def _batch_input(self, key: str, value: Any, env_count: int | None) -> np.ndarray:
        rows = to_array(value)
        if env_count is None or rows.ndim == 0:
            rows = np.repeat(rows[None], env_count or 1, 0)
        elif len(rows) != env_count:
            raise ValueError(f"inputs[{key!r}] must have a row for each of {env_count} envs, but has {len(rows)}.")
        return convert_key(key, [rows], self.spec) if self.spec and key in self.spec else rows.copy()

    def _convert_observation(self, observation: Any) -> Batch:
        leaves = {name: to_array(value) for name, value in matching.flatten_observation(observation).items()}
        for name, values in leaves.items():
            if self._env_count is None:
                leaves[name] = values[None]
            elif values.shape[:1] != (self._env_count,):
                raise ValueError(f"env_mask had {self._env_count} envs, but {name!r} has the shape {values.shape}.")
        if (env_names := tuple(leaves)) not in self._sources:
            self._sources[env_names] = self._match_sources(list(env_names))
        batch = {}
        for key, names in self._sources[env_names].items():
            sources = [leaves[name] for name in names]
            batch[key] = convert_key(key, sources, self.spec) if self.spec and key in self.spec else sources[0]
        return batch

    def _match_sources(self, env_names: list[str]) -> dict[str, list[str]]:
        """Return the env's names of the sources of each batch key."""
        for old, new in self.rename.items():
            is_action = new in self._fields or (self.spec and new in self.spec.list_sources(*self.spec.action_names))
            if not is_action and not matching.find_name(old, env_names):
                raise ValueError(f"rename has the key {old!r}, but the observation has {format_names(env_names)}.")
        if self.spec and self.spec.observation_names:
            if sources := match_observations(env_names, self.spec, self.rename):
                return sources
            expected = self.spec.list_sources(*self.spec.observation_names)
        else:
            expected = [key for key in matching.split_roles(self._data_keys)[0] if key not in self._fields]
            expected = [key for key in expected if key not in self._inputs]
            renamed = [new for new in self.rename.values() if new not in self._fields]
            matches = matching.match_names(env_names, dict.fromkeys([*expected, *renamed]), self.rename)
            # An unmatched key could be the action, which would then stay normalised.
            if not expected or (matches and (self._fields or matches.keys() >= set(expected))):
                keys = {name: key for key, name in matches.items()}
                return {keys.get(name, name): [name] for name in env_names}
        problem = f"The data has the keys {format_names(expected)}, but the observation has {format_names(env_names)}."
        raise DataError(f"{problem} Pass spec= or rename= to Policy.")

    def _predict_chunks(self, batch: Batch, unscaled: Batch) -> Batch:
        sequence_lengths = {values.shape[1] for values in batch.values() if values.ndim == 3} | {self.history or 1}
        chunks = self._shape_chunks(self._predict(batch), sequence_lengths)
        if self._scales:
            chunks = rescale(chunks, self._scales.get, inverse=True)
        if self.relative:
            if self.relative.state not in unscaled:
                problem = f"relative needs the state {self.relative.state!r}, but there is {format_names(unscaled)}."
                raise DataError(f"{problem} Pass rename= to Policy.")
            chunks = self._invert_relative(chunks, unscaled[self.relative.state])
        return chunks

    def _shape_chunks(self, outputs: Batch, sequence_lengths: set[int]) -> Batch:
        """Return `outputs` as `[B, H, ...]`, from `action_index` on. `sequence_lengths` are the inputs' time axes."""
        chunks, index = {}, self.action_index or 0
        for key, output in outputs.items():
            chunk = shape_chunk(key, output, self._fields.get(key, _UNKNOWN))
            problem = f"The model outputs {(length := chunk.shape[1])} time steps for {key!r}"
            is_declared = self.action_index is not None or self.action_steps > 1 or self.ensemble is not None
            if length > 1 and length in sequence_lengths and not is_declared:
                hint = "Pass action_index=-1 for an action per input frame, or action_index=0 for a chunk."
                raise ValueError(f"{problem}, as many as it takes. {hint}")
            if not -length <= index < length:
                raise ValueError(f"{problem}, so action_index={index} is out of range.")
            if (available := length - index % length) < self.action_steps:
                raise ValueError(f"{problem}, so action_steps must be at most {available}, but is {self.action_steps}.")
            if self.ensemble is not None and chunk.dtype.kind in "biu":
                raise ValueError(f"ensemble cannot average the {chunk.dtype} output for {key!r}. Output scores.")
            chunks[key] = chunk[:, index:]
        return chunks

    def _invert_relative(self, chunks: Batch, state: np.ndarray) -> Batch:
        assert self.relative
        if (index := self.relative.state_index) is not None:
            state = np.repeat(state[:, None], abs(index) + 1, 1)
        absolute = self.relative.invert(chunks | {self.relative.state: state})
        return {key: absolute[key] for key in chunks}
