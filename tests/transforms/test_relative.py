import numpy as np
import pytest

import tfh5rl
from tests.factories import assert_batches_equal, concatenate_batches

BATCH = {"action": np.full((1, 2, 3), 10.0), "state": np.array([[[0.0, 0.0], [1.0, 2.0]]])}


def test_chunk_is_relative_to_the_anchor_state():
    relative = tfh5rl.RelativeActions("action", "state", dimensions=[0, 1], state_index=-1)
    result = relative(BATCH)
    assert result["action"].tolist() == [[[9, 8, 10], [9, 8, 10]]]
    restored = tfh5rl.RelativeActions.from_dict(relative.to_dict()).invert(result)
    np.testing.assert_array_equal(restored["action"], BATCH["action"])


@pytest.mark.parametrize(
    ("options", "message"), [({"dimensions": [0]}, "2 rows"), ({"state_index": 1}, "2 components")]
)
def test_mismatched_state_raises(options, message):
    with pytest.raises(ValueError, match=message):
        tfh5rl.RelativeActions("action", "state", **options)(BATCH)


def test_to_dict_returns_copies():
    relative = tfh5rl.RelativeActions("action", "state", dimensions=[0])
    relative.to_dict()["dimensions"].append(1)
    assert relative.dimensions == [0]


@pytest.mark.parametrize("is_tf", [False, True])
def test_dynamics_actions_are_relative_to_the_input_state(is_tf):
    data = tfh5rl.from_episodes([{"observations": [[1.0], [2.0], [4.0]], "actions": [[10.0], [20.0]]}])
    batches = (tfh5rl if is_tf else tfh5rl.numpy).dynamics(data, 2, shuffle=False)
    relative = tfh5rl.RelativeActions("actions", "observations")
    inputs, outputs = concatenate_batches(batches.map(relative))
    assert inputs["actions"][..., 0].tolist() == [[9, 19], [18, 18]]
    assert outputs["observations"][..., 0].tolist() == [[2, 4], [4, 4]]
    assert_batches_equal(concatenate_batches(batches.map(relative).map(relative.invert)), concatenate_batches(batches))


def test_padded_action_components_stay_zero():
    episodes = [{"observations": np.ones((1, 2)), "actions": np.full((1, width), 5.0)} for width in (1, 2)]
    mixed = tfh5rl.mix([tfh5rl.from_episodes([episode]) for episode in episodes], pad=True)
    batches = tfh5rl.numpy.windows(mixed, 1, shuffle=False).map(tfh5rl.RelativeActions("actions", "observations"))
    assert concatenate_batches(batches)["actions"][:, 0].tolist() == [[4, 0], [4, 4]]
