"""`RowSpec`: the shape and dtype of one row."""

import math
from typing import NamedTuple

import numpy as np


class RowSpec(NamedTuple):
    """The shape and dtype of one row."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def allocate(self, row_count: int) -> np.ndarray:
        """Return an uninitialised array of `row_count` rows."""
        return np.empty((row_count, *self.shape), self.dtype)

    def __str__(self) -> str:
        return f"{'text' if self.dtype.hasobject else self.dtype} {self.shape}"


def find_common_dtype(row_specs: list[RowSpec]) -> np.dtype | None:
    """Return a dtype that holds the values of all `row_specs`, or `None` if the user has to choose one."""
    kinds = {row_spec.dtype.kind for row_spec in row_specs}
    # Float images usually span 0 to 1, and uint8 ones 0 to 255.
    mixes_ranges = "f" in kinds and any(dtype == np.uint8 and len(shape) > 1 for shape, dtype in row_specs)
    if mixes_ranges or not (kinds <= set("biufc") or kinds <= set("OS")):
        return None
    return np.result_type(*(row_spec.dtype for row_spec in row_specs))
