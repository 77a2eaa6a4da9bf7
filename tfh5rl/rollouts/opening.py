"""`open`: from files to `Rollouts`."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from tfh5rl import layouts
from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import Column, RowRanges
from tfh5rl.columns.verification import find_read_errors
from tfh5rl.errors import DataError
from tfh5rl.hdf5 import handles
from tfh5rl.hdf5.column import Hdf5Column
from tfh5rl.io import sources
from tfh5rl.layouts import Layout, Listing
from tfh5rl.rollouts.fields import apply_spec
from tfh5rl.rollouts.index_cache import IndexCacheEntry
from tfh5rl.rollouts.scanning import scan_files
from tfh5rl.rollouts.session import Session
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.arguments import parse_bytes, require_int
from tfh5rl.utils.cache import Cache
from tfh5rl.utils.names import filter_by_prefix


def open(
    source: sources.Source,
    layout: str | Layout | None = None,
    spec: EnvSpec | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    memory: int | str = "2GiB",
    storage_options: Mapping[str, Any] | None = None,
    index_cache: bool = True,
    float_dtype: Any = None,
    terminated: Literal[False] | str | None = None,
    episode_length: int | None = None,
) -> Rollouts:
    """Open HDF5 rollouts in place. Nothing is converted, and the files are never written to.

    Args:
        source: A file, a directory, a glob, a URL of any of these, an open binary file, or a list of them.
        layout: A built-in layout's name, or a `Layout` of your own. By default it is detected for each file.
        spec: Selects, renames, casts and resizes keys. The default is inferred from the files.
        on_error: `"skip"` skips invalid files and episodes, warns once, and lists their errors in `skipped`. To find
            them, it decodes all compressed or encoded rows once.
        memory: The budget for the decoded rows that these rollouts and all their views cache, in bytes or as text.
        storage_options: Options for the fsspec file system of each URL, such as credentials and an endpoint.
        index_cache: Whether to store the episode index in the user's cache directory, so that reopening unchanged
            files needs no scan.
        float_dtype: Casts every float key that has no `dtype` of its own in `spec`.
        terminated: Overrides which episodes are terminated: `False` for none, or a key whose last step is the flag.
        episode_length: Cuts flat arrays after this many steps, wherever no flag ends an episode earlier.

    Raises:
        DataError: If the data is invalid. The error names the file, the episode, the key and the remedy.
    """
    if on_error not in ("raise", "skip"):
        raise ValueError(f"on_error must be 'raise' or 'skip', got {on_error!r}.")
    if not isinstance(layout, str | Layout | None):
        raise TypeError(f"layout must be a name, or an object with name, recognise and read, got {layout!r}.")
    if not isinstance(spec, EnvSpec | None):
        raise TypeError(f"spec must be a tfh5rl.EnvSpec, got {type(spec).__name__}.")
    if not (terminated is False or isinstance(terminated, str | None)):
        raise TypeError(f"terminated must be False or the name of a key, got {terminated!r}.")
    if episode_length is not None:
        episode_length = require_int("episode_length", episode_length)
    session = Session(Cache(parse_bytes(memory)), skip=on_error == "skip")
    builder = Listing(spec if spec and spec.names else None, session.skip, episode_length)
    layout = layouts.get_layout(layout) if isinstance(layout, str) else layout
    files = sources.open_files(sources.find_sources(source, storage_options))
    entry = IndexCacheEntry(files, layout, builder) if index_cache else None
    if not (catalog := entry and entry.load()):
        with handles.pause_collector():  # A scan creates no garbage, yet collection took a third of its time.
            catalog = scan_files(files, layout, builder)
        if entry:
            entry.save(catalog)
    if episode_length:
        _check_episode_length(catalog, episode_length)
    catalog = apply_spec(catalog, spec, builder.report, float_dtype)
    if session.skip:
        for key in filter_by_prefix(builder.spec, catalog.columns) if builder.spec else catalog.columns:
            if _needs_decoding(catalog.columns[key]):
                for episode, error in find_read_errors(catalog.columns[key], np.flatnonzero(catalog.steps)):
                    builder.report(error)
                    catalog.steps[episode] = 0
    for file in catalog.files:
        handles.release_handle(file)
    if not catalog.steps.any():
        errors = builder.errors
        hint = f"The first of {len(errors)} errors: {errors[0]}" if errors else "Check the path and the layout."
        file_name = errors[0].file if errors else catalog.files[0].name if catalog.files else None
        raise DataError(f"The source holds no episodes. {hint}", file_name)
    session.record_skipped(builder.errors)
    data = Rollouts._from_catalog(catalog, session)
    if terminated is not None:
        catalog.terminated = np.zeros(len(catalog.steps), bool)
    if isinstance(terminated, str):
        data = data[data._check_consistent_keys([terminated])]
        catalog.terminated[data._episode_indices] = _read_last_flags(data, terminated)
    return data


def _check_episode_length(catalog: Catalog, episode_length: int) -> None:
    """Raise if `catalog` has an episode of more than `episode_length` steps, because its layout ignores the value."""
    for episode in np.flatnonzero(catalog.steps > episode_length)[:1].tolist():
        problem = f"episode_length={episode_length} cuts only flat arrays, not this episode of {catalog.steps[episode]}"
        hint = "Omit episode_length, and shorten episodes with tfh5rl.clean(data, max_length=...)."
        raise catalog.make_error(f"{problem} steps. {hint}", episode)


def _read_last_flags(data: Rollouts, key: str) -> np.ndarray:
    """Return the flag in the last row of `key`, for each episode of `data`."""
    column, episodes = data._get_column(key), data._episode_indices
    flags = column.read_packed(RowRanges(episodes, column.lengths[episodes] - 1, np.ones_like(episodes), episodes))
    if flags.size != len(episodes) or flags.dtype.kind not in "biuf" or not np.isin(flags, (0, 1)).all():
        raise data._make_error(f"terminated={key!r} must name a key with one flag, 0 or 1, per step.", key)
    return flags.ravel().astype(bool)


def _needs_decoding(column: Column) -> bool:
    """Return whether `column` is compressed or encoded, so that reading it can reveal errors."""
    # A remote column has a decode granularity even if its rows are stored raw, so check its storage formats.
    if isinstance(column, Hdf5Column):
        return any(storage_format.decode_granularity for storage_format in column.formats)
    return column.decode_granularity > 0
