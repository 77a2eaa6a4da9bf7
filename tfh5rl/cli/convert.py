"""`tfh5rl convert`."""

import os
from pathlib import Path
from typing import Any

import click

import tfh5rl
from tfh5rl.cli.output import format_size
from tfh5rl.cli.source import add_view_options
from tfh5rl.errors import escape_control_characters
from tfh5rl.export.exporter import SaveOptions
from tfh5rl.export.saving import save_all
from tfh5rl.rollouts.views import Rollouts

_COUNT, _POSITIVE, _PATH = click.IntRange(0), click.IntRange(1), click.Path()
_FRACTION = click.FloatRange(0, 1, min_open=True, max_open=True)


@click.command()
@add_view_options
@click.option("--output", "-o", required=True, type=_PATH, help="The output path.")
@click.option(
    "--to", metavar="LAYOUT", default="tfh5rl", show_default=True, help="Or lerobot, robomimic, minari, d3rlpy."
)
@click.option("--drop-first", type=_COUNT, metavar="N", default=0, help="Drop each episode's first N steps.")
@click.option("--drop-last", type=_COUNT, metavar="N", default=0, help="Then drop its last N steps.")
@click.option("--subsample", type=_POSITIVE, metavar="N", default=1, help="Then keep every Nth, summing the rewards.")
@click.option("--reduce", multiple=True, metavar="KEY=NAME", help="Subsample by first, last, sum, mean, min or max.")
@click.option("--max-length", type=_POSITIVE, metavar="N", help="Then truncate it after N steps.")
@click.option("--min-length", type=_POSITIVE, metavar="N", default=1, help="Then drop it if it has fewer than N.")
@click.option("--holdout", type=(_FRACTION, _PATH), metavar="SHARE PATH", help="Write SHARE of episodes to PATH.")
@click.option("--shuffle", is_flag=True, help="Shuffle whole episodes.")
@click.option("--shuffle-steps", is_flag=True, help="Shuffle rows, for loaders that read them in order.")
@click.option("--seed", type=_COUNT, metavar="N", default=0, show_default=True, help="For --holdout and --shuffle.")
@click.option("--max-bytes", metavar="SIZE", help="Split into files of at most this size, such as 500MB.")
@click.option("--compression", metavar="NAME", help="Such as gzip or lzf. The default is none, which reads fastest.")
@click.option(
    "--images", metavar="FORM", help="keep, raw, jpeg, png or video. The default is keep, or LeRobot's video."
)
@click.option("--fps", type=_POSITIVE, metavar="N", help="For LeRobot, the number of steps a second.")
@click.option("--overwrite", is_flag=True, help="Replace the output. A source is replaced only if nothing is lost.")
def convert(data: Rollouts, output: str, to: str, holdout: tuple[float, str] | None, **options: Any) -> None:
    """Merge, filter, clean, shuffle, split and repack rollouts into new files."""
    save_options = {name: options.pop(name) for name in ("shuffle", "seed", "max_bytes", "overwrite")}
    save_options["options"] = SaveOptions(*map(options.pop, SaveOptions._fields))
    if options.pop("shuffle_steps"):
        save_options["shuffle"] = "steps"
    if invalid := [pair for pair in options["reduce"] if "=" not in pair]:
        raise click.BadParameter(f"{invalid[0]!r} must be KEY=NAME, such as actions=sum.", param_hint="--reduce")
    options["reduce"] = dict(pair.rsplit("=", 1) for pair in options["reduce"])
    parts = {output: tfh5rl.clean(data, **options)}
    if holdout:
        fraction, holdout_path = holdout
        real_paths = [os.path.realpath(path) for path in (output, holdout_path)]
        if os.path.commonpath(real_paths) in real_paths:
            raise click.BadParameter(f"{holdout_path!r} overlaps --output. Use separate paths.", param_hint="--holdout")
        training, validation = parts[output].split(1 - fraction, save_options["seed"])
        parts = {holdout_path: validation, output: training}  # The output is last, since it may replace the source.
        if any(Path(os.path.realpath(file.name)).is_relative_to(real_paths[1]) for file in data._catalog.files):
            raise click.BadParameter(f"{holdout_path!r} holds a source. Use another path.", param_hint="--holdout")
    for path in parts:
        if os.path.lexists(path) and not save_options["overwrite"]:
            raise click.ClickException(f"{path!r} exists. Choose another path, or pass --overwrite.")
    save_all([(part, path) for path, part in parts.items()], to, **save_options)
    for path, part in parts.items():
        click.echo(f"Wrote {format_size(len(part), int(part.lengths.sum()))} to {escape_control_characters(path)}.")
