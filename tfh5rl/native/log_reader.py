"""Lists a log: a file of appended episodes. An episode has one or more segments, possibly in several files."""

import contextlib
import json
import weakref
from typing import Any

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import LocalFile
from tfh5rl.native import format as stored
from tfh5rl.native.checksums import count_intact_segments
from tfh5rl.native.format import FileMetadata
from tfh5rl.native.infos import SharedInfos

type _UnfinishedEpisodes = dict[tuple[str, int], tuple[int, int]]
"""The episode index and the entry index in a `Listing`, by run and stored episode number."""

_earlier_files = weakref.WeakKeyDictionary[Listing, tuple[SharedInfos, _UnfinishedEpisodes]]()


def list_log(root: Group, metadata: FileMetadata, builder: Listing) -> None:
    """Add the episodes of the log at `root` to `builder`, and extend those that earlier files left unfinished."""
    run, table = metadata.details.get("run", ""), _read_segment_table(root, metadata)
    if not len(table):
        return
    shared_infos, unfinished = _earlier_files.setdefault(builder, (SharedInfos(), {}))
    order = np.argsort(table[:, 0], kind="stable")
    episode, step, row, steps, ended, terminated, attrs_start, attrs_stop = table[order].T
    is_first = np.diff(episode, prepend=-1) != 0
    first_segments, local_episode = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    last_segments = np.append(first_segments[1:], len(table)) - 1
    step_counts, terminated = np.add.reduceat(steps, first_segments), terminated[last_segments] > 0

    indices = np.full(len(first_segments), -1)  # The index in `builder` of each episode of this file.
    for local in np.flatnonzero(step[first_segments]).tolist():
        segment = first_segments[local]
        index, entry = unfinished.get((run, int(episode[segment])), (-1, -1))
        if index >= 0 and builder.entries[entry].steps == step[segment]:
            total = int(step[segment] + step_counts[local])
            builder.entries[entry] = builder.entries[entry]._replace(steps=total, terminated=bool(terminated[local]))
            indices[local] = index
    is_new, first_index = indices < 0, builder.episode_count
    indices[is_new] = first_index + np.arange(is_new.sum())

    text, new = root[stored.ATTRS_JSON][: int(attrs_stop.max())].tobytes(), first_segments[is_new]
    with_attrs = np.flatnonzero(attrs_stop[new] > attrs_start[new]).tolist()
    attrs_json = {i: text[attrs_start[new[i]] : attrs_stop[new[i]]] for i in with_attrs}
    still_open = np.flatnonzero(ended[last_segments[is_new]] == 0).tolist()
    attrs_json = dict.fromkeys(still_open, b"{}") | attrs_json  # A later file can only extend an entry of its own.
    entries = add_episodes(builder, step_counts[is_new], terminated[is_new], attrs_json)
    unfinished.update({(run, int(episode[new[i]])): (first_index + i, entries[i]) for i in still_open})

    extents = root[stored.EXTENTS][: len(table)][order] if stored.EXTENTS in root else None
    owner, starts_episode = indices[local_episode], is_first & is_new[local_episode]
    if extents is None:  # Merge the segments that are adjacent in the file.
        kept = np.flatnonzero(is_first | (row != np.roll(row + steps, 1)))
        owner, starts_episode, row, steps = owner[kept], starts_episode[kept], row[kept], np.add.reduceat(steps, kept)
    # A later segment repeats the final observation of the one before it.
    with_final_row = row + ~starts_episode, row + steps + 1
    infos = {}
    for key_index, (name, key) in enumerate(metadata.keys.items()):
        array = root[key.path].flip() if key.is_flipped else root[key.path]
        if key.role == stored.INFO:
            infos[name] = array
        elif extents is not None:
            has_rows = extents[:, key_index] != stored.NO_ROWS
            stop = row + steps + (extents[:, key_index] == stored.WITH_FINAL)
            builder.segments[name].append((owner[has_rows], array, row[has_rows], stop[has_rows]))
        else:
            start, stop = with_final_row if key.has_final_row else (row, row + steps)
            builder.segments[name].append((owner, array, start, stop))
    if run:
        shared_infos.add_segments(builder, infos, owner, *with_final_row)
    if stored.GOALS in root:
        builder.add_goals(*root[stored.GOALS][()].T)
    for split, members in metadata.details.get("splits", {}).items():
        builder.splits.setdefault(split, []).extend(indices[members].tolist())
    if evidence := metadata.details.get("shuffled"):
        builder.mark_shuffled(evidence)


def _read_segment_table(root: Group, metadata: FileMetadata) -> np.ndarray:
    """Return the validated rows of the table of segments that were completely written."""
    state, dataset, run = root[stored.STATE][()].tolist(), root[stored.SEGMENTS], metadata.details.get("run", "")
    segment_count = state[0]  # The writer counts a segment after writing all of it.
    if not 0 <= segment_count <= len(dataset):
        raise ValueError(f"the segment count is {segment_count}, but the table has {len(dataset)} rows")
    table = dataset[:segment_count]
    if run and metadata.version > 1:
        table = table[: count_intact_segments(root, metadata, state, table)]
    elif run and len(unwritten := np.flatnonzero(~table.any(axis=1))):
        table = table[: unwritten[0]]  # A power cut can leave the count ahead of the table.
    if (table < (0, 0, 0, 1, 0, 0, 0, 0)).any():
        raise ValueError("a segment is missing")
    row_limit = max(len(root[key.path]) for key in metadata.keys.values()) if len(table) else 0
    if (table[:, 3] > row_limit - table[:, 2]).any() or (table[:, 6:] > len(root[stored.ATTRS_JSON])).any():
        raise ValueError("a segment is outside the datasets")
    if run and len(table) and isinstance(file := root.file, LocalFile) and file.is_growing:
        # Another recording has another run, and an older copy of this file lacks its newest segment.
        text, run_json = root[stored.METADATA], stored.encode_json(run)
        file.expect_bytes(text.address + text[()].tobytes().rindex(run_json), run_json)
        file.expect_bytes(dataset.address + table[:-1].nbytes, table[-1].tobytes())
    return table


def add_episodes(
    builder: Listing, steps: np.ndarray, terminated: np.ndarray, texts: dict[int, bytes]
) -> dict[int, int]:
    """Add a file's episodes to `builder`, without their rows.

    `texts` has the JSON name and attributes of some. Each of those gets its own entry, whose index is returned.
    """
    entries, start = {}, 0
    for index in sorted(texts):
        if start < index:
            builder.add_many(steps[start:index], {}, terminated[start:index])
        values: dict[str, Any] = {}
        with contextlib.suppress(ValueError):  # A power cut can leave an entry without its JSON.
            values = json.loads(texts[index])
        entries[index], start, name = len(builder.entries), index + 1, str(values.get("name", index))
        builder.add(name, int(steps[index]), {}, bool(terminated[index]), attrs=values.get("attrs"))
    builder.add_many(steps[start:], {}, terminated[start:])
    return entries
