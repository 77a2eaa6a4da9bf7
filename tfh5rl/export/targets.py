"""The targets of a save, which are replaced only by complete output."""

import contextlib
import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from tfh5rl.errors import DataError
from tfh5rl.io.directories import MANIFEST_PATH
from tfh5rl.io.sources import SUFFIXES
from tfh5rl.native.file_lock import exclude_writers
from tfh5rl.native.files import make_write_error
from tfh5rl.rollouts import opening
from tfh5rl.utils.atomic import UNSUPPORTED_ERRNOS, exchange_paths, make_temporary_path, sync_path

# Earlier releases moved the previous target to `.part/old`, where it may be the only copy.
_DISPOSABLE_PATH = re.compile(r"(.*/)?(\.[^/]+\.(lock|[0-9a-f]{8}\.part(/(?!old(/|$)).*)?)|\._[^/]*|\.DS_Store)")
_LEROBOT_PATH = re.compile(
    r"(?P<root>.*)/(meta/(info\.json|stats\.json|tasks\.parquet)"
    r"|(data|meta/episodes|videos/[^/]+)/chunk-\d+/file-\d+\.(parquet|mp4))"
)


def make_target(target: Any, overwrite: bool) -> PathTarget | StreamTarget:
    """Return the target object for `target`, a path or an open binary file."""
    if hasattr(target, "write"):
        return StreamTarget(target, overwrite)
    if not isinstance(target, str | os.PathLike):
        raise TypeError(f"target must be a path or an open binary file, not {type(target).__name__}.")
    return PathTarget(os.fspath(target), overwrite)


class PathTarget:
    """A file or a directory. It is written to a hidden sibling directory, and renamed once it is on the disk."""

    def __init__(self, name: str, overwrite: bool):
        if "://" in name or not name:
            raise ValueError(f"save writes to a path on this machine, not to {name!r}.")
        self.name, self._path, self._overwrite = name, Path(name).expanduser().resolve(), overwrite
        self.is_directory = name.endswith(os.sep) or self._path.is_dir()
        self.has_file_suffix = name.lower().endswith(SUFFIXES)

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Exclude recorders and replay buffers, and raise unless the target may be replaced."""
        with exclude_writers(self._path) if self._overwrite or self._path.is_dir() else contextlib.nullcontext():
            self._require_replaceable()
            yield

    def find_scratch_directory(self) -> Path:
        """Return a directory for large temporary files. The system's may be in memory."""
        return next(parent for parent in self._path.parents if parent.is_dir())

    def list_files(self) -> list[Path]:
        """Return the files that replacing the target would delete."""
        if not self._path.is_dir():
            return [self._path] if self._path.exists() else []
        paths = (path for path in self._path.rglob("*") if not path.is_dir())
        return [path for path in paths if not _DISPOSABLE_PATH.fullmatch(str(path.relative_to(self._path)))]

    @contextlib.contextmanager
    def open_temporary_path(self, is_directory: bool, validate: Callable[[], None]) -> Iterator[str]:
        """Yield the path to write to. `validate` is called just before the target is replaced."""
        work_directory = Path(make_temporary_path(str(self._path)))
        temporary_path = work_directory / "new"
        missing_parents = [parent for parent in work_directory.parents if not parent.exists()]
        with _translate_errors(self.name, str(work_directory)):
            try:
                (temporary_path if is_directory else work_directory).mkdir(parents=True)
                if self._needs_exchange(is_directory):
                    self._require_exchange_support(work_directory)
                yield str(temporary_path)
                for written in [*temporary_path.rglob("*"), temporary_path]:
                    sync_path(str(written))
                self._require_replaceable()
                validate()
                if self._needs_exchange(is_directory):
                    exchange_paths(temporary_path, self._path)
                else:
                    temporary_path.replace(self._path)
                for changed in [self._path, *missing_parents]:
                    sync_path(str(changed.parent))
            finally:
                shutil.rmtree(work_directory, ignore_errors=True)
                for parent in missing_parents:
                    with contextlib.suppress(OSError):  # After a successful save it is not empty.
                        parent.rmdir()

    def _needs_exchange(self, is_directory: bool) -> bool:
        """Return whether `rename` would fail: it replaces only a file by a file, or an empty directory by another."""
        if self._path.is_dir():
            return not is_directory or any(self._path.iterdir())
        return is_directory and self._path.exists()

    def _require_exchange_support(self, work_directory: Path) -> None:
        probes = work_directory / "probe_0", work_directory / "probe_1"
        for probe in probes:
            probe.mkdir()
        try:
            exchange_paths(*probes)
        except OSError as error:
            if error.errno not in UNSUPPORTED_ERRNOS:
                raise
            problem = "This file system cannot replace a directory atomically, so a crash could remove the target."
            raise DataError(f"{problem} Save to a new path, and then delete the old one.", self.name) from error

    def _require_replaceable(self) -> None:
        path = self._path
        if not path.exists() or (path.is_dir() and not any(path.iterdir())):
            return
        if not self._overwrite:
            raise DataError("The target exists. Choose another path, or pass overwrite=True.", self.name)
        if not path.is_dir() and not path.is_file():
            raise DataError("The target is not a file or directory. Choose another path, or pass it opened.", self.name)
        for file_path in self.list_files() if path.is_dir() else ():
            if not _is_rollout_file(file_path):
                problem = f"Overwriting would delete {str(file_path.relative_to(path))!r}, which holds no rollouts."
                raise DataError(f"{problem} Move that file, or choose another path.", self.name)


class StreamTarget:
    """An open binary file, which stays the user's to close. It is not touched until a temporary copy is complete."""

    is_directory, has_file_suffix = False, True

    def __init__(self, stream: IO[bytes], overwrite: bool):
        self._stream, self.name = stream, str(getattr(stream, "name", f"<{type(stream).__name__}>"))
        if isinstance(stream, io.TextIOBase) or not stream.writable():
            raise DataError("An open file must be binary and writable. Open it with mode 'wb'.", self.name)
        self._has_contents = stream.seekable() and stream.seek(0, os.SEEK_END) > 0
        if self._has_contents and not overwrite:
            raise DataError("The file is not empty. Open it with mode 'wb', or pass overwrite=True.", self.name)

    def lock(self) -> contextlib.AbstractContextManager[None]:
        """Exclude recorders and replay buffers, if the stream's name is a path."""
        is_local_file = self._has_contents and os.path.isfile(self.name)
        return exclude_writers(self.name) if is_local_file else contextlib.nullcontext()

    def find_scratch_directory(self) -> None:
        """Return `None`, for the system's temporary directory."""

    def list_files(self) -> list[IO[bytes]]:
        """Return the stream, if it has contents that would be replaced."""
        return [self._stream] if self._has_contents else []

    @contextlib.contextmanager
    def open_temporary_path(self, is_directory: bool, validate: Callable[[], None]) -> Iterator[str]:
        """Yield the path to write to. `validate` is called just before the stream is written."""
        if is_directory:
            raise DataError("Minari, LeRobot and max_bytes need a directory. Pass a path, not an open file.", self.name)
        with tempfile.TemporaryDirectory() as work_directory, _translate_errors(self.name, work_directory):
            yield (temporary_path := os.path.join(work_directory, "new"))
            validate()
            if self._has_contents:
                self._stream.seek(0)
                self._stream.truncate()
            with open(temporary_path, "rb") as written:
                shutil.copyfileobj(written, self._stream)
            self._stream.flush()


def _is_rollout_file(path: Path) -> bool:
    """Return whether `path` holds rollouts or their metadata. A suffix is not enough: model weights are HDF5."""
    if match := _LEROBOT_PATH.fullmatch(str(path)):
        return Path(match["root"], MANIFEST_PATH).is_file()
    if path.suffix.lower() not in SUFFIXES:
        return path.name == "metadata.json" and (path.parent / "main_data.hdf5").exists()
    with contextlib.suppress(DataError), opening.open(path, index_cache=False) as data:
        # Any table of equal-length arrays opens as a home-made file, so only both roles identify rollouts.
        return data.layout != "homemade" or bool(data.spec.observation_names and data.spec.action_names)
    return False


@contextlib.contextmanager
def _translate_errors(name: str, work_directory: str) -> Iterator[None]:
    """Raise I/O errors, and `DataError`s about files in `work_directory`, as errors about the target `name`."""
    try:
        yield
    except OSError as error:
        raise make_write_error(error, name) from error
    except DataError as error:
        if not (error.file or "").startswith(work_directory):
            raise
        raise DataError(error.problem, name, error.episode, error.key) from error.__cause__
