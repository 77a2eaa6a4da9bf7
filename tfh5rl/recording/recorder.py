"""`Recorder`: episodes appended to a directory of HDF5 files."""

import os
from collections.abc import Mapping
from typing import Any

from tfh5rl.native.files import inspect_file, make_write_error
from tfh5rl.native.log_writer import LogWriter
from tfh5rl.recording.sink import Sink
from tfh5rl.spec import EnvSpec
from tfh5rl.utils.arguments import parse_bytes


class Recorder(Sink):
    """Appends episodes to the recording in a directory. `tfh5rl.open(folder)` reads them, at any time.

    An episode is in the files once it has ended, and stays there if the process is killed. Several processes can record
    into one directory. It is a context manager.

    Args:
        folder: The output directory, which is created if it is missing.
        spec: The keys' shapes, dtypes and limits. The default takes them from existing files, or from the first values.
        attrs: Attributes of the recording, as any JSON-serializable values.
        max_bytes: The size at which a new file is begun, in bytes or as text. The first files are smaller.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        spec: EnvSpec | None = None,
        attrs: Mapping[str, Any] | None = None,
        max_bytes: int | str = "256MiB",
    ):
        self.folder = os.path.abspath(os.path.expanduser(folder))
        super().__init__(spec, attrs)
        try:
            writer = LogWriter(self.folder, self._schema, self._attrs, parse_bytes(max_bytes, "max_bytes"))
            _, newest_name = writer.find_newest_file()
        except OSError as error:
            raise make_write_error(error, self.folder) from error
        if newest_name:
            self._schema.adopt_recording(*inspect_file(os.path.join(self.folder, newest_name))[:2], self.folder)
        writer.lock_directory()
        self._attach_writer(writer)

    def __repr__(self) -> str:
        return f"<Recorder into {self.folder!r}>"
