"""The commands that read what a job has left."""

import sys
from pathlib import Path

import click

from hangwatch.cli.options import chosen_settings
from hangwatch.runtime import words


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path), default="hangwatch-logs")
@click.option("--full", is_flag=True, help="Add every stack of every thread, whole.")
@click.option("--html", is_flag=True, help="Write pages instead, also of a healthy job.")
@click.pass_context
def report(context: click.Context, folder: Path, full: bool, html: bool) -> None:
    """Print saved incidents again.

    DIR is a job's folder or one incident's file. Of a folder of jobs, the newest is taken.
    With - an incident is read from stdin. Pages go beside the incidents, unless --out
    stands before the command's name.

    \b
    Example:
      hangwatch report hangwatch-logs
    """
    from hangwatch.report import files, text

    if html:
        _write_pages(folder, context.find_root().params["out"])
        return
    paths = files.find(folder)
    if not paths:
        click.echo(f"No incident in {words.plain(str(folder))}.")
    for path in paths:
        whole = None if full or path == files.STDIN else str(path.with_suffix(".txt"))
        shown = text.render(files.load(path), whole, full)
        click.echo(text.coloured(shown, sys.stdout.isatty()))


def _write_pages(folder: Path, out: str | None) -> None:
    from hangwatch.client import showing
    from hangwatch.report import pages

    latest = showing.record(str(pages.job_folder(folder).absolute())) if folder.is_dir() else None
    for path in pages.write(folder, latest, Path(out).expanduser() if out else None):
        click.echo(words.plain(str(path)))


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option("--prefix", help="What the dumps' names begin with, where DIR holds several sets.")
@click.option("--json", "as_json", is_flag=True, help="Print the incident as JSON.")
@click.pass_context
def analyze(context: click.Context, folder: Path, prefix: str | None, as_json: bool) -> None:
    """Diagnose the Flight Recorder dumps of a job that ran without hangwatch.

    DIR holds one dump a rank, pickle or JSON, each with the rank at the end of its name.
    With --out before the command's name, the incident is also saved.

    \b
    Example:
      hangwatch analyze ~/.cache/torch
    """
    from hangwatch.report import offline

    click.echo(offline.analyze(folder, prefix, chosen_settings(context, {}).out, as_json), nl=False)
