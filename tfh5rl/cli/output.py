"""Text and JSON output of the commands."""

import json
from typing import Any

import click

from tfh5rl.rollouts.summary import Table, format_cell

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def echo_json(value: Any) -> None:
    """Print `value` as indented JSON."""
    click.echo(json.dumps(value, indent=2))


def echo_table(table: Table, has_header: bool = True) -> None:
    """Print `table` in aligned columns, with the first row in bold if `has_header`."""
    cells = [[format_cell(cell) for cell in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for index, row in enumerate(cells):
        text = "  ".join(map(str.ljust, row, widths, strict=True)).rstrip()
        click.echo(click.style(text, bold=True) if has_header and not index else text)


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the singular or plural."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(episode_count: int, step_count: int) -> str:
    """Return a phrase such as "1 episode and 20 steps"."""
    return f"{format_count(episode_count, 'episode')} and {format_count(step_count, 'step')}"
