import h5py
import numpy as np
import pytest

import tfh5rl
from tests.factories import assert_batches_equal
from tfh5rl import DataError, EnvSpec, Field
from tfh5rl.native.bulk_writer import COMPRESSIONS, EpisodeToWrite, write_episodes

SPEC = EnvSpec({"obs/eye": Field(channel_axis=0)}, {"act": Field(low=[-1, 0], high=1)}, "gain")


@pytest.mark.parametrize("compression", [None, *COMPRESSIONS])
def test_arbitrary_columns_round_trip(tmp_path, compression):
    rng, lengths = np.random.default_rng(0), [3, 700, 1]
    columns = [
        {
            "obs/eye": rng.integers(4, size=(steps + (steps > 1), 3, 50, 50), dtype=np.uint8),
            "act": rng.random((steps, 2)),
            "gain": rng.random(steps, np.float32),
        }
        for steps in lengths
    ]
    columns[0]["tfh5rl/words"] = np.array([b"up", b"", "gö".encode()], object)
    episodes = [
        EpisodeToWrite(columns[0], True, [1], "first", {"seed": np.int64(4)}),
        EpisodeToWrite({key: iter(np.array_split(rows, 3)) for key, rows in columns[1].items()}),
        EpisodeToWrite(columns[2], name="last"),
    ]
    write_episodes(tmp_path / "a.h5", iter(episodes), lengths, SPEC, {"by": "test"}, {"valid": [1]}, compression)
    data = tfh5rl.open(tmp_path)
    for episode, expected in zip(data, columns, strict=True):
        assert_batches_equal({key: episode[key] for key in episode if not key.startswith("origin")}, expected)
    assert [(episode.name, episode.terminated, episode.goals.tolist(), episode.attrs) for episode in data] == [
        ("first", True, [1], {"seed": 4}),
        ("1", False, [], {}),
        ("last", False, [], {}),
    ]
    assert (data.attrs, data.subset("valid").lengths.tolist(), data.spec.names) == ({"by": "test"}, [700], SPEC.names)
    assert data.spec["act"] == Field((2,), "float64", low=[-1, 0], high=1)
    with h5py.File(tmp_path / "a.h5") as file:
        np.testing.assert_array_equal(file["obs/eye"][:4], columns[0]["obs/eye"])
    assert ((tmp_path / "a.h5").stat().st_size < 700 * 7500 * 0.9) == bool(compression)


@pytest.mark.parametrize("second", [np.zeros(4), np.zeros((2, 2)), np.zeros(2, np.float32)])
def test_failed_write_preserves_existing_file(tmp_path, second):
    (tmp_path / "a.h5").write_text("old")
    episodes = [EpisodeToWrite({"act": rows}) for rows in (np.zeros(2), second)]
    with pytest.raises(DataError, match="episode '1', key 'act'"):
        write_episodes(tmp_path / "a.h5", episodes, [2, 2], SPEC)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
