"""`tfh5rl check`."""

import contextlib
import warnings

import click

from tfh5rl.cli.output import echo_json, format_count, format_size, json_option
from tfh5rl.cli.source import OpenArguments, add_source_options
from tfh5rl.errors import DataError

_MAX_PRINTED_ERRORS = 50


@click.command()
@add_source_options
@click.option("--key", "keys", metavar="KEY", multiple=True, help="Check only this key. May be repeated.")
@json_option
def check(source: OpenArguments, keys: tuple[str, ...], as_json: bool) -> None:
    """Read all rows, and report errors and non-finite values.

    The exit status is 1 if there are any.
    """
    from tfh5rl.curation.checking import find_errors

    episode_count, step_count, data = 0, 0, None
    try:
        data = source.open(on_error="raise")
    except DataError as error:  # Skipping also finds the other errors, but costs an extra pass.
        errors = [error]
        with contextlib.suppress(DataError), warnings.catch_warnings(action="ignore"):
            data = source.open(on_error="skip")
    if data is not None:
        episode_count, step_count, errors = len(data), int(data.lengths.sum()), find_errors(data, keys or None)
    if as_json:
        records = [{name: getattr(error, name) for name in ("file", "episode", "key", "problem")} for error in errors]
        echo_json({"episodes": episode_count, "steps": step_count, "faults": records})
    else:
        for message in map(str, errors[:_MAX_PRINTED_ERRORS]):
            click.echo(message)
        if len(errors) > _MAX_PRINTED_ERRORS:
            click.echo(f"... and {len(errors) - _MAX_PRINTED_ERRORS:,} more, which --json lists.")
        result = format_count(len(errors), "error") if errors else "no errors"
        click.echo(f"Read {format_size(episode_count, step_count)}: {result}.")
    click.get_current_context().exit(1 if errors else 0)
