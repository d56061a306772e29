"""The commands that try out an installation: `doctor` and `demo`."""

import os

import click
from msgspec.structs import replace

from hangwatch.cli.options import chosen_settings, given_flags
from hangwatch.model.settings import Settings
from hangwatch.runtime import settings
from hangwatch.runtime.errors import HangwatchError

_WAIT_S = 1.3  # With the start of Python, `doctor --node` then ends within 2 s.


def _strict_settings(context: click.Context) -> Settings:
    """Load the settings, and take a fault in the site's file for an error too."""

    def refuse(line: str) -> None:
        raise HangwatchError(line)

    return settings.load(given_flags(context, {}), os.environ, warn=refuse)


@click.command()
@click.option(
    "--python", metavar="PATH", help="The Python that will train.  [default: the one on PATH]"
)
@click.option("--node", is_flag=True, help="Check the node's hardware instead, before a job.")
@click.option(
    "--wait",
    "wait_s",
    metavar="SECONDS",
    type=click.IntRange(1, 600),
    help=f"How long --node waits for a driver.  [default: {_WAIT_S}]",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as one line of JSON.")
@click.pass_context
def doctor(
    context: click.Context, python: str | None, node: bool, wait_s: int | None, as_json: bool
) -> int:
    """Say what will work here, and how to fix the rest.

    The status is 1 if something would stop watching altogether, or with --node if the node should
    not be used. Otherwise it is 0.

    \b
    Example:
      hangwatch doctor --python /opt/conda/envs/train/bin/python
      srun --label hangwatch doctor --node
    """
    if node and python is not None:
        raise HangwatchError("--node checks no Python; run `hangwatch doctor --python` by itself")
    if wait_s is not None and not node:
        raise HangwatchError("--wait is only for --node; add that, or leave it out")
    from hangwatch.doctor import as_json_line, format_check

    if node:
        from hangwatch.doctor.node import run_checks as run_node_checks

        checks = run_node_checks(wait_s or _WAIT_S)
    else:
        from hangwatch.doctor.checks import run_checks

        checks = run_checks(python, lambda: _strict_settings(context))
    results = []
    for name, check in checks:
        results.append((name, check))
        if not as_json:
            click.echo(format_check(name, check))
    if as_json:
        click.echo(as_json_line(results))
    return int(any(check.level == "broken" for _, check in results))


def _demo_settings(context: click.Context) -> Settings:
    """Load the settings, without the timeouts and notifications that are meant for real jobs."""
    own = settings.load(given_flags(context, {}), os.environ, default_files=False)
    return replace(
        chosen_settings(context, {}),
        timeout=own.timeout,
        notify_command=own.notify_command,
        notify_url=own.notify_url,
    )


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
        demos.run(kind, _demo_settings(context))
