"""The keys of a recording, and the validation of arrays of steps against them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tfh5rl.columns.base import ColumnArrays
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError
from tfh5rl.native.format import ACTION, INFO, OBSERVATION, REWARD, FileMetadata, KeyMetadata
from tfh5rl.native.segments import ColumnBytes
from tfh5rl.recording.encoders import KeyEncoder, RoleEncoder, choose_stored_dtype
from tfh5rl.recording.infos import PRESENCE_PREFIX, EncodedInfo, InfoEncoder
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.utils.threads import Lock

_FLAG = RowSpec((), np.dtype(bool))

type EncodedStep = tuple[Any, Any, Any, EncodedInfo]
"""The encoded next observation, action, reward and info."""


class Schema:
    """The keys of a sink, resolved from `spec`, from an existing recording, and from the first values."""

    def __init__(self, spec: EnvSpec | None, lock: Lock):
        if not isinstance(spec, EnvSpec | None):
            raise TypeError(f"spec must be a tfh5rl.EnvSpec, not {type(spec).__name__}.")
        spec = spec or EnvSpec()
        self.observations = RoleEncoder("observations", {name: spec[name] for name in spec.observation_names})
        self.actions = RoleEncoder("actions", {name: spec[name] for name in spec.action_names})
        self.rewards = RoleEncoder("rewards", {name: spec[name] for name in filter(None, [spec.reward_name])})
        self.infos = InfoEncoder({name: spec[name] for name in spec.extra_names}, lock)
        self._roles = {OBSERVATION: self.observations, ACTION: self.actions, REWARD: self.rewards}
        self._step_bytes, self._measured_revision = 0, object()

    @property
    def revision(self) -> object:
        """An object whose identity changes with the row specs. After the first step, only those of infos can."""
        return self.infos.row_specs

    def freeze_keys(self) -> None:
        """Skip new infos and stop promoting their dtypes from now on."""
        self.infos.is_frozen = True

    def get_step_bytes(self) -> int:
        """Return the size of a step plus 1, so that it is never 0. It may be called only after the first step."""
        if (revision := self.infos.row_specs) is not self._measured_revision:
            step_bytes = 1 + sum(row_spec.nbytes for row_spec in self.get_row_specs().values())
            self._step_bytes, self._measured_revision = step_bytes, revision
        return self._step_bytes

    def get_row_specs(self) -> dict[str, RowSpec]:
        """Return the row spec of every resolved key."""
        row_specs = {key: role.key_encoders[key].row_spec for role in self._roles.values() for key in role.key_encoders}
        for key, row_spec in self.infos.row_specs.items():
            row_specs |= {key: row_spec, PRESENCE_PREFIX + key: _FLAG}
        return row_specs

    def get_keys(self) -> dict[str, KeyMetadata]:
        """Return the keys for a file's metadata."""
        keys = {key: KeyMetadata(INFO, True, Field()) for key in self.get_row_specs()}
        for role_name, role in self._roles.items():
            for key in role.key_encoders:
                keys[key] = KeyMetadata(role_name, role_name == OBSERVATION, role.fields.get(key, Field()))
        return keys

    def apply_env_spec(self, spec: EnvSpec) -> None:
        """Use an env's `spec` for the observations and actions that are not yet known."""
        self.observations.apply_env_fields({name: spec[name] for name in spec.observation_names})
        self.actions.apply_env_fields({name: spec[name] for name in spec.action_names})

    def resolve_from_spec(self) -> bool:
        """Resolve the remaining row specs without a value, and return whether the spec was sufficient for that."""
        row_specs = {role: role.get_declared_row_specs() for role in self._roles.values() if not role.key_encoders}
        row_specs = {role: declared for role, declared in row_specs.items() if not role.is_absent}
        if self.rewards in row_specs:
            name, field = next(iter(self.rewards.fields.items()), ("rewards", Field()))
            row_specs[self.rewards] = {name: RowSpec((), np.dtype(field.dtype))}
        if is_complete := all(row_specs.values()):
            for role, declared in row_specs.items():
                role.resolve(declared or {})
        return is_complete

    def adopt_recording(self, metadata: FileMetadata, row_specs: Mapping[str, RowSpec], path: str) -> None:
        """Adopt the keys of the existing recording at `path`, or raise `DataError` if the spec differs."""
        for role_name, role in self._roles.items():
            stored = {key: row_specs[key] for key in metadata.get_names_by_role(role_name)}
            for key in [*role.fields, *stored] if role.fields else ():
                if not _is_compatible(role.fields.get(key), stored.get(key)):
                    problem = f"The spec differs from the recording, which has {stored.get(key, 'no such key')}."
                    raise DataError(f"{problem} Choose another path, or correct the spec.", path, key=key)
            if stored or metadata.get_names_by_role(OBSERVATION):
                fields = role.fields
                role.fields = {key: fields.get(key, Field()).with_defaults(metadata.keys[key].field) for key in stored}
                role.resolve(stored)
        infos = {key: row_specs[key] for key in metadata.get_names_by_role(INFO) if not key.startswith(PRESENCE_PREFIX)}
        self.infos.row_specs = infos if metadata.kind == "ring" else infos | self.infos.row_specs

    def join_steps(self, observation: Any, info: EncodedInfo, steps: Sequence[EncodedStep]) -> ColumnBytes:
        """Concatenate `steps` by key, after the `observation` and `info` that precede them."""
        observations, actions, rewards, infos = zip(*steps)  # noqa: B905 (Faster.)
        columns = self.infos.join_rows((info, *infos)) if self.infos.row_specs else {}
        self.observations.join_rows((observation, *observations), columns)
        self.actions.join_rows(actions, columns)
        self.rewards.join_rows(rewards, columns)
        return columns

    def check_episode(self, observations: Any, actions: Any, rewards: Any) -> tuple[ColumnArrays, int]:
        """Validate a whole episode, and return its columns and its step count."""
        observations, actions, rewards = self._check_roles((observations, actions, rewards), has_final_row=True)
        return observations | actions | rewards, _count_rows(observations) - 1

    def check_steps(
        self, observations: Any, actions: Any, next_observations: Any, rewards: Any, terminated: Any, truncated: Any
    ) -> FlatSteps:
        """Validate steps, with one row per step in each argument. A scalar flag applies to every step."""
        step_count = _count_rows(self.rewards.check_rows(rewards) or self.observations.check_rows(observations))
        flags = {}
        for name, flag in (("terminated", terminated), ("truncated", truncated)):
            rows = flag if np.ndim(flag) else np.resize(flag, step_count)
            flags[name] = KeyEncoder(name, _FLAG, False).check(rows, 1)
        _require_rows(flags | self.observations.check_rows(next_observations), step_count, step_count)
        observations, actions, rewards = self._check_roles((observations, actions, rewards), has_final_row=False)
        return FlatSteps(observations, actions | rewards, self.observations.check_rows(next_observations), **flags)

    def _check_roles(self, values: tuple[Any, Any, Any], has_final_row: bool) -> list[ColumnArrays]:
        checked = list(map(RoleEncoder.check_rows, self._roles.values(), values, strict=True))
        step_count = _count_rows(checked[2]) if checked[2] else max(0, _count_rows(checked[0]) - has_final_row)
        _require_rows(checked[0], step_count + has_final_row, step_count)
        _require_rows(checked[1], step_count, step_count)
        for role, columns in zip(self._roles.values(), checked, strict=True):
            if step_count and not role.key_encoders:
                role.resolve({key: RowSpec(rows.shape[1:], rows.dtype) for key, rows in columns.items()})
        return checked


@dataclasses.dataclass
class FlatSteps:
    """Validated steps that may belong to several episodes."""

    observations: ColumnArrays
    actions_and_rewards: ColumnArrays
    next_observations: ColumnArrays
    terminated: np.ndarray
    truncated: np.ndarray

    def find_episode_offsets(self) -> list[int]:
        """Return the first row of each episode, followed by the row count."""
        if not len(self.terminated):
            return []
        is_last = (self.terminated | self.truncated)[:-1]
        for key, rows in self.observations.items():
            is_last |= (_view_row_bytes(rows)[1:] != _view_row_bytes(self.next_observations[key])[:-1]).any(axis=1)
        return [0, *(np.flatnonzero(is_last) + 1).tolist(), len(self.terminated)]

    def get_episode(self, start: int, stop: int) -> tuple[ColumnArrays, bool | None]:
        """Return the columns of the rows `start` to `stop`, and `terminated`, or `None` if the episode is open."""
        columns = {key: rows[start:stop] for key, rows in self.actions_and_rewards.items()}
        for key, rows in self.observations.items():
            columns[key] = np.concatenate([rows[start:stop], self.next_observations[key][stop - 1 : stop]])
        has_ended = self.terminated[stop - 1] or self.truncated[stop - 1] or stop < len(self.terminated)
        return columns, bool(self.terminated[stop - 1]) if has_ended else None


def _view_row_bytes(rows: np.ndarray) -> np.ndarray:
    """Return the bytes of each row, in which a NaN equals itself."""
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)


def _count_rows(columns: ColumnArrays) -> int:
    return len(next(iter(columns.values())))


def _require_rows(columns: ColumnArrays, row_count: int, step_count: int) -> None:
    for key, rows in columns.items():
        if len(rows) != row_count:
            problem = f"The key has {len(rows)} rows, but {step_count} rewards need {row_count}. Pass one row per step"
            raise DataError(problem + (", and the final observation." if row_count > step_count else "."), key=key)


def _is_compatible(field: Field | None, row_spec: RowSpec | None) -> bool:
    if field is None or row_spec is None or field.shape not in (None, row_spec.shape):
        return False
    return field.dtype is None or choose_stored_dtype(field.dtype) == row_spec.dtype
