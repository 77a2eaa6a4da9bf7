"""`tfh5rl inspect`."""

import click

from tfh5rl.cli.output import echo_json, echo_table, json_option
from tfh5rl.cli.snippet import make_training_snippet
from tfh5rl.cli.source import OpenArguments, add_source_options
from tfh5rl.rollouts.summary import build_key_table, build_overview_table, build_unserved_table, summarize_rollouts


@click.command()
@add_source_options
@json_option
def inspect(source: OpenArguments, as_json: bool) -> None:
    """Print the layout, episodes and keys, and Python that trains on them."""
    data = source.open()
    summary = summarize_rollouts(data._catalog, data._episode_indices, data.skipped)
    snippet = make_training_snippet(source, data, summary["keys"])
    if as_json:
        echo_json(summary | {"python": snippet})
        return
    echo_table(build_overview_table(summary), has_header=False)
    click.echo()
    echo_table(build_key_table(summary["keys"], len(data)))
    if summary["unserved"]:
        click.echo()
        echo_table(build_unserved_table(summary["unserved"]))
    roles = {"observation": data.spec.observation_names, "action": data.spec.action_names}
    for role in (role for role, names in roles.items() if not names):
        click.echo(f"\nNo key has the {role} role. Assign it with --{role} KEY, or with spec= in Python.")
    click.echo(f"\n{snippet}")
