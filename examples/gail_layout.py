"""A layout of your own, shown on the padded batches that OpenAI's GAIL code writes.

    python examples/gail_layout.py [FILE]

Without a file, it writes a small one.
"""

import sys
import tempfile
from pathlib import Path

import h5py
import numpy as np

import tfh5rl
from tfh5rl.layouts import Group, Listing, Rows


class Gail:
    """Each key is `(episodes, max_length, ...)`, padded with zeros, and `len_B` has the true lengths."""

    name = "gail"

    def recognise(self, root: Group) -> bool:
        return "len_B" in root

    def read(self, root: Group, listing: Listing) -> None:
        listing.set_roles(observations="obs_B_T_Do", actions="a_B_T_Da", reward="r_B_T")
        lengths = root["len_B"][()]
        columns = {}
        for key in ("obs_B_T_Do", "a_B_T_Da", "r_B_T"):
            _, max_length, *row_shape = root[key].shape
            if lengths.max() > max_length:
                raise tfh5rl.DataError(
                    f"len_B exceeds the {max_length} rows per episode. Write the file again.", key=key
                )
            starts = max_length * np.arange(len(lengths))
            columns[key] = Rows(root[key].reshape(*row_shape), starts, starts + lengths)
        listing.add_many(lengths, columns)
        listing.mark_used("len_B")


def write_sample(path: Path) -> Path:
    lengths, rng = np.array([50, 20, 35]), np.random.default_rng(0)
    is_valid = np.arange(50) < lengths[:, None]
    with h5py.File(path, "w") as file:
        file["len_B"] = lengths
        file.create_dataset("obs_B_T_Do", data=rng.normal(size=(3, 50, 4)) * is_valid[..., None], compression=9)
        file.create_dataset("a_B_T_Da", data=rng.normal(size=(3, 50, 2)) * is_valid[..., None], compression=9)
        file.create_dataset("r_B_T", data=is_valid.astype(float), compression=9)
    return path


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        path = sys.argv[1] if len(sys.argv) > 1 else write_sample(Path(directory, "gail.h5"))
        with tfh5rl.open(path, layout=Gail()) as data:
            print(data, "of lengths", data.lengths.tolist())
            batch = next(iter(tfh5rl.numpy.windows(data, 8, batch_size=16)))
            print({key: values.shape for key, values in batch.items()})


if __name__ == "__main__":
    main()
