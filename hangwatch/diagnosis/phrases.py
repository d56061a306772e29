"""Sentences about waits, which several kinds of verdict share."""

from collections.abc import Collection

from hangwatch.diagnosis.reading import call_at, place, signature, where
from hangwatch.diagnosis.waits import Graph, Wait
from hangwatch.model import Channel, Snapshot
from hangwatch.runtime import words


def group_name(channel: Channel) -> str:
    """By its description, and with its members where several groups may share that."""
    if channel.label == "default":
        return 'group "default"'
    mesh = channel.label.removeprefix("mesh_")
    name = f'mesh dimension "{mesh}"' if mesh != channel.label else f'group "{channel.label}"'
    return f"{name} [{words.ranges(channel.members)}]" if channel.kind == "group" else name


def of_group(channel: Channel) -> str:
    return "" if channel.label == "default" else f" in {group_name(channel)}"


def call_name(snapshot: Snapshot, wait: Wait) -> str:
    """`all_reduce #412`, with its group unless that is the default one."""
    if wait.channel.kind in ("init", "setup"):
        return "init_process_group" if wait.channel.kind == "init" else "new_group"
    calls = (call_at(snapshot.ranks[rank], wait.channel.key, wait.seq) for rank in wait.waiters)
    op = next((call.op for call in calls if call), "call")
    if wait.channel.kind == "pair":
        return f"{op} #{wait.seq} {'to' if op == 'send' else 'from'} rank {wait.laggards[0]}"
    return f"{op} #{wait.seq}{of_group(wait.channel)}"


def who_waits(snapshot: Snapshot, graph: Graph, culprits: Collection[int]) -> str:
    """The end of a headline: `; ranks 0-1 wait for it in all_reduce #412`."""
    waits = graph.on(culprits)
    waiting = graph.upstream(culprits) - set(culprits)
    if not waiting:
        return ""
    over = all(snapshot.ranks[rank].beat.dead for rank in waiting)
    subject = words.ranks(waiting, *(("waited",) if over else ("waits", "wait")))
    text = f"; {subject} for {'it' if len(culprits) == 1 else 'them'}"
    alike = len(waits) == 1 and waiting == set(waits[0].waiters)
    return f"{text} in {call_name(snapshot, waits[0])}" if alike else text


def wait_lines(snapshot: Snapshot, graph: Graph, culprits: Collection[int]) -> list[str]:
    """The waits that lead to the culprits, the direct ones first."""
    waits = dict.fromkeys((*graph.on(culprits), *graph.on(graph.upstream(culprits))))
    lines = []
    for wait in list(waits)[:4]:
        state = snapshot.ranks[wait.waiters[0]]
        call = call_at(state, wait.channel.key, wait.seq)
        frame = place(call.site) if call else None
        name = call_name(snapshot, wait)
        if call is not None and wait.channel.kind == "group":
            name = name.replace(call.op, signature(call), 1)
        issued = words.ranks(wait.waiters, f"called {name}")
        absent = words.ranks(wait.laggards, "has not", "have not")
        lines.append(words.sentence(f"{issued}{f' at {where(frame)}' if frame else ''}; {absent}"))
    if len(waits) > 4:
        lines.append(f"{len(waits) - 4} more waits follow from these.")
    return lines


def last_calls(snapshot: Snapshot, ranks: Collection[int]) -> list[str]:
    alike: dict[str, list[int]] = {}
    for rank in ranks:
        for call in snapshot.ranks[rank].calls[-1:]:
            frame = place(call.site)
            at = f" at {where(frame)}" if frame else ""
            alike.setdefault(f"last called {signature(call)} #{call.seq}{at}", []).append(rank)
    return [words.sentence(words.ranks(who, what)) for what, who in list(alike.items())[:4]]
