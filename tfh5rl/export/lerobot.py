"""Saving as a LeRobot v3.0 dataset."""

import collections
import contextlib
import itertools
import json
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from tfh5rl.columns.base import RowRanges
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError, format_names
from tfh5rl.export import lerobot_files as files
from tfh5rl.export.exporter import ConsecutiveExporter, SaveOptions, has_final_row
from tfh5rl.export.frames import can_encode, find_frame_order, find_stored_codec
from tfh5rl.export.lerobot_statistics import FeatureStatistics, sample_pixels
from tfh5rl.export.video_writer import ENCODER_OPTIONS, Segment, encode_segment, find_stored_segment
from tfh5rl.io.directories import MANIFEST_PATH
from tfh5rl.native.bulk_writer import Blocks, EpisodeToWrite, iter_blocks
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.utils.arguments import require_int
from tfh5rl.utils.extras import import_video_library
from tfh5rl.utils.threads import count_cores

_INDEX_NAMES = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_OBSERVATION_GROUPS = ("observations", "observation", "obs", "images", "rgb")
_STATE_NAMES = ("state", "states", "qpos")
_KEPT_ATTRS = {"fps", "robot_type", "features", "task"}
_SAMPLED_FRAME_COUNT = 8  # For the pixel statistics of an episode.
_MAX_STATISTICS_SIZE = 1024  # Statistics have a value per element, which is of no use for a depth map.
_MIN_VIDEO_SIDE = 16


class LeRobotExporter(ConsecutiveExporter):
    """Writes the directory that `LeRobotDataset` reads."""

    compressions, image_forms, accepts_fps = (), ("keep", "jpeg", "png", "video"), True

    def __init__(self, data: Rollouts, options: SaveOptions):
        import_video_library("pyarrow")
        if (fps := data.attrs.get("fps") if options.fps is None else options.fps) is None:
            raise ValueError("The layout 'lerobot' needs the number of steps a second. Pass fps=, or --fps.")
        self._fps = require_int("fps", int(fps) if isinstance(fps, float) and fps.is_integer() else fps)
        super().__init__(data, options)
        attr_names = {name for attrs in self.reader.iter_all_attrs() for name in attrs}
        self.add_loss_warning("Attributes are left out", sorted(attr_names - _KEPT_ATTRS))
        self._cameras = list(self.reader.codecs)
        self._videos = [key for key, codec in self.reader.codecs.items() if codec == "video"]
        self._names, self._has_terminal_steps = self._name_features(), self.data.terminated.any()

    def prepare(self, data: Rollouts) -> Rollouts:
        data = super().prepare(data)
        if any(has_final_row(data, key).any() for key in data.spec.observation_names):
            self.losses.append("Final observations are left out.")
        return data

    def select_keys(self, keys: list[str]) -> list[str]:
        def is_storable(key: str) -> bool:
            field, column = self.data.spec[key], self.data._get_column(key)
            is_supported = field.shape == () if field.dtype.kind in "OS" else field.dtype.kind in "biuf"
            is_complete = column.lengths[self.data._episode_indices].all()
            return bool(is_supported and is_complete and 0 not in field.shape and len(field.shape) <= 5)

        is_regenerated = self.data._catalog.layout == "lerobot"
        keys = [key for key in keys if not (is_regenerated and key in _INDEX_NAMES)]
        message = "Keys that some episodes lack, or that are neither numbers nor single strings, are left out"
        self.add_loss_warning(message, (key for key in keys if not is_storable(key)))
        return list(filter(is_storable, keys))

    def choose_codecs(self, row_specs: dict[str, RowSpec]) -> dict[str, str]:
        spec = self.data.spec
        cameras = [
            key for key in row_specs if spec[key].kind in ("image", "label") and can_encode(row_specs[key], "video")
        ]
        return {key: self._choose_codec(key, *row_specs[key].shape[:2]) for key in cameras}

    def _choose_codec(self, key: str, height: int, width: int) -> str:
        form, column, episodes = self.options.images, self.data._get_column(key), self.data._episode_indices
        fits_video = height % 2 == width % 2 == 0 and min(height, width) >= _MIN_VIDEO_SIDE
        is_stored_rgb = find_frame_order(column, episodes) == "rgb"
        if form is None:  # A LeRobot dataset has chosen its images' form already.
            form = "video" if fits_video and not (is_stored_rgb and self.data._catalog.layout == "lerobot") else "keep"
        if form == "keep" and all(find_stored_segment(column, episode) for episode in episodes.tolist()):
            return "video"
        codec = "png" if form == "keep" or self.data.spec[key].kind == "label" else form
        if is_stored_rgb and (form == "keep" or find_stored_codec(column, episodes) == codec):
            return "keep"
        if codec == "video" and not fits_video:
            problem = f"Video needs an even height and width of at least {_MIN_VIDEO_SIDE}, got {height}x{width}."
            raise DataError(f"{problem} Resize the frames with a Field, or pass images='png'.", key=key)
        return codec

    def needs_directory(self, has_file_suffix: bool) -> bool:
        return True

    def get_file_name(self, index: int) -> str:
        return MANIFEST_PATH

    def write(self, path: str, part: range, bar: Any) -> None:
        root, tasks, first_step = Path(path).parents[1], dict[str, int](), 0
        statistics = collections.defaultdict[str, FeatureStatistics](FeatureStatistics)
        image_names = [self._names[key] for key in self._cameras if key not in self._videos]
        with contextlib.ExitStack() as stack:
            data_files = stack.enter_context(contextlib.closing(files.DataFiles(root)))
            episode_files = stack.enter_context(contextlib.closing(files.EpisodeFiles(root)))
            videos = {key: files.VideoFiles(root, self._names[key], self._fps) for key in self._videos}
            for video_files in videos.values():
                stack.callback(video_files.close)
            episodes = stack.enter_context(contextlib.closing(self._iter_encoded_episodes(bar)))
            for index, (episode, segments) in enumerate(episodes):
                step_count = int(self.data.lengths[index])
                columns, episode_tasks = self._build_columns(index, episode, first_step, tasks)
                record: dict[str, Any] = {"episode_index": index, "tasks": episode_tasks, "length": step_count}
                record |= data_files.append(columns, image_names)
                record |= {
                    "dataset_from_index": first_step,
                    "dataset_to_index": (first_step := first_step + step_count),
                }
                for video_files, segment in zip(videos.values(), segments, strict=True):
                    record |= video_files.append(segment)
                for name, rows in self._iter_statistics_rows(index, columns):
                    values = statistics[name].add_episode(rows, step_count)
                    record |= {f"stats/{name}/{statistic}": value for statistic, value in values.items()}
                episode_files.append(record)
        files.write_tasks(root, list(tasks))
        _write_json(root / "meta/stats.json", {name: values.to_dict() for name, values in statistics.items()})
        _write_json(Path(path), self._build_manifest(columns, videos, len(tasks)))

    def _name_features(self) -> dict[str, str]:
        """Return LeRobot's name for each key. Policies expect `observation.state`, `observation.images.*`, `action`."""
        spec, keys = self.data.spec, [key for key in self.reader.row_specs if key != "step_task"]
        vectors = [key for key in keys if key in spec.observation_names and spec[key].kind == "continuous"]
        states = vectors if len(vectors) == 1 else [key for key in vectors if key.rpartition("/")[2] in _STATE_NAMES]
        names = {}
        for key in keys:
            *groups, last = key.split("/")
            stem = ".".join([*itertools.dropwhile(_OBSERVATION_GROUPS.__contains__, groups), last])
            if (self.data._catalog.layout == "lerobot" and not groups) or key.startswith("observation."):
                names[key] = key.replace("/", ".")
            elif key in spec.action_names:
                is_main = len(spec.action_names) == 1 or key in ("action", "actions")
                names[key] = "action" if is_main else f"action.{key.partition('/')[2] or key}".replace("/", ".")
            elif key == spec.reward_name:
                names[key] = "next.reward"
            elif key in self._cameras:
                names[key] = f"observation.images.{stem}"
            elif key in spec.observation_names:
                names[key] = "observation.state" if [key] == states else f"observation.{stem}"
            else:
                names[key] = f"source.{key}" if key in (*_INDEX_NAMES, "task") else key.replace("/", ".")
        for name, count in collections.Counter(names.values()).items():
            if count > 1:
                colliding = format_names(key for key in names if names[key] == name)
                raise DataError(f"The keys {colliding} would all be named {name!r}. Rename them with an EnvSpec.")
        return names

    def _build_columns(
        self, index: int, episode: EpisodeToWrite, first_step: int, tasks: dict[str, int]
    ) -> tuple[dict[str, np.ndarray], list[str]]:
        """Return the Parquet columns of the episode at `index` and its tasks, which are added to `tasks`."""
        steps = np.arange(self.data.lengths[index])
        rows = {
            key: np.concatenate(list(iter_blocks(blocks)))[: len(steps)]
            for key, blocks in episode.columns.items()
            if key not in self._videos
        }
        task_rows = rows.pop("step_task", None)
        step_tasks = [self.data[index].task or ""] if task_rows is None else [text.decode() for text in task_rows]
        columns = {self._names[key]: values for key, values in rows.items()}
        if self._has_terminal_steps and not {"next.done", "next.terminated"} & columns.keys():
            columns["next.done"] = (steps == steps[-1]) & episode.terminated
        task_indices = np.resize([tasks.setdefault(task, len(tasks)) for task in step_tasks], len(steps))
        indices = (steps / self._fps).astype(np.float32), steps, 0 * steps + index, first_step + steps, task_indices
        return columns | dict(zip(_INDEX_NAMES, indices, strict=True)), list(dict.fromkeys(step_tasks))

    def _iter_encoded_episodes(self, bar: Any) -> Generator[tuple[EpisodeToWrite, list[Segment]]]:
        """Yield each episode with the segment of each video key. Each core encodes one segment at a time."""
        core_count, is_cancelled = count_cores(), False
        is_parallel = len(self.data) * len(self._videos) < core_count

        def make_segment(index: int, key: str, blocks: Blocks) -> Segment:
            if segment := find_stored_segment(self.data._get_column(key), int(self.data._episode_indices[index])):
                return segment
            images = itertools.islice(itertools.chain.from_iterable(iter_blocks(blocks)), self.data.lengths[index])
            remaining = itertools.takewhile(lambda _: not is_cancelled, images)
            return encode_segment(remaining, self.reader.row_specs[key].shape, self._fps, is_parallel)

        def submit_episodes() -> Iterator[tuple[EpisodeToWrite, list[Future[Segment]]]]:
            for index, episode in enumerate(self.reader.iter_episodes(range(len(self.data)), None)):
                yield episode, [executor.submit(make_segment, index, key, episode.columns[key]) for key in self._videos]

        with ThreadPoolExecutor(core_count, "tfh5rl-encode") as executor:
            submitted = submit_episodes()
            try:
                pending = collections.deque(itertools.islice(submitted, 1 + core_count * bool(self._videos)))
                for size in self.reader.sizes.tolist():
                    episode, futures = pending.popleft()
                    yield episode, [future.result() for future in futures]
                    bar.update(size)
                    pending.extend(itertools.islice(submitted, 1))
            finally:
                is_cancelled = True
                executor.shutdown(cancel_futures=True)

    def _iter_statistics_rows(self, index: int, columns: dict[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
        for name, rows in columns.items():
            if rows.dtype.kind in "biuf" and rows[0].size <= _MAX_STATISTICS_SIZE:
                yield name, rows
        steps = np.unique(np.linspace(0, self.data.lengths[index] - 1, _SAMPLED_FRAME_COUNT).astype(np.int64))
        ranges = RowRanges(0 * steps + self.data._episode_indices[index], steps, np.ones_like(steps), steps)
        for key in self._cameras:
            yield self._names[key], sample_pixels(self.data._get_column(key).read_packed(ranges))

    def _build_manifest(
        self, columns: dict[str, np.ndarray], videos: dict[str, files.VideoFiles], task_count: int
    ) -> dict[str, Any]:
        attrs, features = self.data.attrs, dict[str, dict[str, Any]]()
        declared = attrs["features"] if self.data._catalog.layout == "lerobot" else {}
        for name, rows in columns.items():
            shape, dtype = list(rows.shape[1:] or (1,)), "string" if rows.dtype.kind in "OS" else rows.dtype.name
            source = declared.get(name, {})
            features[name] = {
                "dtype": dtype,
                "shape": shape,
                "names": source.get("names") if source.get("shape") == shape else None,
            }
        for key in self._cameras:
            height, width, channels = shape = list(self.reader.row_specs[key].shape)
            names = ["height", "width", "channels"]
            feature: dict[str, Any] = {"dtype": "image", "shape": shape, "names": names}
            features[self._names[key]] = feature
            if key in videos and (file := videos[key].file):
                info = {"height": height, "width": width, "channels": channels, "fps": self._fps}
                info |= ENCODER_OPTIONS if file.codec == "av1" else {}
                details = {f"video.{name}": value for name, value in info.items()}
                encoding = {"video.codec": file.codec, "video.pix_fmt": file.pixel_format}
                feature |= {
                    "dtype": "video",
                    "info": {**details, **encoding, "is_depth_map": False, "has_audio": False},
                }
        return {
            "codebase_version": "v3.0",
            "robot_type": attrs["robot_type"] if isinstance(attrs.get("robot_type"), str) else None,
            "fps": self._fps,
            "total_episodes": len(self.data),
            "total_frames": int(self.data.lengths.sum()),
            "total_tasks": task_count,
            "chunks_size": files.FILES_PER_CHUNK,
            "data_files_size_in_mb": files.DATA_FILE_MIB,
            "video_files_size_in_mb": files.VIDEO_FILE_MIB,
            "splits": self._split_ranges or {"train": f"0:{len(self.data)}"},
            "data_path": files.DATA_PATH,
            "video_path": files.VIDEO_PATH if videos else None,
            "features": features,
        }

    def select_splits(self, splits: dict[str, np.ndarray]) -> list[str]:
        is_range = {name: len(members) and np.ptp(members) + 1 == len(members) for name, members in splits.items()}
        self._split_ranges = {name: f"{splits[name][0]}:{splits[name][-1] + 1}" for name in splits if is_range[name]}
        return list(self._split_ranges)


def _write_json(path: Path, value: Any) -> None:
    path.write_text(json.dumps(value, indent=4, ensure_ascii=False), encoding="utf-8")
