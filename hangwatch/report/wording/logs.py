"""Words what a log shows. Each claim is followed by the line that it rests on."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from hangwatch.diagnosis.reading import place
from hangwatch.model import Incident, Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.log_reasons import LogCause, Logged
from hangwatch.model.logs import DEFAULT_GROUP, Clue, Log, Quote
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import at
from hangwatch.runtime import words

NEXT_TIME = (
    "put `hangwatch` before the launcher next time, as in `hangwatch torchrun ...` or `hangwatch "
    "sbatch ...`. It then shows where each rank is while the job still hangs."
)
_MAX_CLAIMS = 3
_OUTSIDE = {
    "TIME LIMIT": "reached its time limit",
    "PREEMPTION": "was preempted",
    "JOB REQUEUE": "was requeued",
    "NODE FAILURE": "was cancelled for a node failure",
    "TASK FAILURE": "was cancelled because a task had failed",
    "Ctrl-C": "was interrupted",
}
_WHERE = "where and why it was stuck: a rank that hangs prints nothing"
_UNKNOWN: dict[LogCause, str] = {
    "node": "why the node failed",
    "port": "whether the card, the cable or the switch is at fault",
    "died": "where in the code it was",
    "memory": "what took the memory",
    "mismatch": "whether the odd ranks went astray, or all the others did",
    "behind": _WHERE,
    "awaited": _WHERE,
    "silent": f"{_WHERE}. It may also have been ended just before its own timeout",
    "unexplained": "which rank or link is at fault: the log does not tell",
    "ended": "whether that process was the cause, or only gave up on another: its error is missing",
    "quiet": "which rank is at fault, and whether later output was lost in a buffer",
}
_ADVICE: dict[LogCause, str] = {
    "node": "run the job again without that node, and tell the cluster's administrators.",
    "port": "have that port and its link checked, and run the job without that node until then.",
    "raised": "fix that error. The other ranks' errors and the launcher's only follow from it.",
    "raised differently": "compare the times of these errors, and fix the first.",
    "all raised": "fix that error. No single rank or node is at fault.",
    "died": "for SIGKILL, look for the kernel's OOM killer in `dmesg` on that node. For a crash, "
    "set PYTHONFAULTHANDLER=1 to get its stack.",
    "memory": "ask for more memory, or use fewer loader workers or smaller caches.",
    "mismatch": "look for a branch or a number of batches that differs between the ranks.",
    "ended": "give the ranks' own stderr too, such as the folder of torchrun's --log-dir.",
}


@describe.register
def _logged(reason: Logged, finding: Finding, snapshot: Snapshot) -> Passage:
    assert snapshot.log is not None
    log, headline = snapshot.log, _headline(reason, finding, snapshot.log)
    evidence = list(_claims(reason, log))
    for side in _alike(reason.waits)[:_MAX_CLAIMS]:
        evidence += claim(log, f"{_subject(side)} {_gave_up(side[0])}", side[0].quote)
    if reason.silent:
        evidence.append(
            words.sentence(f"{words.ranks(reason.silent)} did not, or the lines are missing here")
        )
    for clue in reason.asides:
        what = f"{_subject([clue])} also printed an error, which may be unrelated"
        if clue.kind == "network":
            what = f"{clue.host} could not reach {clue.detail}, which may itself be a victim"
        evidence += claim(log, what, clue.quote)
    solved = reason.cause in ("node", "port", "raised", "all raised", "memory") and finding.suspects
    advice = [_ADVICE.get(reason.cause), None if solved else NEXT_TIME]
    if reason.cause == "unexplained" and any(clue.detail == "ray" for clue in log.clues):
        advice.insert(0, "set RAY_DEDUP_LOGS=0. Ray has merged lines, which hides who was silent.")
    return Passage(headline, evidence, [line for line in advice if line])


def claim(log: Log, text: str, quote: Quote) -> list[str]:
    """Return a sentence, and the line of the log that shows it."""
    file = f"{quote.file}, " if len(log.files) > 1 else ""
    return [f"{text}:", f"> {file}line {quote.line}: {quote.text}"]


def _headline(reason: Logged, finding: Finding, log: Log) -> str:
    ranks = [suspect.rank for suspect in finding.suspects if suspect.rank is not None]
    hosts = [suspect.host or "?" for suspect in finding.suspects if suspect.rank is None]
    first = reason.clues[0] if reason.clues else None
    who = words.ranks(ranks) if ranks else f"a process on {words.nodes(hosts)}" if hosts else ""
    others = f"{_who(reason.waits)} {_gave_up_together(reason.waits)}" if reason.waits else ""
    then = f"; {others}" if others else ""
    error = reason.error
    raised = f"raised {error.type_name}{at(place(error.stack))}" if error else ""
    match reason.cause:
        case "node":
            return f"{words.nodes(hosts)} failed" if hosts else "a node failed; the log names none"
        case "port":
            where = words.nodes(hosts) if hosts else "several nodes"
            return f"a network port went down on {where}{then}"
        case "all raised":
            return f"all {len(ranks) or log.size} ranks {raised}: {_message(reason)}"
        case "raised differently":
            return f"{who} raised different errors, and the logs do not tell which came first"
        case "raised":
            return f"{who or _who(reason.clues)} {raised}: {_message(reason)}{then}"
        case "memory":
            return f"{who or 'a process'} was killed for lack of host memory{then}"
        case "died":
            assert first is not None
            return f"{who or 'a process'} {_exit(first)}{then}"
        case "mismatch":
            sides = [*reason.sides[1:_MAX_CLAIMS], reason.sides[0]]
            calls = ", ".join(f"{_who(side)} in {_call(side[0], True)}" for side in sides)
            return f"ranks gave up in different calls: {calls}"
        case "behind":
            return f"{words.ranks(ranks, 'was', 'were')} behind in the counts of calls{then}"
        case "awaited":
            return f"{who} did not come{then}"
        case "silent":
            return f"{words.ranks(ranks, 'was', 'were')} silent while {others}"
        case "unexplained":
            return f"{others}; the log does not tell who is at fault"
        case "ended":
            assert first is not None
            return f"a process {_exit(first)}; the log does not tell who is at fault"
    return f"the job {end_from_outside(log)}"


def _claims(reason: Logged, log: Log) -> Iterator[str]:
    """Yield the claims about the cause itself. Clues that say the same are quoted once."""
    if reason.cause == "quiet":
        yield from outside_claims(log)
        return
    alike: dict[str, list[Clue]] = {}
    for clue in reason.clues:
        alike.setdefault(_fact(clue, reason), []).append(clue)
    for fact, clues in list(alike.items())[:_MAX_CLAIMS]:
        yield from claim(log, fact.replace("<who>", _subject(clues), 1), clues[0].quote)


def _fact(clue: Clue, reason: Logged) -> str:
    match clue.kind:
        case "node" | "node gone":
            return "The scheduler or the launcher reports the failure"
        case "outside":
            return "Slurm reports it, but names only the first node of the job"
        case "port":
            return f"NCCL on {clue.host} reports the port"
        case "oom":
            return "The memory ran out"
        case "error":
            return "<who> raised this, and not because of a peer"
        case "exit" if reason.cause == "silent" and clue.status != 0:
            return f"<who> printed no timeout, and later {_exit(clue)}"
        case "exit":
            return f"<who> {_exit(clue)}"
        case "awaited":
            return "A waiting rank names it" + ("" if clue.group else ", by its rank in the group")
        case "counts" if clue.seq is None:
            return f"<who> had made only {max(clue.enqueued or 0, 0)} calls, and had none open"
    return f"<who> {_gave_up(clue)}"


def _message(reason: Logged) -> str:
    text = reason.error.text.partition(":")[2].strip(" .") if reason.error else ""
    return (f"{text[:117]}..." if len(text) > 120 else text) or "(no message)"


def _who(clues: Sequence[Clue]) -> str:
    ranks = [clue.rank for clue in clues if clue.rank is not None]
    if ranks:
        return words.ranks(ranks) + (" and others" if len(ranks) < len(clues) else "")
    numbers = [clue.group_rank for clue in clues if clue.group_rank is not None]
    if numbers:
        return f"members {words.ranges(numbers)} of some group"
    if len(clues) > 1:
        return f"{len(clues)} processes of unknown rank"
    host, pid = clues[0].host, clues[0].pid
    facts = ", ".join(filter(None, (host, f"pid {pid}" if pid else "")))
    return "a process of unknown rank" + (f" ({facts})" if facts else "")


def _subject(clues: Sequence[Clue]) -> str:
    who = _who(clues)
    return who[0].upper() + who[1:]


def _alike(waits: Sequence[Clue]) -> list[list[Clue]]:
    found: dict[str, list[Clue]] = {}
    for wait in waits:
        found.setdefault(_gave_up(wait), []).append(wait)
    return sorted(found.values(), key=len, reverse=True)


def _call(wait: Clue, with_size: bool = False) -> str:
    size = f"[{wait.elements}]" if with_size and wait.elements is not None else ""
    number = "" if wait.seq is None else f" #{wait.seq}"
    group = "" if wait.group in ("", DEFAULT_GROUP) else f" of group {wait.group}"
    return f"{wait.op or 'call'}{size}{number}{group}" if wait.op or number else ""


def _gave_up(wait: Clue) -> str:
    how = "lost a peer" if wait.kind == "lost" else "stopped" if wait.detail else "timed out"
    where = at(place(wait.errors[0].stack)) if wait.errors else ""
    return f"{how} in {_call(wait)}{where}" if _call(wait) else f"{how}{where}"


def _gave_up_together(waits: Sequence[Clue]) -> str:
    if len(_alike(waits)) == 1:
        return _gave_up(waits[0])
    return "timed out" if all(wait.kind != "lost" for wait in waits) else "gave up"


def _exit(clue: Clue) -> str:
    if clue.status is None:
        return "died"
    if clue.status < 0:
        return f"died of {words.signal_name(-clue.status)}"
    return f"exited with status {clue.status}"


def _outside(log: Log) -> Clue | None:
    """Return the clue that says most about an end from outside."""
    found = [clue for clue in log.clues if clue.kind == "outside" or _is_interrupt(clue)]
    return max(found, key=lambda c: (c.detail in _OUTSIDE, c.launcher == "slurm"), default=None)


def _is_interrupt(clue: Clue) -> bool:
    return any(error.type_name == "KeyboardInterrupt" for error in clue.errors)


def end_from_outside(log: Log) -> str | None:
    """Return how the job was ended, as it follows `the job`, or None if it was not."""
    clue = _outside(log)
    if clue is None:
        return None
    other = "was cancelled" if clue.launcher == "slurm" else "was ended by a signal from outside"
    silence = log.silence and f" after {words.duration(log.silence.duration_s)} without output"
    return _OUTSIDE.get(clue.detail, other) + (silence or "")


def outside_claims(log: Log) -> Iterator[str]:
    """Yield the claims about an end from outside, and about the silence before it."""
    if clue := _outside(log):
        yield from claim(log, "The job was ended from outside", clue.quote)
        if log.silence:
            yield from claim(log, "Its last output was", log.silence.last)


def earlier_run(log: Log) -> list[str]:
    """Return a claim that the log holds more runs, if it does."""
    text = "The log holds several runs, and only the last is judged. The one before it ended here"
    return claim(log, text, log.earlier) if log.earlier else []


def with_log(incident: Incident, finding: Finding, log: Log) -> Incident:
    """Add what holds for any verdict with a log: its misleading lines, and its limits."""
    blamed = {suspect.rank for suspect in incident.suspects}
    reason = finding.reason if isinstance(finding.reason, Logged) else None
    evidence = list(incident.evidence)
    roots = [c for c in log.clues if c.first and c.launcher == "torchrun" and c.rank is not None]
    others = [clue for clue in roots if clue.rank not in blamed]
    if victims := [clue for clue in others if blamed - {None} or clue.rank in finding.waiting]:
        text = f'torchrun\'s "Root Cause" names a victim. {_subject(victims)}'
        evidence += claim(log, f"{text} only failed because of another", victims[0].quote)
    elif roots and reason and reason.cause == "all raised":
        text = f'torchrun\'s "Root Cause" singles out {_who(roots)} by chance'
        evidence += claim(log, text, roots[0].quote)
    cancelled = [c for c in log.clues if c.launcher == "slurm" and c.host not in incident.bad_nodes]
    if cancelled and reason and reason.cause == "node" and incident.bad_nodes:
        text = "The CANCELLED line names merely the first node of the job, which is not at fault"
        evidence += claim(log, text, cancelled[0].quote)
    if log.dumps:
        evidence.append(f"The Flight Recorder dumps in {log.dumps} were read too.")
    unknown = [_UNKNOWN.get(reason.cause)] if reason else []
    if reason and reason.cause in ("raised", "died", "memory", "mismatch") and blamed <= {None}:
        unknown = ["which rank is at fault: the log does not tell"]
    return replace(
        incident,
        evidence=[*evidence, *earlier_run(log)],
        unknown=[*filter(None, unknown), *incident.unknown],
        stalled_for_s=log.silence.duration_s
        if log.silence and incident.kind == "all_stalled"
        else None,
    )
