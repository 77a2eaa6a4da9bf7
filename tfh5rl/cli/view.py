"""`tfh5rl view`."""

import re
from pathlib import Path

import click

from tfh5rl.cli.source import add_view_options
from tfh5rl.errors import escape_control_characters, format_suggestion
from tfh5rl.rollouts.views import Rollouts
from tfh5rl.utils.names import KeyNames


@click.command()
@add_view_options
@click.option("--output", "-o", required=True, type=click.Path(dir_okay=False), help="A .png or a .gif.")
@click.option("--episode", "-e", metavar="NUMBER|NAME", help="Draw this episode, counting from 0.")
@click.option("--key", "keys", metavar="KEY", multiple=True, help="Draw only this key of it. May be repeated.")
@click.option("--frames", type=click.IntRange(1), metavar="N", help="Max frames.  [default: 8, or 100 in a GIF]")
@click.option("--fps", type=click.FloatRange(0.1, 50), metavar="RATE", default=10, show_default=True, help="GIF speed.")
@click.option("--overwrite", is_flag=True, help="Replace the output if it exists.")
def view(
    data: Rollouts, output: str, episode: str | None, keys: KeyNames, frames: int | None, fps: float, overwrite: bool
) -> None:
    """Draw an episode's frames, actions and rewards, or all lengths and returns."""
    path = Path(output)
    suffix, options = path.suffix.lower(), {"frames": frames} if frames else {}
    if suffix not in (".png", ".gif"):
        raise click.BadParameter(f"Expected a path ending in .png or .gif, got {output!r}.", param_hint="--output")
    if episode is None and (suffix == ".gif" or keys or frames):
        raise click.UsageError("A GIF, --key and --frames are for one episode. Choose it with --episode.")
    if path.exists() and not overwrite:
        raise click.ClickException(f"{output!r} exists. Choose another path, or pass --overwrite.")
    from tfh5rl.curation import drawing

    if episode is None:
        image = drawing.draw_rollouts(data).png()
    elif suffix == ".png":
        image = drawing.draw_episode(data, _find_episode_index(data, episode), keys or None, **options).png()
    else:
        image = drawing.animate_episode(data, _find_episode_index(data, episode), keys or None, fps=fps, **options)
    path.write_bytes(image)
    click.echo(f"Wrote {escape_control_characters(output)}.")


def _find_episode_index(data: Rollouts, episode: str) -> int:
    """Return the index in `data` of `episode`, which is an index or a name."""
    if re.fullmatch(r"-?[0-9]+", episode):
        if -len(data) <= int(episode) < len(data):
            return int(episode)
        raise click.ClickException(f"There is no episode {episode}: the indices run from 0 to {len(data) - 1}.")
    names = [candidate.name for candidate in data]
    if episode not in names:
        raise click.ClickException(f"There is no episode {episode!r}. {format_suggestion(episode, names)}")
    if names.count(episode) > 1:
        indices = ", ".join(str(index) for index, name in enumerate(names) if name == episode)
        raise click.ClickException(f"Several files have an episode {episode!r}. Pass one of the indices {indices}.")
    return names.index(episode)
