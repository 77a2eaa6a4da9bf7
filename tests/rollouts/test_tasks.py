import json
import pickle

import h5py
import numpy as np
import pytest

import tfh5rl
from tests.trees import make_vectors, write_tree


def make_episode_tree(step_count=3, **members):
    return {"obs": make_vectors(*range(1, step_count + 1)), "actions": np.ones(step_count), **members}


def read_batch_tasks(data, key="task"):
    """Return the task of each episode, as a batch of windows serves it."""
    batches = tfh5rl.numpy.windows(data, 1, keys=[key, "origin/episode"], batch_size=2, shuffle=False)
    tasks = {}
    for batch in batches:
        assert batch[key].ndim == 1
        tasks.update(zip(batch["origin/episode"][:, 0].tolist(), batch[key].tolist(), strict=True))
    return [task.decode() for task in tasks.values()]


@pytest.fixture
def libero_directory(tmp_path):
    (directory := tmp_path / "libero").mkdir()
    for index, task in enumerate(["open", "close"]):
        demo = make_episode_tree(obs={"pos": make_vectors(1, 2, 3)})
        problem_info = json.dumps({"language_instruction": task})
        write_tree(
            directory / f"{index}.hdf5", {"data": {"@problem_info": problem_info, "demo_0": demo, "demo_1": demo}}
        )
    return directory


def test_libero_task_is_a_per_episode_extra(libero_directory):
    data = tfh5rl.open(libero_directory)
    assert data.layout == "libero"
    assert "task" not in next(iter(tfh5rl.numpy.windows(data, 1, batch_size=2)))
    for view in data, tfh5rl.clean(data, drop_first=1), pickle.loads(pickle.dumps(data)):
        assert read_batch_tasks(view) == [episode.task for episode in view] == ["open", "open", "close", "close"]


def test_filtered_view_has_the_attrs_of_its_own_file(libero_directory, tmp_path):
    data = tfh5rl.open(libero_directory)
    view = data.filter(lambda episode: episode.task == "close")
    tfh5rl.save(view, tmp_path / "saved.h5")
    views = data, data[::-1], view, tfh5rl.clean(data)[2:], tfh5rl.open(tmp_path / "saved.h5")
    instructions = [json.loads(view.attrs["problem_info"])["language_instruction"] for view in views]
    assert instructions == ["open", "open", "close", "close", "close"]


def test_index_cache_restores_tasks_and_attrs(libero_directory, monkeypatch):
    monkeypatch.setattr("tfh5rl.io.files.LocalFile.get_version", lambda file: "1")
    tfh5rl.open(libero_directory)
    monkeypatch.delattr("tfh5rl.rollouts.opening.scan_files")
    data = tfh5rl.open(libero_directory)
    assert read_batch_tasks(data) == ["open", "open", "close", "close"]
    assert "close" in data[2:].attrs["problem_info"]


@pytest.mark.parametrize("step_count", [1, 3])
@pytest.mark.parametrize(
    "members",
    [{"task": "süß"}, {"@instruction": "süß"}, {"language_raw": np.array(["süß"], h5py.string_dtype())}],
)
def test_episode_task_overrides_the_file_task(tmp_path, members, step_count):
    tree = {"@task": "wait", "episode_0": make_episode_tree(step_count, **members), "episode_1": make_episode_tree()}
    path = write_tree(tmp_path / "data.h5", tree)
    assert read_batch_tasks(tfh5rl.open(path)) == ["süß", "wait"]
    spec = tfh5rl.EnvSpec("obs", "actions", extras={"prompt": tfh5rl.Field(source="task")})
    assert read_batch_tasks(tfh5rl.open(path, spec=spec), "prompt") == ["süß", "wait"]


def test_flat_file_takes_the_first_instruction_of_each_episode(tmp_path):
    tree = make_episode_tree(4, dones=[0, 1, 0, 1], instruction=np.array([b"a", b"b", b"c", b"d"]))
    assert read_batch_tasks(tfh5rl.open(write_tree(tmp_path / "data.h5", tree))) == ["a", "c"]


def test_stored_per_step_task_keeps_its_rows(tmp_path):
    tree = make_episode_tree(task=np.array([b"a", b"b", b"c"]))
    episode = tfh5rl.open(write_tree(tmp_path / "data.h5", tree))[0]
    assert (episode.task, episode["task"].tolist()) == ("a", [b"a", b"b", b"c"])


def test_recording_takes_tasks_from_attrs(tmp_path):
    with tfh5rl.Recorder(tmp_path / "run", attrs={"task": "wait"}) as recorder:
        for attrs in {"task": "lift"}, None:
            recorder.add_episode(np.ones((3, 2)), np.ones(2), np.ones(2), attrs=attrs)
    assert read_batch_tasks(tfh5rl.open(tmp_path / "run")) == ["lift", "wait"]


@pytest.mark.parametrize("key", ["task", "instruction"])
def test_from_episodes_accepts_one_string(key):
    data = tfh5rl.from_episodes([{"observations": np.ones((3, 2)), key: task} for task in ("push", b"pull")])
    assert data.lengths.tolist() == [3, 3]
    assert read_batch_tasks(data) == read_batch_tasks(data, key) == [episode.task for episode in data]
    assert read_batch_tasks(data) == ["push", "pull"]


def test_tasks_survive_mix_and_save(libero_directory, tmp_path):
    episode = {"observations": np.ones((2, 2), np.float32), "actions": np.ones(2), "task": "push"}
    mixture = tfh5rl.mix([tfh5rl.open(libero_directory)[1:3], tfh5rl.from_episodes([episode])])
    with pytest.warns(UserWarning, match="shares"):
        tfh5rl.save(mixture, tmp_path / "saved.h5")
    for data in mixture, tfh5rl.open(tmp_path / "saved.h5"):
        assert read_batch_tasks(data) == [episode.task for episode in data] == ["open", "close", "push"]


def test_episode_without_a_task_does_not_inherit_one_in_a_merged_file(tmp_path):
    paths = [write_tree(tmp_path / "a.h5", make_episode_tree() | {"@task": "lift"})]
    paths.append(write_tree(tmp_path / "b.h5", make_episode_tree()))
    tfh5rl.save(tfh5rl.open(paths), tmp_path / "merged.h5")
    for data in tfh5rl.open(paths), tfh5rl.open(tmp_path / "merged.h5"):
        assert [episode.task for episode in data] == ["lift", None]
        with pytest.raises(tfh5rl.DataError, match="'task' is missing"):
            read_batch_tasks(data)
        assert read_batch_tasks(data.filter(lambda episode: episode.task)) == ["lift"]
    assert "task" not in tfh5rl.open(paths[1]).spec
