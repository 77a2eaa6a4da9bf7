"""`EnvSpec` and `Field`: the roles, shapes, dtypes and limits of keys."""

import contextlib
import copy
import dataclasses
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from tfh5rl.errors import DataError, format_suggestion
from tfh5rl.utils.names import get_source_name, to_name_list
from tfh5rl.utils.scaling import Scale, rescale

type Kind = Literal["continuous", "discrete", "image", "label", "text"]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Field:
    """The value of one key at one step. An attribute that is `None` is inferred from the data.

    Attributes:
        shape: The shape, without a time axis. An image that is stored at another size is resized to it.
        dtype: The dtype that stored values are cast to. Text is `object`, and holds bytes.
        low: The lower limit, as a scalar or per component. Limits are for scaling; they never clip or validate.
        high: The upper limit, as a scalar or per component.
        source: The name of the stored key, if it differs from the name in the spec. A list concatenates vectors.
        channel_axis: `-1` for a channel-last image and `0` for a channel-first one.
        kind: `"continuous"`, `"discrete"`, `"image"`, `"label"` (a class per pixel) or `"text"`. It decides how the key
            is measured, scaled, resized, drawn and saved.
        reverse_channels: Whether to swap red and blue.
        per_episode: Whether the key has one value for a whole episode, and so no time axis in a batch.
    """

    shape: Any = None
    dtype: Any = None
    low: Any = None
    high: Any = None
    source: str | Sequence[str] | None = None
    channel_axis: int | None = None
    kind: Kind | None = None
    reverse_channels: bool = False
    per_episode: bool = False

    def __post_init__(self) -> None:
        if self.source is not None:
            sources = tuple(self.source) if isinstance(self.source, list | tuple) else (self.source,)
            if not (sources and all(isinstance(source, str) and source for source in sources)):
                raise TypeError(f"A Field's source must be a stored key's name or a list of them, not {self.source!r}.")
            object.__setattr__(self, "source", self.source if isinstance(self.source, str) else sources)
        for name, limit in ("low", self.low), ("high", self.high):
            if limit is not None and np.asarray(limit).dtype.kind in "SU":
                raise TypeError(f"A Field's {name} must be a number or an array of numbers, not {limit!r}.")
        if self.shape is not None:
            if not all(isinstance(size, numbers.Real) and size % 1 == 0 for size in np.atleast_1d(self.shape)):
                raise TypeError(f"A Field's shape must be a tuple of integers, not {self.shape!r}.")
            object.__setattr__(self, "shape", tuple(int(size) for size in np.atleast_1d(self.shape)))
            if min(self.shape, default=0) < 0:
                raise ValueError(f"A Field's shape cannot be negative, but is {self.shape}.")
        if self.dtype is not None:
            object.__setattr__(self, "dtype", np.dtype(getattr(self.dtype, "as_numpy_dtype", self.dtype)))
        if self.kind not in (None, *get_args(Kind.__value__)):
            raise ValueError(f"A Field's kind must be one of {get_args(Kind.__value__)}, not {self.kind!r}.")
        if self.channel_axis not in (None, 0, -3, -1, 2):
            raise ValueError(f"channel_axis is 0 (channel-first) or -1 (channel-last), not {self.channel_axis}.")
        if self.channel_axis is not None:
            object.__setattr__(self, "channel_axis", -1 if self.channel_axis % 3 else 0)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Field):
            return False
        # A kind that is left to inference equals any.
        values: dict[str, Any] = vars(self) | ({} if self.kind and other.kind else {"kind": other.kind})
        return all(np.array_equal(value, getattr(other, name)) for name, value in values.items())

    def __repr__(self) -> str:
        values = self._get_set_values() | ({} if self.dtype is None else {"dtype": str(self.dtype)})
        return f"Field({', '.join(f'{name}={value!r}' for name, value in values.items())})"

    def _get_set_values(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None and value is not False}

    def limits(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return `low` and `high` as float arrays, or `None` unless both are finite."""
        low, high = (np.asarray(np.nan if limit is None else limit, float) for limit in (self.low, self.high))
        # Gymnasium also uses the largest float32 for an unbounded limit.
        return (low, high) if np.all(np.abs(low) < 1e38) and np.all(np.abs(high) < 1e38) else None

    def with_defaults(self, defaults: Field) -> Field:
        """Return a copy whose `None` attributes are taken from `defaults`."""
        return dataclasses.replace(defaults, **self._get_set_values())

    def _infer_kind(self) -> Kind | None:
        """Return `kind`, or else the kind that data of this shape and dtype has, if those determine it."""
        if self.kind or self.dtype is None or (self.shape is None and self.dtype.name in ("uint8", "uint16", "int16")):
            return self.kind  # Without a shape, those integers can be pixels or classes.
        shape = self.shape or ()
        return infer_kind(
            shape, self.dtype, infer_channel_axis(shape) if self.channel_axis is None else self.channel_axis
        )

    def _widen_limits(self, other: Field) -> Field:
        """Return a copy whose limits also span those of `other`. Limits or kinds that conflict become `None`."""
        low = high = None
        with contextlib.suppress(TypeError, ValueError):  # A limit is `None`, or the shapes differ.
            low, high = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return dataclasses.replace(
            self, low=low, high=high, kind=self.kind if other.kind in (None, self.kind) else None
        )


type Fields = str | Iterable[str] | Mapping[str, Field] | None


class EnvSpec:
    """The keys of some rollouts, by role.

    Each role takes a name, a list of names, or a dict of names to `Field`s. A bare name takes its shape and dtype from
    the data. A spec with nothing but `extras` keeps the roles that the data has. `spec[name]` is a key's `Field`.

    Args:
        observations: The observation keys.
        actions: The action keys.
        reward: At most one reward key, with a scalar per step.
        outputs: The observations that `dynamics` predicts. The default is all of them.
        extras: Other keys to rename or convert. Stored keys that the spec does not mention are extras anyway.
    """

    def __init__(
        self,
        observations: Fields = None,
        actions: Fields = None,
        reward: Fields = None,
        outputs: Fields = None,
        extras: Fields = None,
    ):
        roles = [_parse_fields(role) for role in (observations, actions, reward)]
        observation_fields, action_fields, reward_fields = roles
        output_fields, extra_fields = _parse_fields(outputs), _parse_fields(extras)
        if len(reward_fields) > 1:
            raise ValueError(f"A spec has one reward, not {list(reward_fields)}. List the others under extras.")
        names = [name for fields in (*roles, extra_fields) for name in fields]
        if duplicates := sorted({name for name in names if names.count(name) > 1}):
            raise ValueError(f"{duplicates} cannot have two roles. Rename one use with Field(source=...).")
        self._fields = observation_fields | action_fields | reward_fields | extra_fields
        for name, field in output_fields.items():
            self._fields[name] = self._fields.get(name, Field()).with_defaults(field)
        self.observation_names, self.action_names = list(observation_fields), list(action_fields)
        self.reward_name = next(iter(reward_fields), None)
        self.output_observation_names = list(observation_fields if outputs is None else output_fields)
        self.extra_names = [name for name in self._fields if not any(name in fields for fields in roles)]

    @classmethod
    def from_env(cls, env: Any) -> EnvSpec:
        """Return the spec of `env`, a Gymnasium env or vector env, with its keys named as a recorder names them."""
        prefix = "single_" if hasattr(env, "single_observation_space") else ""
        observations = _convert_space("observations", getattr(env, prefix + "observation_space"))
        actions = _convert_space("actions", getattr(env, prefix + "action_space"))
        return cls(observations, actions, {"rewards": Field(())})

    @property
    def names(self) -> list[str]:
        """The keys that builders take by default: the observations, the actions and the reward."""
        return [*self.observation_names, *self.action_names, *([self.reward_name] if self.reward_name else [])]

    def source(self, name: str) -> str:
        """Return the stored name of the key `name`, or `name` itself if it concatenates several stored keys."""
        source = self[name].source
        return source if isinstance(source, str) else name

    def list_sources(self, *names: str) -> list[str]:
        """Return the names of the stored keys that the keys `names` are read from, in order."""
        sources = (self[name].source or name for name in names)
        return [key for source in sources for key in ([source] if isinstance(source, str) else source)]

    def to_dict(self) -> dict[str, Any]:
        """Return the spec as plain JSON values, for `from_dict`."""
        roles = {"observations": self.observation_names, "actions": self.action_names, "reward": self.reward_name}
        fields = {name: _encode_field(field) for name, field in self._fields.items()}
        return copy.deepcopy(roles | {"outputs": self.output_observation_names, "fields": fields})

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> EnvSpec:
        """Return the spec whose `to_dict` returned `values`."""
        spec = cls(values["observations"], values["actions"], values["reward"], values["outputs"])
        return spec.with_fields({name: _decode_field(field) for name, field in values["fields"].items()})

    def __getitem__(self, name: str) -> Field:
        if name not in self._fields:
            raise DataError(f"There is no key {name!r}. {format_suggestion(name, self._fields)}", key=name)
        return self._fields[name]

    def __contains__(self, name: object) -> bool:
        return name in self._fields

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, EnvSpec) and vars(self) == vars(other)

    def __repr__(self) -> str:
        roles = f"observations={self.observation_names}, actions={self.action_names}, reward={self.reward_name!r}"
        return f"EnvSpec({roles})"

    def with_fields(self, fields: Mapping[str, Field]) -> EnvSpec:
        """Return a copy in which `fields` replace the fields of the same names. New names become extras."""
        fields = self._fields | dict(fields)
        roles = self.observation_names, self.action_names, [self.reward_name] if self.reward_name else []
        observations, actions, reward = ({name: fields.pop(name) for name in names} for names in roles)
        return EnvSpec(observations, actions, reward, self.output_observation_names, extras=fields)

    def normalize(self, *batch: Any) -> Any:
        """Map the values of `batch` from their limits to [-1, 1]. `batch` is a dict of arrays or tensors, or a pair.

        Observations and actions need finite limits. Other keys are scaled only if they have limits. Discrete,
        label and text keys and the reward are unchanged.
        """
        return self._rescale(batch, inverse=False)

    def denormalize(self, *batch: Any) -> Any:
        """Apply the inverse of `normalize` to `batch`."""
        return self._rescale(batch, inverse=True)

    def _rescale(self, batch: tuple[Any, ...], inverse: bool) -> Any:
        result = rescale(batch, self._compute_scale, inverse)
        names = [name for part in (result if isinstance(result, tuple) else [result]) for name in part]
        if not any(name in self or get_source_name(name) in self for name in names):
            raise DataError(f"None of the batch's keys {names} is in the spec. Name them as in {list(self)}.")
        return result

    def _compute_scale(self, name: str) -> Scale | None:
        field = self._fields.get(name)
        if field is None or name == self.reward_name or field._infer_kind() in ("discrete", "label", "text"):
            return None
        if limits := field.limits():
            low, high = limits
            return (high + low) / 2, (high - low) / 2
        if name in (*self.observation_names, *self.action_names, *self.output_observation_names):
            hint = "Specify Field(low=..., high=...), or use tfh5rl.stats(data).normalize."
            raise DataError(f"Key {name!r} has no finite limits to normalise by. {hint}", key=name)
        return None


def infer_channel_axis(shape: tuple[int, ...]) -> int | None:
    """Return the channel axis of an image of `shape`, or `None` if `shape` is not that of an image."""
    if len(shape) == 3 and shape[2] <= 4 < min(shape[:2]):
        return -1
    if len(shape) == 3 and shape[0] < min(shape[1:]) and min(shape[1:]) > 4:
        return 0
    return -1 if len(shape) == 3 and shape[2] in (1, 3, 4) else None


def infer_kind(shape: tuple[int, ...], dtype: np.dtype, channel_axis: int | None) -> Kind:
    """Return the kind of values of `shape` and `dtype`. A small float matrix, such as a pose, is no image."""
    if dtype.kind in "OSU":
        return "text"
    if len(shape) == (2 if channel_axis is None else 3):
        min_side = min(shape[1:] if channel_axis == 0 else shape[:2])
        if dtype == np.uint8 and (channel_axis is not None or min_side > 4):
            return "image"
        if min_side > (31 if channel_axis is None and dtype != np.uint16 else 4):
            return "image" if dtype.kind == "f" or dtype.itemsize == 2 else "label"  # Depth has 16 bits.
    return "discrete" if dtype.kind in "biu" else "continuous"


def infer_space_kind(shape: tuple[int, ...], dtype: np.dtype, is_box: bool) -> Kind:
    """Return the kind of a numeric Gymnasium space. A `Box` holds quantities, and every other space holds classes."""
    kind = infer_kind(shape, dtype, infer_channel_axis(shape))
    if is_box:
        return "continuous" if kind == "discrete" and dtype.kind != "b" else kind
    return "label" if kind in ("image", "label") else "discrete"


def _encode_field(field: Field) -> dict[str, Any]:
    encoded = {}
    for name, value in field._get_set_values().items():
        if name in ("low", "high"):
            limit = np.asarray(value)
            # JSON has no infinity, so it is text. An image's uniform limit is stored once.
            values = limit.ravel()[: 1 if len(np.unique(limit)) == 1 else None].tolist()
            values = [number if np.isfinite(number) else str(number) for number in values]
            value = {"shape": list(limit.shape), "dtype": str(limit.dtype), "values": values}
        encoded[name] = str(value) if name == "dtype" else list(value) if isinstance(value, tuple) else value
    return encoded


def _decode_field(encoded: Mapping[str, Any]) -> Field:
    limits = {
        name: np.resize(np.array(limit["values"], object).astype(limit["dtype"]), limit["shape"])[()]
        for name, limit in encoded.items()
        if name in ("low", "high")
    }
    return Field(**{**encoded, **limits})


def _parse_fields(role: Fields) -> dict[str, Field]:
    if role and not isinstance(role, Iterable):
        raise TypeError(f"A spec takes names, or a dict of names to tfh5rl.Field, but got {role!r}.")
    fields = dict(role) if isinstance(role, Mapping) else dict.fromkeys(to_name_list(role or []), Field())
    for name, field in fields.items():
        if not isinstance(name, str) or not isinstance(field, Field):
            raise TypeError(f"A spec takes names, or a dict of names to tfh5rl.Field, but got {name!r}: {field!r}.")
    return fields


def _convert_space(name: str, space: Any) -> dict[str, Field]:
    """Return a field for each leaf of `space`, under `name`. Duck typing avoids importing Gymnasium."""
    if hasattr(space, "spaces") and not hasattr(space, "num_spaces"):
        parts = space.spaces.items() if isinstance(space.spaces, Mapping) else enumerate(space.spaces)
        return {path: field for key, part in parts for path, field in _convert_space(f"{name}/{key}", part).items()}
    if hasattr(space, "character_set"):
        return {name: Field((), object, kind="text")}
    if hasattr(space, "low"):
        low, high = space.low, space.high
    elif hasattr(space, "start"):
        low, high = space.start, space.start + (space.nvec if hasattr(space, "nvec") else space.n) - 1
    elif hasattr(space, "n"):
        low, high = 0, 1
    else:
        raise TypeError(f"{name!r} is a {type(space).__name__} space, whose values have no fixed shape.")
    kind = infer_space_kind(space.shape, np.dtype(space.dtype), is_box=hasattr(space, "low"))
    return {name: Field(space.shape, space.dtype, low, high, kind=kind)}
