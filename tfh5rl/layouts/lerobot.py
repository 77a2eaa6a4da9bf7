"""LeRobot v3.0 and v2.1: a directory of Parquet tables and MP4 videos, described by `meta/info.json`."""

import functools
import json
import re
from typing import Any

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.catalog.table import UnservedDataset
from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.columns.parquet import ParquetColumn, ParquetEpisodes, ParquetImageColumn
from tfh5rl.columns.per_episode import PerEpisodeColumn
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.columns.video import Clip, VideoColumn
from tfh5rl.columns.video_index import MAX_FRAMES, MAX_PIXELS, Video
from tfh5rl.errors import SKIP_HINT, DataError
from tfh5rl.hdf5.groups import Group
from tfh5rl.io.directories import MANIFEST_PATH
from tfh5rl.io.files import File
from tfh5rl.layouts.lerobot_metadata import format_path, read_episodes, read_tasks, read_text
from tfh5rl.spec import Field

name = "lerobot"

_VERSIONS = ("v3.0", "v2.1", "v2.0")
_NUMERIC_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_MAX_DEPTH_CODE = 4095
_MILLIMETRES_PER_METRE = 1000


def recognise(root: Group) -> bool:
    """Return `False`: no HDF5 file has this layout."""
    return False


def read(root: Group, builder: Listing, /) -> None:
    """Raise `DataError`, since `root` is an HDF5 file."""
    raise DataError(f"The layout 'lerobot' needs a directory with {MANIFEST_PATH}. Omit layout for an HDF5 file.")


def read_directory(directory: File, builder: Listing) -> None:
    """Add the episodes and keys of the dataset in `directory` to `builder`."""
    try:
        _Dataset(directory).add_to(builder)
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        problem = f"The files in 'meta' are not valid LeRobot metadata ({type(error).__name__}: {error})."
        raise DataError(f"{problem} Copy or download them again.") from error


class _Dataset:
    def __init__(self, directory: File):
        self._directory, self._info = directory, json.loads(read_text(directory))
        if (version := self._info.get("codebase_version")) not in _VERSIONS:
            raise DataError(f"The codebase_version is {version!r}. Expected one of {_VERSIONS}. Convert the dataset.")
        self._has_shared_files, self._features = version == "v3.0", self._info["features"]
        self._records = sorted(read_episodes(directory, self._info), key=lambda record: record["episode_index"])
        if not self._records:
            raise DataError("The dataset holds no episodes. Check the path, or pass on_error='skip'.")
        self._episodes = self._locate_rows()

    def add_to(self, builder: Listing) -> None:
        features, episodes = self._features, self._episodes
        terminal_key = next((key for key in ("next.terminated", "next.done") if key in features), False)
        for record in self._records:
            builder.add(str(record["episode_index"]), record["length"], {}, terminal_key)
        for key, feature in features.items():
            if column := self._build_column(key, feature):
                builder.add_column(key, column)
            else:
                reason = f"its dtype {feature['dtype']!r} is neither numeric, text, image nor video"
                builder.unserved.append(UnservedDataset(self._directory.name, key, reason, 1))
        self._add_tasks(builder)
        builder.set_roles(
            [key for key in features if key.partition(".")[0] == "observation"],
            ["action"] if "action" in features else [key for key in features if key.startswith(("action.", "actions"))],
            next((key for key in ("next.reward", "reward") if key in features), None),
        )
        cameras = [key for key, feature in features.items() if feature["dtype"] in ("video", "image")]
        builder.set_roles([key for key in cameras if not key.startswith("next.")])
        builder.set_fields(dict.fromkeys(cameras, Field(channel_axis=-1)))
        builder.set_attrs(attrs={key: self._info.get(key) for key in ("fps", "robot_type", "features")})
        for split, bounds in (self._info.get("splits") or {}).items():
            start, stop = (int(bound) if bound else None for bound in bounds.split(":"))
            is_member = (episodes.numbers >= (start or 0)) & (episodes.numbers < (np.inf if stop is None else stop))
            builder.add_split(split, map(str, episodes.numbers[is_member].tolist()))

    def _format_path(self, template: str, record: dict[str, Any], prefix: str, **values: Any) -> str:
        """Return the path of the episode's file, whose v3.0 indices are in the columns that begin with `prefix`."""
        if self._has_shared_files:
            values |= {index: int(record[f"{prefix}/{index}"]) for index in ("chunk_index", "file_index")}
        else:
            number = record["episode_index"]
            values |= {"episode_index": number, "episode_chunk": number // self._info["chunks_size"]}
        return format_path(self._info[template], **values)

    def _locate_rows(self) -> ParquetEpisodes:
        records, paths = self._records, dict[str, int]()
        lengths, numbers = (np.array([r[column] for r in records], np.int64) for column in ("length", "episode_index"))
        if lengths.min() < 0 or lengths.max() > MAX_FRAMES or not np.diff(numbers).all():
            problem = f"Expected distinct episode indices, and lengths of 0 to {MAX_FRAMES:,}, in 'meta/episodes'."
            raise DataError(f"{problem} The lengths span {lengths.min()} to {lengths.max()}. {SKIP_HINT}")
        file_index = np.array(
            [paths.setdefault(self._format_path("data_path", r, "data"), len(paths)) for r in records]
        )
        first_row = np.array([r["dataset_from_index"] if self._has_shared_files else 0 for r in records], np.int64)
        file_starts = np.full(len(paths), first_row.max())
        np.minimum.at(file_starts, file_index, first_row)
        first_row -= file_starts[file_index]
        return ParquetEpisodes(self._directory, list(paths), file_index, first_row, lengths, numbers)

    def _build_column(self, key: str, feature: dict[str, Any]) -> Column | None:
        dtype, shape = feature["dtype"], tuple(map(int, feature["shape"]))
        if dtype not in ("video", "image", "string") and not _NUMERIC_DTYPE.fullmatch(dtype):
            return None
        if min(shape, default=1) < 1 or np.prod(shape, dtype=float) > 4 * MAX_PIXELS:
            problem = f"The feature's shape is {shape}. Expected 1 to {4 * MAX_PIXELS:,} elements."
            raise DataError(f"{problem} Correct {MANIFEST_PATH}.", key=key)
        if dtype not in ("video", "image"):
            row_spec = RowSpec(() if shape == (1,) else shape, np.dtype(object if dtype == "string" else dtype))
            return ParquetColumn(key, self._episodes, row_spec)
        info = (feature.get("video_info") or {}) | (feature.get("info") or {})
        is_depth = info.get("is_depth_map") or info.get("video.is_depth_map")
        height, width, channels = (*shape[1:], shape[0]) if shape[0] <= 4 < shape[-1] else (*shape, 1)[:3]
        if dtype == "image":
            row_spec = RowSpec((height, width, channels), np.dtype(np.float32 if is_depth else np.uint8))
            scale = _MILLIMETRES_PER_METRE if is_depth and info.get("depth_unit") == "m" else 1
            return ParquetImageColumn(key, self._episodes, row_spec, scale)
        frame_shape = int(info.get("video.height", height)), int(info.get("video.width", width))
        timestamps = ParquetColumn("timestamp", self._episodes, RowSpec((), np.dtype(np.float64)))
        tolerance = 0.25 / self._info["fps"]  # Above the rounding of float32 timestamps, and unambiguous.
        lookup_table = _build_depth_table(info) if is_depth else None
        return VideoColumn(key, self._list_clips(key), frame_shape, timestamps, tolerance, lookup_table)

    def _list_clips(self, key: str) -> list[Clip]:
        clips, videos, prefix = [], dict[str, Video](), f"videos/{key}"
        for record in self._records:
            if (path := self._format_path("video_path", record, prefix, video_key=key)) not in videos:
                videos[path] = Video(functools.partial(self._directory.open_linked, path))
            clip = Clip(videos[path], record["length"], f"{self._directory.name}/{path}", str(record["episode_index"]))
            if self._has_shared_files:
                start_time, stop_time = (float(record[f"{prefix}/{end}_timestamp"]) for end in ("from", "to"))
                clip = clip._replace(start_time=start_time, stop_time=stop_time)
            clips.append(clip)
        return clips

    def _add_tasks(self, builder: Listing) -> None:
        """Add `task`, which is each episode's first, and `step_task` if an episode has several."""
        episodes, task_lists = self._episodes, [record.get("tasks") or [""] for record in self._records]
        tasks = np.array([str(tasks[0]).encode() for tasks in task_lists], object)
        if len(mixed := np.flatnonzero([len(tasks) > 1 for tasks in task_lists] & (episodes.lengths > 0))):
            builder.add_column("step_task", column := _TaskColumn(episodes, read_tasks(self._directory, self._info)))
            tasks[mixed] = column.read_packed(RowRanges(mixed, np.zeros_like(mixed), np.ones_like(mixed), mixed))
        if "task" not in self._features:
            builder.add_column("task", PerEpisodeColumn(episodes.lengths, tasks))
            builder.set_fields({"task": Field(per_episode=True)})


class _TaskColumn(ParquetColumn):
    """The text of each step's `task_index`."""

    def __init__(self, episodes: ParquetEpisodes, tasks: dict[int, str]):
        super().__init__("task_index", episodes, RowSpec((), np.dtype(np.int64)))
        self._indices = ParquetColumn("task_index", episodes, self.row_specs[0])
        self.row_specs, self._tasks = [RowSpec((), np.dtype(object))], {i: t.encode() for i, t in tasks.items()}

    def read(self, ranges: RowRanges, out: np.ndarray) -> None:
        indices = self._indices.read_packed(ranges).tolist()
        if unknown := set(indices) - self._tasks.keys():
            problem = f"The task_index {min(unknown)} is not in the table of tasks. {SKIP_HINT}"
            raise DataError(problem, self._episodes.directory.name, key="task_index")
        out[ranges.split_into_rows().output_offset] = np.array([self._tasks[index] for index in indices], object)


def _build_depth_table(info: dict[str, Any]) -> np.ndarray:
    """Return the depth in whole millimetres of each 12-bit code. Codes are evenly spaced in depth or its logarithm."""
    defaults = {"depth_min": 0.01, "depth_max": 10.0, "shift": 3.5, "use_log": True}
    low, high, shift, is_logarithmic = (
        default if info.get(f"video.{option}") is None else info[f"video.{option}"]
        for option, default in defaults.items()
    )
    if is_logarithmic:
        metres = np.geomspace(low + shift, high + shift, _MAX_DEPTH_CODE + 1) - shift
    else:
        metres = np.linspace(low, high, _MAX_DEPTH_CODE + 1)
    return np.asarray(np.rint(metres * _MILLIMETRES_PER_METRE), np.float32)
