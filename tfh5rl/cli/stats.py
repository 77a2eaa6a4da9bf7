"""`tfh5rl stats`."""

from typing import Any, get_args

import click
import numpy as np

import tfh5rl
from tfh5rl.cli.output import echo_json, echo_table, json_option
from tfh5rl.cli.source import add_view_options
from tfh5rl.curation.key_scaling import Method, expand_option
from tfh5rl.curation.row_statistics import RowSource
from tfh5rl.rollouts.summary import Table
from tfh5rl.rollouts.views import Rollouts

_STATISTIC_NAMES = ("mean", "std", "min", "q01", "q99", "max")
_MAX_COMPONENTS = 32


def _parse_methods(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    """Return the methods in `values` by key, with the default under the empty name."""
    choice, entries = click.Choice(get_args(Method.__value__)), (value.rpartition("=") for value in values)
    return {key: choice.convert(method, parameter, context) for key, _, method in entries}


def _parse_exclusions(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, Any]:
    """Return the component indices in `values` by key."""
    exclusions: dict[str, list[int]] = {}
    for value in values:
        key, _, indices = value.rpartition("=")
        if not key:
            raise click.BadParameter(f"Expected KEY=INDICES, such as actions=6,13, got {value!r}.")
        exclusions.setdefault(key, []).extend(click.INT(index, parameter, context) for index in indices.split(","))
    return exclusions


@click.command()
@add_view_options
@click.option("--key", "keys", metavar="KEY", multiple=True, help="Measure only this key. Images must be named.")
@click.option(
    "--method",
    "methods",
    metavar="[KEY=]METHOD",
    multiple=True,
    callback=_parse_methods,
    help="Scale by std (the default), range or quantile.",
)
@click.option(
    "--exclude",
    metavar="KEY=INDICES",
    multiple=True,
    callback=_parse_exclusions,
    help="Leave these components unscaled, as in actions=6,13.",
)
@click.option(
    "--min-spread",
    type=click.FloatRange(min=0),
    default=1e-4,
    show_default=True,
    help="Only centre a component with a smaller spread.",
)
@json_option
def stats(
    data: Rollouts,
    keys: tuple[str, ...],
    methods: dict[str, Method],
    exclude: dict[str, list[int]],
    min_spread: float,
    as_json: bool,
) -> None:
    """Print each component's mean, standard deviation, range and quantiles.

    tfh5rl.Stats.load reads the output of --json, which also stores --method, --exclude and --min-spread.
    """
    default_method = methods.pop("", "std")
    measured_keys = list(RowSource(data).select_fields(keys or None))
    methods = dict.fromkeys(measured_keys, default_method) | expand_option("--method", methods, measured_keys)
    statistics = tfh5rl.stats(data, keys or None, methods, exclude, min_spread)
    if not statistics:
        raise click.ClickException("There are only images and text. Name an image with --key.")
    if as_json:
        echo_json(statistics.to_dict())
        return
    table: Table = [("key", *(f"{name:>10}" for name in _STATISTIC_NAMES))]
    for key in statistics:
        values = np.stack([getattr(statistics[key], statistic) for statistic in _STATISTIC_NAMES], axis=-1)
        for row_count, index in enumerate(np.ndindex(values.shape[:-1])):
            if row_count == _MAX_COMPONENTS:
                table.append((f"and {values[..., 0].size - row_count:,} more", *[""] * len(_STATISTIC_NAMES)))
                break
            table.append((f"{key}{list(index) or ''}", *(f"{value:10.4g}" for value in values[index])))
    echo_table(table)
