"""The `tfh5rl` command. It never imports TensorFlow, and each command imports only what it needs."""

import warnings
from typing import Any

import click

import tfh5rl
from tfh5rl.cli import check, convert, inspect, stats, view
from tfh5rl.errors import DataError, escape_control_characters


class _CommandGroup(click.Group):
    """A command group that prints each error and warning as one line, without a traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings(action="default", category=UserWarning):
            warnings.showwarning = lambda message, *_, **__: click.echo(
                f"Warning: {escape_control_characters(str(message))}", err=True
            )
            try:
                return super().invoke(ctx)
            except BrokenPipeError:
                raise  # click handles this error without a message.
            except (DataError, ValueError, TypeError, OSError, ImportError, MemoryError) as error:
                raise click.ClickException(escape_control_characters(str(error) or type(error).__name__)) from error


@click.group(
    cls=_CommandGroup,
    commands=[inspect.inspect, check.check, stats.stats, convert.convert, view.view],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(tfh5rl.__version__, prog_name="tfh5rl")
def main() -> None:
    """Inspect, check and convert HDF5 rollouts. A PATH is a file, a directory, a glob or a URL."""
