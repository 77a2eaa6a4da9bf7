"""Converts a catalog's columns to match a spec, and infers a spec from the columns."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import ABSENT, Column, RowRanges
from tfh5rl.columns.concatenated import ConcatenatedColumn
from tfh5rl.columns.converted import ConvertedColumn, get_target_row_spec
from tfh5rl.columns.origin import OriginColumn, StepColumn
from tfh5rl.columns.row_spec import RowSpec, find_common_dtype
from tfh5rl.errors import DataError, format_suggestion
from tfh5rl.spec import EnvSpec, Field, Kind, infer_channel_axis, infer_kind
from tfh5rl.utils.names import FLAG_NAMES, expand_groups

_CLASS_SAMPLE_COUNT = 32


def apply_spec(
    catalog: Catalog, spec: EnvSpec | None, report: Callable[[DataError], None], float_dtype: Any = None
) -> Catalog:
    """Return `catalog` with origin keys, renamed and converted to `spec`. Episodes passed to `report` get 0 steps."""
    if float_dtype is not None and not _is_float_dtype(float_dtype):
        raise ValueError(f"float_dtype must be a float dtype such as 'float32', not {float_dtype!r}.")
    if not catalog.steps.any():
        return catalog
    if not isinstance(spec, EnvSpec | None):
        raise TypeError(f"spec must be a tfh5rl.EnvSpec, not {type(spec).__name__}.")
    origins = {"origin/episode": OriginColumn(catalog.steps), "origin/step": _create_step_column(catalog)}
    stored: dict[str, Column] = catalog.columns | origins
    declared = {key: catalog.spec[key] if key in catalog.spec else Field() for key in stored}
    spec = spec and _expand_spec_groups(spec, stored)
    requested = {key: spec[key] for key in spec} if spec else {}
    output_spec = spec if spec and spec.names else catalog.spec.with_fields(requested)
    columns, fields = dict(stored), dict(declared)
    for key in dict.fromkeys([*output_spec, *(stored if float_dtype is not None else ())]):
        field = requested.get(key, Field())
        column, source_field = _resolve_source(catalog, key, field.source or key, stored, declared)
        if key == output_spec.reward_name:
            field = dataclasses.replace(field, shape=())
        if field.dtype is None and any(row_spec.dtype.kind == "f" for row_spec in column.row_specs):
            field = dataclasses.replace(field, dtype=float_dtype)
        if column.row_specs and (key in requested or field.dtype is not None):
            field = dataclasses.replace(field, kind=_resolve_kind(key, field, source_field, column))
        columns[key] = _convert_column(catalog, key, column, dataclasses.replace(field, source=None), report)
        fields[key] = field.with_defaults(_convert_field(source_field, field, column, columns[key]))
    columns = {key: promote_dtypes(catalog, key, column, catalog.steps > 0) for key, column in columns.items()}
    catalog = dataclasses.replace(catalog, has_explicit_roles=output_spec is spec)
    return dataclasses.replace(catalog, columns=columns, spec=output_spec.with_fields(fields))


def infer_env_spec(catalog: Catalog, episodes: np.ndarray) -> EnvSpec:
    """Return the spec of `catalog`, completed from the most common row specs of `episodes`."""
    fields = {}
    for key, column in catalog.columns.items():
        row_spec = column.row_specs[max(0, find_most_common_row_spec(column, episodes))]
        field = catalog.spec[key].with_defaults(_infer_field(row_spec))
        kind = field.kind or infer_kind(*row_spec, field.channel_axis)
        fields[key] = dataclasses.replace(field, shape=row_spec.shape, dtype=row_spec.dtype, kind=kind)
    return catalog.spec.with_fields(fields)


def list_default_keys(catalog: Catalog, episodes: np.ndarray) -> list[str]:
    """Return the keys with roles and, if inference left a role empty, the numeric per-step keys of all `episodes`."""
    spec = catalog.spec
    if catalog.has_explicit_roles or (spec.observation_names and spec.action_names):
        return spec.names
    return spec.names + [
        key
        for key, column in catalog.columns.items()
        if key not in (*spec.names, *FLAG_NAMES) and not (key.startswith("origin/") or spec[key].per_episode)
        if (column.row_spec_index[episodes] != ABSENT).all()
        if all(row_spec.dtype.kind in "biuf" for row_spec in column.row_specs)
    ]


def find_most_common_row_spec(column: Column, episodes: np.ndarray) -> int:
    """Return the index of the most common row spec of `episodes`, or `ABSENT` if none is in `column`."""
    indices = column.row_spec_index[episodes]
    return int(np.bincount(indices[indices != ABSENT]).argmax()) if (indices != ABSENT).any() else ABSENT


def _is_float_dtype(value: Any) -> bool:
    with contextlib.suppress(TypeError):  # `value` is not a dtype.
        return bool(Field(dtype=value).dtype.kind == "f")
    return False


def _create_step_column(catalog: Catalog) -> StepColumn:
    """Return `origin/step` for every episode. A ring provides it for episodes whose first steps are overwritten."""
    first_steps = np.zeros_like(catalog.steps)
    if (stored := catalog.columns.get("origin/step")) and stored.row_specs == [RowSpec((), np.dtype(np.int64))]:
        episodes = np.flatnonzero((stored.row_spec_index != ABSENT) & (stored.lengths > 0))
        ranges = RowRanges(episodes, np.zeros_like(episodes), np.ones_like(episodes), episodes)
        first_steps[episodes] = stored.read_packed(ranges)
    return StepColumn(catalog.steps, first_steps)


def _expand_spec_groups(spec: EnvSpec, stored: dict[str, Column]) -> EnvSpec:
    """Return `spec` with each group replaced by its keys in `stored`. A key's own entry overrides its group's."""

    def expand_role(names: list[str]) -> dict[str, Field]:
        fields = {}
        for name in names:
            field, source = spec[name], spec.source(name)
            if isinstance(field.source, tuple):
                fields[name] = dataclasses.replace(field, source=expand_groups(field.source, stored))
                continue
            for member in expand_groups(source, stored):
                key = name + member.removeprefix(source)
                if key == name or key not in spec:
                    fields[key] = dataclasses.replace(field, source=field.source and member)
        return fields

    roles = spec.observation_names, spec.action_names, [spec.reward_name] if spec.reward_name else []
    observations, actions, reward = map(expand_role, roles)
    others = {key: field for key, field in expand_role(spec.extra_names).items() if key not in observations | actions}
    outputs = expand_groups(spec.output_observation_names, observations | actions | others)
    return EnvSpec(observations, actions, reward, outputs, others)


def _resolve_source(
    catalog: Catalog, key: str, source: str | Sequence[str], stored: dict[str, Column], declared: dict[str, Field]
) -> tuple[Column, Field]:
    """Return the column and the declared field of `source`, which is a stored key or several to concatenate."""
    for name in [source] if isinstance(source, str) else source:
        if name not in stored:
            first_file = catalog.get_file_name(int(np.argmax(catalog.steps > 0)))
            raise DataError(f"There is no such key. {format_suggestion(name, stored)}", first_file, key=name)
    if isinstance(source, str):
        return stored[source], declared[source]
    limits = []
    for name in source:
        row_specs = stored[name].row_specs
        for row_spec in row_specs:
            if len(row_spec.shape) > 1 or row_spec.dtype.kind not in "biuf":
                problem = f"A list source concatenates numeric scalars and vectors, but {name!r} is {row_spec}."
                raise DataError(f"{problem} Compute the key with data.assign.", key=key)
        for row_spec in row_specs[:1]:
            field = declared[name].with_defaults(_infer_field(row_spec))
            bounds = -np.inf if field.low is None else field.low, np.inf if field.high is None else field.high
            limits.append([np.broadcast_to(bound, row_spec.shape).ravel() for bound in bounds])
    low, high = np.concatenate(limits, axis=1) if np.any([np.isfinite(pair).any() for pair in limits]) else (None, None)
    field = Field(low=low, high=high, per_episode=all(declared[name].per_episode for name in source))
    return ConcatenatedColumn([stored[name] for name in source], source), field


def _resolve_kind(key: str, field: Field, declared: Field, column: Column) -> Kind:
    """Return the kind of `key` from its stored rows, so that it survives conversion to `field`."""
    row_spec = column.row_specs[0]
    if field.kind is None:
        channel_axis = infer_channel_axis(row_spec.shape)
        kind = declared.kind or infer_kind(*row_spec, channel_axis)
        if kind == "image" and field.shape not in (None, row_spec.shape) and holds_classes(column):
            return "label"
        is_float = any(other.dtype.kind == "f" for other in column.row_specs)
        return "continuous" if kind == "discrete" and is_float and not declared.kind else kind
    is_text, needs_pixels = row_spec.dtype.kind in "OSU", field.kind in ("image", "label")
    if is_text != (field.kind == "text") or (needs_pixels and len(row_spec.shape) < 2):
        raise DataError(f"Rows of {row_spec} cannot have kind={field.kind!r}. Correct the key's Field.", key=key)
    return field.kind


def holds_classes(column: Column) -> bool:
    """Return whether a sample of `column` has single-channel integer frames with only a few small values.

    The dtype's maximum counts as a class too, since it is a mask's foreground or a label's "ignore" value.
    """
    shape, dtype = column.row_specs[0]
    episodes = np.flatnonzero((column.row_spec_index == 0) & (column.lengths > 0))
    if dtype.kind not in "iu" or (len(shape) == 3 and 1 not in shape) or not len(episodes):
        return False
    # Frames are spread over episodes and steps, since a mask is empty while its object is out of view.
    fractions = (np.arange(_CLASS_SAMPLE_COUNT) + 0.5) / _CLASS_SAMPLE_COUNT
    episodes = episodes[(fractions * len(episodes)).astype(np.int64)]
    rows = (fractions * column.lengths[episodes]).astype(np.int64)
    with contextlib.suppress(DataError):  # A damaged frame is reported when it is used.
        ranges = RowRanges(episodes, rows, np.ones_like(episodes), episodes)
        values = np.unique(column.read_packed(ranges))
        return 1 < len(values) <= 32 and bool(np.all((values < 64) | (values == np.iinfo(dtype).max)))
    return False


def _convert_column(
    catalog: Catalog, key: str, column: Column, field: Field, report: Callable[[DataError], None]
) -> Column:
    targets = [get_target_row_spec(row_spec, field) for row_spec in column.row_specs]
    if targets == column.row_specs and not field.reverse_channels:
        return column
    if field.kind == "image" and (resized := _resize_in_decoder(column, field)):
        column = resized
    converted = ConvertedColumn(column, field, functools.partial(catalog.make_error, key=key))
    unconvertible = (converted.row_spec_index == ABSENT) & (column.row_spec_index != ABSENT) & (catalog.steps > 0)
    for episode in np.flatnonzero(unconvertible).tolist():
        row_spec = column.row_specs[column.row_spec_index[episode]]
        target = RowSpec(row_spec.shape if field.shape is None else field.shape, field.dtype or row_spec.dtype)
        hint = "Only images can be resized, only colour reversed, and a reward is a scalar. Correct the EnvSpec."
        report(catalog.make_error(f"Rows of {row_spec} cannot become {target}. {hint}", episode, key))
        catalog.steps[episode] = 0
    return converted


def _resize_in_decoder(column: Column, field: Field) -> Column | None:
    """Return `column` decoded at the size of `field`, if its rows are channel-last RGB and its decoder can resize."""
    if len(field.shape or ()) != 3 or field.shape[2] != 3 or field.channel_axis == 0:
        return None
    if any(dtype != np.uint8 or shape[2:] != (3,) for shape, dtype in column.row_specs):
        return None
    row_spec = RowSpec(field.shape, np.dtype(np.uint8))
    return None if column.row_specs == [row_spec] else column.resize_rows(row_spec)


def promote_dtypes(catalog: Catalog, key: str, column: Column, episodes: np.ndarray) -> Column:
    """Cast `column`, which holds `key`, to a dtype that can represent the values of all `episodes`."""
    row_specs = column.list_row_specs(episodes) if len(column.row_specs) > 1 else []
    dtype = find_common_dtype(row_specs) if len({row_spec.dtype for row_spec in row_specs}) > 1 else None
    if dtype is None or dtype.hasobject:
        return column
    return ConvertedColumn(column, Field(dtype=dtype), functools.partial(catalog.make_error, key=key))


def _infer_field(row_spec: RowSpec) -> Field:
    """Return the limits and the channel axis that `row_spec` implies."""
    is_image = row_spec.dtype == np.uint8 and len(row_spec.shape) in (2, 3)
    low, high = (0, 255) if is_image else (0, 1) if row_spec.dtype == bool else (None, None)
    return Field(low=low, high=high, channel_axis=infer_channel_axis(row_spec.shape))


def _convert_field(declared: Field, requested: Field, stored: Column, converted: Column) -> Field:
    """Return the parts of `declared` that remain valid after `requested` converts `stored` to `converted`."""
    if converted is stored or not converted.row_specs:
        return declared
    field = declared.with_defaults(_infer_field(stored.row_specs[0]))
    if stored.row_specs[0].shape == converted.row_specs[0].shape:
        if requested.reverse_channels:
            axis = requested.with_defaults(Field(channel_axis=field.channel_axis)).channel_axis
            low, high = (_reverse_limit(limit, -3 if axis == 0 else -1) for limit in (field.low, field.high))
            field = dataclasses.replace(field, low=low, high=high)
        return dataclasses.replace(field, shape=None, dtype=None, source=None)
    preserved = Field(kind=field.kind, per_episode=field.per_episode)
    if field.low is None or field.high is None:
        return preserved
    return dataclasses.replace(preserved, low=np.min(field.low), high=np.max(field.high))


def _reverse_limit(limit: Any, axis: int) -> Any:
    """Return `limit` with red and blue swapped along the negative `axis`, unless it broadcasts over that axis."""
    if np.ndim(limit) < -axis or (channel_count := np.shape(limit)[axis]) < 3:
        return limit
    return np.take(limit, [2, 1, 0, 3][:channel_count], axis)
