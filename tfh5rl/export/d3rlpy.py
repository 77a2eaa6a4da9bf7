"""Saving in d3rlpy's format 2.1."""

from collections.abc import Iterable
from typing import Any

import h5py
import numpy as np

from tfh5rl.curation.common import get_end_flag_kind
from tfh5rl.errors import DataError, format_names
from tfh5rl.export.exporter import has_final_row
from tfh5rl.export.h5py_output import H5pyExporter, concatenate_actions, iter_2d_blocks, write_attrs
from tfh5rl.native.bulk_writer import EpisodeToWrite, stream_episodes
from tfh5rl.rollouts.views import Rollouts


class D3rlpyExporter(H5pyExporter):
    """Writes the file that d3rlpy's `ReplayBuffer.load` reads."""

    def prepare(self, data: Rollouts) -> Rollouts:
        data, spec = super().prepare(data), data.spec
        for key in spec.names:
            if spec[key].dtype.kind not in "biuf":
                problem = f"d3rlpy holds only numbers, not {spec[key].dtype}. Remove the key from the EnvSpec."
                raise DataError(problem, data[0].file, key=key)
        if any(has_final_row(data, key).any() for key in spec.observation_names):
            self.losses.append("Final observations are left out.")
        if len(spec.observation_names) > 1:
            self.losses.append(f"The observations become a tuple of {format_names(spec.observation_names)}.")
        if len(spec.action_names) > 1 or len(spec[spec.action_names[0]].shape) > 1:
            self.losses.append(f"The actions become one vector of {format_names(spec.action_names)}.")
        return data

    def select_keys(self, keys: list[str]) -> list[str]:
        names = self.data.spec.names
        extras = (key for key in keys if key not in names and not get_end_flag_kind(key, self.data.spec))
        self.add_loss_warning("Extra keys are left out", extras)
        return names

    def write(self, path: str, part: range, bar: Any) -> None:
        spec, lengths = self.data.spec, self.data.lengths

        def fill_file(file: h5py.File, episodes: Iterable[EpisodeToWrite]) -> None:
            file["columns"] = ["observations", "actions", "rewards", "terminated"]
            file["num_episodes"], file["version"] = len(part), "2.1"
            write_attrs(file, self.reader.dataset_attrs)
            for index, episode in enumerate(episodes):
                steps, columns = int(lengths[part[index]]), episode.columns
                for position, key in enumerate(spec.observation_names):
                    suffix = f"_{position}" if len(spec.observation_names) > 1 else ""
                    self.write_dataset(file, f"observations_{index}{suffix}", iter_2d_blocks(columns[key]), steps)
                self.write_dataset(file, f"actions_{index}", concatenate_actions(columns, spec.action_names), steps)
                rewards = columns[spec.reward_name] if spec.reward_name else np.zeros(steps, np.float32)
                self.write_dataset(file, f"rewards_{index}", iter_2d_blocks(rewards), steps)
                write_attrs(file.create_dataset(f"terminated_{index}", data=episode.terminated), episode.attrs or {})

        stream_episodes(path, self.reader.iter_episodes(part, bar), fill_file)
