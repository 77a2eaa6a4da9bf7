"""Saving as a Minari dataset."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from tfh5rl.errors import DataError, format_names
from tfh5rl.export.exporter import SaveOptions, has_final_row
from tfh5rl.export.h5py_output import H5pyExporter, write_attrs
from tfh5rl.export.spaces import DeclaredSpace
from tfh5rl.hdf5.output import write_file
from tfh5rl.native.bulk_writer import EpisodeToWrite, stream_episodes
from tfh5rl.native.format import encode_json
from tfh5rl.rollouts.views import Rollouts

_MAIN_FILE = "data/main_data.hdf5"
_MINARI_VERSION = "0.5.0"  # The first version with metadata.json. Every later version accepts it.
_FLAG_NAMES = ("terminations", "truncations")


class MinariExporter(H5pyExporter):
    """Writes a Minari dataset. An episode without a final observation loses its last step, unless it is terminated."""

    def __init__(self, data: Rollouts, options: SaveOptions):
        super().__init__(data, options)
        spec = self.data.spec
        observation_space, action_space = DeclaredSpace(self.data, "observation"), DeclaredSpace(self.data, "action")
        observations = observation_space.rename_tuple_elements(_make_paths("observations", spec.observation_names))
        actions = action_space.rename_tuple_elements(_make_paths("actions", spec.action_names))
        self._paths = observations | actions | dict.fromkeys(filter(None, [spec.reward_name]), "rewards")
        for key in self.reader.row_specs.keys() - self._paths.keys():
            self._paths[key] = key if key in _FLAG_NAMES else f"infos/{key.removeprefix('infos/')}"
        _require_valid_paths(self._paths)
        if per_episode_keys := [key for key in self.reader.row_specs if spec[key].per_episode]:
            self.additions.append(f"Per-episode keys are repeated at every step: {format_names(per_episode_keys)}.")
        self._spaces = {
            "observation_space": json.dumps(observation_space.describe_keys(observations)),
            "action_space": json.dumps(action_space.describe_keys(actions)),
        }
        self._drops_last_step = _find_missing_final_rows(self.data) & ~self.data.terminated
        self._steps = self.data.lengths - self._drops_last_step

    def prepare(self, data: Rollouts) -> Rollouts:
        data = super().prepare(data)
        lacks_final, terminated = _find_missing_final_rows(data), data.terminated
        if count := np.count_nonzero(lacks_final & terminated):
            self.additions.append(f"{count:,} terminated episodes have no final observation: their last is repeated.")
        if count := np.count_nonzero(lacks_final & ~terminated):
            self.losses.append(f"{count:,} episodes lose their last step, whose observation becomes the final one.")
        if not (is_kept := ~lacks_final | terminated | (data.lengths > 1)).any():
            raise DataError("Minari needs two observations in an episode. Save as 'tfh5rl'.", data[0].file)
        return data[is_kept]

    def needs_directory(self, has_file_suffix: bool) -> bool:
        return True

    def get_file_name(self, index: int) -> str:
        return f"data/additional_data_{index}.hdf5"

    def write(self, path: str, part: range, bar: Any) -> None:
        row_counts = {key: self.reader.count_rows(key) - self._drops_last_step for key in self.reader.row_specs}
        row_counts |= dict.fromkeys(self.data.spec.observation_names, self._steps + 1)

        def fill_file(file: h5py.File, episodes: Iterable[EpisodeToWrite]) -> None:
            for index, episode in zip(part, episodes, strict=True):
                group = file.create_group(f"episode_{index}")
                for key, blocks in episode.columns.items():
                    self.write_dataset(group, self._paths[key], blocks, int(row_counts[key][index]))
                self._write_flags_and_attrs(group, index, episode)

        stream_episodes(path, self.reader.iter_episodes(part, bar), fill_file)

    def finish(self, directory: str, target: str, parts: list[range]) -> None:
        root = Path(directory)
        if len(parts) == 1:
            (root / self.get_file_name(0)).rename(root / _MAIN_FILE)
        else:  # Minari reads one file, and HDF5 follows its links to the others.
            links = {
                f"episode_{index}": h5py.ExternalLink(Path(self.get_file_name(file_index)).name, f"episode_{index}")
                for file_index, part in enumerate(parts)
                for index in part
            }
            write_file(str(root / _MAIN_FILE), lambda file, _: file.update(links))
        metadata = _convert_attrs(self.reader.dataset_attrs) | self._spaces
        metadata |= {"total_episodes": len(self.data), "total_steps": self._steps.sum()}
        metadata |= {"dataset_id": _make_dataset_id(target), "data_format": "hdf5"}
        metadata |= {"jpeg_encoding": False, "minari_version": _MINARI_VERSION}
        metadata["dataset_size"] = round(sum(file.stat().st_size for file in root.glob("data/*")) / 1e6, 1)
        (root / "data/metadata.json").write_bytes(encode_json(metadata))

    def _write_flags_and_attrs(self, group: h5py.Group, index: int, episode: EpisodeToWrite) -> None:
        """Add the end flags and attributes that Minari's own writer would store for `episode`."""
        steps, attrs = int(self._steps[index]), dict(episode.attrs or {})
        for name, dtype in {"rewards": float, **dict.fromkeys(_FLAG_NAMES, bool)}.items():
            if name not in group:
                self.write_dataset(group, name, np.zeros(steps, dtype), steps)
        group["terminations"][-1] = episode.terminated
        if not episode.terminated:
            group["truncations"][-1] = True
        for statistic in ("sum", "mean", "std", "min", "max"):
            if f"rewards_{statistic}" in attrs:
                attrs[f"rewards_{statistic}"] = getattr(np, statistic)(group["rewards"][()])
        is_valid_seed = str(attrs.get("seed")).removeprefix("-").isdecimal()  # Minari fails on any other seed.
        if not is_valid_seed and str(seed := attrs.pop("seed", None)) != "None":
            attrs["original_seed"] = seed
        if not str(attrs.get("id", index)).isdecimal():
            attrs["original_id"] = attrs["id"]
        write_attrs(group, attrs | {"id": index, "total_steps": steps})


def _find_missing_final_rows(data: Rollouts) -> np.ndarray:
    return np.asarray(~np.all([has_final_row(data, key) for key in data.spec.observation_names], axis=0))


def _make_paths(role: str, keys: list[str]) -> dict[str, str]:
    """Return the HDF5 path of each of the `keys` of `role`. Several form a Dict, without their common prefix."""
    if len(keys) == 1 and not keys[0].startswith(f"{role}/"):
        return {keys[0]: role}
    prefix = keys[0].partition("/")[0] + "/"
    prefix_length = len(prefix) if all(key.startswith(prefix) for key in keys) else 0
    return {key: f"{role}/{key[prefix_length:]}" for key in keys}


def _require_valid_paths(paths: dict[str, str]) -> None:
    all_paths = list(paths.values())
    for key, path in paths.items():
        is_shared = all_paths.count(path) > 1 or any(other.startswith(f"{path}/") for other in all_paths)
        if is_shared or {"", "."} & {*path.split("/")} or not path.isprintable():
            problem = f"Minari would store the key at {path!r}, which is an invalid or conflicting path."
            raise DataError(f"{problem} Rename the key with a Field.", key=key)


def _convert_attrs(attrs: dict[str, Any]) -> dict[str, Any]:
    """Return `attrs` as Minari's loader expects them: authors as lists, and environment specs as JSON strings."""
    authors = {name: [attrs[name]] for name in ("author", "author_email") if isinstance(attrs.get(name), str)}
    specs = {name: attrs[name] for name in ("env_spec", "eval_env_spec") if isinstance(attrs.get(name), dict)}
    return attrs | authors | {name: encode_json(spec).decode() for name, spec in specs.items()}


def _make_dataset_id(target: str) -> str:
    """Return the id that `minari.load_dataset` expects: `target` relative to Minari's root, ending in a version."""
    path = Path(target).expanduser().resolve()
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    name = re.sub(r"[^-\w/]", "_", str(path.relative_to(root if root in path.parents else path.parent)))
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"
