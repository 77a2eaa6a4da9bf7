"""Writing the layouts that have an HDF5 dataset per key and episode."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import h5py
import numpy as np

from tfh5rl.errors import DataError
from tfh5rl.export.exporter import ConsecutiveExporter
from tfh5rl.native.bulk_writer import Blocks, iter_blocks
from tfh5rl.native.format import encode_json
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.utils.names import flatten_tree

_CHUNK_BYTES = 1 << 16


class H5pyExporter(ConsecutiveExporter):
    """The base class of exporters that write each episode through h5py."""

    def prepare(self, data: Rollouts) -> Rollouts:
        if data.spec.reward_name is None:
            self.additions.append("There are no rewards, so zeros are written.")
        return super().prepare(data)

    def write_dataset(self, group: h5py.Group, name: str, blocks: Blocks, row_count: int) -> None:
        """Write `blocks` to `group[name]` as `row_count` rows, dropping excess rows or repeating the last one."""
        dataset, offset = None, 0
        for block in iter_blocks(blocks):
            if dataset is None:
                dataset = self._create_dataset(group, name, (row_count, *block.shape[1:]), block.dtype)
            if block.dtype.hasobject and any(b"\0" in text for text in block.flat):
                raise DataError("HDF5 strings cannot hold the zero byte in this text. Save as 'tfh5rl'.", key=name)
            if count := min(len(block), row_count - offset):
                dataset[offset : offset + count], offset = block[:count], offset + count
        if dataset is not None and offset < row_count:
            dataset[offset:] = block[-1:]

    def _create_dataset(self, group: h5py.Group, name: str, shape: tuple[int, ...], dtype: np.dtype) -> h5py.Dataset:
        if dtype.hasobject:
            return group.create_dataset(name, shape, h5py.string_dtype())
        if not self.options.compression or 0 in shape:
            return group.create_dataset(name, shape, dtype)
        chunk_rows = min(shape[0], max(1, _CHUNK_BYTES // (dtype.itemsize * int(np.prod(shape[1:])))))
        return group.create_dataset(
            name, shape, dtype, chunks=(chunk_rows, *shape[1:]), compression=self.options.compression
        )


def iter_2d_blocks(blocks: Blocks) -> Iterator[np.ndarray]:
    """Yield `blocks` with at least two axes, for readers that expect a scalar as a vector of length 1."""
    return (rows[:, None] if rows.ndim == 1 else rows for rows in iter_blocks(blocks))


def concatenate_actions(columns: Mapping[str, Blocks], keys: Iterable[str]) -> np.ndarray:
    """Return the rows of the action `keys` of `columns` as one matrix."""
    actions = [np.concatenate(list(iter_blocks(columns[key]))) for key in keys]
    return np.hstack([rows.reshape(len(rows), -1) for rows in actions])


def write_attrs(node: h5py.HLObject, attrs: Mapping[str, Any]) -> None:
    """Write `attrs` to `node`. Dict entries are named `name/key`, as in Minari, and unsupported values become JSON."""
    for name, value in attrs.items():
        for path, leaf in (flatten_tree(name, value) if isinstance(value, dict) and value else {name: value}).items():
            try:
                node.attrs[path] = leaf
            except TypeError, ValueError, OSError, RuntimeError:
                node.attrs[path] = encode_json(leaf).decode()
