import json

import h5py
import numpy as np

from tests.factories import make_counter_episodes, write_d4rl, write_minari


def get_check_errors(run_cli, *arguments):
    return json.loads(run_cli("check", "--json", *arguments, status=1))["faults"]


def test_check_succeeds_for_valid_file(run_cli, path, episodes):
    steps = sum(len(episode["actions"]) for episode in episodes)
    assert run_cli("check", path) == f"Read 8 episodes and {steps} steps: no errors.\n"


def test_check_locates_non_finite_values(run_cli, tmp_path):
    episodes = make_counter_episodes([4, 5, 6])
    episodes[1]["rewards"][[2, 4]] = np.nan, -np.inf
    episodes[2]["rewards"][0] = np.inf
    path = write_d4rl(tmp_path / "data.h5", episodes)
    actual = [
        (error["episode"], error["key"], error["problem"].split(".")[0]) for error in get_check_errors(run_cli, path)
    ]
    assert actual == [
        ("1", "rewards", "Row 2 holds NaN or infinity, as do 1 more"),
        ("2", "rewards", "Row 0 holds NaN or infinity"),
    ]
    assert "no errors" in run_cli("check", path, "--key", "observations")


def test_check_reports_all_error_types_in_one_run(run_cli, tmp_path, episodes):
    episodes[1]["actions"] = episodes[1]["actions"][:, :1]
    episodes[2]["infos/cost"][0] = np.nan
    path = write_minari(tmp_path / "data.h5", episodes, fletcher32=True)
    with h5py.File(path) as file:
        address = file["episode_3/observations/image"].id.get_chunk_info(0).byte_offset
    with path.open("r+b") as file:
        file.seek(address)
        file.write(b"damage")
    expected = {("episode_1", "actions"), ("episode_2", "infos/cost"), ("episode_3", "observations/image")}
    assert {(error["episode"], error["key"]) for error in get_check_errors(run_cli, ".")} == expected
    (tmp_path / "truncated.h5").write_bytes(path.read_bytes()[:3000])
    assert {(error["episode"], error["key"]) for error in get_check_errors(run_cli, ".")} == {*expected, (None, None)}
    assert run_cli("check", ".", status=1).endswith(": 4 errors.\n")


def test_check_reports_unreadable_file(run_cli, tmp_path):
    (tmp_path / "empty.h5").touch()
    assert get_check_errors(run_cli, "empty.h5")[0]["file"].endswith("empty.h5")


def test_check_truncates_long_report(run_cli, tmp_path):
    episodes = [episode | {"rewards": np.array([np.nan])} for episode in make_counter_episodes([1] * 60)]
    lines = run_cli("check", write_d4rl(tmp_path / "data.h5", episodes), status=1).splitlines()
    assert lines[50:] == ["... and 10 more, which --json lists.", "Read 60 episodes and 60 steps: 60 errors."]
