"""`from_episodes`: rollouts from arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.catalog.tasks import add_task_key
from tfh5rl.columns.memory import MemoryColumn
from tfh5rl.errors import DataError
from tfh5rl.rollouts.computed import convert_to_rows
from tfh5rl.rollouts.fields import apply_spec
from tfh5rl.rollouts.session import Session
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.utils.arguments import parse_bytes
from tfh5rl.utils.cache import Cache
from tfh5rl.utils.names import filter_by_prefix, flatten_tree


def from_episodes(
    episodes: Iterable[Mapping[str, Any]],
    spec: EnvSpec | None = None,
    memory: int | str = "2GiB",
    float_dtype: Any = None,
) -> Rollouts:
    """Return `Rollouts` with a copy of the arrays in `episodes`.

    Args:
        episodes: Dicts with `observations` and, optionally, `actions`, `rewards`, `terminated` and extra keys. A
            nested dict's leaves are named `observations/<key>`. Observations may have one row more than actions.
            A single string, such as `task`, is a per-episode key.
        spec: Selects, renames, casts and resizes keys.
        memory: The budget for rows that are converted or computed from the arrays.
        float_dtype: Casts every float key that has no `dtype` of its own in `spec`.
    """
    if isinstance(episodes, Mapping):
        raise TypeError("from_episodes takes a list of episodes. Wrap a single one in [...].")
    arrays, texts, terminated = [], [], []
    for index, episode in enumerate(episodes):
        trees = (flatten_tree(key, episode[key]) for key in episode if key != "terminated")
        leaves = {path: leaf for tree in trees for path, leaf in tree.items()}
        texts.append({key: leaf for key, leaf in leaves.items() if isinstance(leaf, str | bytes)})
        leaves = {key: leaf for key, leaf in leaves.items() if leaf is not None and key not in texts[-1]}
        arrays.append({key: convert_to_rows(leaf, str(index), key) for key, leaf in leaves.items()})
        terminated.append(bool(np.ravel(episode.get("terminated", False))[-1:].any()))
    step_names = dict.fromkeys(key for episode in arrays for key in episode)
    keys = list(step_names | dict.fromkeys(key for episode in texts for key in episode))
    observations, actions = filter_by_prefix(["observations"], keys), filter_by_prefix(["actions"], keys)
    step_keys = {*actions, "rewards", *(spec.list_sources(*spec.action_names) if spec else ())}
    steps = np.array([_count_steps(episode, step_keys, str(index)) for index, episode in enumerate(arrays)], np.int64)
    if not steps.any():
        raise DataError("There are no episodes with steps. Pass a list of dicts with observations and actions.")
    for index, episode_texts in enumerate(texts):
        for key, text in episode_texts.items():
            arrays[index][key] = convert_to_rows([text], str(index), key).repeat(steps[index])
    fields = {key: Field(per_episode=key not in step_names) for key in keys}
    catalog = Catalog(
        "memory",
        EnvSpec(observations, actions, "rewards" if "rewards" in keys else None).with_fields(fields),
        {key: MemoryColumn([episode.get(key) for episode in arrays]) for key in keys},
        steps,
        np.array(terminated),
        names=np.arange(len(steps)).astype(str),
        file_index=np.full(len(steps), -1),
    )
    add_task_key(catalog)
    return Rollouts._from_catalog(
        apply_spec(catalog, spec, _raise_error, float_dtype), Session(Cache(parse_bytes(memory)))
    )


def _count_steps(episode: dict[str, np.ndarray], step_keys: set[str], name: str) -> int:
    """Return the step count of `episode`. Each of `step_keys` must have exactly one row per step."""
    row_counts = [len(rows) for key, rows in episode.items() if key in step_keys]
    step_count = row_counts[0] if row_counts else min(map(len, episode.values()), default=0)
    for key, rows in episode.items():
        if len(rows) not in ((step_count,) if key in step_keys else (step_count, step_count + 1)):
            hint = "Provide a row per step; only observations and extras may have one more."
            raise DataError(f"Key {key!r} has {len(rows)} rows for {step_count} steps. {hint}", None, name, key)
    return step_count


def _raise_error(error: DataError) -> None:
    raise error
