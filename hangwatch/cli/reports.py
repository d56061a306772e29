"""The commands that read what a job has left."""

import sys
from pathlib import Path

import click

from hangwatch.cli.options import chosen_settings
from hangwatch.runtime import words


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path), required=False)
@click.option("--full", is_flag=True, help="Add every stack of every thread, whole.")
@click.option("--html", is_flag=True, help="Write pages instead, also of a healthy job.")
@click.pass_context
def report(context: click.Context, folder: Path | None, full: bool, html: bool) -> None:
    """Print saved incidents again.

    DIR is a job's folder or one incident's file. Of a folder of jobs, the newest is taken.
    With - an incident is read from stdin. Pages go beside the incidents, unless --out
    stands before the command's name.

    \b
    Example:
      hangwatch report hangwatch-logs
    """
    from hangwatch.launch.plan import logs_folder
    from hangwatch.report import loading, text

    folder = folder or Path(logs_folder(chosen_settings(context, {}).logs))
    if html:
        _write_pages(folder, context.find_root().params["out"])
        return
    paths = loading.find_incidents(folder)
    if not paths:
        click.echo(f"No incident in {words.plain(str(folder))}.")
    for path in paths:
        whole = None if full or path == loading.STDIN else str(path.with_suffix(".txt"))
        shown = text.render(loading.load_incident(path), whole, full)
        click.echo(text.coloured(shown, sys.stdout.isatty()))


def _write_pages(folder: Path, out: str | None) -> None:
    from hangwatch.client import showing
    from hangwatch.report import files, loading

    latest = showing.record(str(loading.job_folder(folder).absolute())) if folder.is_dir() else None
    for path in files.rebuild_pages(folder, latest, Path(out).expanduser() if out else None):
        click.echo(words.plain(str(path)))
