"""`save`: writing a view's episodes to a new file or directory."""

import contextlib
import functools
import os
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from typing import IO, Any, Literal

import numpy as np

from tfh5rl.curation.common import require_episodes
from tfh5rl.errors import DataError, format_suggestion
from tfh5rl.export import step_shuffle, targets
from tfh5rl.export.d3rlpy import D3rlpyExporter
from tfh5rl.export.exporter import Exporter, SaveOptions
from tfh5rl.export.lerobot import LeRobotExporter
from tfh5rl.export.minari import MinariExporter
from tfh5rl.export.native import NativeExporter
from tfh5rl.export.replacement import Replacement
from tfh5rl.export.robomimic import RobomimicExporter
from tfh5rl.rollouts import opening
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.utils.arguments import parse_bytes, require_int
from tfh5rl.utils.intervals import compute_offsets
from tfh5rl.utils.progress import open_progress_bar

_EXPORTERS: dict[str, type[Exporter]] = {
    "tfh5rl": NativeExporter,
    "lerobot": LeRobotExporter,
    "robomimic": RobomimicExporter,
    "minari": MinariExporter,
    "d3rlpy": D3rlpyExporter,
}
_FILL_FRACTION = 0.97  # Targeting slightly less than `max_bytes` avoids writing most files twice.


def save(
    data: Rollouts,
    target: str | os.PathLike[str] | IO[bytes],
    layout: str = "tfh5rl",
    shuffle: bool | Literal["steps"] = False,
    seed: int | None = None,
    max_bytes: int | str | None = None,
    compression: str | None = None,
    overwrite: bool = False,
    *,
    images: str | None = None,
    fps: int | None = None,
) -> None:
    """Write the episodes of `data`, with their keys and attributes, to `target`, which appears atomically.

    Whatever the layout cannot hold is an error, or a warning that comes before anything is written. A save that
    would lose anything never replaces its source.

    Args:
        data: Any rollouts. To merge files, open them together.
        target: A path or, for one file, an open binary file. It becomes a directory with `max_bytes`, for Minari and
            LeRobot, if it is a directory already, and in our layout if its name has no suffix such as `.hdf5`.
        layout: `"tfh5rl"`, `"lerobot"`, `"robomimic"`, `"minari"` or `"d3rlpy"`.
        shuffle: `True` shuffles whole episodes. `"steps"` shuffles rows, and marks the file as yielding single steps.
        seed: The seed of the shuffle.
        max_bytes: Split between episodes into files of at most this size, in bytes or as text such as `"500MB"`.
        compression: `"gzip"` or `"lzf"`, or in our layout `"zstd"`. The default is none, which reads fastest.
        overwrite: Replace the target if it exists. It may be the source, but no recorder may have it open.
        images: `"keep"` copies unchanged encoded frames and videos where the layout can hold them, and stores the rest
            losslessly. Or `"raw"`, `"jpeg"`, `"png"` or `"video"`. The default is `"keep"`, or `"video"` for LeRobot.
        fps: For LeRobot, the number of steps a second. The default is the attribute `fps`.
    """
    save_all([(data, target)], layout, shuffle, seed, max_bytes, SaveOptions(compression, images, fps), overwrite)


def save_all(
    outputs: Sequence[tuple[Rollouts, str | os.PathLike[str] | IO[bytes]]],
    layout: str,
    shuffle: bool | str,
    seed: int | None,
    max_bytes: int | str | None,
    options: SaveOptions,
    overwrite: bool,
) -> None:
    """Save each `(data, target)` of `outputs`, as `save` does. All are validated before the first is written."""
    if layout not in _EXPORTERS:
        raise ValueError(f"save cannot write the layout {layout!r}. {format_suggestion(str(layout), _EXPORTERS)}")
    max_bytes = None if max_bytes is None else require_int("max_bytes", parse_bytes(max_bytes, "max_bytes"))
    if isinstance(shuffle, str) and (shuffle, layout) != ("steps", "tfh5rl"):
        problem = f"shuffle={shuffle!r} is invalid for the layout {layout!r}"
        raise ValueError(f"{problem}. Pass True, or 'steps' with the layout 'tfh5rl', which can mark shuffled rows.")
    if max_bytes and layout == "lerobot":
        raise ValueError("The layout 'lerobot' sets its own file sizes. Remove max_bytes.")
    with contextlib.ExitStack() as locks:
        jobs = []
        for data, path_or_stream in outputs:
            require_episodes(data, "save")
            target = targets.make_target(path_or_stream, overwrite)
            locks.enter_context(target.lock())
            losses: list[str] = []
            if shuffle:
                rng = np.random.default_rng(None if seed is None else require_int("seed", seed, minimum=0))
                if shuffle == "steps":
                    source, losses = locks.enter_context(_open_for_random_reads(data, target))
                    data = step_shuffle.shuffle_steps(data, source, rng, max_bytes)
                else:
                    data = data[rng.permutation(len(data))]
            jobs.append((exporter := _EXPORTERS[layout](data, options), target))
            exporter.losses += losses
        for exporter, target in jobs:
            if (replacement := Replacement(exporter.data, target.list_files())).replaces_source:
                losses = [loss for other, _ in jobs for loss in other.losses] + replacement.find_unread_data()
                _reject_losses(losses or replacement.find_lost_metadata(exporter), target.name)
        for exporter, target in jobs:
            is_directory = bool(max_bytes) or target.is_directory or exporter.needs_directory(target.has_file_suffix)
            validate = functools.partial(_require_unmodified_source, exporter.data, target)
            with target.open_temporary_path(is_directory, validate) as temporary_path:
                if messages := exporter.additions + exporter.losses + _describe_oversized_episodes(exporter, max_bytes):
                    warnings.warn(f"Saving as {layout!r}: {' '.join(messages)}", stacklevel=3)
                with open_progress_bar(int(exporter.reader.sizes.sum()), "Saving") as bar:
                    if is_directory:
                        parts = _write_parts(exporter, temporary_path, max_bytes, bar)
                        exporter.finish(temporary_path, target.name, parts)
                    else:
                        exporter.write(temporary_path, range(len(exporter.data)), bar)


@contextlib.contextmanager
def _open_for_random_reads(
    data: Rollouts, target: targets.PathTarget | targets.StreamTarget
) -> Iterator[tuple[Rollouts, list[str]]]:
    """Yield `data`, or a temporary copy if its rows are decoded in groups, and what a shuffle of its steps loses."""
    exporter = NativeExporter(data, SaveOptions())
    losses = [
        *exporter.losses,
        "Shuffled steps have no final observations, episode ends, splits or episode attributes.",
    ]
    if (
        all(data._get_column(key).decode_granularity <= 1 for key in exporter.reader.row_specs)
        and not exporter.reader.has_transforms
    ):
        yield data, losses
        return
    with tempfile.TemporaryDirectory(".part", ".", target.find_scratch_directory()) as directory:
        with open_progress_bar(int(exporter.reader.sizes.sum()), "Decoding") as bar:
            exporter.write(path := os.path.join(directory, "rows.hdf5"), range(len(data)), bar)
        with opening.open(path, index_cache=False) as copy:
            yield copy, losses


def _require_unmodified_source(data: Rollouts, target: targets.PathTarget | targets.StreamTarget) -> None:
    """Raise if `target` is a source of `data` that changed during the save. Other programs take no lock."""
    if (replacement := Replacement(data, target.list_files())).replaces_source:
        _reject_losses(replacement.find_unread_data(), target.name)


def _reject_losses(losses: list[str], target_name: str) -> None:
    if losses:
        problem = f"The target holds source data that this save would lose. {' '.join(dict.fromkeys(losses))}"
        raise DataError(f"{problem} Save to another path.", target_name)


def _describe_oversized_episodes(exporter: Exporter, max_bytes: int | None) -> list[str]:
    count = 0 if max_bytes is None else np.count_nonzero(exporter.reader.sizes > max_bytes)
    return [f"{count:,} episodes may be larger than max_bytes, and then get a file each."] if count else []


def _write_parts(exporter: Exporter, directory: str, max_bytes: int | None, bar: Any) -> list[range]:
    """Write files of at most `max_bytes` into `directory`, and return the episode indices of each.

    The previous file gives the ratio of file bytes to row bytes. A file that is still too large is rewritten.
    """
    offsets, parts, start, ratio = compute_offsets(exporter.reader.sizes), list[range](), 0, 1.0
    while start < len(exporter.data):
        end = offsets[-1] if max_bytes is None else offsets[start] + _FILL_FRACTION * max_bytes / ratio
        part = range(start, max(start + 1, int(np.searchsorted(offsets, end, "right")) - 1))
        path = os.path.join(directory, exporter.get_file_name(len(parts)))
        os.makedirs(os.path.dirname(path), exist_ok=True)
        exporter.write(path, part, bar)
        size = os.path.getsize(path)
        ratio = size / (offsets[part.stop] - offsets[start])
        if max_bytes is None or size <= max_bytes or len(part) == 1:
            parts, start = [*parts, part], part.stop
        else:
            bar.update(int(offsets[start] - offsets[part.stop]))
    return parts
