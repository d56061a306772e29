"""Reads one file into clues, line by line."""

import re
from collections import deque
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from hangwatch.model import Error
from hangwatch.model.logs import Clue, Quote
from hangwatch.runtime.stderr import say
from hangwatch.sources.logs import labels, tracebacks
from hangwatch.sources.logs.fields import Fields, clue_of, converted, numbers
from hangwatch.sources.logs.labels import Line, Writer
from hangwatch.sources.logs.patterns import ROWS, Row
from hangwatch.sources.logs.runs import Run
from hangwatch.sources.logs.scanning import Scanner
from hangwatch.sources.logs.tracebacks import Traceback

_WARNINGS = ("port", "network")
_COMMON = {tracebacks.MARK.encode(), *(row.mark.encode() for row in ROWS if row.kind in _WARNINGS)}
_MARKS = {f"]: {tracebacks.MARK}".encode(), *(r.mark.encode() for r in ROWS if r.sought)} - _COMMON
_LINES_AFTER_CLUE, _LINES_AFTER_FRAME = 100, 30
_QUIET_LINES = 500  # After so many without a clue a job has gone on, whatever it prints.
_MAX_QUOTE = 300
_MAX_WRITERS, _MAX_PODS = 20_000, 2000
_MAX_CHAIN = 8
_ROUTINE = ("seen", "size", "hidden")  # Healthy jobs print these too.
_TRAINING = re.compile(
    r"(?i)(?<![a-z])(?:step|iter|iteration|epoch|batch|loss)\b[\s'\":=\[#]{1,20}\d|\dit/s|\ds/it"
    r"|\btraining (?:is )?(?:complete|finished|done)|^(?:done|finished)\b"
)
_CHAINED = re.compile(r"During handling of the above exception|The above exception was the direct")
# NCCL says only on a later line of its error that the rank's own GPU is at fault.
_NCCL_DETAIL = re.compile(r"Cuda failure .{1,200}|Duplicate GPU detected.{0,200}")


def parse(
    name: str, writer: Writer, blocks: Iterable[bytes], room: int, first_lines: int
) -> "list[FileParser]":
    """Read a file, and return its parser, or one for each of its pods.

    kubectl prints one pod's whole log after another's, so each counts as a file of its own.
    """
    scanner = Scanner(_MARKS, _COMMON, first_lines)
    parser = FileParser(name, writer, room, scanner)
    by_pod, last_number = {"": parser}, 0
    for number, text in scanner.lines(blocks):
        if not text.strip():
            continue
        # Only the first part of a line that a progress bar has redrawn has the labels.
        if number != last_number:
            pod = labels.pod(text)
            if pod not in by_pod and len(by_pod) <= _MAX_PODS:
                part, used = f"{name}, pod {pod}", sum(len(p.run.entries) for p in by_pod.values())
                by_pod[pod] = FileParser(part, Writer(part, host=pod), room - used, scanner)
            parser = by_pod.get(pod, by_pod[""])
        parser.read(number, text, redrawn=number == last_number)
        last_number = number
    if scanner.was_flooded:
        say(f"{name} is full of errors, so some caught ones and warnings were skipped")
    for parser in by_pod.values():
        parser.finish()
    return [parser for parser in by_pod.values() if parser.last_line or len(by_pod) == 1]


class FileParser:
    """Takes the lines of one file. `run` then has its clues."""

    def __init__(self, name: str, writer: Writer, room: int, scanner: Scanner) -> None:
        self.run = Run(room)
        self.jobs: list[str] = []  # the Slurm jobs that it tells of
        self.last_line: Quote | None = None
        self.output: deque[Quote] = deque(maxlen=20)  # the job's own last lines before its end
        self.name, self._scanner = name, scanner
        self._writer = self._last_writer = writer
        self._open: dict[Hashable, tuple[Traceback, Fields]] = {}
        self._raised: dict[Hashable, Clue] = {}  # by writer, its last traceback
        self._call_sites: dict[Writer, Clue] = {}  # those whose frames are still coming
        self._chained: set[Hashable] = set()
        self._headings: dict[Writer, Fields] = {}
        self._summarised: dict[Writer, Fields] = {}
        self._seen: set[Hashable] = set()
        self._stopped, self._last_clue = False, 0
        self.run.add(Clue("seen", Quote(name, 0, "")), writer)  # A silent rank's file may be empty.

    def read(self, number: int, text: str, redrawn: bool) -> None:
        """Take a line, or a later part of one that a progress bar has redrawn."""
        lines = labels.split(text, self._last_writer if redrawn else self._writer)
        self._last_writer = lines[0].writer
        self.last_line = quote = Quote(self.name, number, text.strip()[:_MAX_QUOTE])
        for index, line in enumerate(lines):
            glued = f"[rank{line.tag}]:{line.text}"[:_MAX_QUOTE] if index else ""
            self._read_line(line, replace(quote, text=glued) if glued else quote)

    def finish(self) -> None:
        """Note the end of the file."""
        for _, fields in self._open.values():
            if "rank" in fields and fields.get("fatal") == "yes" and self.last_line:
                self.run.add(Clue("cut", self.last_line, int(fields["rank"])), self._writer)
        self.run.finish()

    def _want(self, lines: int, common: bool) -> None:
        """Note that the present line is a clue, and ask for the lines after it."""
        self._last_clue = self.last_line.line if self.last_line else 0
        if not (common and self._scanner.flooded):
            self._scanner.wanted = max(self._scanner.wanted, lines)

    def _read_line(self, line: Line, quote: Quote) -> None:
        for kept in (self._open, self._raised, self._call_sites, self._headings, self._seen):
            if len(kept) > _MAX_WRITERS:
                kept.clear()
        call_site = self._call_sites.pop(line.writer, None)
        if call_site and tracebacks.add_recorded_frame(call_site, line.text):
            self._call_sites[line.writer] = call_site
            self._want(_LINES_AFTER_FRAME, common=False)
            return
        key = line.writer if line.tag is None else (line.tag, line.writer.pid)
        if self._continues_traceback(key, line, quote):
            self._want(_LINES_AFTER_FRAME, common=line.rank is None)
            return
        text, told = line.text, False
        for row in ROWS:
            if row.mark in text:
                for found in row.pattern.finditer(text):
                    self._add_row(row, found, line, quote)
                    told = told or row.kind not in _ROUTINE
        who = (line.writer, line.rank)
        if who not in self._seen:
            self._seen.add(who)
            self.run.add(Clue("seen", quote, line.rank), line.writer)
        if told or not text.strip() or (key in self._raised and self._raised[key].quote is quote):
            return
        if _TRAINING.search(text) and not text.startswith("wandb: "):  # It sums up after a crash.
            self.run.note_training(quote)
            self._stopped = False
        elif self._last_clue and quote.line > self._last_clue + _QUIET_LINES:
            self.run.note_work(quote)
        if not self._stopped:
            self.output.append(quote)

    def _continues_traceback(self, key: Hashable, line: Line, quote: Quote) -> bool:
        """Take the line if it belongs to a traceback. The last one is left to the table too."""
        text = line.text
        current, fields = self._open.get(key, (None, {}))
        if begun := tracebacks.header(text):
            self._begin_traceback(key, line, *begun)
        elif current is not None:
            body = current.body(text)
            if error := current.end(body):
                self._end_traceback(key, line, quote, error, current, fields)
            if not current.count:
                del self._open[key]
            return error is None and current.add(body)
        elif key not in self._raised:
            return False
        elif _CHAINED.search(text):
            self._chained.add(key)
        elif (detail := _NCCL_DETAIL.search(text)) and self._raised[key].errors[-1].text[
            -1:
        ] != ")":
            *before, last = self._raised[key].errors
            self._raised[key].errors = (*before, replace(last, text=f"{last.text} ({detail[0]})"))
        else:
            return False
        return True

    def _begin_traceback(self, key: Hashable, line: Line, margin: str, fields: Fields) -> None:
        writer = line.writer
        own = line.tag is not None or writer != writer.node
        current = self._open.get(key)
        if current and not own and not fields:
            current[0].count += 1
            current[0].mixed = True
            return
        if "Original Traceback" in line.text:  # A loader passes on its worker's error.
            self._chained.add(key)
        fields = self._headings.pop(writer, {}) | fields
        if margin.endswith("traceback : "):  # torchrun's summary repeats a rank's traceback.
            margin, fields = margin.removesuffix("traceback : "), self._summarised.get(writer, {})
        elif line.rank is not None:  # torch tags only the traceback that ends the rank.
            fields = {"rank": line.rank, "fatal": "yes" if margin == " " else "no"}
        elif line.tag is not None:
            fields |= {"local": line.tag}
        self._open[key] = (Traceback(margin, own), fields)

    def _end_traceback(
        self, key: Hashable, line: Line, quote: Quote, error: Error, at: Traceback, fields: Fields
    ) -> None:
        fields = {"fatal": "maybe" if at.reaches_top else "no"} | fields
        ranks = numbers(fields.pop("ranks", ""))  # Ray Train prints equal errors only once.
        clue, who = clue_of("error", quote, line.writer, fields)
        clue.errors = (error,)
        earlier = self._raised.get(key) if key in self._chained and not at.mixed else None
        self._chained.discard(key)
        if earlier is not None:
            clue.errors = (*earlier.errors[: _MAX_CHAIN - 1], error)
            clue.quote = earlier.quote
            clue.fatal = earlier.fatal if clue.fatal == "no" else clue.fatal
            if clue.fatal == earlier.fatal:
                earlier.errors = clue.errors
                return
        self._raised[key] = clue
        for rank in ranks:  # The line's label is that of Ray's controller.
            self.run.add(replace(clue, rank=rank), Writer(who.origin))
        if not ranks:
            self.run.add(clue, who)

    def _add_row(self, row: Row, found: re.Match[str], line: Line, quote: Quote) -> None:
        fields: Fields = {**row.fixed, **{k: v for k, v in found.groupdict().items() if v}}
        if row.kind not in _ROUTINE:
            more = self._scanner.first_lines if row.kind == "start" else _LINES_AFTER_CLUE
            self._want(more, common=row.kind in _WARNINGS or row.name == "thread")
        if row.kind == "heading":
            self._headings.setdefault(line.writer, {}).update(fields)
            return
        if row.kind == "exit":
            fields = self._headings.pop(line.writer, {}) | fields
            about = {name: fields[name] for name in ("rank", "first") if name in fields}
            self._summarised[line.writer] = about | {"fatal": "yes" if "first" in about else "no"}
        elif "launcher" not in fields and line.rank is not None:
            fields["rank"] = line.rank
        if row.kind in ("start", "stop", "outside"):
            self._stopped = row.kind != "start"
        if job := fields.pop("job", None):
            self.jobs[:] = [job]
        if row.kind == "start":
            self._seen.clear()
            self._open.clear()
        if self.run.is_full and "task" in fields:  # One line can be about thousands of tasks.
            fields["task"] = re.split("[,-]", fields["task"])[0]
        for one in converted(fields):
            clue, who = clue_of(row.kind, quote, line.writer, one)
            self.run.add(clue, who)
            if row.kind == "call site":
                self._call_sites[line.writer] = clue
