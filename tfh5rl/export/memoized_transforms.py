"""Calling each `transform` function once per row, so that the keys of a saved row agree even if it is random."""

import copy
import os
import tempfile
import weakref
from typing import IO, Any

import numpy as np

from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.rollouts.transformed import _BlockTransform

_BLOCK_BYTES = 8 << 20
_MEMORY_BYTES = 32 << 20


def memoize_transforms(columns: dict[str, Column]) -> dict[str, Column]:
    """Return `columns` with each transform in them memoized, for one thread at a time. Others are the same objects."""
    store, replacements = _BlockStore(), dict[int, Any]()
    return {key: _replace_transforms(column, store, replacements) for key, column in columns.items()}


def _replace_transforms(node: Any, store: _BlockStore, replacements: dict[int, Any]) -> Any:
    """Return `node`, or a copy if it contains a transform. `replacements` keeps shared nodes shared, by their id."""
    if type(node) in (list, tuple):
        items = [_replace_transforms(item, store, replacements) for item in node]
        return node if all(new is old for new, old in zip(items, node, strict=True)) else type(node)(items)
    if type(node) is dict:
        values = list(node.values())
        replaced = _replace_transforms(values, store, replacements)
        return node if replaced is values else dict(zip(node, replaced, strict=True))
    if not isinstance(node, Column | _BlockTransform):
        return node
    if id(node) not in replacements:
        children = node.sources if isinstance(node, _BlockTransform) else vars(node)
        replaced = _replace_transforms(children, store, replacements)
        if isinstance(node, _BlockTransform):
            replacements[id(node)] = _MemoizedTransform(node, replaced, store)
        elif replaced is not children:
            replacements[id(node)] = copy.copy(node)
            vars(replacements[id(node)]).update(replaced)
        else:
            replacements[id(node)] = node
    return replacements[id(node)]


class _BlockStore:
    """Holds arrays in memory up to `_MEMORY_BYTES`, and the rest in a temporary file."""

    def __init__(self) -> None:
        self._stored_bytes = 0
        self._file: IO[bytes] | None = None

    def add_rows(self, rows: np.ndarray) -> np.ndarray | int:
        """Store a copy of `rows`, and return the handle for `read_rows`."""
        self._stored_bytes += rows.nbytes
        if self._stored_bytes <= _MEMORY_BYTES or rows.dtype.hasobject:
            return rows.copy()
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        offset = self._file.seek(0, os.SEEK_END)
        np.save(self._file, rows)
        return offset

    def read_rows(self, handle: np.ndarray | int) -> np.ndarray:
        """Return the rows of `handle`."""
        if isinstance(handle, np.ndarray):
            return handle
        assert self._file is not None
        self._file.seek(handle)
        return np.asarray(np.load(self._file))


class _MemoizedTransform(_BlockTransform):
    """Runs the function of `transform` on fixed blocks of an episode of `sources`, and keeps the outputs in `store`."""

    def __init__(self, transform: _BlockTransform, sources: dict[str, Column], store: _BlockStore):
        super().__init__(transform.catalog, sources, transform._function)
        row_bytes = sum(max(row_spec.nbytes for row_spec in column.row_specs) for column in sources.values())
        self._block_rows, self._store = max(1, _BLOCK_BYTES // max(1, row_bytes)), store
        self._handles: dict[tuple[int, int], dict[str, np.ndarray | int]] = {}

    def read_output(self, key: str, ranges: RowRanges) -> np.ndarray | None:
        rows, output = ranges.split_into_rows(), None
        block_indices, offsets = np.divmod(rows.start, self._block_rows)
        starts = np.flatnonzero(np.diff(rows.episode, prepend=-1) | np.diff(block_indices, prepend=-1)).tolist()
        for start, stop in zip(starts, [*starts[1:], len(offsets)], strict=True):
            handles = self._get_handles(int(rows.episode[start]), int(block_indices[start]))
            if key not in handles:
                return None
            block = self._store.read_rows(handles[key])
            if output is None:
                output = np.empty((len(offsets), *block.shape[1:]), block.dtype)
            if block.shape[1:] != output.shape[1:] or block.dtype != output.dtype:
                problem = f"The transform function returned {output.dtype} {output.shape[1:]}, then {block.dtype}"
                problem += f" {block.shape[1:]}. Return one row spec."
                raise self.catalog.make_error(problem, int(rows.episode[start]), key)
            output[start:stop] = block[offsets[start:stop]]
        return output

    def _get_handles(self, episode: int, block_index: int) -> dict[str, np.ndarray | int]:
        if (episode, block_index) not in self._handles:
            start = block_index * self._block_rows
            row_count = min(self._block_rows, max(column.lengths[episode] for column in self.sources.values()) - start)
            outputs = self.compute_outputs(RowRanges(*np.array([[episode], [start], [row_count], [0]])))
            self._handles[episode, block_index] = {key: self._store.add_rows(rows) for key, rows in outputs.items()}
        return self._handles[episode, block_index]
