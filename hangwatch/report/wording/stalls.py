"""Words the findings about ranks that are stuck, and about calls that do not finish."""

from hangwatch.model import Awaited, Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import (
    AllStuck,
    CallStalled,
    EndlessLoop,
    GpuStuck,
    Lagging,
    OpenCall,
    Ranks,
    StuckRanks,
)
from hangwatch.model.suspects import Standstill
from hangwatch.report.wording import advice
from hangwatch.report.wording.chains import describe_blocker
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import (
    at,
    call_name,
    made_at,
    numbered_name,
    of_group,
    wait_lines,
    who_waits,
)
from hangwatch.runtime import words

_STATES = {
    "stopped": "stopped",
    "gil": "holding the GIL",
    "loading": "reading a batch",
    "gpu": "waiting for its GPU",
}
_LAUNCHES = {"replays": "replays of CUDA graphs", "direct_calls": "direct calls to NCCL"}


@describe.register
def _lagging(reason: Lagging, finding: Finding, snapshot: Snapshot) -> Passage:
    headline, evidence = are_stuck(reason.stuck), wait_lines(reason.waits)
    tries = advice.for_obstacles(reason.stuck.obstacles) + advice.for_divergence(finding)
    passed_init = any(wait.channel.kind != "init" for wait in reason.waits.calls)
    if finding.kind == "missing_rank" and reason.stuck.ranks and passed_init:
        late = words.ranks(reason.stuck.ranks, "has", "have")
        evidence.insert(0, words.sentence(f"{late} not got through init_process_group"))
    if reason.unheard:
        hosts = f" on {words.nodes(finding.bad_nodes)}" if finding.bad_nodes else ""
        never = words.ranks(reason.unheard, f"never started{hosts}")
        headline = f"{never}, and {headline}" if reason.stuck.ranks else never
        tries.append(_unheard_advice(snapshot))
    headline += who_waits(reason.waits)
    if reason.waiting_by_stacks:
        waiting = words.ranks(reason.waiting_by_stacks, "waits", "wait")
        said = f"{waiting} by the stacks, not by the counts"
        if reason.on_gpus:
            said = words.ranks(reason.waiting_by_stacks, "waits on its GPU", "wait on their GPUs")
            absent = words.ranks(reason.stuck.ranks, "has", "have")
            said += f", probably in a call that {absent} not made"
        evidence.append(words.sentence(said))
        for count in reason.launches:
            made = words.ranks(reason.stuck.ranks, f"made {count.suspects} {_LAUNCHES[count.what]}")
            evidence.append(words.sentence(f"{made}, and the others at least {count.others}"))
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
def _gpu_stuck(reason: GpuStuck, finding: Finding, snapshot: Snapshot) -> Passage:
    one, many = ("was", "were") if reason.ended else ("is", "are")
    headline = words.ranks(reason.ranks, f"{one} stuck on its GPU", f"{many} stuck on their GPUs")
    if after := reason.after:
        headline += f", after call #{after.seq}{of_group(after.channel)}{made_at(after.call)}"
    evidence = []
    for wait in reason.waits.calls:
        call = call_name(wait, with_arguments=True) + made_at(wait.call)
        evidence.append(f"{_gpus_of(wait.waiters)} reached {call}; {_gpus_of(wait.laggards)} not")
    evidence += [f"{reason.waits.more} more waits follow from these"] if reason.waits.more else []
    sentences = list(map(words.sentence, evidence))
    return Passage(headline + who_waits(reason.waits), sentences, [advice.STUCK_GPU])


def _gpus_of(ranks: Ranks) -> str:
    return f"the GPU{'s' if ranks[1:] else ''} of {words.ranks(ranks, 'has', 'have')}"


@describe.register
def _call_stalled(reason: CallStalled, finding: Finding, snapshot: Snapshot) -> Passage:
    headline, evidence = _stall_headline(reason, finding), []
    if reason.without_dump:
        return Passage(
            f"{words.ranks(reason.without_dump, 'left no dump')}; {headline}",
            ["Every member that left a dump has made the call."],
            ["Read that rank's own log, or rerun the job under hangwatch."],
        )
    if reason.calls[1:]:
        evidence += [words.sentence(_open_call(one)) for one in reason.calls]
    if reason.blocked_earlier:
        fewer = words.ranks(reason.blocked_earlier, "has", "have")
        cause = "That points to a stuck GPU there"
        if not finding.suspects:
            cause = "Its GPU may be stuck, or it may be alone in reading a result, as for a log"
        evidence.append(f"{words.sentence(f'{fewer} issued fewer calls than the rest')} {cause}.")
    elif finding.suspects:
        which = "these calls" if reason.calls[1:] else "the call"
        evidence.append(f"Every member has issued {which}, and no calls differ.")
    else:
        evidence.append("No watched member is behind, and no calls differ.")
    if reason.all_started:
        evidence.append("By the start events, each of these GPUs has reached its call.")
    state = snapshot.ranks.get(reason.ranks[0]) if reason.ranks else None
    counts = state.beat.counts if state and not reason.on_gpus else ()
    return Passage(headline, evidence, advice.for_communication(reason.first, counts))


def _stall_headline(reason: CallStalled, finding: Finding) -> str:
    if reason.on_gpus:
        return words.ranks(reason.ranks, "waits for its GPU", "all wait for their GPUs")
    if len(reason.calls) == 1:
        headline = _open_call(reason.calls[0])
    elif reason.calls and all(one.finished_by for one in reason.calls):
        headline = words.ranks(reason.ranks, "have not finished calls that their peers have")
    else:
        inside = words.ranks(reason.ranks, "is", "are all")
        headline = f"{inside} in communication, which does not finish"
    if finding.suspects and reason.blocked_earlier:
        return f"{headline}; {words.ranks(reason.blocked_earlier, 'blocked first')}"
    if finding.suspects and finding.waiting and not reason.without_dump:
        waiting = words.ranks(finding.waiting, "waits", "wait")
        return f"{headline}; {waiting} for {'them' if reason.ranks[1:] else 'it'}"
    return headline


def _open_call(one: OpenCall) -> str:
    name = numbered_name(one.call)
    if one.finished_by:
        others = words.ranks(one.finished_by, "has", "have")
        return f"{words.ranks(one.ranks, 'has', 'have')} not finished {name}, which {others}"
    return f"{words.ranks(one.ranks, 'is', 'are all')} in {name}, which does not finish"


def are_stuck(stuck: StuckRanks) -> str:
    """Return the start of a headline, such as `rank 2 is stuck at data.py:88, reading a batch`."""
    if not stuck.has_stacks:
        return words.ranks(stuck.ranks, "is behind", "are behind")
    verbs = ("was stuck", "were stuck") if stuck.ended else ("is stuck", "are stuck")
    how = doing(stuck.standstill) if stuck.standstill else ""
    return words.ranks(stuck.ranks, verbs[0] + how, verbs[1] + how.replace("its GPU", "their GPUs"))


def doing(standstill: Standstill) -> str:
    """Return what follows `is stuck` in a headline, with its leading space, or nothing."""
    if standstill.blocker is not None:
        state = f"waiting for {describe_blocker(standstill.blocker)}"
    elif standstill.awaited is not None:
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
