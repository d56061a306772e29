"""Words the findings about calls that cannot meet: mismatches, cycles and failed rendezvous."""

from msgspec.structs import replace

from hangwatch.diagnosis.causes.parties import is_from_backward
from hangwatch.diagnosis.reading import place
from hangwatch.model import Call, CallTable, Snapshot
from hangwatch.model.findings import CallComparison, Divergence, Finding
from hangwatch.model.incident import NamedRanks, TableCell
from hangwatch.model.reasons import Cycle, GroupMisnumbered, Misjoined, Mismatch, TieBreak
from hangwatch.report.wording import advice
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import (
    call_name,
    call_origin,
    group_name,
    in_thread,
    made_at,
    of_group,
    signature,
    where,
)
from hangwatch.runtime import words

_NEW_GROUP = "Call new_group on every rank, members or not, for all groups in one order."
_THROUGH_A_THREAD = "Start that thread's work on all ranks or on none, at the same point of each."
_MAKING_GROUPS = {
    "split_group": "Call split_group on every member of the parent group, at the same point.",
    "shrink_group": "Call shrink_group on every rank that stays, with the same ranks to exclude.",
}
_ARGUMENTS = {"elements": "size", "dtype": "dtype", "root": "root", "reduce_op": "reduce op"}
_CYCLE_ADVICE = {
    "messages": "Pair each send with a receive, or issue both with batch_isend_irecv.",
    "stages": (
        "Have each send received before either rank goes on to the collective. In a pipeline, give "
        "every stage as many micro-batches, also in a short last batch."
    ),
    "new_group": _NEW_GROUP,
    "groups": "Make every rank issue the same calls in one order, across all groups.",
}


@describe.register
def _mismatch(reason: Mismatch, finding: Finding, snapshot: Snapshot) -> Passage:
    comparison = reason.comparison
    said = [
        words.ranks(
            side.ranks, f"called {signature(side.call) if reason.same_op else side.call.op}"
        )
        for side in reason.sides
    ]
    differ = f"{', '.join(said[:-1])} where {said[-1]}" if said[1:] else said[0]
    evidence = _tie_break_lines(reason.tie_break)
    if finding.proven:
        evidence.append("Proven: these calls can never match.")
    if reason.passed:
        evidence.append("The call did not hang, but its result is wrong.")
    return Passage(
        f"{differ} (call #{comparison.seq}{of_group(comparison.channel)})",
        evidence,
        advice.for_divergence(finding) or [_mismatch_advice(reason)],
        _sides_table(f"The calls differ in {group_name(comparison.channel)}:", comparison),
    )


def _mismatch_advice(reason: Mismatch) -> str:
    odd, usual = reason.odd, reason.usual
    if odd.op in ("send", "recv"):
        return "Give the receiver's tensor the size and the dtype of the sender's."
    if odd.op == usual.op and odd.site == usual.site:
        return _arguments_advice(odd, usual)
    if _syncs_a_log(odd) != _syncs_a_log(usual):
        return (
            "Lightning syncs a logged value on only some ranks. Call self.log(sync_dist=True) on "
            "all of them, or log with rank_zero_only=True and without sync_dist."
        )
    if is_from_backward(odd) != is_from_backward(usual):
        return (
            "Some ranks are still training while others have gone on. Decide to stop or to skip "
            "on all ranks together."
        )
    frame = place(usual.site)
    before = f" before {where(frame)}" if frame and frame != place(odd.site) else ""
    return f"The ranks took different branches{before}. Decide it on all ranks together."


def _syncs_a_log(call: Call) -> bool:
    """Return whether this is the barrier with which Lightning begins to reduce a value."""
    return call.op == "barrier" and any(f.function == "_sync_ddp" for f in call.site[-1:])


def _arguments_advice(odd: Call, usual: Call) -> str:
    """Return the advice for calls from one place, which differ only in their arguments."""
    if is_from_backward(odd):
        return "Give every rank the same model, and train the same parameters of it on each."
    differ = [
        name for field, name in _ARGUMENTS.items() if getattr(odd, field) != getattr(usual, field)
    ]
    if not differ:
        return "Give this call tensors whose sizes fit each other and the size of the group."
    remedy = f"Give this call the same {' and '.join(differ)} on every rank."
    gathers = differ == ["size"] and odd.op in ("all_gather", "gather")
    return f"{remedy} Pad the tensors, or use {odd.op}_object." if gathers else remedy


@describe.register
def _cycle(reason: Cycle, finding: Finding, snapshot: Snapshot) -> Passage:
    waits = ", ".join(
        f"{words.ranks(link.ranks, 'waits', 'wait')} in {call_name(link.wait)}"
        for link in reason.links[:2]
    )
    rest = f", in a cycle of {reason.length}" if reason.length > 2 else ""
    evidence = _tie_break_lines(reason.tie_break)
    if finding.proven:
        evidence.append("Proven: each is blocked until another moves.")
    elif reason.replayed:
        evidence.append("These are the calls that each GPU is stuck in, if run in order.")
    made = (_MAKING_GROUPS.get(link.wait.op or "") for link in reason.links)
    in_threads = {link.call.thread is not None for link in reason.links if link.call}
    usual = _THROUGH_A_THREAD if len(in_threads) == 2 else _CYCLE_ADVICE[reason.among]
    return Passage(
        f"the ranks wait for each other: {waits}{rest}",
        evidence,
        advice.for_divergence(finding) or [next(filter(None, made), usual)],
        _cycle_table(reason),
    )


@describe.register
def _misnumbered(reason: GroupMisnumbered, finding: Finding, snapshot: Snapshot) -> Passage:
    counts = ", ".join(words.ranks(s.ranks, f"as group {s.call.elements}") for s in reason.sides)
    return Passage(
        f"the members of a group cannot meet: new_group counted it for {counts}",
        advice=[_NEW_GROUP],
    )


@describe.register
def _misjoined(reason: Misjoined, finding: Finding, snapshot: Snapshot) -> Passage:
    said = [words.ranks(ranks, f"went to {address}") for ranks, address in reason.addresses]
    said += [f"rank {rank} gave its rank as {claimed}" for rank, claimed in reason.claims]
    tries = ["Give every rank the same MASTER_ADDR and MASTER_PORT."] if reason.addresses else []
    tries += ["Give every rank a RANK of its own, as the launcher does."] if reason.claims else []
    return Passage(
        f"the ranks cannot meet in init_process_group: {', '.join(said)}",
        advice=tries,
    )


def divergence_table(divergence: Divergence | None) -> CallTable | None:
    """Return the table of the calls at which the ranks diverged."""
    if divergence is None:
        return None
    title = f"The ranks parted earlier, in {group_name(divergence.comparison.channel)}:"
    return _sides_table(title, divergence.comparison, with_steps=True)


def divergence_lines(divergence: Divergence | None) -> list[str]:
    """Return the sentence that names an extra or a skipped call, if one is known."""
    odd = divergence.odd_call if divergence else None
    if odd is None:
        return []
    what, step = odd.call.op + made_at(odd.call), odd.call.step
    if odd.extra:
        return [words.sentence(words.ranks(odd.made_by, f"made an extra {what}, in step {step}"))]
    skipped = f"skipped the {what} that {words.ranks(odd.made_by)} made in step {step}"
    return [words.sentence(words.ranks(odd.not_made_by, skipped))]


def _tie_break_lines(tie_break: TieBreak) -> list[str]:
    if tie_break.cleared:
        return [f"Ranks that ran the same code side with {words.ranks(tie_break.cleared)}."]
    if tie_break.changed:
        who = words.ranks(tie_break.changed, "has", "have")
        return [f"Only {who} left the pattern of the earlier steps."]
    return []


def _sides_table(title: str, comparison: CallComparison, with_steps: bool = False) -> CallTable:
    made = [call for _, calls in comparison.rows for call in calls if call]
    # A thread that made all the calls is named once, to keep the table narrow.
    one_thread = len({call.thread for call in made}) == 1
    title = f"{title.removesuffix(':')}{in_thread(made[0])}:" if one_thread else title
    cells = [
        [TableCell(f"#{number}"), *(_cell(call, with_steps, not one_thread) for call in calls)]
        for number, calls in comparison.rows
    ]
    return CallTable(
        title,
        ["call", *map(words.ranks, comparison.sides)],
        _rows(cells),
        marked=len(cells) - 1,
        shape="sides",
        cells=cells,
        channel=comparison.channel.key,
        group=group_name(comparison.channel),
        seq=comparison.seq,
        column_ranks=[NamedRanks(), *map(NamedRanks.of, comparison.sides)],
    )


def _cell(call: Call | None, with_steps: bool, with_thread: bool) -> TableCell:
    if call is None:
        return TableCell("?")
    facts = call_origin(call if with_thread else replace(call, thread=None))
    facts += [f"step {call.step}"] if with_steps else []
    return TableCell(signature(call), ", ".join(facts))


def _cycle_table(cycle: Cycle) -> CallTable:
    cells = [
        [
            TableCell(words.ranks(link.ranks)),
            TableCell(call_name(link.wait), ", ".join(call_origin(link.call) if link.call else ())),
            TableCell(words.ranks(link.awaited)),
        ]
        for link in cycle.links
    ]
    row_ranks = [NamedRanks.of(link.ranks) for link in cycle.links]
    if more := cycle.length - len(cycle.links):
        last = (f"{more} more", "...", words.ranks(cycle.links[0].ranks))
        cells.append(list(map(TableCell, last)))
        row_ranks.append(NamedRanks())
    return CallTable(
        "The waits form a cycle:",
        ["who", "waits in", "for"],
        _rows(cells),
        shape="cycle",
        cells=cells,
        row_ranks=row_ranks,
    )


def _rows(cells: list[list[TableCell]]) -> list[list[str]]:
    return [[f"{c.text}\t{c.place}" if c.place else c.text for c in row] for row in cells]
