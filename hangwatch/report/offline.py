"""`hangwatch analyze`: the verdict on a folder of Flight Recorder dumps."""

import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import asdict

from hangwatch.diagnosis import diagnose, wrong_data
from hangwatch.model import INCIDENT_FORMAT, Incident, Snapshot, Verdict
from hangwatch.report import files, text
from hangwatch.runtime import words
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say
from hangwatch.sources.dumps import folder, reader


def analyze(path: Path, prefix: str | None, out: str | None, as_json: bool) -> str:
    snapshot = folder.snapshot(_load(folder.find(path, prefix)))
    verdict = diagnose(snapshot) or next(iter(wrong_data(snapshot)), None)
    if verdict is None:
        return "null\n" if as_json else _no_fault(snapshot)
    return present(verdict, snapshot, out, as_json)


def present(verdict: Verdict, snapshot: Snapshot, out: str | None, as_json: bool) -> str:
    """A verdict that no coordinator has reached, for stdout. It is saved if `out` is given."""
    incident = Incident(**asdict(verdict), format=INCIDENT_FORMAT, world=0)
    if out is not None:
        target = Path(out).expanduser()
        try:
            number = files.save(target, None, incident, snapshot)
            files.save_page(target / f"incident-{number:04}.html", incident, snapshot, None)
        except OSError as error:
            say(f"cannot write to {out}: {error.strerror}")
    if as_json:
        return files.as_json(incident).decode()
    return text.coloured(text.render(incident), sys.stdout.isatty())


def _load(paths: dict[int, Path]) -> Iterator[tuple[int, reader.RecorderDump]]:
    """A rank that died while it wrote its dump must not hide what the others show."""
    errors, empty = [], True
    for rank, path in paths.items():
        try:
            dump = reader.load(path)
        except HangwatchError as error:
            errors.append(str(error))
            continue
        empty = empty and not dump.entries
        yield rank, dump
    if len(errors) == len(paths):
        raise HangwatchError(f"{errors[0]}; no dump could be read, so check the folder")
    for message in errors[:5]:
        say(f"{message}, and is left out")
    if len(errors) > 5:
        say(f"{len(errors) - 5} more files are left out")
    if empty:
        raise HangwatchError("the dumps are empty; run the job with TORCH_FR_BUFFER_SIZE=2000")


def _no_fault(snapshot: Snapshot) -> str:
    line = f"No fault in the dumps of {words.ranks(snapshot.ranks)}: their calls match and finish."
    missing = set(range(snapshot.size)) - set(snapshot.ranks)
    return f"{line}\n" + (f"Unknown: {words.ranks(missing)}, with no dump.\n" if missing else "")
