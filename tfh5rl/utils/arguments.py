"""Validation of the numeric arguments that users pass."""

import operator
import re
from typing import Any

import numpy as np


def require_int(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an `int` within the inclusive bounds, or raise an error for the argument `name`."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, but is {value!r}.")
    integer = operator.index(value)
    if integer < minimum or (maximum is not None and integer > maximum):
        bound = f"at least {minimum}" if integer < minimum else f"at most {maximum:,}"
        raise ValueError(f"{name} must be {bound}, but is {integer}.")
    return integer


def require_in_range(name: str, value: float, low: float = 0, high: float = 1) -> float:
    """Return `value` as a `float` from `low` to `high`, or raise an error for the argument `name`."""
    if not low <= value <= high:
        raise ValueError(f"{name} lies between {low} and {high}, but is {value}.")
    return float(value)


def parse_bytes(size: float | str, argument: str = "memory") -> int:
    """Return `size` in bytes. It is a number or text such as `"512MiB"` or `"2 GB"`, and errors name `argument`."""
    if isinstance(size, str):
        if match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", size, re.IGNORECASE):
            number, prefix, is_binary = match.groups()
            return int(float(number) * (1024 if is_binary else 1000) ** " kmgt".index((prefix or " ").lower()))
    elif isinstance(size, int | float | np.number) and 0 <= size < np.inf:
        return int(size)
    raise ValueError(f"{argument} must be a number of bytes, or text such as '512MiB' or '2GB', but is {size!r}.")
