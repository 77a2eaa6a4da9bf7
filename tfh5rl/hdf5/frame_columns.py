"""Columns of one episode's frames that are not rows of equal size in one dataset."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from tfh5rl.columns import image_codec
from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import SKIP_HINT, DataError
from tfh5rl.hdf5.arrays import Array
from tfh5rl.utils.threads import run_parallel


class _FrameColumn(Column):
    decode_granularity = 1

    def __init__(self, row_count: int, row_spec: RowSpec, location: tuple[str, str, str]):
        self.lengths, self.row_specs, self.row_spec_index = np.array([row_count]), [row_spec], np.zeros(1, np.int64)
        self._location = location

    @abstractmethod
    def _read_frame(self, row: int, out: np.ndarray) -> None: ...

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        rows = ranges.split_into_rows()
        pairs = list(zip(rows.start.tolist(), rows.output_offset.tolist(), strict=True))
        try:
            run_parallel(lambda pair: self._read_frame(pair[0], out[pair[1]]), pairs)
        except DataError as error:
            raise error.with_location(*self._location) from error.__cause__


class DatasetPerFrameColumn(_FrameColumn):
    """Each of `arrays` has the bytes of one JPEG or PNG frame. `is_flipped` swaps red and blue."""

    def __init__(self, key: str, episode_name: str, arrays: Sequence[Array], is_flipped: bool):
        location = arrays[0].file.name, episode_name, key
        image_specs = (image_codec.read_image_spec(array[()].tobytes()) for array in arrays)
        if (image_spec := next(filter(None, image_specs), None)) is None:
            raise DataError(f"The key's frames cannot be decoded. {SKIP_HINT}", *location)
        super().__init__(len(arrays), RowSpec(*image_spec), location)
        self._arrays, self._is_flipped = arrays, is_flipped

    def _read_frame(self, row: int, out: np.ndarray) -> None:
        image_codec.decode_image(self._arrays[row][()].tobytes(), out)
        if self._is_flipped and out.ndim == 3:
            out[...] = out[..., ::-1]

    def describe_storage(self, episode: int) -> str:
        return "a dataset per encoded frame"


class RawFrameColumn(_FrameColumn):
    """Each variable-length row of `array` has the bytes of one frame of `row_spec`."""

    def __init__(self, key: str, episode_name: str, array: Array, row_spec: RowSpec):
        super().__init__(len(array), row_spec, (array.file.name, episode_name, key))
        self._array = array

    def _read_frame(self, row: int, out: np.ndarray) -> None:
        if (pixels := self._array[row]).nbytes != out.nbytes:
            problem = f"Row {row} has {pixels.nbytes:,} bytes. Expected {out.nbytes:,}, for the shape {out.shape}."
            raise DataError(f"{problem} {SKIP_HINT}")
        out[...] = pixels.view(out.dtype).reshape(out.shape)

    def describe_storage(self, episode: int) -> str:
        return "raw pixels in variable-length rows"
