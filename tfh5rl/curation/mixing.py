"""`mix`: several datasets as one, sampled in specified proportions."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import Column
from tfh5rl.columns.joined import JoinedColumn
from tfh5rl.columns.origin import OriginColumn
from tfh5rl.curation import common
from tfh5rl.curation.padding import pad_catalog
from tfh5rl.rollouts.fields import promote_dtypes
from tfh5rl.rollouts.session import Session
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.utils.intervals import compute_offsets
from tfh5rl.utils.names import make_presence_name


def mix(
    datasets: Iterable[Rollouts], weights: Sequence[float] | np.ndarray | None = None, pad: bool = False
) -> Rollouts:
    """Concatenate `datasets` into a view whose windows are sampled in proportion to `weights`, whatever the sizes.

    Shuffled builders draw from a mixture with replacement. It uses the smallest of the datasets' `memory` budgets.

    Keys are matched by name, and cast to a dtype that holds all their values. Where each dataset has just one
    observation, action or reward, of one shape, it gets the first dataset's name. An `EnvSpec` renames and resizes
    the rest.

    `origin/dataset` is the index in `datasets`, and `origin/episode` continues from one source to the next, as if
    they had been opened together.

    Args:
        datasets: Rollouts of any layouts. They may be views, or mixtures themselves.
        weights: One weight for each dataset. The default is equal shares.
        pad: Zero-pad narrower vectors and fill in missing keys. Each such key gets the per-episode mask
            `present/<key>`, with one flag per component for a padded vector, and otherwise a single flag.
    """
    if isinstance(datasets, Rollouts):
        raise TypeError("mix expects a list of rollouts, such as [data_a, data_b], got a single Rollouts.")
    parts = list(datasets)
    for part in parts:
        common.require_episodes(part, "mix")
    shares = _normalize_weights(weights, len(parts))
    episode_map = _EpisodeMap(parts)
    catalog = _join_catalogs(parts, episode_map, pad)
    if pad:
        pad_catalog(catalog)
    catalog.group_index, catalog.shares = _join_groups(parts, episode_map, shares)
    episodes = np.concatenate([episode_map.mixture_indices[i][part._episode_indices] for i, part in enumerate(parts)])
    catalog.columns = {key: promote_dtypes(catalog, key, catalog.columns[key], episodes) for key in catalog.columns}
    catalog.columns["origin/episode"] = OriginColumn(catalog.steps, _join_origins(parts, episode_map))
    catalog.columns["origin/dataset"] = OriginColumn(catalog.steps, episode_map.dataset_index)
    return Rollouts(catalog, episodes, _join_sessions([part._session for part in parts]))


class _EpisodeMap:
    """Maps the episodes of a mixture to and from those of its datasets.

    Attributes:
        dataset_index: The dataset of each episode of the mixture.
        source_index: The index of each episode in its dataset's catalog.
        mixture_indices: For each dataset, the mixture's index of each episode of its catalog, or -1.
    """

    def __init__(self, parts: list[Rollouts]):
        self._episodes = [np.unique(part._episode_indices) for part in parts]
        sizes = np.array([len(selected) for selected in self._episodes])
        self.dataset_index, self.source_index = np.repeat(np.arange(len(parts)), sizes), np.concatenate(self._episodes)
        self.mixture_indices = [np.full(len(part._catalog.steps), -1) for part in parts]
        for indices, selected, first in zip(self.mixture_indices, self._episodes, compute_offsets(sizes), strict=False):
            indices[selected] = first + np.arange(len(selected))

    def join(self, arrays: Iterable[np.ndarray]) -> np.ndarray:
        """Return a per-episode array of the mixture, from the per-episode `arrays` of the datasets' catalogs."""
        return np.concatenate([values[selected] for values, selected in zip(arrays, self._episodes, strict=True)])

    def dispatch(self, functions: Sequence[Callable[[Any], Any]], episode: int | None) -> Any:
        """Call the one of `functions` that belongs to the dataset of `episode`, or the first for `None`."""
        if episode is None:
            return functions[0](None)
        return functions[self.dataset_index[episode]](int(self.source_index[episode]))


def _normalize_weights(weights: Any, count: int) -> np.ndarray:
    if not count:
        raise ValueError("mix needs at least one dataset.")
    shares = np.ones(count) if weights is None else np.asarray(weights, float)
    if shares.shape != (count,) or not np.isfinite(shares).all() or shares.min() < 0 or not shares.any():
        expected = f"a number for each of the {count} datasets, none negative and not all 0"
        raise ValueError(f"weights must be {expected}, but is {weights!r}.")
    return np.asarray(shares / shares.sum())


def _join_keys(parts: list[Rollouts], episode_map: _EpisodeMap, pad: bool) -> tuple[EnvSpec, dict[str, Column]]:
    specs = [part.spec for part in parts]
    # For each dataset, its own name of each key of the mixture.
    aliases = [{key: key for key in common.list_stored_keys(part)} for part in parts]
    observations = _join_role([spec.observation_names for spec in specs], specs, aliases, pad)
    actions = _join_role([spec.action_names for spec in specs], specs, aliases, pad)
    rewards = _join_role([[spec.reward_name] if spec.reward_name else [] for spec in specs], specs, aliases, pad)
    fields, columns, pairs = {}, dict[str, Column](), list(zip(parts, aliases, strict=True))
    for key in dict.fromkeys(key for names in aliases for key in names):
        part_columns = [part._get_column(names[key]) if key in names else None for part, names in pairs]
        columns[key] = JoinedColumn(part_columns, episode_map.dataset_index, episode_map.source_index)
        fields[key] = _widen_limits([part.spec[names[key]] for part, names in pairs if key in names])
    observations = [name for name in observations if name in columns]
    other_keys = columns.keys() - set(observations)
    actions, rewards = ([name for name in names if name in other_keys] for names in (actions, rewards))
    outputs = specs[0].output_observation_names
    has_outputs = outputs != specs[0].observation_names and columns.keys() >= set(outputs)
    spec = EnvSpec(observations, actions, rewards[:1], outputs if has_outputs else None)
    return spec.with_fields(fields | dict.fromkeys(common.ORIGIN_KEYS, Field())), columns


def _join_role(
    role_names: list[list[str]], specs: list[EnvSpec], aliases: list[dict[str, str]], pad: bool
) -> list[str]:
    """Return the mixture's keys of a role, from each dataset's `role_names`. Renames are recorded in `aliases`."""
    first, pairs = role_names[0], zip(role_names, specs, strict=True)
    shapes = {spec[name].shape for names, spec in pairs for name in names}
    is_paddable = pad and all(shape is not None and len(shape) == 1 for shape in shapes)
    if all(len(names) == 1 for names in role_names) and (len(shapes) == 1 or is_paddable):
        for (name,), source_names in zip(role_names, aliases, strict=True):
            source_names[first[0]] = source_names.pop(name, name)
            if make_presence_name(name) in source_names:
                source_names[make_presence_name(first[0])] = source_names.pop(make_presence_name(name))
        return first
    union = list(dict.fromkeys(name for names in role_names for name in names))
    return [name for name in union if pad or all(name in names for names in role_names)] or union


def _widen_limits(fields: list[Field]) -> Field:
    """Return a field whose limits span those of all `fields`. A limit is `None` if any field lacks it."""
    kinds = {field.kind for field in fields}
    shared = Field(kind=kinds.pop() if len(kinds) == 1 else None, per_episode=all(f.per_episode for f in fields))
    if len({field.shape for field in fields}) > 1:
        return shared
    widest = functools.reduce(Field._widen_limits, fields)
    return Field(low=widest.low, high=widest.high, channel_axis=widest.channel_axis).with_defaults(shared)


def _join_catalogs(parts: list[Rollouts], episode_map: _EpisodeMap, pad: bool) -> Catalog:
    catalogs = [part._catalog for part in parts]
    joined = Catalog(
        "+".join(dict.fromkeys(name for catalog in catalogs for name in catalog.layout.split("+"))),
        *_join_keys(parts, episode_map, pad),
        steps=episode_map.join(catalog.steps for catalog in catalogs),
        terminated=episode_map.join(catalog.terminated for catalog in catalogs),
        names=episode_map.join(catalog.names for catalog in catalogs),
        file_index=episode_map.join(catalog.file_index for catalog in catalogs),
        read_attrs=functools.partial(episode_map.dispatch, [catalog.read_attrs for catalog in catalogs]),
        unserved=list(dict.fromkeys(dataset for catalog in catalogs for dataset in catalog.unserved)),
    )
    for catalog, indices in zip(catalogs, episode_map.mixture_indices, strict=True):
        joined.file_index[indices[(indices >= 0) & (catalog.file_index >= 0)]] += len(joined.files)
        joined.shuffled |= {len(joined.files) + file: evidence for file, evidence in catalog.shuffled.items()}
        joined.file_layouts |= {len(joined.files) + file: name for file, name in catalog.file_layouts.items()}
        joined.file_attrs |= {len(joined.files) + file: attrs for file, attrs in catalog.file_attrs.items()}
        joined.files += catalog.files
        goals = np.stack([indices[catalog.goals[:, 0]], catalog.goals[:, 1]], axis=1)
        joined.goals = np.concatenate([joined.goals, goals[goals[:, 0] >= 0]])
        for name, split in catalog.splits.items():
            selected = indices[split]
            joined.splits[name] = np.concatenate([joined.splits.get(name, split[:0]), selected[selected >= 0]])
    return joined


def _join_groups(parts: list[Rollouts], episode_map: _EpisodeMap, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each episode's group and each group's share. A nested mixture divides its share among its groups."""
    group_index, group_shares = [], list[float]()
    for part, share in zip(parts, shares, strict=True):
        groups, weights = part._catalog.group_index, part._catalog.shares
        if groups is None or weights is None:
            groups, weights = np.zeros_like(part._catalog.steps), np.ones(1)
        is_present = np.bincount(groups[part._episode_indices], minlength=len(weights)) > 0  # A view may drop a group.
        weights = weights * is_present if weights[is_present].any() else 1.0 * is_present
        group_index.append(groups + len(group_shares))
        group_shares += list(share * weights / weights.sum())
    return episode_map.join(group_index), np.array(group_shares)


def _join_origins(parts: list[Rollouts], episode_map: _EpisodeMap) -> np.ndarray:
    """Return `origin/episode` of each episode. Views of the same opened rollouts share one index range."""
    origins, offsets, count = [], dict[Session, int](), 0
    for part in parts:
        origins.append(common.read_origin_indices(part._catalog) + offsets.setdefault(part._session, count))
        count = max(count, int(origins[-1].max()) + 1)
    return episode_map.join(origins)


def _join_sessions(sessions: list[Session]) -> Session:
    unique_sessions = list(dict.fromkeys(sessions))
    if len(unique_sessions) == 1:
        return unique_sessions[0]
    cache = min((session.cache for session in unique_sessions), key=lambda cache: cache.budget)
    skipped = [error for session in unique_sessions for error in session.skipped]
    return Session(cache, all(session.skip for session in unique_sessions), skipped)
