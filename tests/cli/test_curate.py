import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import make_counter_episodes, write_minari


@pytest.fixture
def counter_path(tmp_path):
    episodes = [
        episode | {"terminated": index % 2 == 0} for index, episode in enumerate(make_counter_episodes([6] * 10))
    ]
    return write_minari(tmp_path / "counter.h5", episodes)


def read_actions(path):
    with tfh5rl.open(path) as data:
        return [episode["actions"].tolist() for episode in data]


def test_stats_prints_each_component(run_cli, path, episodes):
    table = {line.split()[0]: line.split()[1:] for line in run_cli("stats", path, "--episodes", ":4").splitlines()}
    values = np.concatenate([episode["actions"][:, 1] for episode in episodes[:4]])
    expected = [values.mean(), values.std(), *np.quantile(values, [0, 0.01, 0.99, 1])]
    assert table.pop("key") == ["mean", "std", "min", "q01", "q99", "max"]
    assert list(table)[2:] == ["observations/state[2]", "actions[0]", "actions[1]", "rewards"]
    np.testing.assert_allclose(np.array(table["actions[1]"], float), expected, rtol=1e-3)


def test_stats_json_round_trips(run_cli, path, tmp_path):
    (tmp_path / "stats.json").write_text(run_cli("stats", path, "--json", "--key", "observations/image"))
    assert tfh5rl.Stats.load("stats.json") == tfh5rl.stats(tfh5rl.open(path), "observations/image")


def test_convert_filters_before_cleaning(run_cli, counter_path):
    options = "--episodes 1:5 --terminated --drop-first 1 --drop-last 1 --subsample 2"
    assert run_cli("convert", counter_path, "-o", "out", *options.split()) == "Wrote 2 episodes and 4 steps to out.\n"
    assert read_actions("out") == [[2001, 2003], [4001, 4003]]


def test_convert_keeps_successful_episodes(run_cli, counter_path):
    with h5py.File(counter_path, "a") as file:
        for index, episode in enumerate(file.values()):
            episode.attrs["success"] = index in (3, 4)
    run_cli("convert", counter_path, "-o", "out", "--successful", "--max-length", 1, "--to", "minari")
    assert read_actions("out") == [[3000], [4000]]
    assert tfh5rl.open("out").layout == "minari"


def test_convert_merges_shuffles_and_holds_out_whole_episodes(run_cli, counter_path, tmp_path):
    extra_path = write_minari(tmp_path / "extra.h5", make_counter_episodes([1, 2]))
    for output in "train", "repeat":
        run_cli(
            "convert",
            counter_path,
            extra_path,
            "-o",
            output,
            "--holdout",
            0.25,
            f"{output}-valid",
            "--shuffle",
            "--seed",
            1,
        )
    train_actions, holdout_actions = read_actions("train"), read_actions("train-valid")
    assert (len(train_actions), len(holdout_actions)) == (9, 3)
    assert sorted(train_actions + holdout_actions) == sorted(read_actions([counter_path, extra_path]))
    assert sorted(train_actions) != train_actions == read_actions("repeat")


def test_convert_splits_by_size(run_cli, tmp_path):
    episodes = make_counter_episodes([5000] * 6)
    run_cli("convert", write_minari(tmp_path / "long.h5", episodes), "-o", "out", "--max-bytes", "200kB")
    sizes = [file.stat().st_size for file in (tmp_path / "out").iterdir()]
    assert len(sizes) > 1
    assert max(sizes) <= 200_000
    assert read_actions("out") == read_actions("long.h5")


def test_convert_requires_overwrite_flag_and_separate_holdout_path(run_cli, counter_path):
    run_cli("convert", counter_path, "-o", "out")
    assert "--overwrite" in run_cli("convert", "out", "-o", "out", "--holdout", 0.5, "holdout", status=1)
    assert "overlaps --output" in run_cli(
        "convert", counter_path, "-o", "out", "--holdout", 0.5, "out/holdout", "--overwrite", status=2
    )
    assert "source" in run_cli("convert", "out", "-o", "new", "--holdout", 0.5, "out", "--overwrite", status=2)
    assert read_actions("out") == read_actions(counter_path)
    run_cli("convert", "out", "-o", "out", "--holdout", 0.2, "holdout", "--overwrite")
    assert sorted(read_actions("out") + read_actions("holdout")) == read_actions(counter_path)


def test_convert_in_place_keeps_compound_array_and_text_datasets(run_cli, counter_path):
    with h5py.File(counter_path, "a") as file:
        for episode in file.values():
            episode["pose"] = np.array([(step, -step) for step in range(6)], [("x", "f4"), ("y", "i2")])
            episode.create_dataset("force", (6,), np.dtype("(2,)f4"))[...] = np.arange(12).reshape(6, 2)
            episode["instruction"] = "open the drawer"
    run_cli("convert", counter_path, "-o", counter_path, "--overwrite")
    saved = tfh5rl.open(counter_path)
    assert (saved.layout, saved[9].attrs["instruction"]) == ("tfh5rl", "open the drawer")
    assert (saved[9]["pose/x"][5], saved[9]["pose/y"][5], saved[9]["force"][5].tolist()) == (5, -5, [10, 11])


def test_convert_in_place_writes_nothing_if_either_output_would_lose_data(run_cli, counter_path, tmp_path):
    holdout = tfh5rl.open(counter_path).split(0.8, 0)[1]
    names = [episode.name for episode in holdout]
    holdout.close()
    with h5py.File(counter_path, "a") as file:
        for width, name in enumerate(names, 1):
            file[f"{name}/contacts"] = np.ones((6, width))
    expected = counter_path.read_bytes()
    assert "'contacts'" in run_cli(
        "convert", counter_path, "-o", counter_path, "--overwrite", "--holdout", 0.2, "holdout", status=1
    )
    assert counter_path.read_bytes() == expected
    assert not (tmp_path / "holdout").exists()


def test_stats_stores_scaling_options(run_cli, path, tmp_path):
    options = "--method range --method observations=quantile --exclude actions=0,-1 --min-spread 0.5 --json"
    (tmp_path / "stats.json").write_text(run_cli("stats", path, *options.split()))
    methods = {"observations": "quantile", "actions": "range", "rewards": "range"}
    assert tfh5rl.Stats.load("stats.json") == tfh5rl.stats(tfh5rl.open(path), None, methods, {"actions": [0, -1]}, 0.5)


@pytest.mark.parametrize(
    ("option", "status", "message"),
    [
        ("--method=minmax", 2, "'quantile'"),
        ("--exclude=6", 2, "KEY=INDICES"),
        ("--exclude=actions=x", 2, "not a valid integer"),
        ("--exclude=actions=6", 1, "2 components"),
        ("--method=action=std", 1, "'action'"),
    ],
)
def test_stats_rejects_invalid_scaling_options(run_cli, path, option, status, message):
    assert message in run_cli("stats", path, option, status=status)
