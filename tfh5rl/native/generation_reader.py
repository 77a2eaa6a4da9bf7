"""The identity of a ring. Each time a writer opens it, a generation with a random token begins."""

import fcntl
import os
import struct
from typing import NamedTuple

from tfh5rl.hdf5.groups import Group
from tfh5rl.io.files import File
from tfh5rl.native import format as stored

GENERATION_SLOTS = 256
GENERATION_ENTRY = struct.Struct("<2q")


class Generation(NamedTuple):
    """The generation at the time that a reader opened the ring. `address` is the offset of its entry in the file."""

    address: int
    token: int
    is_closed: bool

    @classmethod
    def read(cls, root: Group) -> Generation:
        """Read the current generation of the ring at `root`."""
        (number, is_closed), table = root[stored.STATE][()].tolist(), root[stored.GENERATIONS]
        slot = number % GENERATION_SLOTS
        return cls(table.address + slot * GENERATION_ENTRY.size, int(table[slot][0]), is_closed == 1)

    def is_in_history(self, file: File, row_total: int, current_row_total: int) -> bool:
        """Return whether `file` descends from this generation's state with `row_total` as the sum of `next_row`."""
        token, final_row_total = GENERATION_ENTRY.unpack(file.read(self.address, GENERATION_ENTRY.size))
        max_row_total: int = current_row_total if final_row_total < 0 else final_row_total
        return bool(token == self.token) and row_total <= max_row_total

    def has_live_writer(self, file: File) -> bool:
        """Return whether this generation's writer still locks `file`, so that none of its writes can be lost."""
        if not file.path:
            return False
        try:
            with open(get_lock_path(os.path.realpath(file.path)), "rb") as lock:
                if lock.read(32) == b"%d" % self.token:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


def get_lock_path(path: str) -> str:
    """Return the path of the lock file of the ring at `path`."""
    directory, name = os.path.split(path)
    return os.path.join(directory, f".{name}.lock")
