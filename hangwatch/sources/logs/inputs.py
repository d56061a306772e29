"""Builds one snapshot from the paths given to `analyze`: logs, dumps, or both."""

import re
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec.structs import replace

from hangwatch.model import Snapshot
from hangwatch.model.logs import Log, Silence
from hangwatch.model.snapshot import LOG_COVERAGE
from hangwatch.runtime.errors import HangwatchError
from hangwatch.runtime.stderr import say
from hangwatch.sources.dumps import folder as dumps
from hangwatch.sources.logs import files, identity, times
from hangwatch.sources.logs.parsing import FileParser, parse

MAX_CLUES = 100_000
_FIRST_LINES = 20_000  # how many are read in full at the files' starts, all files together
_SLURM_NAME = re.compile(r"slurm-(\d+(?:_\d+)?)\.")

# It is told how many more bytes have been read, and how many there are, if that is known.
Progress = Callable[[int, int | None], None]


def read(paths: Sequence[Path], prefix: str | None, progress: Progress) -> Snapshot:
    """Return the snapshot of one job. `prefix` chooses among several sets of dumps."""
    if saved := next(filter(files.is_report, paths), None):
        where = shlex.quote(str(saved if saved.is_dir() else saved.parent))
        raise HangwatchError(f"{saved} is hangwatch's own report; run `hangwatch report {where}`")
    folders = [path for path in paths if path != files.STDIN and path.is_dir()]
    named = [path for path in paths if path not in folders]
    given = [path for path in named if files.is_dump(path)]
    logs = [path for path in named if path not in given]
    is_named = bool(logs)
    # Dumps that need a prefix lie in a folder such as /tmp, among the logs of other jobs.
    for folder in folders if prefix is None else ():
        logs += files.logs_in(folder)
    if not logs and not given and len(folders) == 1:
        return dumps.read(folders[0], prefix)
    given += [path for one in folders for path in one.rglob("*[0-9]*") if files.is_dump(path)]
    try:
        log = _read_logs(list(dict.fromkeys(logs)), progress)
    except HangwatchError as error:
        if is_named or not given:
            raise
        say(f"the logs are left out: {error}")
        log = Log(())
    if not log.files or (given and not _shows_failure(log)):
        return dumps.read(given[0].parent if given else folders[0], prefix, given)
    homes = {clue.rank: clue.host for clue in log.clues if clue.rank is not None and clue.host}
    alone = Snapshot(0, max(log.size, 1), {}, homes=homes, log=log, coverage=LOG_COVERAGE)
    found = given or (_dumps_beside(named) if _shows_failure(log) else [])
    if not found:
        return alone
    try:
        snapshot = dumps.read(found[0].parent, prefix, found)
    except HangwatchError as error:
        say(f"the dumps are left out: {error}")
        return alone
    if not _are_of_one_run(snapshot, log):
        say(f"the dumps in {found[0].parent} are left out: they lack the calls that timed out")
        return alone
    log = replace(log, dumps=str(found[0].parent))
    return replace(snapshot, coverage=replace(snapshot.coverage, log=True), log=log)


def _shows_failure(log: Log) -> bool:
    return any(clue.kind in ("timeout", "counts", "error", "exit", "node") for clue in log.clues)


def _dumps_beside(logs: Sequence[Path]) -> list[Path]:
    folders = dict.fromkeys(path.parent for path in logs if path.is_file())
    return [path for one in folders for path in sorted(one.glob("*[0-9]*")) if files.is_dump(path)]


def _are_of_one_run(snapshot: Snapshot, log: Log) -> bool:
    numbers = {clue.seq for clue in log.clues if clue.kind == "timeout" and clue.seq is not None}
    states = snapshot.ranks.values()
    known = {call.seq for state in states for call in state.calls}
    known |= {count.issued for state in states for count in state.beat.counts}
    # Dumps do not number messages as the watchdog does.
    messages = any(clue.op in ("SEND", "RECV", "COALESCED") for clue in log.clues)
    return not numbers or messages or not numbers.isdisjoint(known)


def _read_logs(paths: Sequence[Path], progress: Progress) -> Log:
    total = sum(p.stat().st_size for p in paths) if all(p.is_file() for p in paths) else None
    parsers, room = [], MAX_CLUES
    for path in paths:
        name = "stdin" if path == files.STDIN else str(path).encode(errors="replace").decode()
        first_lines = min(max(_FIRST_LINES // len(paths), 50), 5000)
        blocks = files.blocks(path, lambda more: progress(more, total))
        for parser in parse(name, files.writer_of(path), blocks, room, first_lines):
            parser.jobs += _SLURM_NAME.findall(path.name)
            room -= len(parser.run.entries)
            parsers.append(parser)
    _refuse_several_jobs(parsers)
    entries = [
        entry
        for parser in parsers
        for entry in sorted(parser.run.entries.values(), key=lambda e: e.clue.quote.line)
    ]
    size = identity.resolve(entries)
    return Log(
        files=tuple(parser.name for parser in parsers),
        clues=tuple(clue for clue, _ in entries if clue.kind != "seen" or clue.rank is not None),
        size=size,
        progress=tuple(parser.run.progress for parser in parsers if parser.run.progress),
        last_line=parsers[0].last_line if len(parsers) == 1 else None,
        silence=_silence(parsers),
        earlier=next((parser.run.earlier for parser in parsers if parser.run.earlier), None),
    )


def _refuse_several_jobs(parsers: Sequence[FileParser]) -> None:
    """Refuse files of different jobs, since a verdict on their mixture could blame any rank."""
    jobs = {parser.jobs[-1]: parser.name for parser in parsers if parser.jobs}
    # In torchrun's folders, a rank that comes twice is of two runs.
    runs: dict[int, dict[str, str]] = {}
    for parser in parsers:
        for clue, who in parser.run.entries.values():
            if clue.rank is not None and who.origin != parser.name and who.local is not None:
                runs.setdefault(clue.rank, {})[who.origin] = who.origin
    for names in (jobs, *runs.values()):
        if len(names) > 1:
            one, other, *_ = names.values()
            raise HangwatchError(f"{one} and {other} are of different jobs; give the logs of one")


def _silence(parsers: Sequence[FileParser]) -> Silence | None:
    """Return the shortest silence among the files, unless one that shows training has no times."""
    clues = [e.clue for p in parsers for e in p.run.entries.values() if e.clue.kind == "outside"]
    # A launcher's clock is the job's, whereas Slurm may be in another time zone.
    endings = sorted(clues, key=lambda clue: clue.launcher == "slurm")
    found = [(times.silence(parser.output, endings), parser.run.progress) for parser in parsers]
    if any(progress and not silence for silence, progress in found):
        return None
    return min((one for one, _ in found if one), key=lambda one: one.duration_s, default=None)
