"""`stats`, and normalization by its results."""

import dataclasses
import itertools
import json
import os
import pathlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tfh5rl.curation.accumulators import Summary
from tfh5rl.curation.batch_statistics import BatchSource
from tfh5rl.curation.key_scaling import KeyScaling, Method, expand_option, is_scalable, parse_entry
from tfh5rl.curation.row_statistics import RowSource
from tfh5rl.errors import DataError, format_names, format_suggestion
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.utils.atomic import write_atomically
from tfh5rl.utils.names import KeyNames, expand_groups, get_source_name, make_mask_name, to_name_list
from tfh5rl.utils.scaling import Scale, rescale
from tfh5rl.utils.tensors import apply_mask


class _UnknownKeyError(DataError, KeyError):
    """A key was not measured. `Mapping.get` requires a `KeyError`."""


class Stats(Mapping[str, Summary]):
    """Statistics by key, from `tfh5rl.stats`: `stats["actions"].mean`, `.std`, `.min`, `.max`, `.q01` and `.q99`."""

    def __init__(self, summaries: Mapping[str, Summary], scalings: Mapping[str, KeyScaling] | None = None):
        self._summaries = dict(summaries)
        self._scalings = {key: (scalings or {}).get(key, KeyScaling()) for key in summaries}
        for key, scaling in self._scalings.items():
            size = np.size(summaries[key].mean)
            if not all(-size <= index < size for index in scaling.exclude):
                raise ValueError(f"exclude is {scaling.exclude} for the key {key!r}, which has {size} components.")

    def __getitem__(self, key: str) -> Summary:
        if key not in self._summaries:
            problem = f"The key {key!r} was not measured; name it in stats(data, keys)."
            raise _UnknownKeyError(f"{problem} {format_suggestion(key, self)}", key=key)
        return self._summaries[key]

    def __contains__(self, key: object) -> bool:
        return key in self._summaries

    def __iter__(self) -> Iterator[str]:
        return iter(self._summaries)

    def __len__(self) -> int:
        return len(self._summaries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stats) and self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        return f"<Stats of {format_names(self)}>"

    def normalize(self, *batch: Any, method: Method | None = None, keys: KeyNames = None) -> Any:
        """Scale the measured keys of `batch`, also under `next/`. Nothing is clipped; a constant channel becomes 0.

        Args:
            *batch: A dict of arrays or tensors, or a pair of them, as a tuple or as `Dataset.map` passes it.
            method: `"std"` gives a mean of 0 and a standard deviation of 1. `"range"` maps `min` and `max` to -1 and
                1, and `"quantile"` does that to `q01` and `q99`. The default is each key's stored method.
            keys: Scale only these keys or groups.
        """
        return self._rescale(batch, self.scales(method, keys), inverse=False)

    def denormalize(self, *batch: Any, method: Method | None = None, keys: KeyNames = None) -> Any:
        """Undo `normalize` on `batch`, for the same `method` and `keys`."""
        return self._rescale(batch, self.scales(method, keys), inverse=True)

    def scales(self, method: Method | None = None, keys: KeyNames = None) -> dict[str, Scale]:
        """Return the centre and spread of `keys` under `method`. `normalize` computes `(values - centre) / spread`."""
        selected = self.select(keys, method)
        return {key: scaling.compute_scale(self[key]) for key, scaling in selected._scalings.items()}

    def select(self, keys: KeyNames = None, method: Method | None = None) -> Stats:
        """Return statistics that scale only `keys`, by `method`. The defaults are those stored.

        A group stands for those of its keys that are scaled by default. A mask is never scaled.
        """
        KeyScaling(method or "std")  # This rejects an unknown method, even if no key is selected.
        requested = [] if keys is None else to_name_list(keys)
        names = list(self) if keys is None else expand_groups(requested, self)
        names = [key for key in names if (key in requested or self._scalings[key].scaled) and is_scalable(key)]
        summaries = {key: self[key] for key in names}
        changes: dict[str, Any] = {"scaled": True} | ({} if method is None else {"method": method})
        return Stats(summaries, {key: dataclasses.replace(self._scalings[key], **changes) for key in names})

    def _rescale(self, batch: tuple[Any, ...], scales: dict[str, Scale], inverse: bool) -> Any:
        result = rescale(batch, scales.get, inverse)
        parts = result if isinstance(result, tuple) else (result,)
        names = [name for part in parts for name in part]
        # A key that is left unscaled by default is a match, but one that `keys` leaves out is not.
        known = [key for key in self if key in scales or not self._scalings[key].scaled]
        if not any(name in known or get_source_name(name) in known for name in names):
            problem = f"The statistics are for {format_names(known)}, but the batch has {format_names(names)}."
            raise ValueError(f"{problem} Use the same key names in both.")
        for part, key in itertools.product(parts, scales):
            if self._scalings[key].zero_padded and key in part:
                mask = parts[-1].get(make_mask_name(key), parts[-1].get("mask"))
                if mask is not None and tuple(mask.shape) == tuple(part[key].shape):
                    part[key] = apply_mask(part[key], mask)
        return result

    def to_dict(self) -> dict[str, dict[str, Any]]:
        """Return the statistics, and the scaling options that are set, as plain dicts, lists and numbers."""
        defaults = vars(KeyScaling())
        return {
            key: {name: part.tolist() for name, part in vars(summary).items()}
            | {
                name: value
                for name, value in dataclasses.asdict(self._scalings[key]).items()
                if value != defaults[name]
            }
            for key, summary in self.items()
        }

    @classmethod
    def from_dict(cls, plain: Mapping[str, Mapping[str, Any]]) -> Stats:
        """Return the statistics in `plain`, a result of `to_dict`."""
        entries = {key: parse_entry(key, entry) for key, entry in plain.items()}
        return cls({key: entries[key][0] for key in entries}, {key: entries[key][1] for key in entries})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the statistics to `path` as JSON, atomically."""
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(self.to_dict(), indent=1) + "\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Stats:
        """Read the statistics that `save` wrote to `path`."""
        try:
            return cls.from_dict(json.loads(pathlib.Path(path).read_bytes()))
        except (OSError, ValueError, TypeError, AttributeError) as error:
            problem = f"Statistics cannot be read from the file ({error}). Write it with Stats.save."
            raise DataError(problem, os.fspath(path)) from error


def stats(
    data: Rollouts | Iterable[Any],
    keys: KeyNames = None,
    method: Method | Mapping[str, Method] = "std",
    exclude: Mapping[str, Iterable[int]] | None = None,
    min_spread: float = 1e-4,
) -> Stats:
    """Measure `keys` in one pass over the rows of `data`, or over one epoch of its batches.

    A vector is measured by component, and an image by channel. Padding, non-finite values and values whose `present/`
    mask is false are excluded. Of rollouts, final observations and repeated episodes count, and the parts of a mixture
    count by their shares.

    Quantiles are exact for uint8 images, for a key of rollouts of up to six times `memory`, and for batches of up to
    128 MiB in all. Beyond that they come from the largest sample that fits.

    Args:
        data: Rollouts, or a builder's NumPy or tf.data batches, which may be mapped. Pass the training split, so that
            nothing leaks from the validation data.
        keys: The default is the observations, the actions and the reward, except images and text. Discrete keys and
            the reward are scaled only if they are named here.
        method: `"std"`, `"range"` or `"quantile"`, or a dict of those by key or group.
        exclude: The indices of the components to leave unchanged, by key or group.
        min_spread: A component with a smaller spread, such as a joint at rest, is only centred.
    """
    source = RowSource(data) if isinstance(data, Rollouts) else BatchSource(data)
    is_named, fields = keys is not None, source.select_fields(keys)
    keys = list(fields)
    methods = dict.fromkeys(keys, method) if isinstance(method, str) else expand_option("method", method, keys)
    excluded = expand_option("exclude", exclude or {}, keys)
    scalings = {}
    for key in keys:
        is_reward = key == source.spec.reward_name
        is_scaled = is_scalable(key) and (is_named or not (is_reward or fields[key].kind == "discrete"))
        scalings[key] = KeyScaling(methods.get(key, "std"), excluded.get(key, []), min_spread, is_scaled, is_reward)
    return Stats(source.summarize_keys(fields), scalings)
