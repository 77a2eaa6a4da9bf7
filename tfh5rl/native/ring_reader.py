"""Lists the file of a `ReplayBuffer`. The row and episode numbers of a lane increase monotonically, and never wrap."""

import struct
from typing import NamedTuple

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.columns.origin import StepColumn
from tfh5rl.errors import DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group
from tfh5rl.native import format as stored
from tfh5rl.native.checksums import RawDatasets, RingSegments
from tfh5rl.native.format import FileMetadata
from tfh5rl.native.generation_reader import Generation
from tfh5rl.native.log_reader import add_episodes
from tfh5rl.utils.intervals import expand_counts

OLDEST_ROW, NEXT_ROW, OLDEST_EPISODE, NEXT_EPISODE = range(4)
ROW, STOP, TERMINATED, ATTRS_BYTES, NUMBER = range(5)

LANE_STATE = struct.Struct("<4q")
_STORED_DIMENSIONS = ("capacity", "lanes", "rows", "slots", "margin", "segment")


class RingDimensions(NamedTuple):
    """The sizes of a ring.

    Attributes:
        capacity: The maximum step count of all lanes together.
        lane_count: The number of lanes.
        row_count: The rows per lane in each key's dataset.
        slot_count: The rows per lane in the episode table.
        margin: The maximum number of rows that are written before a lane's state counts them.
        segment_rows: The maximum number of rows that one checksum covers. Version 1 has no checksums.
    """

    capacity: int
    lane_count: int
    row_count: int
    slot_count: int
    margin: int
    segment_rows: int = 1

    @classmethod
    def from_details(cls, details: dict[str, int]) -> RingDimensions:
        """Read the dimensions from a file's `details`."""
        return cls._make(({"segment": 1} | details)[name] for name in _STORED_DIMENSIONS)

    def to_details(self) -> dict[str, int]:
        """Return the dimensions under the names that files store."""
        return dict(zip(_STORED_DIMENSIONS, self, strict=True))


class EpisodeSpans(NamedTuple):
    """The locations of some episodes, as parallel arrays."""

    lane: np.ndarray
    number: np.ndarray
    first_row: np.ndarray  # The oldest row that is still stored.
    steps: np.ndarray
    terminated: np.ndarray
    first_step: np.ndarray  # The number of leading steps that have been overwritten.


def list_episodes(state: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lane and the number of every episode that `state` counts."""
    lane, offset = expand_counts(np.maximum(state[:, NEXT_EPISODE] - state[:, OLDEST_EPISODE], 0))
    return lane, state[:, OLDEST_EPISODE].take(lane) + offset


def get_episode_spans(state: np.ndarray, table: np.ndarray, lane: np.ndarray, number: np.ndarray) -> EpisodeSpans:
    """Look up the episodes with `lane` and `number` in `table`, whose axes are (lane, slot, field)."""
    slot_count, lanes = table.shape[1], state.take(lane, axis=0)
    entry = table[lane, number % slot_count]
    is_newest = number + 1 == lanes[:, NEXT_EPISODE]
    stop = np.where(is_newest, lanes[:, NEXT_ROW], table[lane, (number + 1) % slot_count, ROW])
    first_row = np.maximum(entry[:, ROW], lanes[:, OLDEST_ROW])
    # The flag is valid only once the state counts its rows, since a writer can be killed between the two writes.
    terminated = (entry[:, TERMINATED] > 0) & (entry[:, STOP] == stop)
    return EpisodeSpans(lane, number, first_row, stop - 1 - first_row, terminated, first_row - entry[:, ROW])


def drop_uncommitted_episodes(state: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return `state` without the episodes that `table` contradicts, which only a power cut leaves."""
    state = state.copy()
    for lane, (oldest_row, next_row, oldest, stop) in enumerate(state.tolist()):
        entries = table[lane, np.arange(oldest, stop) % table.shape[1]]
        if len(newer := np.flatnonzero(entries[:, ROW] >= next_row)):  # Newer episodes have reused their slots.
            oldest, entries = oldest + newer[-1] + 1, entries[newer[-1] + 1 :]
            oldest_row = entries[0, ROW] if len(entries) else next_row
        if len(older := np.flatnonzero(np.diff(np.maximum(entries[:, ROW], oldest_row)) < 2)):  # Never written.
            stop, next_row = oldest + older[0] + 1, min(next_row, entries[older[0], STOP])
        if next_row < oldest_row + 2:
            oldest, next_row = stop, oldest_row
        state[lane] = oldest_row, next_row, oldest, stop
    return state


def split_wrapped_range(start: int, stop: int, size: int) -> list[tuple[int, int]]:
    """Return the one or two (offset, count) ranges that `start` to `stop` occupy in a ring of `size` slots."""
    offset = start % size
    count = min(stop - start, size - offset)
    return [(offset, count)] if count == stop - start else [(offset, count), (0, stop - start - count)]


class RingIndex(NamedTuple):
    """The tables of a ring. `attrs_json` is by lane and slot. A version 1 ring has no `generation`."""

    dimensions: RingDimensions
    state: np.ndarray
    table: np.ndarray
    attrs_json: dict[tuple[int, int], bytes]
    generation: Generation | None


def read_ring_index(root: Group, metadata: FileMetadata) -> RingIndex:
    """Read and validate the tables. A ring whose writer died is narrowed to the rows that match their checksums."""
    dimensions, lanes = RingDimensions.from_details(metadata.details), root[stored.LANES]
    _, lane_count, row_count, slot_count, *_ = dimensions
    entries, texts, state = root[stored.EPISODES], root[stored.ATTRS_JSON], lanes[()]
    generation = Generation.read(root) if metadata.version > 1 else None
    if min(dimensions) < 1 or len(entries) != lane_count * slot_count or len(state) != lane_count:
        raise ValueError(f"the tables do not match {dimensions}")
    for key in metadata.keys.values():
        array = root[key.path]
        if len(array) != lane_count * row_count or not array.format.is_direct or array.format.chunks:
            raise ValueError(f"{key.path} is not laid out as a ring")
    table = np.zeros((lane_count, slot_count, *entries.shape[1:]), np.int64)
    attrs_json: dict[tuple[int, int], bytes] = {}
    for lane, counters in enumerate(state.tolist()):
        _validate_counters(lane, counters, dimensions)
        for slot, count in split_wrapped_range(counters[OLDEST_EPISODE], counters[NEXT_EPISODE], slot_count):
            rows = slice(lane * slot_count + slot, lane * slot_count + slot + count)
            table[lane, slot : slot + count] = entries[rows]
            if (sizes := table[lane, slot : slot + count, ATTRS_BYTES]).any():
                text = texts[rows]
                attrs_json |= {(lane, slot + i): text[i, : sizes[i]].tobytes() for i in np.flatnonzero(sizes).tolist()}
    # Entries that the writer has evicted in the meantime may have been overwritten during the read.
    state[:, [OLDEST_ROW, OLDEST_EPISODE]] = lanes[()][:, [OLDEST_ROW, OLDEST_EPISODE]]
    if generation and not generation.is_closed and not generation.has_live_writer(root.file):
        segments = RingSegments(RawDatasets.from_root(root), metadata)
        state = np.array([segments.recover_lane(lane, row, table[lane]) for lane, row in enumerate(state.tolist())])
    elif generation:
        _validate_entries(state, table)
    return RingIndex(dimensions, drop_uncommitted_episodes(state, table), table, attrs_json, generation)


def _validate_counters(lane: int, counters: list[int], dimensions: RingDimensions) -> None:
    oldest_row, next_row, oldest_episode, next_episode = counters
    episode_count, row_count = next_episode - oldest_episode, next_row - oldest_row
    is_valid = min(counters) >= 0 and 0 <= episode_count <= dimensions.slot_count
    if not is_valid or not 2 * episode_count <= row_count <= dimensions.row_count or (row_count and not episode_count):
        raise ValueError(f"lane {lane} has the counters {dict(zip(stored.LANE_FIELDS, counters, strict=True))}")


def _validate_entries(state: np.ndarray, table: np.ndarray) -> None:
    lane, number = list_episodes(state)
    entry, spans = table[lane, number % table.shape[1]], get_episode_spans(state, table, lane, number)
    stop, is_newest = spans.first_row + spans.steps + 1, number + 1 == state[lane, NEXT_EPISODE]
    is_valid = np.where(is_newest, entry[:, STOP] >= stop, (entry[:, STOP] == stop) & (spans.steps > 0))
    is_valid &= (entry[:, NUMBER] == number) & (entry[:, ROW] >= 0) & (entry[:, ROW] + 2 <= stop)
    is_valid &= (number > state[lane, OLDEST_EPISODE]) | (entry[:, ROW] <= state[lane, OLDEST_ROW])
    if not is_valid.all():
        raise ValueError(f"episode {number[~is_valid][0]} contradicts the counters of lane {lane[~is_valid][0]}")


def list_ring(root: Group, metadata: FileMetadata, builder: Listing) -> None:
    """Add a snapshot of the ring at `root` to `builder`. Reading rows that are overwritten later raises an error."""
    dimensions, state, table, attrs_json, _ = index = read_ring_index(root, metadata)
    spans = get_episode_spans(state, table, *list_episodes(state))
    spans = EpisodeSpans(*(values[spans.steps > 0] for values in spans))
    episodes, slot = builder.episode_count + np.arange(len(spans.lane)), spans.number % dimensions.slot_count
    with_attrs = np.flatnonzero(table[spans.lane, slot, ATTRS_BYTES]).tolist()
    add_episodes(builder, spans.steps, spans.terminated, {i: attrs_json[spans.lane[i], slot[i]] for i in with_attrs})
    if spans.first_step.any():
        builder.add_column("origin/step", StepColumn(spans.steps, spans.first_step))
    builder.row_verifiers[len(builder.files) - 1] = _SnapshotVerifier(root[stored.LANES], index)
    lane_start = spans.lane * dimensions.row_count
    start = lane_start + spans.first_row % dimensions.row_count
    for name, key in metadata.keys.items():
        array, stop = root[key.path], start + spans.steps + key.has_final_row
        wrapped = np.maximum(stop - lane_start - dimensions.row_count, 0)
        builder.segments[name].append((episodes, array, start, stop - wrapped))
        builder.segments[name].append((episodes, array, lane_start, lane_start + wrapped))


class _SnapshotVerifier:
    """A `RowVerifier` that refuses the rows overwritten since `index` was read, and all rows of a replaced ring."""

    def __init__(self, lanes: Array, index: RingIndex):
        self._file, self._state_address = lanes.file, lanes.address
        self._dimensions, self._state, self._generation = index.dimensions, index.state, index.generation
        self._row_total = int(index.state[:, NEXT_ROW].sum())

    def __call__(self, rows: np.ndarray) -> None:
        file, (_, _, row_count, _, margin, _) = self._file, self._dimensions
        data = file.read(self._state_address, self._state.nbytes)
        if len(data) == self._state.nbytes:
            state, lane = np.frombuffer(data, "<i8").reshape(self._state.shape), rows // row_count
            first_intact = np.minimum(state[:, OLDEST_ROW], state[:, NEXT_ROW] + margin - row_count)
            oldest = self._state[lane, OLDEST_ROW]
            if (oldest + (rows - oldest) % row_count < first_intact[lane]).any():
                hint = "Open it again, or pass the ReplayBuffer itself to the builder."
                raise DataError(f"The ring has overwritten these rows since it was opened. {hint}", file.name)
            if not self._generation or file.request_bytes:  # A remote file is pinned to one version.
                return
            if self._generation.is_in_history(file, self._row_total, sum(state[:, NEXT_ROW].tolist())):
                return
        raise DataError("The ring file has changed since it was opened. Open it again.", file.name)
