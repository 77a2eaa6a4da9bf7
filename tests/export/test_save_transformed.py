"""Saving transformed views, per-episode keys and tasks."""

import io
import json
import warnings

import h5py
import numpy as np
import pytest
from PIL import Image

import tfh5rl
from tfh5rl.export import episode_reader, memoized_transforms

FRAMES = np.random.default_rng(0).integers(0, 256, (31, 8, 10, 3), np.uint8)


def make_data():
    return tfh5rl.from_episodes(
        {"observations": FRAMES[: steps + 1], "actions": np.ones((steps, 1)), "rewards": np.ones(steps)}
        for steps in (30, 4, 17)
    )


def save_and_open(data, target, **options):
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        tfh5rl.save(data, target, **options)
    return tfh5rl.open(target)


@pytest.mark.parametrize("layout", ["tfh5rl", "minari", "d3rlpy"])
def test_saved_rows_equal_transformed_view(tmp_path, layout):
    view = make_data().transform(lambda rows: {"observations": rows["observations"][:, 1:, ::-1]}, "observations")
    for episode, expected in zip(save_and_open(view, tmp_path / "out.h5", layout=layout), view, strict=True):
        row_count = len(expected) + (layout != "d3rlpy")
        np.testing.assert_array_equal(episode["observations"], expected["observations"][:row_count], strict=True)
        np.testing.assert_array_equal(episode["observations"], FRAMES[:row_count, 1:, ::-1])


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    "derive_view",
    [lambda view: view, lambda view: tfh5rl.mix([view, view[1:]]), lambda view: tfh5rl.clean(view, subsample=2)],
    ids=["direct", "mix", "clean"],
)
def test_random_transform_saves_consistent_rows(tmp_path, monkeypatch, is_streamed, derive_view):
    if is_streamed:
        monkeypatch.setattr(episode_reader, "_BATCH_BYTES", 2000)
        monkeypatch.setattr(memoized_transforms, "_BLOCK_BYTES", 1300)
        monkeypatch.setattr(memoized_transforms, "_MEMORY_BYTES", 3000)
    rng = np.random.default_rng(0)

    def flip_randomly(rows):
        is_flipped, frames = rng.random(len(rows["actions"])) < 0.5, rows["observations"]
        frames = np.where(is_flipped[:, None, None, None], frames[:, :, ::-1], frames)
        return {"observations": frames, "actions": np.where(is_flipped[:, None], -1, 1) * rows["actions"]}

    view = make_data().transform(flip_randomly, ["observations", "actions"])
    view = view.transform(lambda rows: {"corner": rows["observations"][:, 0, 0]}, "observations")
    saved, signs = save_and_open(derive_view(view), tmp_path / "out.h5"), set()
    for episode, source in zip(saved, derive_view(make_data()), strict=True):
        frames, is_flipped = source["observations"][:-1], episode["actions"][:, :, None, None] < 0
        np.testing.assert_array_equal(episode["observations"][:-1], np.where(is_flipped, frames[:, :, ::-1], frames))
        np.testing.assert_array_equal(episode["corner"], episode["observations"][:, 0, 0])
        signs.update(episode["actions"].ravel())
    assert signs == {-1, 1}


def test_transformed_jpeg_frames_are_saved_without_loss(tmp_path):
    streams = [io.BytesIO() for _ in range(5)]
    for frame, stream in zip(FRAMES, streams, strict=False):
        Image.fromarray(frame).save(stream, "JPEG")
    with h5py.File(tmp_path / "run.hdf5", "w") as file:
        file["images/front"] = np.array([stream.getvalue() for stream in streams])
        file["commands/turn"], file["collision"] = np.zeros(5), np.zeros(5, bool)
    view = tfh5rl.open(tmp_path / "run.hdf5").transform(lambda rows: {k: ~v for k, v in rows.items()}, "images")
    expected = 255 - np.stack([Image.open(stream) for stream in streams])
    np.testing.assert_array_equal(save_and_open(view, tmp_path / "out.h5")[0]["images/front"], expected, strict=True)


def test_per_episode_keys_survive(tmp_path):
    view = make_data().assign("embedding", lambda episode: [len(episode), 1.5], per="episode")
    view = view.assign("task", lambda episode: f"walk {len(episode)}", per="episode")
    view = view.transform(lambda rows: {"observations": ~rows["observations"]}, "observations")
    saved, tasks = save_and_open(view, tmp_path / "out.h5"), ["walk 30", "walk 4", "walk 17"]
    assert [episode["embedding"].tolist() for episode in saved] == [[30, 1.5], [4, 1.5], [17, 1.5]]
    assert [episode.task for episode in saved] == tasks
    assert next(iter(tfh5rl.numpy.windows(saved, 3, keys="embedding", batch_size=4)))["embedding"].shape == (4, 2)
    with pytest.warns(UserWarning, match="Per-episode keys are repeated at every step.*embedding"):
        tfh5rl.save(view, tmp_path / "minari", layout="minari")
    assert [episode.task for episode in tfh5rl.open(tmp_path / "minari")] == tasks


@pytest.mark.parametrize("layout", ["tfh5rl", "minari", "d3rlpy"])
@pytest.mark.parametrize("is_libero", [False, True])
def test_file_level_task_survives(tmp_path, layout, is_libero):
    tasks, paths = ["open the drawer", "close the drawer"], [tmp_path / "a.hdf5", tmp_path / "b.hdf5"]
    for task, path in zip(tasks, paths, strict=True):
        with h5py.File(path, "w") as file:
            for name in ("obs/ee_pos", "actions"):
                file[f"data/demo_0/{name}"] = np.arange(12.0).reshape(4, 3)
            if is_libero:
                file["data"].attrs["problem_info"] = json.dumps({"language_instruction": task})
                file["data"].attrs["bddl_file_name"] = "task.bddl"
            else:
                file.attrs["instruction"] = task
    view = tfh5rl.open(paths).transform(lambda rows: {"actions": -rows["actions"]}, "actions")
    assert [episode.task for episode in view] == tasks
    assert [episode.task for episode in save_and_open(view, tmp_path / "out.h5", layout=layout)] == tasks
