"""RoboTwin 2: a file per episode, in which the action of a step is the joint state of the next row."""

from tfh5rl.catalog.builder import Listing, Rows
from tfh5rl.hdf5.groups import Group
from tfh5rl.layouts.inference import datasets
from tfh5rl.utils.names import filter_by_prefix, natural_sort_key

name = "robotwin"

_VECTOR_KEY = "joint_action/vector"
_CALIBRATION_SUFFIXES = "/intrinsic_cv", "/extrinsic_cv", "/cam2world_gl"


def recognise(root: Group) -> bool:
    has_groups = all(key in root and isinstance(root.get(key), Group) for key in ("joint_action", "observation"))
    return has_groups and not root.names & {"action", "actions"}


def read(root: Group, builder: Listing) -> None:
    arrays = {key: array for key, array in root.arrays().items() if array.shape and 0 not in array.shape}
    # OpenCV encoded the RGB frames as BGR.
    arrays |= {key: array.flip() for key, array in arrays.items() if key.endswith("rgb") and len(array.shape) <= 2}
    keys = sorted((key for key in arrays if not key.endswith(_CALIBRATION_SUFFIXES)), key=natural_sort_key)
    joint_keys = [_VECTOR_KEY] if _VECTOR_KEY in arrays else filter_by_prefix(["joint_action"], keys)
    builder.set_roles([*filter_by_prefix(["observation", "endpose", "pointcloud"], keys), *joint_keys], "action")
    builder.set_attrs(root)
    reference_key = next(iter(joint_keys), _VECTOR_KEY)
    arrays = datasets.select_same_length(builder, arrays, reference_key)
    row_count = len(arrays[reference_key])
    names = {key: "action" if key == _VECTOR_KEY else key.removeprefix("joint_") for key in joint_keys if key in arrays}
    actions = {action_key: Rows(arrays[key], 1, row_count) for key, action_key in names.items()}
    builder.add(datasets.get_file_stem(root), row_count - 1, {**arrays, **actions}, False, root)
