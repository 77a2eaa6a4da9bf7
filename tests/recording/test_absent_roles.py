import numpy as np
import pytest

import tfh5rl


@pytest.mark.parametrize("reward", [None, 1.0])
@pytest.mark.parametrize("method", ["step", "add_episode", "extend", "step_batch"])
def test_recording_without_actions_opens_and_saves(tmp_path, method, reward):
    rows, rewards = np.arange(2.0)[:, None], reward and [reward]
    with tfh5rl.Recorder(tmp_path / "run") as recorder:
        if method == "step":
            recorder.reset(rows[0])
            recorder.step(None, rows[1], reward, True, False)
        elif method == "add_episode":
            recorder.add_episode(rows, None, rewards, True)
        else:
            getattr(recorder, method)(rows[:1], None, rows[1:], rewards, [True], [False])
        with pytest.raises(tfh5rl.DataError, match="has no actions"):
            recorder.add_episode(rows, [1], rewards)
    tfh5rl.save(tfh5rl.open(tmp_path / "run"), tmp_path / "copy.h5")
    data = tfh5rl.open(tmp_path / "copy.h5")
    assert (data.spec.action_names, data.spec.reward_name) == ([], reward and "rewards")
    assert next(iter(tfh5rl.numpy.windows(data, horizon=1, batch_size=1)))["observations"].tolist() == [[[0]]]


def test_replay_buffer_takes_no_actions(tmp_path):
    with tfh5rl.ReplayBuffer(tmp_path / "ring.h5", 10) as buffer:
        buffer.add_episode(np.full((2, 1), 7.0), None, None, True)
        batch = next(iter(tfh5rl.numpy.windows(buffer, horizon=1, batch_size=1)))
    assert batch["observations"].tolist() == [[[7]]]
    assert not batch.keys() & {"actions", "rewards"}
