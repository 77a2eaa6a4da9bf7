"""Saving in our own layout, which holds everything."""

from typing import Any

from tfh5rl.catalog.tasks import TASK_KEY, TASK_NAMES
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError, format_names
from tfh5rl.export.episode_reader import has_task_key
from tfh5rl.export.exporter import Exporter, find_shuffled_episodes, list_splits
from tfh5rl.export.frames import can_encode, find_frame_order, find_stored_codec
from tfh5rl.native.bulk_writer import COMPRESSIONS, write_episodes
from tfh5rl.rollouts.fields import holds_classes
from tfh5rl.rollouts.views import Rollouts


class NativeExporter(Exporter):
    """Writes files of the tfh5rl format."""

    compressions = COMPRESSIONS
    image_forms = ("keep", "raw", "jpeg", "png")

    def prepare(self, data: Rollouts) -> Rollouts:
        if 0 < find_shuffled_episodes(data).sum() < len(data):
            self.losses.append("Some episodes hold shuffled rows, so any file with one yields only single steps.")
        # An attribute is stored once an episode. It serves if `open` finds one in every episode, and no other key wins.
        has_other_text = any(name in data.spec for name in TASK_NAMES if name != TASK_KEY)
        self.stores_task_key = has_other_text or not (
            has_task_key(data) and data._get_column(TASK_KEY).lengths[data._episode_indices].all()
        )
        return data

    def choose_codecs(self, row_specs: dict[str, RowSpec]) -> dict[str, str]:
        form, episodes, codecs, raw_keys = self.options.images or "keep", self.data._episode_indices, {}, []
        self._flipped_keys = []
        for key, row_spec in row_specs.items() if form != "raw" else ():
            column, kind = self.data._get_column(key), self.data.spec[key].kind
            order = find_frame_order(column, episodes) if len(row_spec.shape) > 1 else None
            is_label = form == "jpeg" and (kind == "label" or (kind == "image" and holds_classes(column)))
            codec = "png" if is_label else form  # JPEG would blend classes.
            if order and (form == "keep" or find_stored_codec(column, episodes) == codec):
                codecs[key] = "keep"
                self._flipped_keys += [key] if order == "bgr" else []
            elif form != "keep" and kind in ("image", "label"):
                if can_encode(row_spec, codec) and self.data.spec[key].channel_axis != 0:
                    codecs[key] = codec
                else:
                    raw_keys.append(key)
        if raw_keys:
            problem = f"images={form!r} cannot hold the shape or dtype of {format_names(raw_keys)}"
            if not codecs:
                raise DataError(f"{problem}. Make them channel-last uint8 with a Field, or pass images='raw'.")
            self.additions.append(f"{problem}, which are stored raw.")
        return codecs

    def needs_directory(self, has_file_suffix: bool) -> bool:
        return not has_file_suffix

    def write(self, path: str, part: range, bar: Any) -> None:
        data, catalog = self.data[part.start : part.stop], self.data._catalog
        indices, splits = data._episode_indices, {name: members.tolist() for name, members in list_splits(data).items()}
        shuffled_files = catalog.file_index[indices[find_shuffled_episodes(data)]]
        evidence = catalog.shuffled[shuffled_files[0]] if len(shuffled_files) else None
        episodes, attrs = self.reader.iter_episodes(part, bar), self.reader.dataset_attrs
        write_episodes(
            path,
            episodes,
            data.lengths,
            self.data.spec,
            attrs,
            splits,
            self.options.compression,
            evidence,
            self._flipped_keys,
        )
