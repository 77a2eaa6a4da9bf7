"""Functions that curation and export share."""

import contextlib
from typing import Any

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import RowRanges
from tfh5rl.columns.origin import OriginColumn
from tfh5rl.errors import DataError
from tfh5rl.layouts.inference.key_roles import OUTCOME_KINDS, BoundaryKind, find_boundary_keys
from tfh5rl.layouts.inference.success import read_success
from tfh5rl.rollouts.views import Episode, Rollouts
from tfh5rl.spec import EnvSpec, Field

ORIGIN_KEYS = ("origin/episode", "origin/step", "origin/dataset")


def get_end_flag_kind(key: str, spec: EnvSpec) -> BoundaryKind | None:
    """Return how the extra key `key` flags the last step of an episode, or `None` if its name is not an end flag."""
    kind = None if key in spec.names else find_boundary_keys([key]).get(key)
    return kind if kind in (*OUTCOME_KINDS, BoundaryKind.LAST) else None


def require_episodes(data: Any, caller: str) -> None:
    """Raise unless `data` is a non-empty `Rollouts`. The error names the function `caller`."""
    if not isinstance(data, Rollouts):
        raise TypeError(f"{caller} expects the result of tfh5rl.open or from_episodes, got a {type(data).__name__}.")
    data._check_consistent_keys([])  # This rejects an empty view.


def is_numeric(field: Field) -> bool:
    """Return whether the rows of `field` hold at least one real number."""
    return field.dtype.kind in "biuf" and 0 not in field.shape


def list_stored_keys(data: Rollouts) -> list[str]:
    """Return the keys that some episode of `data` has, except those that the spec renames or concatenates."""
    spec = data._catalog.spec
    renamed = {source for key in spec for source in spec.list_sources(key) if source != key} - set(spec.names)
    keys = (key for key in spec if key not in renamed or key in ORIGIN_KEYS)
    return [key for key in keys if data._get_column(key).list_row_specs(data._episode_indices)]


def read_origin_indices(catalog: Catalog, key: str = "origin/episode") -> np.ndarray:
    """Return the value of the origin key `key` for each episode of `catalog`, including dropped episodes."""
    column, episodes = catalog.columns[key], np.arange(len(catalog.steps))
    if not isinstance(column, OriginColumn):
        raise DataError("The built-in origin key was replaced, but is required. Rename your key.", key=key)
    return column.read_packed(RowRanges(episodes, 0 * episodes, np.ones_like(episodes), episodes))


def get_attrs_with_success(episode: Episode) -> dict[str, Any]:
    """Return the attributes of `episode` with `success` added, since cleaning or saving may drop its source."""
    attrs = episode.attrs
    with contextlib.suppress(DataError):  # The episode has no success indicator.
        if "success" not in attrs:
            return attrs | {"success": read_success(episode._catalog.get_layout_name(episode._index), attrs, episode)}
    return attrs
