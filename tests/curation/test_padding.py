import numpy as np
import pytest

import tfh5rl


def make_data(width, **observations):
    episode = {"observations": {"state": np.ones((3, width)), **observations}, "actions": np.ones((2, width))}
    return tfh5rl.from_episodes([episode])


@pytest.mark.parametrize("is_nested", [False, True])
def test_pad_fills_vectors_and_missing_keys(is_nested):
    parts = [make_data(1), make_data(2, image=np.ones((3, 8, 8, 3), np.uint8), arm=np.ones((3, 1)))]
    parts = [tfh5rl.mix(parts, pad=True)] if is_nested else parts
    mixed = tfh5rl.mix([*parts, make_data(3, arm=np.ones((3, 2)))], pad=True)
    widths = [[1, 0, 0], [1, 1, 0], [1, 1, 1]]
    assert [episode["actions"][0].tolist() for episode in mixed] == widths
    assert [episode["observations/image"].sum() for episode in mixed] == [0, 576, 0]
    assert len(mixed[0]["observations/image"]) == 3
    batch = next(iter(tfh5rl.numpy.windows(mixed, horizon=2, batch_size=6, shuffle=False)))
    assert batch["present/actions"][::2].tolist() == widths
    assert batch["present/observations/image"][::2].tolist() == [0, 1, 0]
    assert batch["present/observations/arm"][::2].tolist() == [[0, 0], [1, 0], [1, 1]]
