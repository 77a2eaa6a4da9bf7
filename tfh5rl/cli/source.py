"""The command-line options that open and select rollouts."""

import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import click

import tfh5rl
from tfh5rl.rollouts.views import Rollouts

type Command = Callable[..., None]


@dataclasses.dataclass
class OpenArguments:
    """The arguments for `tfh5rl.open`. `options` holds only those that the user passed."""

    paths: str | list[str]
    options: dict[str, Any]

    def open(self, **overrides: Any) -> Rollouts:
        """Open the rollouts with `overrides` applied to `options`. They are closed when the command ends."""
        return click.get_current_context().with_resource(tfh5rl.open(self.paths, **self.options | overrides))


def add_source_options(command: Command) -> Command:
    """Add the paths and the options of `open` to `command`, which receives them as one `OpenArguments`."""

    @click.argument("paths", metavar="PATH...", nargs=-1, required=True)
    @click.option("--layout", metavar="NAME", help="Read with this layout, instead of detecting it for each file.")
    @click.option("--observation", "observations", metavar="KEY", multiple=True, help="A key that is an observation.")
    @click.option("--action", "actions", metavar="KEY", multiple=True, help="A key that is an action.")
    @click.option("--reward", metavar="KEY", help="The reward's key. Any of these three replaces all inferred roles.")
    @click.option("--terminated-key", metavar="KEY", help="The key whose last row flags a terminated episode.")
    @click.option("--never-terminated", is_flag=True, help="Mark no episode as terminated.")
    @click.option("--episode-length", metavar="STEPS", type=click.IntRange(1), help="Cut unflagged flat arrays.")
    @click.option("--float-dtype", type=click.Choice(["float16", "float32", "float64"]), help="Cast all float keys.")
    @click.option("--skip-bad", is_flag=True, help="Skip invalid files and episodes.")
    @click.option("--memory", metavar="SIZE", help="The budget for decoded rows.  [default: 2GiB]")
    @click.option("--storage-option", "storage", metavar="NAME=VALUE", multiple=True, help="For URLs, as in anon=true.")
    @functools.wraps(command)
    def run_with_source(paths: tuple[str, ...], skip_bad: bool, storage: tuple[str, ...], **arguments: Any) -> None:
        roles = [arguments.pop(role) for role in ("observations", "actions", "reward")]
        terminated_key, never_terminated = arguments.pop("terminated_key"), arguments.pop("never_terminated")
        if never_terminated and terminated_key is not None:
            raise click.UsageError("--terminated-key and --never-terminated are mutually exclusive. Pass one.")
        options = {
            "layout": arguments.pop("layout"),
            "spec": tfh5rl.EnvSpec(*roles) if any(roles) else None,
            "on_error": "skip" if skip_bad else None,
            "terminated": False if never_terminated else terminated_key,
            "episode_length": arguments.pop("episode_length"),
            "float_dtype": arguments.pop("float_dtype"),
            "memory": arguments.pop("memory"),
            "storage_options": dict(map(_parse_storage_option, storage)) or None,
        }
        options = {name: value for name, value in options.items() if value is not None}
        command(OpenArguments(paths[0] if len(paths) == 1 else list(paths), options), **arguments)

    return run_with_source


def add_view_options(command: Command) -> Command:
    """Add the source and episode selection options to `command`, which receives the selected `Rollouts`."""

    @add_source_options
    @click.option("--subset", metavar="NAME", help="Keep a split that the files name.")
    @click.option("--episodes", metavar="START:STOP", help="Then keep this slice of the episodes, as in Python.")
    @click.option("--successful", is_flag=True, help="Then keep those that are flagged as a success.")
    @click.option("--terminated", is_flag=True, help="Then keep those that ended in a terminal state.")
    @functools.wraps(command)
    def run_with_view(source: OpenArguments, subset: str | None, episodes: str | None, **arguments: Any) -> None:
        selection, opened = _parse_slice(episodes or ":"), source.open()
        data = (opened if subset is None else opened.subset(subset))[selection]
        data = data.filter(lambda episode: episode.success) if arguments.pop("successful") else data
        data = data[data.terminated] if arguments.pop("terminated") else data
        if not len(data):
            raise click.ClickException(f"None of the {len(opened):,} episodes is left. Relax the selection options.")
        command(data, **arguments)

    return run_with_view


def _parse_slice(text: str) -> slice:
    with contextlib.suppress(ValueError):
        if 1 <= text.count(":") <= 2:
            return slice(*(int(bound) if bound else None for bound in text.split(":")))
    raise click.BadParameter(f"Expected a slice such as :100, 10:20 or ::2, got {text!r}.", param_hint="--episodes")


def _parse_storage_option(text: str) -> tuple[str, Any]:
    """Split `text` into a name and a value. The value is parsed as JSON, or kept as a string if that fails."""
    name, separator, value = text.partition("=")
    if not separator:
        # The message omits `text`, which may be a secret.
        raise click.BadParameter("Expected NAME=VALUE.", param_hint="--storage-option")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value
