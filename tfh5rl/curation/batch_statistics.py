"""Measuring one epoch of a builder's batches, after the user's maps."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterator, Mapping
from typing import Any

import numpy as np

from tfh5rl.curation.accumulators import Histogram, StreamingMoments, Summary
from tfh5rl.curation.channels import ChannelLayout, is_measured_by_default, require_numeric
from tfh5rl.errors import DataError, format_names, format_suggestion
from tfh5rl.loading.pipeline import BatchPipeline, get_pipeline
from tfh5rl.sampling.window_spec import KeySpec, TransitionSpec
from tfh5rl.spec import Field, infer_channel_axis, infer_kind
from tfh5rl.utils.names import KeyNames, expand_groups, is_mask_name, make_mask_name, make_presence_name
from tfh5rl.utils.progress import open_progress_bar

_BLOCK_BYTES = 1 << 20  # Smaller blocks cost more in calls than in arithmetic.
_MAX_SAMPLE_BYTES = 128 << 20
_INFINITE_CARDINALITY = -1

type Batch = tuple[dict[str, np.ndarray], ...]


class BatchSource:
    """One epoch of `batches`, from a NumPy or tf.data builder, as the input of `stats`."""

    def __init__(self, batches: Any):
        self._batches, self._pipeline = batches, _find_pipeline(batches)
        self.spec, self._window_spec = self._pipeline.data.spec, self._pipeline.spec
        self._is_tf = hasattr(batches, "as_numpy_iterator")
        self._is_endless = self._pipeline.options.repeat or (
            self._is_tf and batches.cardinality() == _INFINITE_CARDINALITY
        )
        if self._is_endless and self._pipeline.sampler.window_count is None:
            raise ValueError("Repeated batches of a buffer have no epoch to measure. Build them with repeat=False.")

    def select_fields(self, keys: KeyNames) -> dict[str, Field]:
        """Return the fields of `keys`, or of the default keys, as they are in the first batch."""
        with contextlib.closing(self._iter_epoch()) as batches:
            if (batch := next(batches, None)) is None:
                raise DataError("There are no batches to measure. Check what was filtered out.")
        parts = {key: index for index, part in enumerate(batch) for key in part}
        names = [key for key in self.spec.names if key in parts] if keys is None else expand_groups(keys, parts)
        for key in names:
            if key not in parts:
                raise DataError(f"The batches have no key {key!r}. {format_suggestion(key, parts)}", key=key)
        if keys is None and not names:
            raise DataError(
                f"The batches have no observation, action or reward. Pass keys= from {format_names(parts)}."
            )
        fields = {key: self._infer_field(batch, parts[key], key) for key in names}
        fields = {key: field for key, field in fields.items() if keys is not None or is_measured_by_default(field)}
        for key, field in fields.items():
            require_numeric(key, field)
        return fields

    def summarize_keys(self, fields: dict[str, Field]) -> dict[str, Summary]:
        """Return the statistics of `fields`, a result of `select_fields`. A key in both dicts of a pair is pooled."""
        accumulators = {key: _BlockAccumulator(fields[key], _MAX_SAMPLE_BYTES // len(fields)) for key in fields}
        bar_context = open_progress_bar(self._pipeline.batch_count or 0, "Measuring", "batch")
        with bar_context as bar, contextlib.closing(self._iter_epoch()) as batches:
            for batch in batches:
                for index, key in itertools.product(range(len(batch)), fields):
                    if key in batch[index]:
                        accumulators[key].add_rows(*self._extract_rows(batch, index, key, fields[key].shape))
                bar.update()
        return {key: accumulator.finish() for key, accumulator in accumulators.items()}

    def _iter_epoch(self) -> Generator[Batch]:
        """Yield the batches of one epoch, without changing the order in which they are read later."""
        state, remaining_count = self._pipeline.state, self._pipeline.sampler.window_count or 0
        self._pipeline.state = dataclasses.replace(state, start_batch=None)
        try:
            for batch in map(_convert_batch, self._batches.as_numpy_iterator() if self._is_tf else self._batches):
                if not self._is_endless:
                    yield batch
                    continue
                yield tuple({k: v[:remaining_count] if v.ndim else v for k, v in part.items()} for part in batch)
                remaining_count -= max(len(values) for part in batch for values in part.values() if values.ndim)
                if remaining_count <= 0:
                    return
        finally:
            self._pipeline.state = state

    def _get_key_spec(self, batch: Batch, index: int, key: str) -> KeySpec | None:
        """Return the builder's spec of `batch[index][key]`, or `None` if a map has added that key."""
        matches = [key_spec for key_spec in self._window_spec.keys if key_spec.name == key]
        if len(matches) > 1:  # An observation of `dynamics` is an input and an output.
            has_time_axis = batch[index][key].ndim > 1 + len(self.spec[matches[0].source].shape)
            return matches[index if len(batch) == len(matches) else has_time_axis]
        return matches[0] if matches else None

    def _infer_field(self, batch: Batch, index: int, key: str) -> Field:
        """Return the field of one row of `batch[index][key]`."""
        values, key_spec = batch[index][key], self._get_key_spec(batch, index, key)
        stored = self.spec[key_spec.source] if key_spec else Field()
        if key_spec is None:
            mask = self._find_mask(batch, index, key)
            axis_count = 1 if mask is None else mask.ndim
        elif values.ndim > len(stored.shape) and values.shape[values.ndim - len(stored.shape) :] == stored.shape:
            axis_count = values.ndim - len(stored.shape)
        else:
            axis_count = 1 + (key_spec.offsets.ndim > 0 and key_spec.discounts is None)
        shape = values.shape[axis_count:]
        if (shape, values.dtype) == (stored.shape, stored.dtype):
            return stored
        channel_axis = stored.channel_axis if shape == stored.shape else infer_channel_axis(shape)
        keeps_kind = stored.kind not in (None, "discrete") and len(shape) == len(stored.shape)
        kind = stored.kind if keeps_kind else infer_kind(shape, values.dtype, channel_axis)
        return Field(shape, values.dtype, channel_axis=channel_axis, kind=kind)

    def _find_mask(self, batch: Batch, index: int, key: str) -> np.ndarray | None:
        """Return the padding mask of `batch[index][key]`, or `None` if the key needs none."""
        values, key_spec, name = batch[index][key], self._get_key_spec(batch, index, key), make_mask_name(key)
        masks = {other: mask for part in batch for other, mask in part.items() if is_mask_name(other)}
        if key_spec is None and name not in masks:
            candidates = [mask for mask in masks.values() if mask.ndim == 2 and mask.shape == values.shape[:2]]
            if any(not np.array_equal(mask, candidates[0]) for mask in candidates):
                raise DataError(
                    f"Several masks fit the key {key!r}. Add the right one as {name!r} in the map.", key=key
                )
            return candidates[0] if candidates else None
        if key_spec is not None and not key_spec.mask:
            if not key_spec.offsets.ndim or isinstance(self._window_spec, TransitionSpec):
                return None
            name = name if name in masks else "mask"
        if name in masks:
            return masks[name]
        if self._window_spec.drops_padded or (key_spec is not None and not key_spec.offsets.any()):
            return None
        raise DataError(f"The padding of the key {key!r} is unknown without {name!r}. Keep it in the map.", key=key)

    def _extract_rows(
        self, batch: Batch, index: int, key: str, row_shape: tuple[int, ...]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `batch[index][key]` as rows of `row_shape`, and their mask, by row or by component."""
        values, key_spec = batch[index][key], self._get_key_spec(batch, index, key)
        batch_shape = values.shape[: values.ndim - len(row_shape)]
        if values.shape[len(batch_shape) :] != row_shape:
            raise DataError(f"The key {key!r} has rows of shape {row_shape}, but a batch of {values.shape}.", key=key)
        component_shape = row_shape if len(row_shape) == 1 else ()
        is_valid = np.ones(batch_shape + (component_shape or (1,)), bool)
        if (mask := self._find_mask(batch, index, key)) is not None:
            is_valid &= _align_mask(key, mask[..., None], is_valid.shape)
        if key_spec is None:
            presence_name = make_presence_name(key)
        else:
            presence_name = make_presence_name(key_spec.source)
            if isinstance(self._window_spec, TransitionSpec) and len(batch_shape) == 2:
                is_valid[:, :-1] = False  # A history has no mask, and its newest rows cover every step.
        if (presence := (batch[-1] | batch[0] | batch[index]).get(presence_name)) is not None:
            is_known = presence_name in self.spec
            by_component = bool(self.spec[presence_name].shape) if is_known else presence.shape[1:] == row_shape != ()
            is_valid &= _align_mask(key, presence if by_component else presence[..., None], is_valid.shape)
        elif presence_name in self.spec:
            problem = f"The real values of the key {key!r} are unknown without {presence_name!r}."
            raise DataError(f"{problem} Add it to the builder's keys, and keep it in the map.", key=key)
        return values.reshape(-1, *row_shape), is_valid.reshape(-1, *component_shape)


class _BlockAccumulator:
    """Collects rows of `field` from small batches into blocks, and accumulates those."""

    def __init__(self, field: Field, max_sample_bytes: int):
        self._layout = layout = ChannelLayout(field)
        self._accumulator: Any = Histogram(layout.channel_count)
        if not layout.uses_histogram:
            self._accumulator = StreamingMoments(layout.channel_count, field.dtype, max_sample_bytes)
        self._pending, self._pending_bytes = list[tuple[np.ndarray, np.ndarray]](), 0

    def add_rows(self, rows: np.ndarray, mask: np.ndarray) -> None:
        """Add the values of `rows` where `mask` is true."""
        self._pending.append((rows.copy(), mask))  # A view would keep all the batches of its task in memory.
        self._pending_bytes += rows.nbytes
        if self._pending_bytes >= _BLOCK_BYTES:
            self._flush_rows()

    def finish(self) -> Summary:
        """Return the statistics of all added rows."""
        self._flush_rows()
        return self._layout.reshape_summary(self._accumulator.finish())

    def _flush_rows(self) -> None:
        if self._pending:
            values = self._layout.split_channels(*map(np.concatenate, zip(*self._pending, strict=True)))
            if values.size:
                self._accumulator.add(self._accumulator.measure(values, 0))
        self._pending, self._pending_bytes = [], 0


def _find_pipeline(batches: Any) -> BatchPipeline:
    """Return the pipeline of `batches`, or of the one builder's dataset that they are derived from."""
    for dataset in _iter_ancestors(batches):
        with contextlib.suppress(TypeError):
            return get_pipeline(dataset)
    expected = "the result of tfh5rl.open or from_episodes, or the batches of one builder"
    raise TypeError(f"stats expects {expected}, got a {type(batches).__name__}.")


def _iter_ancestors(dataset: Any) -> Iterator[Any]:
    yield dataset
    # tf.data has no public way to get the input of a transformation.
    if hasattr(dataset, "_inputs") and len(inputs := dataset._inputs()) == 1:
        yield from _iter_ancestors(inputs[0])


def _convert_batch(batch: Any) -> Batch:
    parts = batch if isinstance(batch, tuple) else (batch,)
    if len(parts) > 2 or not all(isinstance(part, Mapping) for part in parts):
        raise TypeError("stats expects batches that are dicts or pairs of dicts. Measure them before for_fit.")
    return tuple({key: np.asarray(values) for key, values in part.items()} for part in parts)


def _align_mask(key: str, mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return `mask` broadcast to `shape`, the batch axes and components of `key`. Missing time axes are inserted."""
    aligned_shape = (*mask.shape[:-1], *[1] * (len(shape) - mask.ndim), mask.shape[-1])
    try:
        return np.broadcast_to(mask.reshape(aligned_shape).astype(bool, copy=False), shape)
    except ValueError:
        problem = f"A mask of shape {mask.shape} does not fit the key {key!r}, of shape {shape}."
        raise DataError(f"{problem} Reshape the key's masks in the same map as the key.", key=key) from None
