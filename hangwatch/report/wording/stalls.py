"""Words the findings about ranks that are stuck, and about calls that do not finish."""

from hangwatch.model import Awaited, Call, Channel, Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import AllStuck, CallStalled, EndlessLoop, Lagging, StuckRanks
from hangwatch.model.suspects import Standstill
from hangwatch.report.wording import advice
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import at, of_group, signature, wait_lines, who_waits
from hangwatch.runtime import words

_STATES = {"stopped": "stopped", "gil": "holding the GIL", "loading": "reading a batch"}


@describe.register
def _lagging(reason: Lagging, finding: Finding, snapshot: Snapshot) -> Passage:
    headline, evidence = are_stuck(reason.stuck), wait_lines(reason.waits)
    tries = advice.for_divergence(finding) or advice.for_obstacles(reason.stuck.obstacles)
    if reason.unheard:
        hosts = f" on {words.nodes(finding.bad_nodes)}" if finding.bad_nodes else ""
        never = words.ranks(reason.unheard, f"never started{hosts}")
        headline = f"{never}, and {headline}" if reason.stuck.ranks else never
        tries.append(_unheard_advice(snapshot))
    headline += who_waits(reason.waits)
    if reason.waiting_by_stacks:
        waiting = words.ranks(reason.waiting_by_stacks, "waits", "wait")
        evidence.append(words.sentence(f"{waiting} by the stacks, not by the counts"))
        if not reason.waits.ranks:
            headline += f"; {waiting} for {'it' if reason.waits.awaited == 1 else 'them'}"
    return Passage(headline, evidence, tries)


def _unheard_advice(snapshot: Snapshot) -> str:
    if snapshot.homes:
        return "Check that the launcher can reach that node, and read the node's own log."
    started = len(snapshot.ranks)
    return f"The world size is {snapshot.size}, but {started} started. Check the launcher's count."


@describe.register
def _all_stuck(reason: AllStuck, finding: Finding, snapshot: Snapshot) -> Passage:
    nobody = "; nobody waits for another rank" if snapshot.size > 1 else ""
    tries = advice.for_obstacles(reason.stuck.obstacles)
    return Passage(are_stuck(reason.stuck) + nobody, advice=tries)


@describe.register
def _endless_loop(reason: EndlessLoop, finding: Finding, snapshot: Snapshot) -> Passage:
    repeat = words.ranks(reason.ranks, "repeats", "repeat")
    return Passage(
        f"{repeat} {reason.op or 'collectives'} without finishing a step",
        advice=["If this loop is healthy, put it in `with hangwatch.phase(...)`."],
    )


@describe.register
def _call_stalled(reason: CallStalled, finding: Finding, snapshot: Snapshot) -> Passage:
    call, channel = reason.call, reason.channel
    name = _stalled_call(call, channel) if call and channel else "communication"
    headline = f"{words.ranks(reason.ranks, 'is', 'are all')} in {name}, which does not finish"
    if reason.finished_by:
        others = words.ranks(reason.finished_by, "has", "have")
        headline = f"{words.ranks(reason.ranks, 'has', 'have')} not finished {name}, which {others}"
    if reason.without_dump:
        return Passage(
            f"{words.ranks(reason.without_dump, 'left no dump')}; {headline}",
            ["Every member that left a dump has made the call."],
            ["Read that rank's own log, or rerun the job under hangwatch."],
        )
    evidence = ["No watched member is behind, and no calls differ."]
    return Passage(headline, evidence, advice.for_communication(reason.first))


def _stalled_call(call: Call, channel: Channel) -> str:
    if channel.kind in ("init", "setup"):
        return call.op
    return f"{signature(call)} #{call.seq}{of_group(channel) if channel.kind == 'group' else ''}"


def are_stuck(stuck: StuckRanks) -> str:
    """Return the start of a headline, such as `rank 2 is stuck at data.py:88, reading a batch`."""
    if not stuck.has_stacks:
        return words.ranks(stuck.ranks, "is behind", "are behind")
    verbs = ("was stuck", "were stuck") if stuck.ended else ("is stuck", "are stuck")
    return words.ranks(stuck.ranks, *verbs) + (doing(stuck.standstill) if stuck.standstill else "")


def doing(standstill: Standstill) -> str:
    """Return what follows `is stuck` in a headline, with its leading space, or nothing."""
    if standstill.awaited is not None:
        state = f"waiting for {_awaited(standstill.awaited)}"
    else:
        state = _STATES.get(standstill.state or "", "")
    return at(standstill.at) + (f"{',' if standstill.at else ''} {state}" if state else "")


def _awaited(awaited: Awaited) -> str:
    if awaited.builder is not None:
        return f"an extension build by {awaited.builder}"
    if not awaited.path:
        return awaited.text
    return f"the {'stale lock file' if awaited.kind == 'build' else 'file lock'} {awaited.path}"
