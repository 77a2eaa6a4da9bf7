"""Zero-padding of the keys that the datasets of a mixture lack, or store as narrower vectors."""

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import ABSENT, Column, RowRanges, deduplicate_row_specs
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.curation.common import ORIGIN_KEYS
from tfh5rl.spec import Field
from tfh5rl.utils.intervals import group_indices_by_label
from tfh5rl.utils.names import make_presence_name


def pad_catalog(catalog: Catalog) -> None:
    """Pad the columns of `catalog` in place, and add `present/<key>` for each key that is padded."""
    columns, steps, spec, fields = dict(catalog.columns), catalog.steps, catalog.spec, {}
    has_final_observation = np.any([columns[key].lengths > steps for key in spec.observation_names], axis=0)
    excluded = {*ORIGIN_KEYS, *map(make_presence_name, columns)}
    for key in (key for key in columns if key not in excluded):
        base, presence_key = columns[key], make_presence_name(key)
        is_absent, stored_mask = base.row_spec_index == ABSENT, columns.get(presence_key)
        shapes = {row_spec.shape for row_spec in base.list_row_specs(np.arange(len(steps)))}
        if len(shapes) > 1 and any(len(shape) > 1 for shape in shapes):
            problem = f"pad=True pads only vectors, but the shapes are {sorted(shapes)}."
            raise catalog.make_error(f"{problem} Open the datasets with an EnvSpec that resizes the key.", 0, key)
        if len(shapes) == 1 and not is_absent.any() and stored_mask is None:
            continue
        is_observation = key in spec.observation_names
        has_final_row = has_final_observation if is_observation else (base.lengths > steps).any()
        lengths = np.where(is_absent, steps + has_final_row, base.lengths)
        catalog.columns[key] = _PaddedColumn(base, max(shapes), lengths)
        is_per_episode = stored_mask is None or spec[presence_key].per_episode
        mask_shapes = [max(shapes) if len(shapes) > 1 else ()]
        mask_shapes += [row_spec.shape for row_spec in stored_mask.row_specs] if stored_mask else []
        mask_lengths = steps if is_per_episode else lengths
        catalog.columns[presence_key] = _PresenceColumn(base, stored_mask, max(mask_shapes), mask_lengths)
        fields[presence_key] = Field(per_episode=is_per_episode)
    catalog.spec = spec.with_fields(fields)


class _PaddedColumn(Column):
    """The rows of `base`, zero-padded to `shape`. An absent episode has zeros, or empty text."""

    def __init__(self, base: Column, shape: tuple[int, ...], lengths: np.ndarray):
        self._base, self.lengths, self.decode_granularity = base, lengths, base.decode_granularity
        row_specs = [RowSpec(shape, row_spec.dtype) for row_spec in base.row_specs]
        indices = np.where(base.row_spec_index == ABSENT, base.row_spec_index.max(), base.row_spec_index)
        self.row_specs, self.row_spec_index = deduplicate_row_specs(row_specs, indices)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        for row_spec, group in _group_by_row_spec(self._base, ranges):
            if row_spec and row_spec.shape == out.shape[1:]:
                self._base.read(group, out)
                continue
            offsets = group.split_into_rows().output_offset
            out[offsets] = b"" if out.dtype.kind in "OS" else 0
            if row_spec:
                rows = self._base.read_packed(group).reshape(len(offsets), -1)
                out[offsets, : rows.shape[1]] = rows


class _PresenceColumn(Column):
    """True where `base` has a value, and `stored_mask`, its mask from before the padding, does not deny it."""

    def __init__(self, base: Column, stored_mask: Column | None, shape: tuple[int, ...], lengths: np.ndarray):
        self._base, self._stored_mask, self.lengths = base, stored_mask, lengths
        self.row_specs, self.row_spec_index = [RowSpec(shape, np.dtype(bool))], np.zeros(len(lengths), np.int64)

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        matrix = out if out.ndim > 1 else out[:, None]
        for row_spec, group in _group_by_row_spec(self._base, ranges):
            width = np.prod(row_spec.shape) if row_spec else 0
            matrix[group.split_into_rows().output_offset] = np.arange(matrix.shape[1]) < width
        if self._stored_mask is None:
            return
        for row_spec, group in _group_by_row_spec(self._stored_mask, ranges):
            if row_spec:
                rows = self._stored_mask.read_packed(group).astype(bool)
                components = slice(*row_spec.shape or [None])
                matrix[group.split_into_rows().output_offset, components] &= rows.reshape(len(rows), -1)


def _group_by_row_spec(column: Column, ranges: RowRanges) -> list[tuple[RowSpec | None, RowRanges]]:
    """Split `ranges` by their row spec in `column`, which is `None` for absent episodes."""
    indices, row_specs = column.row_spec_index[ranges.episode], [*column.row_specs, None]
    return [(row_specs[indices[group[0]]], ranges.select(group)) for group in group_indices_by_label(indices + 1)]
