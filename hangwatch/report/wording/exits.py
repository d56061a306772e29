"""Words the findings about ranks and nodes that have gone, or never came."""

from hangwatch.diagnosis.reading import place
from hangwatch.model import Snapshot
from hangwatch.model.findings import Finding
from hangwatch.model.reasons import (
    CommunicationError,
    DataRanOut,
    LeftEarly,
    NodeLost,
    NodesAbsent,
    RankEnded,
)
from hangwatch.report.wording import advice, host
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import at, ended, signature, wait_lines, where, who_waits
from hangwatch.runtime import words

_MAX_NODES = 4
_PLANS = {"bar": "The progress bar's total", "max_steps": "The trainer's max_steps"}


@describe.register
def _rank_ended(reason: RankEnded, finding: Finding, snapshot: Snapshot) -> Passage:
    headline = words.ranks(reason.ranks, ended(reason.fate)) + who_waits(reason.waits)
    if reason.extra_callers:
        extra = words.ranks(reason.extra_callers, "made a call that the others did not")
        headline = f"{extra}; {headline}"
    evidence = wait_lines(reason.waits)
    if victims := set(reason.victims).difference(reason.ranks):
        lost = words.ranks(victims, "failed afterwards, and only for the loss of a peer")
        evidence.append(words.sentence(lost))
    elif finding.proven and not reason.job_over:
        evidence.append("Proven: that call will never be made.")
    if reason.failed_later:
        later = words.ranks(reason.failed_later, "failed later, in another way")
        evidence.append(words.sentence(later))
    state = snapshot.ranks[reason.ranks[0]]
    tries = advice.for_divergence(finding) or advice.for_ending(state, reason.ending)
    return Passage(headline, evidence, tries)


@describe.register
def _errors(reason: CommunicationError, finding: Finding, snapshot: Snapshot) -> Passage:
    evidence = [words.sentence(f"rank {reason.rank} {ended(reason.fate)}")]
    evidence += [] if reason.error is None else [reason.error]
    if reason.never_joined:
        late = words.ranks(reason.never_joined, "did not reach init_process_group in time")
        return Passage(late, evidence)
    headline = f"rank {reason.rank} was the first to fail, with a communication error"
    if reason.aborted:
        headline = f"a call did not finish, and torch's watchdog aborted rank {reason.rank} first"
        evidence.append("The watchdog ends whichever rank times out first, at fault or not.")
    counts = snapshot.ranks[reason.rank].beat.counts
    return Passage(headline, evidence, advice.for_communication(reason.first, counts))


@describe.register
def _node_lost(reason: NodeLost, finding: Finding, snapshot: Snapshot) -> Passage:
    ranks = [beat.rank for node in reason.nodes for beat in node.beats]
    which = f"({words.ranks(ranks)})" if ranks else "(the head)"
    lost = words.nodes((node.name for node in reason.nodes), which)
    others = ("failed for the loss of a peer",) if reason.survivors_failed else ("waits", "wait")
    evidence = [
        f"Nothing has come from {node.name} for {words.duration(node.silent_s)}."
        for node in reason.nodes[:_MAX_NODES]
    ]
    if reason.outlived:
        evidence.append(
            f"The job made steps after {words.nodes(reason.outlived)} fell silent, so at first "
            "only hangwatch's own connection had failed."
        )
    evidence += map(host.lost_for_memory, reason.out_of_memory[:_MAX_NODES])
    tries = [host.MEMORY_ADVICE] if reason.out_of_memory else []
    if len(reason.out_of_memory) < len(reason.nodes):
        tries.append("Check that node: its state in the scheduler, its network, and its dmesg.")
    for side in reason.last_calls:
        called = f"last called {signature(side.call)} #{side.call.seq}{at(place(side.call.site))}"
        evidence.append(words.sentence(words.ranks(side.ranks, called)))
    return Passage(
        f"{lost} stopped answering; {words.ranks(finding.waiting, *others)}",
        evidence,
        tries,
    )


@describe.register
def _nodes_absent(reason: NodesAbsent, finding: Finding, snapshot: Snapshot) -> Passage:
    absence = reason.absence
    names = absence.names or [f"with --node-rank {number}" for number in absence.node_ranks]
    if absence.expected is None:
        headline = f"the head {words.nodes(names, 'never arrived')}"
    else:
        arrived = len(absence.arrived)
        who = words.nodes(names) if names else f"{absence.expected - arrived} more"
        headline = f"{arrived} of {absence.expected} nodes arrived; they wait for {who}"
    return Passage(
        headline,
        [words.sentence(words.nodes(absence.arrived, "has arrived", "have arrived"))],
        ["Read that node's own log, and give it the same command and address as the rest."],
    )


@describe.register
def _left_early(reason: LeftEarly, finding: Finding, snapshot: Snapshot) -> Passage:
    left = words.ranks(reason.ranks, f"{ended(reason.fate)} after step {reason.step}")
    return Passage(
        f"{left}; others made {reason.furthest_step}",
        advice=["If that is a failure, exit with an error. If not, let all ranks leave together."],
    )


@describe.register
def _data_ran_out(reason: DataRanOut, finding: Finding, snapshot: Snapshot) -> Passage:
    short = reason.shortfall
    return Passage(
        f"the job ended with status 0 at step {short.done} of {short.total}: "
        f"its data ran out at {where(short.loop)}",
        [f"{_PLANS[short.source]} is {short.total}."],
        ["Loop over the data for more epochs, or plan as many steps as it holds."],
    )
