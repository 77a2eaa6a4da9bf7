"""Scanning files into a catalog, each with its layout."""

import contextlib
from collections.abc import Sequence

from tfh5rl import layouts
from tfh5rl.catalog.inventory import TrackedGroup
from tfh5rl.catalog.table import Catalog
from tfh5rl.catalog.validation import build_catalog
from tfh5rl.errors import DataError
from tfh5rl.hdf5 import handles, prefetch
from tfh5rl.io.directories import DatasetDirectory
from tfh5rl.io.files import File
from tfh5rl.layouts import Group, Layout, Listing
from tfh5rl.native.format import ROOT_GROUP
from tfh5rl.utils.threads import run_parallel

_PREFETCH_FILE_COUNT = 32


def scan_files(files: Sequence[File | DataError], layout: Layout | None, builder: Listing) -> Catalog:
    """Add the episodes of `files` to `builder`, and return its catalog. A `layout` of `None` is detected."""
    layout_names: dict[str, None] = {}
    try:
        for index, file in enumerate(files):
            if index % _PREFETCH_FILE_COUNT == 0:
                batch = files[index : index + _PREFETCH_FILE_COUNT]
                remote_files = [entry for entry in batch if isinstance(entry, File) and entry.request_bytes]
                run_parallel(_prefetch_root, remote_files, _PREFETCH_FILE_COUNT)
            try:
                if isinstance(file, DataError):
                    raise file
                scan = _scan_directory if isinstance(file, DatasetDirectory) else _scan_file
                layout_names[scan(file, layout, builder)] = None
            except DataError as error:
                builder.report(error)
        return build_catalog(builder, "+".join(layout_names))
    finally:
        for file in builder.files:
            handles.release_handle(file)


def _prefetch_root(file: File) -> None:
    with contextlib.suppress(DataError):  # The scan reports the error when it reaches this file.
        if not isinstance(file, DatasetDirectory):
            prefetch.prefetch_root(file)


def _scan_directory(directory: File, layout: Layout | None, builder: Listing) -> str:
    """Add the episodes of the LeRobot dataset in `directory` to `builder`, and return the name of its layout."""
    if layout and layout.name != layouts.lerobot.name:
        problem = f"The directory is a LeRobot dataset, but the layout is {layout.name!r}."
        raise DataError(f"{problem} Omit layout, or list the HDF5 files.", directory.name)
    try:
        with builder.add_file(directory, layouts.lerobot.name):
            layouts.lerobot.read_directory(directory, builder)
    except DataError as error:
        raise error.with_location(directory.name) from error.__cause__
    return layouts.lerobot.name


def _scan_file(file: File, layout: Layout | None, builder: Listing) -> str:
    """Add the episodes of `file` to `builder`, and return the name of its layout."""
    try:
        root = TrackedGroup(Group.open_root(file))
        layout = layout or layouts.detect_layout(root)
        error_count, episode_count = len(builder.errors), builder.episode_count
        builder.read(root, layout)
        # A recorder's newest file may still be empty.
        if not builder.has_rows and len(builder.errors) == error_count and layout is not layouts.recorded:
            raise DataError("The file holds no episodes. Check the path and the layout, or pass on_error='skip'.")
        if layout is layouts.recorded:
            builder.mark_used(ROOT_GROUP)
        if layout is not layouts.recorded or builder.episode_count > episode_count:  # Its rows may be preallocated.
            builder.record_inventory(root)
        file.verify()
    except DataError as error:
        handles.release_handle(file)
        raise error.with_location(file.name) from error.__cause__
    finally:
        prefetch.clear_cached_headers(file)
    return layout.name
