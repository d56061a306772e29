"""Words what threads have to do with calls: a race between two, and a wait for one."""

from collections.abc import Iterable

from hangwatch.diagnosis.reading import place
from hangwatch.model import Call, Snapshot
from hangwatch.model.findings import Finding, ThreadWait
from hangwatch.model.gaps import ThreadOrder
from hangwatch.model.reasons import Race
from hangwatch.report.wording.passage import Passage, describe
from hangwatch.report.wording.phrases import at, group_name, thread_name
from hangwatch.runtime import words


@describe.register
def _race(reason: Race, finding: Finding, snapshot: Snapshot) -> Passage:
    mismatch = describe(reason.mismatch, finding, snapshot)
    group = group_name(reason.mismatch.comparison.channel)
    both = f"{_called(reason.background)}, and {_called(reason.other)}"
    return Passage(
        f"two threads race on {group}: {mismatch.headline}",
        [words.sentence(f"{both}. The ranks made the two in different orders"), *mismatch.evidence],
        [
            f"Give {thread_name(reason.background.thread)} a group of its own: call "
            'dist.new_group(backend="gloo") once on every rank, and pass the result as '
            f"{_parameter(reason.background)}. Or wait for the thread before the next collective."
        ],
        mismatch.calls,
    )


def _called(call: Call) -> str:
    return f"{thread_name(call.thread)} calls {call.op}{at(place(call.site))}"


def _parameter(call: Call) -> str:
    saves = any("/torch/distributed/checkpoint/" in frame.file for frame in call.site)
    return "process_group= to the save" if saves else "group= to its calls"


def order_advice(finding: Finding) -> list[str]:
    """Return the advice for a hang in which several threads have calls open on one GPU."""
    if not any(isinstance(gap, ThreadOrder) for gap in finding.gaps):
        return []
    return [
        "Two threads use NCCL at once, which deadlocks if they race, even on separate groups. "
        'Give the background thread a group from dist.new_group(backend="gloo").'
    ]


def thread_wait_lines(waits: Iterable[ThreadWait]) -> list[str]:
    """Return a sentence for each set of ranks whose main threads wait for a thread in a call."""
    return [
        f"On {words.ranks(wait.ranks)} the main thread waits{at(wait.place)} "
        f"while {thread_name(wait.thread)} is in a collective."
        for wait in waits
    ]
