"""ARoboCar: preallocated flat arrays with signed pixels, and a row recorded after each step."""

from functools import partial

import numpy as np

from tfh5rl.catalog.builder import Listing
from tfh5rl.hdf5.arrays import Array
from tfh5rl.hdf5.groups import Group
from tfh5rl.hdf5.limits import check_size
from tfh5rl.layouts.inference import boundaries, datasets, flat, key_roles, shuffling

name = "arobocar"

_OWN_KEYS = {"actions", "rewards", "dones"}
_SENSOR_COLUMNS = "speed,acceleration,odometer"
_ODOMETER_COLUMN = 2


def recognise(root: Group) -> bool:
    """Require signed pixels, `steering.throttle` or the sensor header, since `frontcamera` alone is a common name."""
    camera, names = root.get("frontcamera"), root.names - _OWN_KEYS
    if not isinstance(camera, Array) or key_roles.has_observation_key(names) or key_roles.has_transition_key(names):
        return False
    if camera.dtype == np.int8 or "steering.throttle" in root:
        return True
    return isinstance(sensors := root.get("sensors"), Array) and _SENSOR_COLUMNS in str(sensors.attrs.get("cols"))


def read(root: Group, builder: Listing) -> None:
    stored = root.arrays()
    action = "actions" if "actions" in stored else "steering.throttle"
    builder.set_roles(["frontcamera", "sensors"], action)
    builder.set_attrs(root)
    camera = datasets.require_dataset(stored, "frontcamera")
    check_size(camera.format, len(camera), camera.file)
    for key in stored.keys() & {"rewards", "dones"}:
        datasets.require_rows(stored, key, len(camera), "frontcamera")
    arrays = datasets.select_same_length(builder, stored, "frontcamera")
    if camera.dtype == np.int8:
        arrays["frontcamera"] = camera.view(np.uint8)
    row_count = boundaries.count_used_rows(arrays, len(camera))
    dones = boundaries.find_flagged_rows(arrays, "dones") if "dones" in arrays else boundaries.merge_rows()
    odometer = _read_odometer(arrays, row_count)
    if shuffling.detect_shuffled_odometer(odometer, dones):
        builder.mark_shuffled("its odometer runs backwards about as often as forwards")
        _add_shuffled_rows(builder, root, arrays, row_count, dones)
        return
    builder.set_roles(reward="rewards")
    resets = np.flatnonzero(odometer[1:] < odometer[:-1] / 2)  # The RL controller does not flag resets.
    ends = dones if len(dones) or 4 * len(resets) > row_count else resets
    starts, stops = flat.compute_episode_bounds(ends, row_count)
    if datasets.has_members(root, "sample_noise", "dones"):  # The RL controller stores the action that led to a row.
        columns = datasets.align_rows(arrays, starts, stops, (), [action, "sample_noise", "rewards", "dones"])
    elif arrays.keys() & {"rewards", "dones"}:
        columns = datasets.align_rows(arrays, starts, stops, [action, "sample_noise"], ["rewards", "dones"])
    else:
        builder.add_many(stops - starts, datasets.align_rows(arrays, starts, stops), False, root)
        return
    builder.add_many(stops - starts - 1, columns, np.isin(stops - 1, dones), root)


def _read_odometer(arrays: datasets.Arrays, row_count: int) -> np.ndarray:
    """Return the first `row_count` odometer values, or an empty array if `arrays` has no odometer."""
    sensors = arrays.get("sensors")
    if sensors is None or sensors.shape[1:] != (3,) or sensors.dtype.kind != "f":
        return np.empty(0)
    odometer = sensors[:row_count][:, _ODOMETER_COLUMN].astype(float)
    return odometer if (odometer >= 0).all() else np.empty(0)


def _add_shuffled_rows(builder: Listing, root: Group, arrays: datasets.Arrays, stop: int, dones: np.ndarray) -> None:
    """Add the rows before `stop` unshifted, so each has another step's reward. Zero rows and `dones` have no action."""
    unused = boundaries.find_rows(partial(boundaries.are_rows_zero, arrays.values()), arrays["frontcamera"], stop)
    padding_rows = boundaries.merge_rows(unused, dones)
    starts, stops = np.append(0, padding_rows + 1), np.append(padding_rows, stop)
    starts, stops = starts[stops > starts], stops[stops > starts]
    builder.add_many(stops - starts, datasets.align_rows(arrays, starts, stops), False, root)
