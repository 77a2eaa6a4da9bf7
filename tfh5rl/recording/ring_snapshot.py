"""A ring's contents at one moment, as catalogs that samplers can draw from."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.columns.origin import OriginColumn, StepColumn
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.native.format import OBSERVATION, FileMetadata
from tfh5rl.native.generation_writer import RingWriter
from tfh5rl.native.ring_reader import NEXT_EPISODE, OLDEST_EPISODE, OLDEST_ROW, EpisodeSpans, get_episode_spans
from tfh5rl.native.ring_writer import Ring
from tfh5rl.native.segments import EpisodeCursor, KeySchema
from tfh5rl.rollouts.views import Rollouts, Session
from tfh5rl.spec import EnvSpec, Field
from tfh5rl.utils.cache import Cache
from tfh5rl.utils.names import make_next_name

_UNCACHED_SESSION = Session(Cache(0))


class RingSnapshot:
    """Implements `BufferSnapshot`, which documents the methods.

    Args:
        writer: The buffer's writer, whose ring is replaced when it grows.
        schema: The keys of a buffer that has no ring yet.
        max_episode_steps: The capacity of a lane.
        open_episodes: The open episode of each lane that has one.
    """

    def __init__(
        self, writer: RingWriter, schema: KeySchema, max_episode_steps: int, open_episodes: Mapping[int, EpisodeCursor]
    ):
        self._writer, ring = writer, writer.ring
        self._metadata = ring.metadata if ring else FileMetadata("ring", schema.get_keys(), {}, {})
        self._row_specs = ring.row_specs if ring else schema.get_row_specs()
        self._state = ring.state.copy() if ring else np.zeros((1, 4), np.int64)
        open_numbers = {lane: cursor.number for lane, cursor in open_episodes.items() if cursor.stored_count}
        self._episode_ends = np.cumsum(self._state[:, NEXT_EPISODE] - self._state[:, OLDEST_EPISODE])
        self._open_episodes = np.array([open_numbers.get(lane, -1) for lane in range(len(self._state))])
        self.step_count = sum(map(ring.count_steps, range(len(self._state)))) if ring else 0
        self.episode_count, self.max_episode_steps = int(self._episode_ends[-1]), max_episode_steps

    @property
    def ring(self) -> Ring:
        """The writer's current ring."""
        assert self._writer.ring, "Rows are read only after a step is stored."
        return self._writer.ring

    def make_example(self, step_count: int) -> Rollouts:
        zero = np.zeros(1, np.int64)
        return _wrap_catalog(self._make_catalog(EpisodeSpans(zero, zero, zero, zero + step_count, zero > 0, zero)))

    def locate_episodes(self, indices: np.ndarray) -> Catalog:
        return self._make_catalog(self._find_episodes(indices))

    def locate_steps(self, indices: np.ndarray) -> tuple[Catalog, np.ndarray]:
        lane, number, row = self.ring.locate_steps(indices)
        episodes = get_episode_spans(self._state, self.ring.table, lane, number)
        return self._make_catalog(episodes), row - episodes.first_row

    def freeze(self) -> tuple[Rollouts, Callable[[np.ndarray], np.ndarray]]:
        episodes = self._find_episodes(np.arange(self.episode_count))

        def count_overwritten_rows(indices: np.ndarray) -> np.ndarray:
            return np.asarray(self.ring.state[episodes.lane[indices], OLDEST_ROW] - episodes.first_row[indices])

        return _wrap_catalog(self._make_catalog(episodes)), count_overwritten_rows

    def read_steps(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Read the steps at `indices`: each key, the next observations, `"done"` and `"terminated"`."""
        sources = {key: (key, 0) for key in self._row_specs}
        sources |= {make_next_name(key): (key, 1) for key in self._metadata.get_names_by_role(OBSERVATION)}
        steps = {name: self._row_specs[key].allocate(len(indices)) for name, (key, _) in sources.items()}
        if not len(indices):
            return steps | {"done": np.zeros(0, bool), "terminated": np.zeros(0, bool)}
        catalog, step = self.locate_steps(indices)
        for name, (key, offset) in sources.items():
            catalog.columns[key].take(np.arange(len(step)), step[:, None] + offset, steps[name][:, None])
        done = (step == catalog.steps - 1) & ~np.asarray(catalog.is_open)
        return steps | {"done": done, "terminated": done & catalog.terminated}

    def _find_episodes(self, indices: np.ndarray) -> EpisodeSpans:
        lane = np.searchsorted(self._episode_ends, indices, "right")
        number = self._state[lane, NEXT_EPISODE] + indices - self._episode_ends[lane]
        return get_episode_spans(self._state, self.ring.table, lane, number)

    def _make_catalog(self, episodes: EpisodeSpans) -> Catalog:
        steps, names = episodes.steps, episodes.number * len(self._state) + episodes.lane
        columns: dict[str, Column] = {
            name: _RingColumn(self, name, episodes, steps + key.has_final_row, self._row_specs[name])
            for name, key in self._metadata.keys.items()
        }
        columns |= {"origin/episode": OriginColumn(steps, names), "origin/step": StepColumn(steps, episodes.first_step)}
        spec, file_indices = _get_spec(self._metadata), np.full(len(steps), -1, np.int8)
        catalog = Catalog("tfh5rl", spec, columns, steps, episodes.terminated, names, file_indices)
        catalog.is_open = episodes.number == self._open_episodes.take(episodes.lane)
        catalog.is_cut = episodes.first_step > 0
        return catalog


class _RingColumn(Column):
    def __init__(
        self, snapshot: RingSnapshot, key: str, episodes: EpisodeSpans, lengths: np.ndarray, row_spec: RowSpec
    ):
        self._snapshot, self._key, self._episodes = snapshot, key, episodes
        self.lengths, self.row_specs, self.row_spec_index = lengths, [row_spec], np.zeros(len(lengths), np.int8)

    def take(self, episode: np.ndarray, rows: np.ndarray, out: np.ndarray) -> None:
        lane, first_row = self._episodes.lane.take(episode), self._episodes.first_row.take(episode)
        self._snapshot.ring.gather_rows(self._key, lane[:, None], first_row[:, None] + rows, out)

    def read(self, runs: RowRanges, out: np.ndarray) -> None:
        rows = runs.split_into_rows()
        values = self.row_specs[0].allocate(len(rows.output_offset))
        self.take(rows.episode, rows.start[:, None], values[:, None])
        out[rows.output_offset] = values


def _wrap_catalog(catalog: Catalog) -> Rollouts:
    """Return the episodes of `catalog` as fixed data, in which each counts as complete."""
    catalog.is_open = catalog.is_cut = None
    return Rollouts(catalog, np.arange(len(catalog.steps)), _UNCACHED_SESSION)


@functools.lru_cache(maxsize=16)
def _get_spec(metadata: FileMetadata) -> EnvSpec:
    return metadata.spec.with_fields({"origin/episode": Field(), "origin/step": Field()})
