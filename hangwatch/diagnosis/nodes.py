"""What can be said when not every node is heard: one is lost, never came, or is out of sight."""

from hangwatch.diagnosis import phrases
from hangwatch.diagnosis.finding import Finding
from hangwatch.diagnosis.reading import is_blocked
from hangwatch.model import Absence, Lost, RankHeartbeat, RankState, Snapshot, Suspect
from hangwatch.runtime import words

_UNHEARD = "whether it is down, or only cannot reach the coordinator"


def weigh(snapshot: Snapshot, finding: Finding | None, victims: set[int]) -> Finding | None:
    """A finding rests on the ranks in sight, and those may only be waiting for the others."""
    whole = snapshot.coverage.missing_rank != "unheard" or len(snapshot.ranks) >= snapshot.size
    if whole or (finding is not None and finding.proven):
        return finding
    live = {rank for rank, beat in snapshot.beats.items() if not beat.dead}
    held = victims | {rank for rank in live if _may_wait(snapshot.ranks[rank])}
    overdue = snapshot.stall is not None or snapshot.over or not live
    named = {suspect.rank for suspect in finding.suspects} if finding else set()
    if overdue and named & (snapshot.ranks.keys() - held):
        return finding
    if snapshot.lost:
        due = overdue or any(node.coincides and node.beats for node in snapshot.lost)
        return _lost(snapshot, held) if held and due else None
    if snapshot.blind or any(beat.epoch for beat in snapshot.beats.values()):
        return finding if snapshot.over or not live else None
    if snapshot.absence is not None and finding is not None and finding.kind == "missing_rank":
        return absent(snapshot.absence, held)
    return finding


def _may_wait(state: RankState) -> bool:
    """On NCCL a stack does not tell, so only Flight Recorder's status can clear a rank."""
    on_nccl = any(count.channel.backend == "nccl" for count in state.beat.counts)
    unsure = on_nccl and state.in_flight is None and state.process.state != "stopped"
    return unsure or is_blocked(state)


def _lost(snapshot: Snapshot, held: set[int]) -> Finding:
    names = [node.name for node in snapshot.lost]
    ranks = [beat.rank for node in snapshot.lost for beat in node.beats]
    dead = all(snapshot.ranks[rank].beat.dead or snapshot.ranks[rank].beat.failed for rank in held)
    fate = ("failed for the loss of a peer",) if dead else ("waits", "wait")
    which = words.nodes(names, f"({words.ranks(ranks)})" if ranks else "(the head)")
    return Finding(
        "node_lost",
        f"{which} stopped answering; {words.ranks(held, *fate)}",
        [suspect for node in snapshot.lost for suspect in _suspects(node)],
        waiting=held,
        evidence=[
            *(
                f"Nothing has come from {node.name} for {words.duration(node.silent_s)}."
                for node in snapshot.lost[:4]
            ),
            *phrases.last_calls(snapshot, held),
        ],
        unknown=["whether the node is down, cut off or frozen, or its processes were killed"],
        advice=["Check that node: its state in the scheduler, its network, and its dmesg."],
        bad_nodes=list(dict.fromkeys(names)),
    )


def _suspects(node: Lost) -> list[Suspect]:
    silent = [Suspect(rank=None, host=node.name, verb="has stopped answering")]
    return [last_seen(beat) for beat in sorted(node.beats, key=lambda beat: beat.rank)] or silent


def last_seen(beat: RankHeartbeat) -> Suspect:
    frame = beat.place
    return Suspect(
        rank=beat.rank,
        host=beat.host,
        pid=beat.pid,
        file=frame.file if frame else None,
        line=frame.line if frame else None,
        function=frame.function if frame else None,
        verb="was last seen at",
    )


def absent(absence: Absence, waiting: set[int]) -> Finding:
    names, arrived = absence.names, absence.arrived
    hosts = [name for name in names if " " not in name]  # The others are only described.
    unknown = [_UNHEARD]
    if absence.expected is None:
        headline = f"the head {words.nodes(names, 'never arrived')}"
        unknown.append("which other nodes have arrived: only the head node counts them")
    else:
        who = words.nodes(names) if names else f"{absence.expected - len(arrived)} more"
        headline = f"{len(arrived)} of {absence.expected} nodes arrived; they wait for {who}"
        unknown += [] if hosts else ["the name of what is missing: no list of hosts was given"]
    return Finding(
        "missing_rank",
        headline,
        [Suspect(rank=None, host=host, verb="has not been heard from") for host in hosts],
        phase="startup",
        waiting=waiting,
        evidence=[words.sentence(words.nodes(arrived, "has arrived", "have arrived"))],
        unknown=unknown,
        advice=["Read that node's own log, and give it the same command and address as the rest."],
        bad_nodes=hosts,
    )
