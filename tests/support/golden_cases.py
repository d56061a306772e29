"""Turns the input of a golden case into its outputs.

Every call that the golden tests make into hangwatch is in this module, so it is the only one to
edit when an internal interface changes. See tests/golden/README.md.
"""

import contextlib
import io
import re
import tempfile
from pathlib import Path
from typing import get_args
from unittest import mock

import msgspec
from msgspec.structs import replace

from hangwatch import __version__, diagnosis
from hangwatch.coordinator.core.incidents import Case
from hangwatch.model import Kind, saved
from hangwatch.model.record import Record
from hangwatch.model.status import Dump
from hangwatch.report import files, offline, page, pages, standing, text
from hangwatch.sources.attach import command as attach_command
from hangwatch.sources.attach.seen import Seen

KINDS = get_args(Kind)
TIME = "2026-03-02T02:51:07+00:00"
REPORT_PATH = "hangwatch-logs/48211/incident-0001.txt"


def read_snapshot(path):
    snapshot = files.load_snapshot(path)
    assert snapshot is not None, f"{path} cannot be read"
    return snapshot


def _incident(verdict, snapshot):
    """Return the incident that the coordinator files for a verdict, with its timing line."""
    case = Case(mock.Mock())
    case.record(verdict, snapshot, 1000.0)
    return replace(case.incident, time=TIME)


def _live(find_verdicts):
    """Return a reader for snapshots from which the coordinator gets `find_verdicts(snapshot)`."""

    def outputs(folder):
        snapshot = read_snapshot(folder / "snapshot.json")
        record = files.load_beside(folder / "job.json", Record)
        found = {"incident.json": "null\n"}
        for number, verdict in enumerate(filter(None, find_verdicts(snapshot)), 1):
            incident, suffix = _incident(verdict, snapshot), f"-{number}" * (number > 1)
            found[f"incident{suffix}.json"] = files.as_json(incident).decode()
            found[f"short{suffix}.txt"] = text.render(incident, REPORT_PATH)
            found[f"full{suffix}.txt"] = text.render(incident, full=True)
            found[f"page{suffix}.html"] = page.render(incident, snapshot, record).decode()
        return found

    return outputs


def _command(run):
    """Return what `run(out)` prints, and the incident that it saves in the folder `out`."""
    names = {".json": "incident.json", ".txt": "full.txt", ".html": "page.html"}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        found = {"short.txt": run(out), "incident.json": "null\n"}
        for path in Path(out).glob("incident-0001.*"):
            found[names[path.suffix]] = path.read_bytes().decode()
    return found


def _attach(folder):
    data = (folder / "seen.json").read_bytes()
    snapshot = saved.read_snapshot(msgspec.json.encode(msgspec.json.decode(data)["snapshot"]))
    seen = replace(msgspec.json.decode(data, type=Seen), snapshot=snapshot)
    with mock.patch.object(attach_command, "_observe", return_value=seen):
        return _command(lambda out: attach_command.attach(1, seen.duration_s, out, False))


def _dumps(folder):
    return _command(lambda out: offline.analyze(folder, None, out, False))


def _stacks(folder):
    snapshot = read_snapshot(folder / "snapshot.json")
    return {
        name: text.render_dump(
            "48211", Dump(snapshot.size, *diagnosis.merged_stacks(snapshot, native))
        )
        for name, native in (("dump.txt", False), ("dump-native.txt", True))
    }


def _standing(folder):
    snapshot = read_snapshot(folder / "snapshot.json")
    return {
        "short.txt": standing.render(snapshot, "hangwatch-logs/48211/standing-0001.txt"),
        "full.txt": standing.render(snapshot, full=True),
    }


def _saved(folder):
    """Return what `hangwatch report` and `report --html` make of a job's folder."""
    found = {}
    for path in files.find(folder):
        found["short.txt"] = text.render(files.load(path), REPORT_PATH)
        found["full.txt"] = text.render(files.load(path), full=True)
    with tempfile.TemporaryDirectory() as out:
        [path] = pages.write(folder, None, Path(out))
        return {**found, "page.html": path.read_bytes().decode()}


# By the name of a folder in tests/golden.
READERS = {
    "live": _live(lambda snapshot: [diagnosis.diagnose(snapshot)]),
    "slow": _live(lambda snapshot: [diagnosis.explain_trend(snapshot)]),
    "early-exit": _live(lambda snapshot: [diagnosis.early_exit(snapshot)]),
    "wrong-data": _live(diagnosis.wrong_data),
    "attach": _attach,
    "dumps": _dumps,
    "stacks": _stacks,
    "standing": _standing,
    "saved": _saved,
}


def empty_page():
    return page.render(None, None, None).decode()


def outputs(group, folder):
    """Return the outputs for the input in `folder`, by file name."""
    found = READERS[group](folder)
    return {name: _bare(data) if name.endswith(".html") else data for name, data in found.items()}


def _bare(html):
    """Take out of a page what all pages share: the style sheet, its digest and the version."""
    html = re.sub(r"(?s)<style>.*?</style>", "<style>page.css</style>", html, count=1)
    html = re.sub(r"'sha256-[^']+'", "'sha256-DIGEST'", html, count=1)
    return html.replace(f"Made by hangwatch {__version__}.", "Made by hangwatch VERSION.")
