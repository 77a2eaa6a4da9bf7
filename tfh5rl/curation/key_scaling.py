"""How each measured key is scaled, and the validation of stored statistics."""

import dataclasses
import math
import operator
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from tfh5rl.curation.accumulators import Summary
from tfh5rl.errors import format_names
from tfh5rl.utils.names import expand_groups, is_mask_name, is_presence_name
from tfh5rl.utils.scaling import Scale

type Method = Literal["std", "range", "quantile"]


@dataclasses.dataclass
class KeyScaling:
    """The scaling options of one key. The defaults apply to files that store none.

    Attributes:
        method: The method that `normalize` uses unless it is given another.
        exclude: The indices of the components that are left unchanged.
        min_spread: A component with a smaller spread is only centred.
        scaled: Whether `normalize` scales the key without being given its name.
        zero_padded: Whether the key's padding is 0, and must stay so.
    """

    method: Method = "std"
    exclude: list[int] = dataclasses.field(default_factory=list)
    min_spread: float = 0.0
    scaled: bool = True
    zero_padded: bool = False

    def __post_init__(self) -> None:
        if self.method not in ("std", "range", "quantile"):
            raise ValueError(f"method must be 'std', 'range' or 'quantile', not {self.method!r}.")
        self.exclude, self.min_spread = [operator.index(index) for index in self.exclude], float(self.min_spread)
        if not 0 <= self.min_spread < math.inf:
            raise ValueError(f"min_spread must be finite and at least 0, not {self.min_spread}.")
        if not isinstance(self.scaled, bool) or not isinstance(self.zero_padded, bool):
            raise TypeError(f"scaled and zero_padded must be booleans, not {self.scaled!r} and {self.zero_padded!r}.")

    def compute_scale(self, summary: Summary) -> Scale:
        """Return the centre and spread of `summary` under these options."""
        centre, spread = summary.mean, summary.std
        if self.method != "std":
            low, high = (summary.min, summary.max) if self.method == "range" else (summary.q01, summary.q99)
            centre, spread = high / 2 + low / 2, high / 2 - low / 2
        is_excluded = np.zeros(np.shape(centre), bool)
        is_excluded.reshape(-1)[self.exclude] = True
        return np.where(is_excluded, 0, centre), np.where(is_excluded | (spread < self.min_spread), 1, spread)


def is_scalable(key: str) -> bool:
    """Return whether `key` can be scaled, which a padding mask or a presence mask cannot."""
    return not (is_mask_name(key) or is_presence_name(key))


def parse_entry(key: str, entry: Mapping[str, Any]) -> tuple[Summary, KeyScaling]:
    """Return the statistics and the options in `entry`, which `Stats.to_dict` made for `key`."""
    try:
        arrays = {field.name: np.array(entry.get(field.name), float) for field in dataclasses.fields(Summary)}
        for name, values in arrays.items():
            if not np.isfinite(values).all() or values.shape != arrays["count"].shape:
                raise ValueError(f"{name} must be finite, of shape {arrays['count'].shape}, not {entry.get(name)}")
        if np.any((arrays["std"] < 0) | (arrays["min"] > arrays["max"]) | (arrays["q01"] > arrays["q99"])):
            raise ValueError("expected std >= 0, min <= max and q01 <= q99")
        summary = Summary(**arrays | {"count": arrays["count"].astype(np.int64)})
        return summary, KeyScaling(**{name: entry[name] for name in entry if name not in arrays})
    except (ValueError, TypeError, AttributeError, OverflowError) as error:
        raise ValueError(f"The statistics of the key {key!r} are invalid: {error}") from error


def expand_option(parameter: str, values: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    """Return `values` by key instead of by group. The most specific name applies."""
    if not isinstance(values, Mapping):
        raise TypeError(f"{parameter} must be a dict by key or group, got {values!r}.")
    expanded = {key: values[name] for name in sorted(values, key=len) for key in expand_groups(name, keys)}
    if unknown := [key for key in expanded if key not in keys]:
        raise ValueError(f"{parameter} names {format_names(unknown)}, but the measured keys are {format_names(keys)}.")
    return expanded
