"""The numbered Parquet and MP4 files of a LeRobot v3.0 dataset, each of which holds several episodes."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from tfh5rl.export.video_writer import Segment, VideoFile
from tfh5rl.utils.extras import import_video_library

FILES_PER_CHUNK, DATA_FILE_MIB, VIDEO_FILE_MIB = 1000, 100, 200
DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
_EPISODES_PATH = "meta/episodes/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
_EPISODES_PER_FILE = 1000


class DataFiles:
    """Writes each episode's steps as one row group."""

    def __init__(self, root: Path):
        self._root, self._number, self._nbytes = root, -1, 0
        self._writer: Any = None

    def append(self, columns: dict[str, np.ndarray], image_names: list[str]) -> dict[str, int]:
        """Write an episode, whose `image_names` hold encoded frames, and return the columns that locate it."""
        arrays = {name: _to_arrow(rows, name in image_names) for name, rows in columns.items()}
        table = import_video_library("pyarrow").table(arrays)
        if self._writer is None or self._nbytes + table.nbytes > DATA_FILE_MIB << 20:
            self.close()
            self._number, self._nbytes = self._number + 1, 0
            path = _create_path(self._root, DATA_PATH, self._number)
            self._writer = import_video_library("pyarrow.parquet").ParquetWriter(path, table.schema)
        self._writer.write_table(table)
        self._nbytes += table.nbytes
        return _get_location("data/", self._number)

    def close(self) -> None:
        """Complete the current file."""
        if self._writer is not None:
            self._writer.close()


class VideoFiles:
    """Writes the episodes of the camera `name`. `file` is the current file."""

    def __init__(self, root: Path, name: str, fps: int):
        self._root, self._name, self._fps, self._number = root, name, fps, -1
        self.file: VideoFile | None = None

    def append(self, segment: Segment) -> dict[str, float]:
        """Write an episode, and return the columns that locate it."""
        if self.file is None or self.file.nbytes > VIDEO_FILE_MIB << 20 or not self.file.can_append(segment):
            self.close()
            self._number += 1
            self.file = VideoFile(_create_path(self._root, VIDEO_PATH, self._number, self._name), segment, self._fps)
        prefix, start = f"videos/{self._name}/", self.file.frame_count
        self.file.append(segment)
        times = {
            f"{prefix}from_timestamp": start / self._fps,
            f"{prefix}to_timestamp": self.file.frame_count / self._fps,
        }
        return {**_get_location(prefix, self._number), **times}

    def close(self) -> None:
        """Complete the current file."""
        if self.file is not None:
            self.file.close()


class EpisodeFiles:
    """Writes a record for each episode."""

    def __init__(self, root: Path):
        self._root, self._number, self._records = root, 0, list[dict[str, Any]]()

    def append(self, record: dict[str, Any]) -> None:
        """Add `record`, and write a file when there are enough."""
        self._records.append(record | _get_location("meta/episodes/", self._number))
        if len(self._records) == _EPISODES_PER_FILE:
            self.close()

    def close(self) -> None:
        """Write the remaining records."""
        if self._records:
            table = import_video_library("pyarrow").Table.from_pylist(self._records)
            path = _create_path(self._root, _EPISODES_PATH, self._number)
            import_video_library("pyarrow.parquet").write_table(table, path)
            self._number, self._records = self._number + 1, []


def write_tasks(root: Path, tasks: list[str]) -> None:
    """Write the table of `tasks`. LeRobot reads it with pandas, and expects the text as the index."""
    columns = [
        {"name": name, "field_name": name, "pandas_type": pandas_type, "numpy_type": numpy_type, "metadata": None}
        for name, pandas_type, numpy_type in (("task_index", "int64", "int64"), ("task", "unicode", "object"))
    ]
    metadata = {"pandas": json.dumps({"index_columns": ["task"], "column_indexes": [], "columns": columns})}
    table = import_video_library("pyarrow").table(
        {"task_index": np.arange(len(tasks)), "task": tasks}, metadata=metadata
    )
    import_video_library("pyarrow.parquet").write_table(table, root / "meta/tasks.parquet")


def _get_location(prefix: str, number: int) -> dict[str, int]:
    return {f"{prefix}chunk_index": number // FILES_PER_CHUNK, f"{prefix}file_index": number % FILES_PER_CHUNK}


def _create_path(root: Path, template: str, number: int, video_key: str = "") -> Path:
    path = root / template.format(video_key=video_key, **_get_location("", number))
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _to_arrow(rows: np.ndarray, is_image: bool) -> Any:
    arrow = import_video_library("pyarrow")
    if is_image:
        frames = arrow.array([frame.tobytes() for frame in rows], arrow.binary())
        return arrow.StructArray.from_arrays([frames, arrow.nulls(len(rows), arrow.string())], ["bytes", "path"])
    if rows.dtype.kind in "OS":
        return arrow.array([text.decode(errors="backslashreplace") for text in rows.ravel()], arrow.string())
    values = arrow.array(rows.ravel())
    if rows.ndim == 2 and rows.shape[1] > 1:
        return arrow.FixedSizeListArray.from_arrays(values, rows.shape[1])
    for size in reversed(rows.shape[1:]) if rows.ndim > 2 else ():
        values = arrow.ListArray.from_arrays(np.arange(0, len(values) + 1, size, dtype=np.int32), values)
    return values
