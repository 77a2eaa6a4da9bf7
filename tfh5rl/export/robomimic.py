"""Saving in robomimic's layout."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from tfh5rl.errors import DataError, format_names
from tfh5rl.export.exporter import SaveOptions, has_final_row, list_splits
from tfh5rl.export.h5py_output import H5pyExporter, concatenate_actions, iter_2d_blocks, write_attrs
from tfh5rl.native.bulk_writer import Blocks, EpisodeToWrite, stream_episodes
from tfh5rl.rollouts.views import Rollouts

# robomimic's training script reads these even when it runs no env. Type 2 is a Gym env.
_UNKNOWN_ENV_ARGS = json.dumps({"env_name": "unknown", "type": 2, "env_kwargs": {}})
_COPY_BYTES = 8 << 20


class RobomimicExporter(H5pyExporter):
    """Writes the file that robomimic's `SequenceDataset` reads."""

    def __init__(self, data: Rollouts, options: SaveOptions):
        super().__init__(data, options)
        data, spec = self.data, self.data.spec
        self._observation_names = {key: _get_observation_name(key) for key in spec.observation_names}
        self._extras = [key for key in self.reader.row_specs if key not in spec.names]
        reserved = [key for key in self._extras if key.partition("/")[0] in ("obs", "next_obs", "actions", "rewards")]
        if len(set(self._observation_names.values())) < len(self._observation_names) or reserved:
            keys = format_names(reserved or spec.observation_names)
            raise DataError(f"The names {keys} collide in robomimic's layout. Rename them with an EnvSpec.")
        has_final = np.array([has_final_row(data, key) for key in spec.observation_names])
        self._has_next_observations = has_final.all()
        if has_final.any() and not has_final.all():
            self.losses.append("Final observations are left out, since some episodes or keys have none.")
        self.add_loss_warning("Final rows are left out", (k for k in self._extras if has_final_row(data, k).any()))
        if len(spec.action_names) > 1 or len(spec[spec.action_names[0]].shape) > 1:
            self.losses.append(f"The actions become one vector of {format_names(spec.action_names)}.")
        if "env_args" not in data.attrs:
            self.additions.append("There is no env_args attribute, so one for an unknown env is written.")

    def select_splits(self, splits: dict[str, np.ndarray]) -> list[str]:
        return list(splits)

    def write(self, path: str, part: range, bar: Any) -> None:
        def fill_file(file: h5py.File, episodes: Iterable[EpisodeToWrite]) -> None:
            group, view = file.create_group("data"), self.data[part.start : part.stop]
            attrs = {"env_args": _UNKNOWN_ENV_ARGS} | self.reader.dataset_attrs | {"total": int(view.lengths.sum())}
            if not isinstance(attrs["env_args"], str):
                attrs["env_args"] = json.dumps(attrs["env_args"])
            write_attrs(group, attrs)
            for number, episode in enumerate(episodes):
                self._write_demo(group.create_group(f"demo_{number}"), part[number], episode)
            for name, members in list_splits(view).items():
                file[f"mask/{name}"] = np.array([f"demo_{number}" for number in members], "S")

        stream_episodes(path, self.reader.iter_episodes(part, bar), fill_file)

    def _write_demo(self, group: h5py.Group, index: int, episode: EpisodeToWrite) -> None:
        spec, columns, step_count = self.data.spec, episode.columns, int(self.data.lengths[index])
        for key, name in self._observation_names.items():
            self._write_observations(group, name, columns[key], step_count)
        self.write_dataset(group, "actions", concatenate_actions(columns, spec.action_names), step_count)
        rewards = columns[spec.reward_name] if spec.reward_name else np.zeros(step_count, np.float32)
        self.write_dataset(group, "rewards", rewards, step_count)
        for key in self._extras:
            if key in columns:
                self.write_dataset(group, key, columns[key], step_count)
        dones = group.require_dataset("dones", (step_count,), np.int64) if "dones" not in group else group["dones"]
        if bool(np.any(dones[-1])) != episode.terminated:
            dones[-1] = episode.terminated
        write_attrs(group, {**(episode.attrs or {}), "num_samples": step_count})

    def _write_observations(self, group: h5py.Group, name: str, blocks: Blocks, step_count: int) -> None:
        final_row: list[np.ndarray] = []

        def iter_rows() -> Iterator[np.ndarray]:
            for rows in iter_2d_blocks(blocks):
                final_row[:] = [rows[-1:]]
                yield rows

        self.write_dataset(group, f"obs/{name}", iter_rows(), step_count)
        if self._has_next_observations:
            written, size = group[f"obs/{name}"], max(1, _COPY_BYTES // max(1, final_row[0].nbytes))
            shifted = (written[start : start + size] for start in range(1, step_count, size))
            self.write_dataset(group, f"next_obs/{name}", itertools.chain(shifted, final_row), step_count)


def _get_observation_name(key: str) -> str:
    """Return the name of `key` in the group `obs`, which robomimic expects to be flat."""
    group, _, name = key.partition("/")
    return (name if name and group in ("obs", "observation", "observations") else key).replace("/", "_")
