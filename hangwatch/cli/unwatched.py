"""The commands for a job without hangwatch: `attach` while it runs, `analyze` afterwards.

Each reads a snapshot from its source, and `examine` does the rest. Imports are inside the
functions, so that the other commands do not pay for them at start-up.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import click

from hangwatch.cli.options import chosen_settings
from hangwatch.model import Snapshot
from hangwatch.runtime import settings
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say

_MAX_DURATION_S = 600
_BAR_FROM_BYTES = 2**22
_USE_STATUS = "this job runs under hangwatch, so `hangwatch status` knows more than attach can"


def _parse_duration(text: str) -> float:
    with contextlib.suppress(ValueError):
        found = settings.parse_duration(text)
        if not isinstance(found, str) and found <= _MAX_DURATION_S:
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
    duration_s, out = _parse_duration(duration), chosen_settings(context, {}).out
    from hangwatch.sources.attach import snapshots

    snapshot = snapshots.read(int(pid), duration_s, if_watched=lambda: say(_USE_STATUS))
    click.echo(examine(snapshot, out, as_json), nl=False)


@click.command()
@click.argument("paths", metavar="LOG...", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--prefix", help="What the dumps' names begin with, where there are several sets.")
@click.option("--json", "as_json", is_flag=True, help="Print the incident as JSON, or null.")
@click.pass_context
def analyze(
    context: click.Context, paths: tuple[Path, ...], prefix: str | None, as_json: bool
) -> None:
    """Diagnose a job from its log or its Flight Recorder dumps.

    LOG is a file, a gzipped file, a folder of logs or dumps, or - for stdin. All must be of one
    job. With --out before the command's name, the incident is also saved.

    \b
    Examples:
      hangwatch analyze slurm-48211.out
      hangwatch analyze ~/.cache/torch
    """
    from hangwatch.sources.logs import inputs

    out = chosen_settings(context, {}).out
    with _progress_bar() as progress:
        snapshot = inputs.read(paths, prefix, progress)
    click.echo(examine(snapshot, out, as_json), nl=False)


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int | None], None]]:
    """Yield a function that counts the bytes read. On a terminal, a long read gets a bar."""
    if not sys.stderr.isatty():
        yield lambda more, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    columns = ("Reading", BarColumn(), DownloadColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=Console(stderr=True), transient=True)
    task = bar.add_task("", total=None)

    def advance(more: int, total: int | None) -> None:
        bar.update(task, advance=more, total=total)
        if bar.tasks[0].completed >= _BAR_FROM_BYTES:
            bar.start()

    try:
        yield advance
    finally:
        if bar.live.is_started:
            bar.stop()


def examine(snapshot: Snapshot, out: str | None, as_json: bool) -> str:
    """Diagnose a snapshot, save the incident if `out` names a folder, and return what to print."""
    from hangwatch.diagnosis import diagnose, wrong_data
    from hangwatch.report import files, no_verdict, render, text

    verdict = diagnose(snapshot) or next(iter(wrong_data(snapshot)), None)
    if verdict is None:
        if as_json and (remark := no_verdict.remark(snapshot)):
            say(remark)
        return "null\n" if as_json else no_verdict.render(snapshot)
    incident = render(verdict, snapshot)
    if out is not None:
        folder = Path(out).expanduser()
        try:
            number = files.save(folder, None, incident, snapshot)
            files.save_page(folder / f"incident-{number:04}.html", incident, snapshot, None)
        except OSError as error:
            say(f"cannot write to {out}: {error.strerror}")
    if as_json:
        return files.as_json(incident).decode()
    return text.coloured(text.render(incident), sys.stdout.isatty())
