"""Summaries of a catalog's episodes that read no rows: as JSON values, as tables and as HTML."""

import html
from collections.abc import Iterable
from typing import Any

import numpy as np

from tfh5rl.catalog.table import Catalog
from tfh5rl.columns.base import ABSENT
from tfh5rl.columns.row_spec import RowSpec
from tfh5rl.errors import DataError, escape_control_characters
from tfh5rl.rollouts.fields import find_most_common_row_spec

type Table = list[tuple[str, ...]]

_MAX_TABLE_ROWS = 100
_MAX_CELL_LENGTH = 200


def summarize_rollouts(catalog: Catalog, episode_indices: np.ndarray, skipped: Iterable[DataError]) -> dict[str, Any]:
    """Return the counts, splits and keys of `episode_indices`, and the `skipped` errors, as JSON values."""
    lengths, terminated_count = catalog.steps[episode_indices], int(catalog.terminated[episode_indices].sum())
    files = np.unique(catalog.file_index[episode_indices]).tolist()
    length_stats = None
    if len(lengths):
        length_stats = {"min": int(lengths.min()), "median": float(np.median(lengths)), "max": int(lengths.max())}
    return {
        "layout": catalog.layout,
        "files": sum(file >= 0 for file in files),
        "episodes": len(lengths),
        "steps": int(lengths.sum()),
        "lengths": length_stats,
        "endings": {"terminated": terminated_count, "not_terminated": len(lengths) - terminated_count},
        "splits": {name: int(np.isin(episode_indices, members).sum()) for name, members in catalog.splits.items()},
        "shuffled": {catalog.files[file].name: catalog.shuffled[file] for file in files if file in catalog.shuffled},
        "skipped": [str(error) for error in skipped],
        "unserved": [dataset._asdict() for dataset in catalog.unserved],
        "keys": _summarize_keys(catalog, episode_indices),
    }


def build_overview_table(summary: dict[str, Any]) -> Table:
    """Return a (label, text) row for each non-empty entry of `summary`, except its keys."""
    lengths, endings, unserved = summary["lengths"], summary["endings"], summary["unserved"]
    rows = {
        "layout": summary["layout"],
        "files": summary["files"] > 1 and f"{summary['files']:,}",
        "episodes": f"{summary['episodes']:,}",
        "steps": f"{summary['steps']:,}",
        "lengths": lengths and f"{lengths['min']:,} to {lengths['max']:,}, median {lengths['median']:,.10g}",
        "endings": f"{endings['terminated']:,} terminated, {endings['not_terminated']:,} not",
        "splits": ", ".join(f"{name} ({count:,})" for name, count in summary["splits"].items()),
        "shuffled": summary["shuffled"] and f"{len(summary['shuffled']):,} of the files hold rows in no order",
        "skipped": summary["skipped"] and f"{len(summary['skipped']):,} files or episodes",
        "unserved": unserved and f"{sum(dataset['count'] for dataset in unserved):,} of the datasets",
    }
    return [(label, text) for label, text in rows.items() if text]


def build_key_table(keys: dict[str, dict[str, Any]], episode_count: int) -> Table:
    """Return a header and a row for each of `keys`, which summarize `episode_count` episodes."""
    table: Table = [("key", "role", "shape", "dtype", "storage", "")]
    for name, key in keys.items():
        details = ["with final row"] if key["final_row"] else []
        details += [f"in {key['episodes']:,} of {episode_count:,} episodes"] if key["episodes"] < episode_count else []
        for variant in key.get("variants", ()):
            details.append(f"{tuple(variant['shape'])} {variant['dtype']} in {variant['episodes']:,}")
        table.append((name, key["role"], str(tuple(key["shape"])), key["dtype"], key["storage"], ", ".join(details)))
    return table


def build_unserved_table(datasets: list[dict[str, Any]]) -> Table:
    """Return a header and a row for each of the first unserved `datasets`."""
    rows: Table = [(dataset["path"], f"{dataset['count']:,}", dataset["reason"]) for dataset in datasets]
    return [("unserved dataset", "count", "reason"), *_truncate_table(rows)]


def _truncate_table(table: Table) -> Table:
    """Return the first rows of `table`, and a row that counts the others if there are any."""
    if len(table) <= _MAX_TABLE_ROWS:
        return table
    return [*table[:_MAX_TABLE_ROWS], (f"and {len(table) - _MAX_TABLE_ROWS:,} more", *[""] * (len(table[0]) - 1))]


def format_cell(text: str) -> str:
    """Return `text`, which may come from a file, truncated and with its control characters escaped."""
    return escape_control_characters(text[:_MAX_CELL_LENGTH]) + ("..." if len(text) > _MAX_CELL_LENGTH else "")


def render_rollouts_html(catalog: Catalog, episode_indices: np.ndarray, skipped: Iterable[DataError]) -> str:
    """Return the summary of `episode_indices` and the `skipped` errors as HTML, for notebooks."""
    summary = summarize_rollouts(catalog, episode_indices, skipped)
    return _render_html("Rollouts", build_overview_table(summary), summary["keys"], len(episode_indices))


def render_episode_html(catalog: Catalog, episode: int) -> str:
    """Return the summary of the episode at index `episode` as HTML, for notebooks."""
    rows: Table = [("file", file_name)] if (file_name := catalog.get_file_name(episode)) else []
    rows.append(("steps", f"{catalog.steps[episode]:,}"))
    rows.append(("ending", "terminated" if catalog.terminated[episode] else "not terminated"))
    try:
        rows += [(f"attrs[{name!r}]", str(value)) for name, value in catalog.read_attrs(episode).items()]
    except DataError as error:  # The file may be closed, but the other rows need no file access.
        rows.append(("attrs", error.problem))
    keys = _summarize_keys(catalog, np.array([episode]))
    return _render_html(f"Episode {catalog.names[episode]}", rows, keys, 1)


def _summarize_keys(catalog: Catalog, episode_indices: np.ndarray) -> dict[str, dict[str, Any]]:
    """Return the role, most frequent row spec and storage of each key in `episode_indices`.

    `episodes` counts the episodes that have the key, and `final_row` those that have a row after the last step. If
    their row specs differ, `variants` lists them all, the most frequent first.
    """
    spec, keys = catalog.spec, {}
    roles = dict.fromkeys(spec.observation_names, "observation") | dict.fromkeys(spec.action_names, "action")
    roles |= {spec.reward_name: "reward"} if spec.reward_name else {}
    for name in dict.fromkeys([*roles, *catalog.columns]):
        column = catalog.columns[name]
        spec_index = find_most_common_row_spec(column, episode_indices)
        if spec_index != ABSENT and name not in ("origin/episode", "origin/step"):
            members = episode_indices[column.row_spec_index[episode_indices] != ABSENT]
            counts = np.bincount(spec_indices := column.row_spec_index[members])
            keys[name] = {
                "role": roles.get(name, "extra"),
                **_summarize_row_spec(column.row_specs[spec_index]),
                "storage": column.describe_storage(int(members[np.argmax(spec_indices == spec_index)])),
                "episodes": len(members),
                "final_row": int((column.lengths[members] > catalog.steps[members]).sum()),
            }
            if (variant_count := np.count_nonzero(counts)) > 1:
                keys[name]["variants"] = [
                    _summarize_row_spec(column.row_specs[index]) | {"episodes": int(counts[index])}
                    for index in np.argsort(-counts, kind="stable")[:variant_count]
                ]
    return keys


def _summarize_row_spec(row_spec: RowSpec) -> dict[str, Any]:
    return {"shape": list(row_spec.shape), "dtype": "text" if row_spec.dtype.kind in "OSU" else row_spec.dtype.name}


def _render_html(title: str, overview: Table, keys: dict[str, dict[str, Any]], episode_count: int) -> str:
    header, *rows = build_key_table(keys, episode_count)
    key_rows = _render_rows([header], "th") + _render_rows(rows)
    # The classes stop MathJax from typesetting a name that contains dollar signs.
    heading = f'<div class="tex2jax_ignore mathjax_ignore"><strong>{html.escape(format_cell(title))}</strong>'
    return f"{heading}<table>{_render_rows(overview)}</table><table>{key_rows}</table></div>"


def _render_rows(table: Table, tag: str = "td") -> str:
    template = f'<{tag} style="text-align:left">{{}}</{tag}>'
    rows = ("".join(template.format(html.escape(format_cell(cell))) for cell in row) for row in _truncate_table(table))
    return "".join(f"<tr>{row}</tr>" for row in rows)
