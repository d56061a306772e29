"""Turns the input of a golden case into its outputs.

Every call that the golden tests make into hangwatch is in this module, so it is the only one to
edit when an internal interface changes. See tests/golden/README.md.
"""

import contextlib
import io
import json
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import get_args

import msgspec
from msgspec.structs import replace

from hangwatch import __version__, diagnosis
from hangwatch.cli import unwatched
from hangwatch.coordinator import store
from hangwatch.coordinator.core.incidents import Incidents
from hangwatch.model import ATTACH_COVERAGE, Kind, saved
from hangwatch.model.samples import ProcessSamples, Sampling, StackSample
from hangwatch.report import files, loading, page, positions, text
from hangwatch.report.wording.stacks import describe_dump
from hangwatch.sources.dumps import folder as dump_folder

KINDS = get_args(Kind)
TIME = "2026-03-02T02:51:07+00:00"
REPORT_PATH = "hangwatch-logs/48211/incident-0001.txt"


def read_snapshot(path):
    snapshot = loading.load_snapshot(path)
    assert snapshot is not None, f"{path} cannot be read"
    return snapshot


def _incident(verdict, snapshot):
    """Return the incident that the coordinator files for a verdict, with its timing line."""
    effects = []
    Incidents(effects.append).report(None, verdict, snapshot, 1000.0)
    return replace(store.incident_of(effects[0]), time=TIME)


def _live(find_verdicts):
    """Return a reader for snapshots from which the coordinator gets `find_verdicts(snapshot)`."""

    def outputs(folder):
        snapshot = read_snapshot(folder / "snapshot.json")
        record = loading.load_record(folder / "job.json")
        found = {"incident.json": "null\n"}
        for number, verdict in enumerate(filter(None, find_verdicts(snapshot)), 1):
            incident, suffix = _incident(verdict, snapshot), f"-{number}" * (number > 1)
            found[f"incident{suffix}.json"] = files.as_json(incident).decode()
            found[f"short{suffix}.txt"] = text.render(incident, REPORT_PATH)
            found[f"full{suffix}.txt"] = text.render(incident, full=True)
            found[f"page{suffix}.html"] = page.render(incident, snapshot, record).decode()
        return found

    return outputs


def _command(snapshot):
    """Return what `attach` and `analyze` print for a snapshot, and the incident that they save."""
    names = {".json": "incident.json", ".txt": "full.txt", ".html": "page.html"}
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        found = {"short.txt": unwatched.examine(snapshot, out, False), "incident.json": "null\n"}
        for path in Path(out).glob("incident-0001.*"):
            found[names[path.suffix]] = path.read_bytes().decode()
    return found


def sampled_snapshot(folder):
    """Convert seen.json, which has the samples as the first release held them, to a snapshot."""
    seen = json.loads((folder / "seen.json").read_bytes())
    exited = tuple(sorted(seen["gone"]))
    evidence = [
        Sampling(seen["duration_s"], exited, seen["ended"], seen["numbered"], seen["remedy"])
    ]
    for pid, trace in seen["traces"].items():
        for thread in trace["threads"]:
            samples = [{**one, "digests": one["values"]} for one in thread["glimpses"]]
            counts = Counter(msgspec.convert(samples, list[StackSample]))
            thread["counts"] = msgspec.to_builtins(list(counts.items()))
        trace |= {
            "pid": int(pid),
            "growth_bytes_per_s": trace["growth_per_s"],
            "children_changed": trace["came_or_went"],
        }
        evidence.append(msgspec.convert(trace, ProcessSamples))
    snapshot = saved.read_snapshot(json.dumps(seen["snapshot"]).encode())
    return replace(snapshot, coverage=ATTACH_COVERAGE, evidence=(*evidence, *snapshot.evidence))


def _stacks(folder):
    snapshot = read_snapshot(folder / "snapshot.json")
    return {
        name: text.render_dump(
            "48211", describe_dump(snapshot.size, *diagnosis.merged_stacks(snapshot, native))
        )
        for name, native in (("dump.txt", False), ("dump-native.txt", True))
    }


def _positions(folder):
    snapshot = read_snapshot(folder / "snapshot.json")
    return {
        "short.txt": positions.render(snapshot, "hangwatch-logs/48211/standing-0001.txt"),
        "full.txt": positions.render(snapshot, full=True),
    }


def _saved(folder):
    """Return what `hangwatch report` and `report --html` make of a job's folder."""
    found = {}
    for path in loading.find_incidents(folder):
        found["short.txt"] = text.render(loading.load_incident(path), REPORT_PATH)
        found["full.txt"] = text.render(loading.load_incident(path), full=True)
    with tempfile.TemporaryDirectory() as out:
        [path] = files.rebuild_pages(folder, None, Path(out))
        return {**found, "page.html": path.read_bytes().decode()}


# By the name of a folder in tests/golden.
READERS = {
    "live": _live(lambda snapshot: [diagnosis.diagnose(snapshot)]),
    "slow": _live(lambda snapshot: [diagnosis.explain_trend(snapshot)]),
    "early-exit": _live(lambda snapshot: [diagnosis.early_exit(snapshot)]),
    "wrong-data": _live(diagnosis.wrong_data),
    "attach": lambda folder: _command(sampled_snapshot(folder)),
    "dumps": lambda folder: _command(dump_folder.read(folder, None)),
    "stacks": _stacks,
    "standing": _positions,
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
