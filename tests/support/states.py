"""Heartbeats and snapshots made by hand, for the parts that have no I/O."""

from hangwatch.diagnosis import diagnose
from hangwatch.model import (
    Call,
    Channel,
    Count,
    Frame,
    Process,
    RankHeartbeat,
    RankState,
    Snapshot,
    Stall,
    Thread,
)
from hangwatch.report import render

C10D = "/venv/site-packages/torch/distributed/distributed_c10d.py"
# A channel's record, as an agent writes it to its journal.
CHANNEL = {
    "key": "k",
    "kind": "group",
    "label": "default",
    "backend": "gloo",
    "runs": [(0, 2, 1)],
    "epoch": 1,
    "timeout_s": None,
}


def channel(members, name="default", backend="gloo", kind="group"):
    """Return the channel of a group, or of a pair of ranks that exchange messages."""
    runs = tuple((rank, rank + 1, 1) for rank in members)
    return Channel(f"1/{kind}/{name}", kind, name, backend, runs, 1, 600.0)


def beat(rank, counts=(), **fields):
    """Return a heartbeat. `counts` pairs each channel with the number of calls issued on it."""
    fields = {"phase": "train", "step": 5, "epoch": 1, "asked": ("a", rank), "key": "a", **fields}
    counts = [Count(on, issued) for on, issued in counts]
    return RankHeartbeat(
        id=f"n1/{100 + rank}", host="n1", pid=100 + rank, rank=rank, counts=counts, **fields
    )


def at(line):
    """Return a frame at this line of the user's script."""
    return Frame("/app/train.py", line, "main", user=True, code="pass")


def state(rank, calls=(), blocked=True, line=99, in_flight=None, **fields):
    """Return a rank's state: blocked in its last call, or else at `line`.

    Each of `calls` is a channel, an op, a line and optionally a dict of further fields.
    """
    issued, made = {}, []
    for on, op, call_line, *more in calls:
        issued[on] = issued.get(on, 0) + 1
        shape = {} if op == "barrier" else {"dtype": "float32", "elements": 4}
        more = {"step": 5, **shape, **dict(*more)}
        made.append(Call(on.key, issued[on], op, site=(at(call_line),), **more))
    stack = (*made[-1].site, Frame(C10D, 1, made[-1].op)) if blocked and made else (at(line),)
    process = Process(100 + rank, source="agent", threads=[Thread("MainThread", stack, main=True)])
    if in_flight is not None:
        fields["outstanding"] = {on.key: count * in_flight for on, count in issued.items()}
    return RankState(beat(rank, issued.items()), process, made, **fields)


def on_gpu(rank, calls, unfinished=(), unstarted=None, line=99, code="loss.item()"):
    """Return the state of a rank whose host has issued `calls` and spins at a later line.

    `unfinished` has the indexes of the calls that its GPU has not finished. `unstarted` has those
    that it has not reached, or is None if start events are off.
    """

    def by_channel(indexes):
        return {on.key: sum(calls[index][0] == on for index in indexes) for on, *_ in calls}

    found = state(rank, calls, blocked=False, line=line, outstanding=by_channel(unfinished))
    found.process.state, found.beat.awaits_gpu = "running", True
    found.process.main.stack = (Frame("/app/train.py", line, "main", user=True, code=code),)
    if unstarted is not None:
        found.unstarted = by_channel(unstarted)
    return found


def dead(rank_state, ending):
    """Turn a rank's state into that of a process that has ended."""
    rank_state.beat.dead, rank_state.beat.failed = True, ending.status != 0
    rank_state.process, rank_state.ending = Process(rank_state.beat.pid, state="dead"), ending
    return rank_state


def snapshot(*states, overdue=False, **fields):
    """Return a snapshot of these ranks. With `overdue`, all are past their deadline."""
    ranks = {state.beat.rank: state for state in states}
    return Snapshot(
        0, len(ranks), ranks, Stall(tuple(ranks), 31.0, 30.0) if overdue else None, **fields
    )


def reported(found):
    """Diagnose a snapshot, and return the incident with its wording."""
    return render(diagnose(found), found)


def blamed(verdict):
    return [(suspect.rank, suspect.line) for suspect in verdict.suspects]
