"""LIBERO: robomimic's structure, but row t stores the observation that action t led to."""

from tfh5rl.catalog.builder import ColumnSources, Listing
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts import robomimic
from tfh5rl.layouts.inference import datasets

name = "libero"


def recognise(root: Group) -> bool:
    data = root.get("data")
    if not isinstance(data, Group) or all(data.read_attr(attr) is None for attr in ("problem_info", "bddl_file_name")):
        return False
    # Raw recordings have these attributes too, but no observations. LIBERO's own script writes no `next_obs`.
    return datasets.has_numbered_group(data, "demo_", lambda demo: "obs" in demo and "next_obs" not in demo)


def read(root: Group, builder: Listing) -> None:
    def align_demo(arrays: datasets.Arrays, row_count: int) -> tuple[int, ColumnSources]:
        arrays = datasets.select_same_length(builder, arrays, "actions")
        drop_first = list(datasets.exclude_keys(arrays, "obs", "robot_states"))
        return row_count - 1, datasets.align_rows(arrays, 0, row_count, drop_first=drop_first)

    robomimic.read_demos(root, builder, align_demo)
