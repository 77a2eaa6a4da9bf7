"""The JSON and HTML summaries of rollouts."""

import json
from html.parser import HTMLParser

import h5py
import numpy as np

import tfh5rl
from tests.factories import make_counter_episodes, write_minari
from tfh5rl.rollouts.summary import summarize_rollouts


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, text):
        self.texts.append(text)


def test_summary_describes_only_selected_episodes():
    episodes = make_counter_episodes([1, 2, 5]) + make_counter_episodes([9], final=False, terminated=True)
    episodes[3]["instruction"] = ["text"] * 9
    view = tfh5rl.from_episodes(episodes)[1:]
    summary = json.loads(json.dumps(summarize_rollouts(view._catalog, view._episode_indices, view.skipped)))
    assert (summary["episodes"], summary["steps"], summary["files"]) == (3, 16, 0)
    assert summary["lengths"] == {"min": 2, "median": 5, "max": 9}
    assert summary["endings"] == {"terminated": 1, "not_terminated": 2}
    assert {name: tuple(key.values()) for name, key in summary["keys"].items()} == {
        "observations": ("observation", [1], "float32", "in memory", 3, 2),
        "actions": ("action", [], "int64", "in memory", 3, 0),
        "rewards": ("reward", [], "float32", "in memory", 3, 0),
        "instruction": ("extra", [], "text", "in memory", 1, 0),
        "task": ("extra", [], "text", "one value per episode", 1, 0),
    }


def test_html_escapes_names_from_file(tmp_path):
    name = '<img src=x onerror="alert(1)">'
    path = write_minari(tmp_path / "<b>.h5", [episode | {name: np.zeros(3)} for episode in make_counter_episodes([3])])
    with h5py.File(path, "a") as file:
        file["episode_0"].attrs["<i>"] = "<script>\x1b" + "x" * 10_000
    data = tfh5rl.open(path)
    for document in ParsedHtml(data._repr_html_()), ParsedHtml(data[0]._repr_html_()):
        assert document.tags == {"div", "strong", "table", "tr", "th", "td"}
        assert name in document.texts
    assert any(text.startswith("<script>\\x1b") and len(text) < 300 for text in document.texts)


def test_html_renders_empty_view_and_closed_file(tmp_path):
    with tfh5rl.open(write_minari(tmp_path / "data.h5", make_counter_episodes([3, 1234]))) as data:
        assert ParsedHtml(data[:0]._repr_html_()).texts[3:7] == ["episodes", "0", "steps", "0"]
    assert {"Episode episode_1", "1,234", "not terminated"} <= set(ParsedHtml(data[1]._repr_html_()).texts)


def test_html_truncates_key_table():
    data = tfh5rl.from_episodes([{"observations": {str(number): [0] for number in range(130)}}])
    assert ParsedHtml(data._repr_html_()).texts[-1] == "and 30 more"
