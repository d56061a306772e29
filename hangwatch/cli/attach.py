"""The command that looks into a job that runs without hangwatch."""

import contextlib

import click

from hangwatch.cli.options import chosen_settings
from hangwatch.runtime import settings
from hangwatch.runtime.errors import HangwatchError

_LONGEST_S = 600


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        found = settings.parse_duration(text)
        if not isinstance(found, str) and found <= _LONGEST_S:
            return found
    raise HangwatchError(f"--duration: cannot look for {text!r}; give from 1s to 10m, such as 30s")


@click.command()
@click.argument("pid")
@click.option(
    "--duration", metavar="DURATION", default="5s", help="How long to look.  [default: 5s]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the incident as JSON, or null.")
@click.pass_context
def attach(context: click.Context, pid: str, duration: str, as_json: bool) -> None:
    """Look into a job that runs without hangwatch.

    PID is the launcher's, a rank's or a worker's, on this node. Nothing in the job is changed.
    With --out before the command's name, the incident is also saved.

    \b
    Example:
      hangwatch attach $(pgrep -of torchrun)
    """
    if not (pid.isascii() and pid.isdecimal() and len(pid) < 10):
        raise HangwatchError(f"{pid!r} is no pid; give one number, as `pgrep -of torchrun` prints")
    duration_s, out = _seconds(duration), chosen_settings(context, {}).out
    from hangwatch.sources.attach import command

    click.echo(command.attach(int(pid), duration_s, out, as_json), nl=False)
