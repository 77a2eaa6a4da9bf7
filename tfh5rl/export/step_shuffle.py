"""A view whose steps are in random order, for `save(shuffle="steps")`."""

import dataclasses

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.export.exporter import list_saved_keys
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.utils.intervals import compute_offsets

_EVIDENCE = "it was saved with shuffle='steps'"


def shuffle_steps(data: Rollouts, source: Rollouts, rng: np.random.Generator, max_bytes: int | None) -> Rollouts:
    """Return the steps of `data` in random order, in one episode for each file of at most `max_bytes`.

    The rows are read from `source`, which is `data` or a copy that is cheaper to read at random.
    """
    spec, keys, step_count = data.spec, list_saved_keys(data), int(data.lengths.sum())
    source._check_consistent_keys(keys)
    step_bytes = sum(source._get_column(key).list_row_specs(source._episode_indices)[0].nbytes for key in keys)
    max_steps = step_count if max_bytes is None else max(1, int(0.9 * max_bytes) // max(1, step_bytes))
    steps = np.diff(np.append(np.arange(0, step_count, max_steps), step_count))
    order = rng.permutation(step_count)

    def select_fields(names: list[str]) -> dict[str, Field]:
        return {
            key: dataclasses.replace(spec[key], source=None, reverse_channels=False, per_episode=False) for key in names
        }

    roles = spec.observation_names, spec.action_names, [spec.reward_name] if spec.reward_name else []
    observations, actions, rewards = (select_fields(list(names)) for names in roles)
    catalog = Catalog(
        data._catalog.layout,
        EnvSpec(observations, actions, rewards, extras=select_fields([key for key in keys if key not in spec.names])),
        {key: _PermutedColumn(source, key, order, steps) for key in keys},
        steps,
        terminated=np.zeros(len(steps), bool),
        names=np.arange(len(steps)).astype(str),
        file_index=np.full(len(steps), -1),
        files=data._catalog.files,
        read_attrs=lambda episode: data.attrs if episode is None else {},
        shuffled={-1: _EVIDENCE},
    )
    return Rollouts(catalog, np.arange(len(steps)), data._session)


class _PermutedColumn(Column):
    """The rows of `key` at the steps `order` of `source`, divided into episodes of `lengths`."""

    def __init__(self, source: Rollouts, key: str, order: np.ndarray, lengths: np.ndarray):
        self._base, self._order, self.lengths = source._get_column(key), order, lengths
        self._episodes, self._source_offsets = source._episode_indices, compute_offsets(source.lengths)
        self._offsets = compute_offsets(lengths)
        self.row_specs, self.row_spec_index = self._base.list_row_specs(self._episodes), np.zeros_like(lengths)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        self._base.read(self._to_source(ranges), out)

    def locate_rows(self, ranges: RowRanges) -> list[tuple[Column, RowRanges]]:
        return self._base.locate_rows(self._to_source(ranges))

    def _to_source(self, ranges: RowRanges) -> RowRanges:
        rows = ranges.split_into_rows()
        steps = self._order[self._offsets[rows.episode] + rows.start]
        index = self._source_offsets.searchsorted(steps, "right") - 1
        return rows._replace(episode=self._episodes[index], start=steps - self._source_offsets[index])
