"""The command that looks back over many jobs."""

import gc
import os
import re
import time
from datetime import datetime
from pathlib import Path

import click

from hangwatch.cli.options import a_path, chosen_settings
from hangwatch.runtime import words
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say

_PAGE_NAME = "hangwatch-history.html"
_UNITS_S = {"w": 604800, "d": 86400, "h": 3600, "m": 60, "s": 1}
_AMOUNT = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)([wdhms])", re.ASCII)


@click.command()
@click.argument("folders", metavar="[DIR]...", nargs=-1, shell_complete=a_path("dir"))
@click.option("--since", metavar="WHEN", help="Only the jobs of the last 30d, or since 2026-03-01.")
@click.option("--json", "as_json", is_flag=True, help="Print every job, place and node as JSON.")
@click.option("--html", is_flag=True, help=f"Write {_PAGE_NAME}, and print its path.")
@click.pass_context
def history(
    context: click.Context, folders: tuple[str, ...], since: str | None, as_json: bool, html: bool
) -> None:
    """Show what past jobs cost, and what keeps failing.

    Without DIR, your own records are read. A DIR may hold other people's records, or jobs'
    folders, as hangwatch-logs does. The page goes to the working folder, unless --out stands
    before the command's name.

    \b
    Example:
      hangwatch history --since 30d
    """
    import msgspec

    from hangwatch.history import folder, overview, reading
    from hangwatch.report import history as text

    if as_json and html:
        raise HangwatchError("--json and --html each print their own result; give one of them")
    cutoff = 0.0 if since is None else _cutoff(since)
    roots = [Path(given) for given in folders]
    roots = roots or [folder.location(chosen_settings(context, {}).history)]
    gc.disable()  # Each collection would visit all the records, which have no cycles.
    context.call_on_close(gc.enable)
    present = roots if folders or os.path.exists(roots[0]) else []
    runs = reading.read(present, lambda path, why: say(f"{path} is left out: {why}"))
    found = overview.summarise(runs, cutoff)
    if as_json:
        click.echo(msgspec.json.encode(found))
    elif not found.jobs:
        click.echo(text.nothing_found(roots, len(runs)))
    elif html:
        from hangwatch.report.page import history as page

        click.echo(words.plain(str(_save(page.render(found), context.find_root().params["out"]))))
    else:
        click.echo(text.render(found))


def _cutoff(since: str) -> float:
    """Return the Unix time that a span such as `30d` or `1d12h`, or a date, stands for."""
    span = "".join(since.lower().split())
    if span and not _AMOUNT.sub("", span):
        return time.time() - sum(float(n) * _UNITS_S[unit] for n, unit in _AMOUNT.findall(span))
    try:
        return datetime.fromisoformat(since.strip()).timestamp()
    except (ValueError, OverflowError):
        raise HangwatchError(
            f"--since: {since!r} is no span of time and no date; write 12h, 30d, 2w or 2026-03-01"
        ) from None


def _save(page: bytes, out: str | None) -> Path:
    from hangwatch.report import files

    path = Path(out or ".", _PAGE_NAME).expanduser()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write(path, page)
    except OSError as error:
        remedy = "name another folder, as in `hangwatch --out DIR history --html`"
        raise HangwatchError(f"cannot write {path}: {error.strerror}; {remedy}") from None
    return path
