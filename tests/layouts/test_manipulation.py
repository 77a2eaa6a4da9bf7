"""RoboTwin, RoboMIND, robosuite 0.1, and datasets of shape `(0,)`."""

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.trees import (
    assert_open_raises,
    encode_image,
    get_first_values,
    make_solid_frame,
    make_variable_length,
    make_vectors,
    write_tree,
)

RED, EMPTY, VECTORS = (250, 0, 0), np.zeros(0), make_vectors(0, 1, 2)
RED_JPEGS, SWAPPED_JPEGS = ([encode_image(make_solid_frame(colour))] * 3 for colour in (RED, RED[::-1]))
CAMERA, DEPTH = "observations/rgb_images/camera_top", "observations/depth_images/camera_top"
ROBOTWIN_TREE = {
    "observation/head_camera": {"rgb": np.array(SWAPPED_JPEGS), "intrinsic_cv": np.ones((3, 3, 3))},
    "joint_action": {"vector": VECTORS, "left_arm": VECTORS},
    "pointcloud": np.zeros((3, 0)),
}


def assert_red(frames):
    np.testing.assert_allclose(frames, np.broadcast_to(RED, frames.shape), atol=2)


def test_robotwin_frames_are_red_and_action_is_next_joint_state(open_tree):
    data = open_tree("robotwin", ROBOTWIN_TREE)
    assert data.spec.names == ["observation/head_camera/rgb", "joint_action/vector", "action"]
    assert (get_first_values(data, "joint_action/vector"), get_first_values(data, "action")) == ([[0, 1, 2]], [[1, 2]])
    assert_red(data[0]["observation/head_camera/rgb"])


def test_rdt_export_frames_are_red(open_tree):
    observations = {"qpos": VECTORS, "left_arm_dim": [6] * 3, "images/cam_high": np.array(SWAPPED_JPEGS)}
    assert_red(open_tree("aloha", {"action": VECTORS, "observations": observations})[0]["observations/images/cam_high"])


def make_robomind_tree(frames, joint_count=8, suffix=""):
    joints = {f"joint_position{suffix}": np.ones((3, joint_count)), f"end_effector{suffix}": VECTORS}
    return {"master": joints, "puppet": joints, CAMERA: make_variable_length(frames)}


@pytest.mark.parametrize(
    ("frames", "joint_count", "suffix"), [(RED_JPEGS, 8, ""), (SWAPPED_JPEGS, 14, ""), (SWAPPED_JPEGS, 7, "_left")]
)
def test_robomind_frames_are_red(open_tree, frames, joint_count, suffix):
    depth = np.full((4, 6), 1234, np.uint16)
    tree = make_robomind_tree(frames, joint_count, suffix)
    tree |= {DEPTH: make_variable_length([encode_image(depth, "PNG")] * 3)}
    data = open_tree("robomind", tree)
    assert data.spec.action_names == [f"master/joint_position{suffix}"]
    assert_red(data[0][CAMERA])
    np.testing.assert_array_equal(data[0][DEPTH][2], depth)


def test_robomind_raw_pixels_take_shape_from_field(open_tree, path):
    frames = np.random.default_rng(0).integers(0, 256, (3, 6, 8, 3), np.uint8)
    data = open_tree("robomind", make_robomind_tree([frame.tobytes() for frame in frames]))
    assert [(dataset.path, "Field" in dataset.reason) for dataset in data.unserved] == [(CAMERA, True)]
    data = tfh5rl.open(path, spec=tfh5rl.EnvSpec({"top": tfh5rl.Field((6, 8, 3), source=CAMERA)}, "master"))
    np.testing.assert_array_equal(data[0]["top"], frames)
    spec = tfh5rl.EnvSpec({CAMERA: tfh5rl.Field((5, 8, 3))}, "master")
    assert assert_open_raises(path, "144 raw", spec=spec).key == CAMERA


def test_robomind_raw_pixels_of_usual_size_need_no_field(path):
    frame = make_solid_frame(RED, (480, 640)).tobytes()
    with h5py.File(write_tree(path, make_robomind_tree([frame, frame, frame[1:]])), "a") as file:
        depth = file.create_dataset(DEPTH, (3,), h5py.vlen_dtype(np.uint16))
        for row in range(3):
            depth[row] = np.full(480 * 640, 1000 + row, np.uint16)
    data = tfh5rl.open(path)
    assert (data.spec[CAMERA].shape, get_first_values(data, DEPTH)) == ((480, 640, 3), [[1000, 1001, 1002]])
    with pytest.raises(tfh5rl.DataError, match=r"camera_top.*Row 2 has 921,599 bytes"):
        data[0][CAMERA]


def test_robomind_simulation_leaves_slower_cameras_unserved(open_tree):
    data = open_tree("robomind", {"franka/joint_position": VECTORS, CAMERA: make_variable_length(RED_JPEGS[:2])})
    assert (data.spec.names, [dataset.path for dataset in data.unserved]) == (["franka/joint_position"], [CAMERA])


def test_early_robosuite_actions(open_tree):
    demo = {"states": VECTORS, "joint_velocities": VECTORS + 10, "gripper_actuations": np.ones((3, 1))}
    data = open_tree("robomimic", {"data/demo_1": demo})
    assert data.spec.action_names == ["joint_velocities", "gripper_actuations"]
    assert get_first_values(data, "joint_velocities") == [[10, 11, 12]]


@pytest.mark.parametrize(
    ("layout", "tree"),
    [
        ("aloha", {"action": VECTORS, "base_action": EMPTY, "observations": {"qpos": VECTORS, "effort": EMPTY}}),
        ("droid", {"action": {"a": VECTORS, "b": EMPTY}, "observation/robot_state": {"a": VECTORS, "b": EMPTY}}),
        ("robomimic", {"data/demo_0": {"actions": VECTORS, "rewards": EMPTY, "obs": {"a": VECTORS, "b": EMPTY}}}),
        ("homemade", {"state": {"a": VECTORS, "b": EMPTY}, "action": {"a": VECTORS, "b": EMPTY}}),
        ("homemade", {"ep_0": {"obs": VECTORS, "act": VECTORS, "reward": EMPTY, "done": EMPTY}}),
        ("d4rl", {"observations/a": VECTORS, "observations/b": EMPTY, "actions": VECTORS, "timeouts": EMPTY}),
    ],
)
def test_datasets_of_shape_zero_are_no_keys(open_tree, layout, tree):
    required = {"rewards": np.ones(3), "terminals": np.zeros(3, bool)} if layout == "d4rl" else {}
    data = open_tree(layout, tree | required)
    assert (data.lengths.tolist(), len(data.spec.observation_names), len(data.spec.action_names)) == ([3], 1, 1)
