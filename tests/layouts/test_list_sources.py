import numpy as np
import pytest

import tfh5rl
from tests.trees import make_vectors, write_tree
from tfh5rl import EnvSpec, Field

SPEC = EnvSpec({"state": Field(source=["arm", "grip"])}, {"command": Field(source=["torque", "close"])})


def make_episode_tree(**overrides):
    arm = {"position": make_vectors(1, 2, 3), "velocity": make_vectors(4, 5, 6)}
    return {"arm": arm, "grip": [7.0, 8, 9], "torque": make_vectors(1, 1, 1), "close": [0.0, 0, 1], **overrides}


@pytest.mark.parametrize("tree", [make_episode_tree(), {"run_0": make_episode_tree(), "run_1": make_episode_tree()}])
def test_list_sources_identify_episodes_with_unconventional_keys(open_tree, tree):
    episode = open_tree("homemade", tree, spec=SPEC)[0]
    assert episode["state"][0].tolist() == [1, 1, 4, 4, 7]
    assert episode["command"].tolist() == [[1, 1, 0], [1, 1, 0], [1, 1, 1]]


def test_list_source_with_a_wrong_length_raises(path):
    write_tree(path, {"run_0": make_episode_tree(), "run_1": make_episode_tree(grip=np.ones(9))})
    with pytest.raises(tfh5rl.DataError, match=r"run_1.*grip.*9 rows"):
        tfh5rl.open(path, spec=SPEC)


def test_mix_omits_the_sources_of_a_concatenated_key(open_tree):
    data = open_tree("homemade", make_episode_tree(), spec=SPEC)
    assert [key for key in tfh5rl.mix([data])[0] if not key.startswith("origin/")] == ["state", "command"]
