"""The commands that try out an installation: `doctor` and `demo`."""

import os

import click

from hangwatch.cli.options import chosen_settings, given_flags
from hangwatch.model.settings import Settings
from hangwatch.runtime import settings
from hangwatch.runtime.errors import HangwatchError


def _strict_settings(context: click.Context) -> Settings:
    """Load the settings, and take a fault in the site's file for an error too."""

    def refuse(line: str) -> None:
        raise HangwatchError(line)

    return settings.load(given_flags(context, {}), os.environ, warn=refuse)


@click.command()
@click.option(
    "--python", metavar="PATH", help="The Python that will train.  [default: the one on PATH]"
)
@click.pass_context
def doctor(context: click.Context, python: str | None) -> int:
    """Say what will work here, and how to fix the rest.

    The status is 1 if something would stop watching altogether, and otherwise 0.

    \b
    Example:
      hangwatch doctor --python /opt/conda/envs/train/bin/python
    """
    from hangwatch.doctor import format_check, run_checks

    broken = False
    for name, check in run_checks(python, lambda: _strict_settings(context)):
        click.echo(format_check(name, check))
        broken |= check.level == "broken"
    return int(broken)


def _complete_demo(context: click.Context, _: click.Parameter, begun: str) -> list[str]:
    from hangwatch.demo import KINDS

    return [kind for kind in KINDS if kind.startswith(begun)]


@click.command()
@click.argument("kind", default="mismatch", shell_complete=_complete_demo)
@click.option("--list", "list_kinds", is_flag=True, help="List the kinds of hang.")
@click.pass_context
def demo(context: click.Context, kind: str, list_kinds: bool) -> None:
    """Run a small job that hangs, and show the verdict.

    It needs torch, but no GPU and no download.

    \b
    Example:
      hangwatch demo loader
    """
    from hangwatch import demo as demos

    if list_kinds:
        for name, description in demos.KINDS.items():
            click.echo(f"{name:10}{description}")
    else:
        demos.run(kind, chosen_settings(context, {}))
